"""The cost of `weight_circuits` in seconds and memory, and of `attention_scores` in forward passes.

python benchmarks/heads_cost.py [MODEL]

A forward pass is the bridge's own over the same prompts, with logits at every position. Loading is not timed.
"""

import statistics
import sys

from explore_cost import ROUNDS, forward_pass, seconds
from measure import measure

import analyses
import interp


def weight_circuits(name):
    model = interp.load(name, device="cpu")
    return lambda: len(analyses.weight_circuits(model).tables["composition"])


def attention_scores(name):
    model, pairs = interp.load(name, device="cpu"), interp.ioi(32)
    tokens = model.to_tokens([pair["clean"] for pair in pairs], prepend_bos=True)
    routes = [forward_pass(model, tokens), lambda: analyses.attention_scores(model, pairs=pairs, key="IO")]
    return lambda: [*map(statistics.median, zip(*([*map(seconds, routes)] for _ in range(ROUNDS)), strict=True))]


if __name__ == "__main__":
    (name,) = sys.argv[1:] or ["gpt2"]
    _, _, (forward, whole) = measure(attention_scores, name)
    print(f"attention_scores, every head on 32 prompts: {whole:.2f} s = {whole / forward:.1f} passes", flush=True)
    time, memory, pairs = measure(weight_circuits, name)
    print(f"weight_circuits, {pairs:,} pairs of heads and 1,000 tokens: {time:.1f} s, {memory:.2f} GB at the peak")
