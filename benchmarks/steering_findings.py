"""How much of a steering vector's effect is the norms' doing, by layer and strength: docs/findings/steering.md.

    python benchmarks/steering_findings.py [--out FOLDER]

`pronouns.csv` has 64 model-written pairs, each with two names of its own. The mean difference between the woman's and
the man's prompt is subtracted from the woman's, at the last token. The norms' share is the effect with responding norms
minus that with constant ones, over the first. It is a ratio of means, with an interval over the pairs.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import analyses
import interp
from interp.results.intervals import mean_intervals

LAYERS, STRENGTHS = [6, 9, 11], [-1, -4, -16]
#: In each set of weights, the run whose norms respond to the edit and the run whose norms do not.
RUNS = {"GPT-2": ("gpt2", "gpt2 (frozen norms)"), "twin": ("twin (restored norms)", "twin")}


def shares(result):
    for strength, rows in result.tables["pairs"].groupby("strength"):
        effects = rows.pivot(index="pair", columns="checkpoint", values="effect")
        for weights, labels in RUNS.items():
            responding, constant = (effects[[label]].to_numpy() for label in labels)
            # A ratio's weights must be positive, and this vector lowers the metric.
            share = 100 * np.ravel(mean_intervals(constant - responding, -responding))
            means = {"responding": responding.mean(), "constant": constant.mean()}
            yield (
                {"weights": weights, "strength": strength}
                | means
                | dict(zip(["share", "low", "high"], share, strict=True))
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="A folder in which to save each layer's result.")
    out = parser.parse_args().out
    pairs = interp.read_pairs(Path(__file__).with_name("pronouns.csv"), add_space=True)
    models = {"gpt2": interp.load("gpt2"), "twin": interp.load("gpt2:ln-free")}
    rows = []
    for layer in LAYERS:
        edit = interp.Add(interp.MeanDifference(pairs, at="END"), layer=layer, at="END")
        result = analyses.intervene(models, pairs=pairs, edits=edit, strengths=STRENGTHS, random=0, norms="crossed")
        length = result.tables["vectors"].groupby("checkpoint")["value"].agg(np.linalg.norm)
        rows += [{"layer": layer, "length": length[RUNS[row["weights"]][0]]} | row for row in shares(result)]
        if out:
            result.save(out / f"layer-{layer}")
    print(result.summary.query("metric == 'clean'").to_string(index=False))
    print(pd.DataFrame(rows).sort_values(["weights", "layer"]).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
