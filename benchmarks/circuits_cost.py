"""The cost of `analyses.edge_patching` on GPT-2, beside its peers in the same run.

    python benchmarks/circuits_cost.py exact [--edges 3000]      # 32491 is every edge
    python benchmarks/circuits_cost.py gradient [--pairs 32]
    python benchmarks/circuits_cost.py memory [--pairs 1000] [--estimator integrated]

Ours is always the whole call, with its tables and intervals.

exact     A random sample of edges for one 16-token pair, beside one whole pass an edge. The peer runs 64 rows a batch
          on the same kernel, and is not charged for its hooks.
gradient  Every edge's estimate, beside two forward passes and one backward through the bridge.

edge_error.py sets the estimators beside the exact sweep and TransformerLens.
"""

import argparse
import time

import numpy as np
import torch
from measure import measure

import analyses
import interp
from interp.circuits.graph import Graph
from interp.models.architecture.kernels import FastProducts


def timed(clock, function, *arguments, **options):
    start = clock()
    function(*arguments, **options)
    return clock() - start


def loaded():
    model = interp.load("gpt2", device="cpu")
    analyses.edge_patching(model, interp.ioi(1), estimator="gradient")  # Imports and first calls.
    return model


def exact(arguments, clock):
    model, pairs, graph = loaded(), interp.ioi(1), Graph(12, 12, False, 768)
    edges = graph.names(np.random.default_rng(0).permutation(len(graph))[: arguments.edges])
    ours = timed(clock, analyses.edge_patching, model, pairs, estimator=None, exact=edges) / len(edges)
    batch = model.to_tokens(pairs[0]["clean"]).repeat(64, 1)
    print(f"{len(edges):,} edges of a {batch.shape[1]}-token pair: {1e3 * ours:.2f} ms each.")
    with torch.no_grad(), FastProducts():
        model(batch[:4], use_cache=False)  # Packs the weights.
        for name, kept in {"One batched pass an edge": 0, "Unembedding only the last token": 1}.items():
            theirs = timed(clock, model, batch, logits_to_keep=kept, use_cache=False) / len(batch)
            print(f"{name}: {1e3 * theirs:.1f} ms. Ours is {theirs / ours:.1f} times faster.")


def gradient(arguments, clock):
    model, pairs = loaded(), interp.ioi(arguments.pairs)
    clean, corrupt = (model.to_tokens([pair[key] for pair in pairs]) for key in ("clean", "corrupt"))
    ids = torch.tensor([[model.to_single_token(pair[key]) for key in ("wrong", "answer")] for pair in pairs])

    def metric(logits):
        return logits[:, -1].gather(1, ids[: len(logits)]).diff().sum()

    def passes():
        leaf = torch.zeros(*clean.shape, model.cfg.d_model, requires_grad=True)
        with torch.no_grad():
            model(corrupt, logits_to_keep=1, use_cache=False)
        with model.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x + leaf)]):
            torch.autograd.grad(metric(model(clean, logits_to_keep=1, use_cache=False)), leaf)

    ours = timed(clock, analyses.edge_patching, model, pairs, estimator="gradient")
    least = timed(clock, passes)
    print(f"{len(pairs)} pairs: {ours:.2f} s, {ours / least:.2f} times two forward passes and one backward.")


def many_pairs(count, estimator):
    model, pairs = interp.load("gpt2", device="cpu"), interp.ioi(count)
    return lambda: len(analyses.edge_patching(model, pairs, estimator=estimator).tables["edges"])


def memory(arguments, _):
    _, peak, rows = measure(many_pairs, arguments.pairs, arguments.estimator)
    print(f"{arguments.pairs:,} pairs and {rows:,} edges, by {arguments.estimator}: a peak of {peak:.2f} GB.")


def main():
    parts = {part.__name__: part for part in (exact, gradient, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--edges", type=int, default=3000)
    parser.add_argument("--pairs", type=int)
    parser.add_argument("--estimator", choices=["local", "gradient", "integrated"], default="gradient")
    parser.add_argument("--cpu-time", action="store_true", help="Count this process's CPU time, on a busy machine.")
    arguments = parser.parse_args()
    arguments.pairs = arguments.pairs or (1000 if arguments.part == "memory" else 32)
    parts[arguments.part](arguments, time.process_time if arguments.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
