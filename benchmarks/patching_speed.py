"""Seconds for each IOI pair: `analyses.patching` beside `transformer_lens.patching`, in one run.

    python benchmarks/patching_speed.py [--site resid_pre z] [--pairs 32] [--peer-pairs 4] [--kernel default] [--all]

Both sides multiply matrices with the same kernel: PyTorch's default, or oneDNN. Ours is the whole call, with the
estimate, the tables and the intervals. The peer gives exact effects only, four pairs a batch, under no_grad. Its cost
does not depend on the prompts, so a few pairs give its figure. `--all` also times frozen norms, the estimate alone, and
pairs that differ in their first token.
"""

import argparse
import time
from contextlib import nullcontext

import numpy as np
import torch
from transformer_lens import patching as peer

import analyses
import interp
from interp.models.architecture.kernels import FastProducts

PEER = {"resid_pre": peer.get_act_patch_resid_pre, "z": peer.get_act_patch_attn_head_out_all_pos}


@torch.no_grad()
def theirs(model, pairs, site):
    """The mean effect in each cell."""
    grids = []
    for batch in (pairs[start : start + 4] for start in range(0, len(pairs), 4)):
        clean, corrupt = (model.to_tokens([pair[key] for pair in batch]) for key in ("clean", "corrupt"))
        ids = torch.tensor([[model.to_single_token(pair[key]) for key in ("answer", "wrong")] for pair in batch])

        def metric(logits, ids=ids):
            return -logits[:, -1].gather(1, ids).diff().mean()

        _, cache = model.run_with_cache(clean)
        grids.append(PEER[site](model, corrupt, cache, metric) - metric(model(corrupt)))
    return torch.stack(grids).mean(0).numpy()


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--site", nargs="+", choices=PEER, default=["resid_pre"])
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--peer-pairs", type=int, default=4, choices=range(4, 481, 4), metavar="MULTIPLE_OF_4")
    parser.add_argument("--kernel", choices=["default", "onednn"], default="default")
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    torch.backends.mkldnn.enabled = arguments.kernel == "onednn"
    model, pairs = interp.load("gpt2", device="cpu"), interp.ioi(arguments.pairs)
    analyses.patching(model, pairs[:1], exact=False)  # Imports and first calls.
    for site in arguments.site:
        result, ours = timed(analyses.patching, model, pairs, site=site)
        with FastProducts() if arguments.kernel == "onednn" else nullcontext():
            grid, seconds = timed(theirs, model, pairs[: arguments.peer_pairs], site)
        effects = result.tables["effects"].query("pair < @arguments.peer_pairs")
        means = effects.groupby(["layer", "head" if site == "z" else "position"])["exact"].mean().unstack()
        each, difference = seconds / len(pairs[: arguments.peer_pairs]), np.abs(means - grid).max(axis=None)
        print(f"{site}: TransformerLens {each:.2f} s a pair; largest difference {difference:.1e}")
        costs = {"IOI": ours / len(pairs)}
        if arguments.all:
            # As long as the others, but they differ at position 0, so no position can be skipped.
            opened = [p | {"clean": "So " + p["clean"], "corrupt": "But " + p["corrupt"]} for p in pairs[:8]]
            others = {
                "frozen norms": (pairs, {"norms": "frozen"}),
                "estimate only": (pairs, {"exact": False}),
                "first token differs": (opened, {"bos": False}),
            }
            for name, (given, options) in others.items():
                costs[name] = timed(analyses.patching, model, given, site=site, **options)[1] / len(given)
        for name, cost in costs.items():
            print(f"  {name}: {cost:.3f} s a pair ({cost / costs['IOI']:.2f} of IOI's), {each / cost:.1f} times faster")


if __name__ == "__main__":
    main()
