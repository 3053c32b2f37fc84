"""The default sweep of layer_order against one forward pass for each plan, and its memory against the text's size.

    python benchmarks/layer_sweep.py speed MODEL TOKENS
    python benchmarks/layer_sweep.py memory MODEL TOKENS

The peer uses the same blocks, kernels and scores, so the ratio is what sharing alone gains. The sweep's time also
includes hashing the weights and the intervals.
"""

import resource
import sys
import time

import torch

import analyses
import interp
from analyses.questions.layer_order.question import Reference
from interp.data.texts import SAMPLE
from interp.layer_plans.running import final, log_probs
from interp.models.architecture.kernels import FastProducts
from interp.models.lens.model import Model


@torch.no_grad()
def one_pass_each(model, plans, tokens):
    view, losses = Model(model), []
    with FastProducts():
        for plan in [interp.Plan(range(len(model.blocks))), *plans]:
            log_q = log_probs(view, final(view, plan, *view.runner.embed(tokens))[0, :-1])
            if not losses:
                reference = Reference(log_q, tokens[0, 1:])
            losses.append(reference.scores(log_q)[:, 0].mean().item())
    return losses[1:]


def memory(model, length):
    peaks = []
    for documents in (4, 32):
        analyses.layer_order(model, variants="reverse", max_docs=documents, max_tokens=length, batch_size=2)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(f"8 times the text takes {peaks[1] / peaks[0]:.2f} times the peak memory")


def speed(model, length):
    text = " ".join(interp.read_texts(SAMPLE)[:4])
    tokens = torch.tensor([Model(model).encoder.encode(text)[:length]])
    analyses.layer_order(model, [text], plans=[0], max_tokens=length)  # Warms up.
    start = time.perf_counter()
    table = analyses.layer_order(model, [text], max_tokens=length).tables["variants"]
    middle = time.perf_counter()
    losses = one_pass_each(model, map(interp.Plan, table["plan"]), tokens)
    shared, apart = middle - start, time.perf_counter() - middle
    torch.testing.assert_close(losses, table["loss"].tolist(), rtol=1e-3, atol=1e-3)
    print(f"{len(table)} plans, {table['plan'].nunique()} distinct, on {tokens.numel()} tokens")
    print(f"sweep {shared:.1f} s, one pass for each plan {apart:.1f} s: {apart / shared:.2f}x")


if __name__ == "__main__":
    {"speed": speed, "memory": memory}[sys.argv[1]](interp.load(sys.argv[2], device="cpu"), int(sys.argv[3]))
