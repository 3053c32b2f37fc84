"""The experiments behind docs/findings/ln-free.md, layer-order.md and ff-maps.md.

python benchmarks/findings.py TEXT OUT gpt2 gpt2:ln-free --only dla layer-order

Each experiment reads 64 independent inputs. Its result on each checkpoint is kept in OUT and reused, so give a new OUT
for a new TEXT.
"""

import argparse
import re
from functools import cache, partial
from pathlib import Path

import analyses
import interp

INPUTS = 64
LAYERS = range(12)  # GPT-2's
VARIANTS = ["skip", "reverse", "repeat"]
OTHER_VARIANTS = ["random", "parallel", "looped_parallel"]


def experiments(texts):
    # A scene's four pairs count as one input. Every fifth pair is from another scene, and of the next kind.
    on_pairs = {"pairs": interp.ioi(5 * INPUTS)[::5], "norms": "crossed"}
    long, short = ({"texts": texts[:INPUTS], "max_tokens": tokens} for tokens in (128, 32))
    skips = [[layer for layer in LAYERS if layer != skipped] for skipped in (0, 6, 11)]
    order = {"variants": VARIANTS, "starts": 3, "norms": "crossed"}
    neurons = {"neurons": [584, 2123, 2870], "controls": 0, "norms": "crossed"}  # The three that the paper names.
    return {
        "confidence": partial(analyses.confidence, **long),
        "first-token": partial(analyses.first_token_norms, **long),
        "dla": partial(analyses.direct_effect, **long, norms="crossed"),
        "dla-ioi": partial(analyses.direct_effect, **on_pairs),
        "dla-last": partial(analyses.direct_effect, **long, target="current", positions="last"),
        "entropy-neurons": partial(analyses.entropy_neurons, **long, **neurons),
        "patching": partial(analyses.patching, **on_pairs),
        "layer-order": partial(analyses.layer_order, **short, **order),
        "first-prediction": partial(analyses.layer_order, **short | {"max_tokens": 2}, **order),
        "other-orders": partial(analyses.layer_order, **short, variants=OTHER_VARIANTS, starts=3, permutations=3),
        "one-layer": partial(analyses.layer_order, **short, plans=skips),
        "ff-maps": partial(analyses.ff_maps, **short, keep_maps=0),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--only", nargs="+", help="by default, every experiment")
    given = parser.parse_args()
    every, load = experiments(interp.read_texts(given.text)), cache(interp.load)
    for name in given.only or every:
        results = []
        for model in given.models:
            folder = given.out / name / re.sub(r"\W+", "-", model)
            if not folder.exists():
                every[name]({model: load(model)}).save(folder)
            results.append(interp.load_result(folder))
        print(name, interp.compare(*results) if len(results) > 1 else results[0], sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
