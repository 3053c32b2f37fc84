"""The time that `explore` takes on one loaded checkpoint, in forward passes of that checkpoint over the same prompt.

python benchmarks/explore_cost.py [MODEL] [TOKENS ...]

A forward pass is the bridge's own, with logits at every position. Each time is the median of several runs in turn.
"""

import statistics
import sys
import time

import torch

import analyses
import interp
from interp.data.texts import SAMPLE
from interp.models.architecture.kernels import FastProducts
from interp.results import explorer

ROUNDS = 3


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def forward_pass(model, tokens):
    """The work of one pass, on the kernels that an analysis uses."""
    kernels = FastProducts()

    def run():
        with torch.no_grad(), kernels:
            model(tokens)

    return run


def compare(model, ids):
    tokens, result = torch.tensor([ids]), analyses.explore(model, ids, bos=False)
    routes = [forward_pass(model, tokens), lambda: analyses.explore(model, ids, bos=False)]
    routes.append(lambda: explorer.page(result))
    forward, whole, page = map(statistics.median, zip(*([*map(seconds, routes)] for _ in range(ROUNDS)), strict=True))
    print(
        f"{len(ids):4} tokens: forward {forward:.3f} s, explore {whole:.3f} s = {whole / forward:.1f} passes; "
        f"its page {page / forward:.1f} more, {len(explorer.page(result)) / 1e6:.2f} MB"
    )


if __name__ == "__main__":
    name, *lengths = sys.argv[1:] or ["gpt2"]
    model = interp.load(name, device="cpu")
    text = model.tokenizer(" ".join(interp.read_texts(SAMPLE)), add_special_tokens=False, verbose=False)["input_ids"]
    for length in map(int, lengths or (16, 64, 256)):
        compare(model, text[:length])
