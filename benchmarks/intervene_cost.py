"""What a steering sweep costs beside hooked TransformerLens passes, and the memory of patching every neuron.

    python benchmarks/intervene_cost.py sweep
    python benchmarks/intervene_cost.py neurons [--pairs 256]

`sweep` adds a vector at layer 6 and the last token of 32 IOI prompts, at ten strengths that are not zero. Ours is the
whole call, with its tables and intervals and no random directions. The peer makes ten passes over one padded batch,
under no_grad, and unembeds only the last token. Both use the same matrix kernel, and the best of the repeats counts.
"""

import argparse
import time

import numpy as np
import torch
from measure import measure

import analyses
import interp
from interp.models.architecture.kernels import FastProducts

LAYER, STRENGTHS = 6, np.linspace(-4.5, 4.5, 10).tolist()


def ours(model, pairs, vector):
    edit = interp.Add(vector, layer=LAYER, at=-1)
    result = analyses.intervene(model, pairs=pairs, edits=edit, strengths=STRENGTHS, random=0)
    return result.tables["strengths"]["edited"].to_numpy()


@torch.no_grad()
def theirs(model, pairs, vector):
    tokens = model.to_tokens([pair["clean"] for pair in pairs])
    ids = torch.tensor([[model.to_single_token(pair[key]) for key in ("answer", "wrong")] for pair in pairs])
    scores = []
    for strength in STRENGTHS:

        def steer(x, hook, strength=strength):
            x[:, -1] += strength * vector
            return x

        with FastProducts():
            hooks = [(f"blocks.{LAYER}.hook_resid_pre", steer)]
            logits = model.run_with_hooks(tokens, fwd_hooks=hooks, logits_to_keep=1)
        scores.append(-logits[:, -1].gather(1, ids).diff().mean().item())
    return np.array(scores)


def sweep(repeats):
    model, pairs = interp.load("gpt2", device="cpu"), interp.ioi(32)
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    ours(model, pairs[:1], vector)  # Imports, and the model's checks.
    seconds, scores = {ours: [], theirs: []}, {}
    for route in [ours, theirs] * repeats:
        start = time.perf_counter()
        scores[route] = route(model, pairs, vector)
        seconds[route].append(time.perf_counter() - start)
    own, peer = min(seconds[ours]), min(seconds[theirs])
    print(f"intervene {own:.2f} s, ten hooked passes {peer:.2f} s: a ratio of {own / peer:.3f}")
    print(f"largest difference {np.abs(scores[ours] - scores[theirs]).max():.1e}")


def every_neuron(count):
    def work():
        result = analyses.patching("gpt2", interp.ioi(count), site="neurons", device="cpu")
        return {name: len(table) for name, table in result.tables.items()}

    return work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sweep", "neurons"])
    parser.add_argument("--pairs", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.what == "sweep":
        sweep(arguments.repeats)
    else:
        _, peak, rows = measure(every_neuron, arguments.pairs)
        print(f"{arguments.pairs} pairs: a peak of {peak:.2f} GB for the whole process. Rows: {rows}")


if __name__ == "__main__":
    main()
