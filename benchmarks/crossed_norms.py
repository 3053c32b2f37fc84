"""What frozen and restored norms cost, and how much of a twin's response to its final norm is counted twice.

python benchmarks/crossed_norms.py cost gpt2 gpt2:ln-free
python benchmarks/crossed_norms.py twice gpt2 gpt2:ln-free
"""

import argparse
import time
from functools import partial

import torch

import analyses
import interp
from interp.data.texts import SAMPLE
from interp.models.architecture.changed_norms import NormRecord
from interp.models.lens.model import Model
from interp.models.lens.norm_hooks import changing_norms

CALLS = {
    "patching": partial(analyses.patching, max_docs=1),
    "ablate": partial(analyses.ablate, pairs=interp.ioi(12), heads=["a3.h0"]),
    "edge_patching": partial(analyses.edge_patching, max_docs=1),
    "direct_effect": partial(analyses.direct_effect, max_docs=3, max_tokens=128),
    "layer_order": partial(analyses.layer_order, variants=["skip", "reverse"], starts=2, max_docs=2, max_tokens=48),
}
FIRST, LAST = 3, 7


def cost(original, ln_free):
    """Each call's processor time with changed norms over that with live ones. Each is the best of three runs."""
    for name, call in CALLS.items():
        for model, norms in ((original, "frozen"), (ln_free, "restored")):
            seconds = {"live": [], norms: []}
            for kind in [*seconds] * 3:
                start = time.process_time()
                call(model, norms=kind)
                seconds[kind].append(time.process_time() - start)
            live, changed = map(min, seconds.values())
            print(f"{name}, {norms}: {changed / live:.2f} times a live run ({live:.1f} s)", flush=True)


def _final_scales(model, tokens, layers, record):
    """The logarithm of σ at the final norm, before and after the last MLP, at each token but the first."""
    x, attention = model.runner.embed(tokens)
    written = []
    with changing_norms(model, record), model.hook("mlp_out", model.n_layers - 1, written.append):
        for layer in layers:
            x = model.runner.block(layer, x, attention)
    return torch.stack([x - written[-1], x]).std(-1).log()[:, 0, 1:]


def twice(original, ln_free):
    """When a change moves σ before the last MLP, the share of that move which the MLP has undone by the final norm.

    A twin's last MLP imitates 1/σ. What it undoes beyond the original's share, the restored final norm undoes again.
    """
    for bridge, norms in ((original, "live"), (ln_free, "live"), (ln_free, "restored")):
        model, moves = Model(bridge), []
        every = list(range(model.n_layers))
        plans = [every[:layer] + every[layer + 1 :] for layer in range(FIRST, LAST + 1)]
        with model.evaluating():
            for text in interp.read_texts(SAMPLE)[:6]:
                tokens, record = torch.tensor([model.encoder.tokenizer(text)["input_ids"][:48]]), NormRecord(norms)
                untouched = _final_scales(model, tokens, every, record)
                moves += [_final_scales(model, tokens, plan, record) - untouched for plan in plans]
        before, after = torch.cat(moves, 1)
        print(f"{model.origin.name}, {norms}: {1 - before @ after / (before @ before):.0%} undone by the last MLP")


if __name__ == "__main__":
    parts, parser = {"cost": cost, "twice": twice}, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("models", nargs=2)
    arguments = parser.parse_args()
    parts[arguments.part](*map(interp.load, arguments.models))
