"""How far each way of measuring every edge is from the full exact sweep, and how long it takes.

    python benchmarks/edge_error.py check [--model gpt2] [--dtype float32] [--task ioi] [--pairs 2] [--seeds 3]
    python benchmarks/edge_error.py curve [--pairs 2] [--figure docs/edge-error.svg]

check  The error that `tolerance=0.02` claims to have left, beside its true error, for a few seeds.
curve  Every estimator's error against its time, on GPT-2 and IOI pairs, beside TransformerLens's `attribution_patch`.

The error is 100 · Σ |value − exact| / Σ |exact| over all pairs and edges. A time is that of the whole call on a loaded
model, with its tables. A sweep of GPT-2 takes minutes for each pair, so each is kept in `--sweeps`.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from circuit_findings import tasks
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

import analyses
import interp
from interp.results.figures.style import COLOURS, PLOTLY_TEMPLATE

MANY = 16  # Pairs, for a run in which the fixed cost of a call counts for less.
TOLERANCES = {"local": [0.02, 0.005], "gradient": [0.05, 0.02], "integrated": []}
NAMES = {"local": "local", "gradient": "gradient", "integrated": "integrated (a ranking score)"}
NAMES["TransformerLens"] = "TransformerLens's attribution_patch"
NODES = {"embed": "input", "attn_head_out": "a{0}.h{1}", "mlp_out": "m{0}", "mlp_in": "m{0}", "logits": "logits"}
NODES |= {f"{part}_input": f"a{{0}}.h{{1}}<{part}>" for part in "qkv"}


class Sweeps:
    """Some pairs of a task, each with every edge's exact effect and estimates."""

    def __init__(self, arguments):
        self.model = interp.load(arguments.model, device="cpu", dtype=arguments.dtype)
        self.pairs, self.metric = tasks(arguments.pairs, 0)[arguments.task]
        name = f"{Path(arguments.model).name}-{arguments.dtype}-{arguments.task}"
        self.files = [arguments.sweeps / f"{name}-{number}.parquet" for number in range(arguments.pairs)]
        self.timed(self.pairs[0], estimator="gradient")  # Imports and first calls.

    def timed(self, pairs, **options):
        start = time.perf_counter()
        result = analyses.edge_patching(self.model, pairs, metric=self.metric, **options)
        return result, time.perf_counter() - start

    def sweep(self, number):
        """Patch every edge of one pair, and return the seconds that it took. The estimates are not timed."""
        exact, seconds = self.timed(self.pairs[number], estimator=None, exact=True)
        estimates = self.timed(self.pairs[number], estimator=list(TOLERANCES))[0].tables["edges"]
        table = estimates.pivot(index="edge", columns="estimator", values="attribution")
        self.files[number].parent.mkdir(parents=True, exist_ok=True)
        table.assign(exact=exact.tables["edges"].set_index("edge")["exact"]).to_parquet(self.files[number])
        return seconds

    def tables(self):
        for number, file in enumerate(self.files):
            if not file.exists():
                self.sweep(number)
        return [pd.read_parquet(file) for file in self.files]

    def error(self, result):
        """The true error of a result's first estimator, in the edges that it did not patch."""
        edges, table = result.tables["edges"], pd.concat(self.tables())
        left = table.drop(index=edges.loc[edges["exact"].notna(), "edge"])
        return 100 * (left[edges["estimator"].iloc[0]] - left["exact"]).abs().sum() / table["exact"].abs().sum()


def check(sweeps, arguments):
    rows = []
    for seed in range(arguments.seeds):
        result = sweeps.timed(sweeps.pairs, tolerance=0.02, seed=seed)[0]
        summary = result.summary.set_index("metric")
        claimed = summary.loc["remaining_nmae", ["value", "low", "high"]].astype(float).rename({"value": "claimed"})
        patched = summary.loc["patched_edges", "value"]
        rows.append({"seed": seed, "patched": patched, "true": sweeps.error(result), **claimed})
    print(pd.DataFrame(rows).round(2).to_string(index=False))


def transformer_lens(model, pair, exact):
    """Its seconds and its Σ |error| on one pair. It takes the gradient in its second prompt, which here is clean."""
    wrong, answer = (model.to_single_token(pair[key]) for key in ("wrong", "answer"))
    prompts = model.to_tokens(pair["corrupt"]), model.to_tokens(pair["clean"])
    start = time.perf_counter()
    with torch.enable_grad():
        config = EdgeAttributionConfig(granularity="edge")
        found = attribution_patch(model, *prompts, lambda x: x[0, -1, answer] - x[0, -1, wrong], config)
    seconds, sums = time.perf_counter() - start, Counter()
    for ends, score in found.edge_scores.items():  # It scores each position apart.
        sums["->".join(NODES[node.kind].format(node.layer, node.head) for node in ends)] += score
    return seconds, (pd.Series(sums)[exact.index] - exact).abs().sum()


def figure(points, sweep):
    drawn = go.Figure(layout={"template": PLOTLY_TEMPLATE, "width": 760, "height": 360})
    for colour, (method, own) in zip(COLOURS, points.groupby("method", sort=False), strict=False):
        labels = [f" {NAMES[method]}" if np.isnan(x) else f" tolerance={x:g}" for x in own["tolerance"]]
        look = {"marker": {"color": colour, "size": 8}, "textfont_color": colour, "textposition": "top right"}
        drawn.add_scatter(x=own["seconds"], y=own["error"], text=labels, mode="lines+markers+text", **look)
    drawn.add_vline(sweep, line={"dash": "dash", "width": 1})
    drawn.add_annotation(x=np.log10(0.95 * sweep), y=0, text="Exact sweep", showarrow=False, xanchor="right")
    ticks = {"type": "log", "tickvals": [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]}
    drawn.update_xaxes(
        title="Seconds for each pair", range=np.log10([0.7 * points["seconds"].min(), 1.3 * sweep]), **ticks
    )
    drawn.update_yaxes(title="Error over all edges, NMAE (%)", **ticks)
    return drawn.update_layout(showlegend=False, margin={"t": 10, "r": 10, "b": 10, "l": 10})


def curve(sweeps, arguments):
    sweep, count, rows = sweeps.sweep(0), len(sweeps.pairs), []  # Every IOI pair here is as long as the first.
    for method, tolerances in TOLERANCES.items():
        for tolerance in [None, *tolerances]:
            result, seconds = sweeps.timed(sweeps.pairs, estimator=method, tolerance=tolerance)
            rows.append((method, tolerance, seconds / count, sweeps.error(result)))
    result, seconds = sweeps.timed(tasks(MANY, 0)["ioi"][0], tolerance=0.02)
    print(f"On {MANY} pairs, tolerance=0.02 is {sweep * MANY / seconds:.1f} times as fast as the sweep.\n{result}")
    exact = [table["exact"] for table in sweeps.tables()]
    model = sweeps.model.requires_grad_()
    seconds, error = np.sum([transformer_lens(model, *own) for own in zip(sweeps.pairs, exact, strict=True)], 0)
    rows.append(("TransformerLens", None, seconds / count, 100 * error / pd.concat(exact).abs().sum()))
    points = pd.DataFrame(rows, columns=["method", "tolerance", "seconds", "error"])
    print(f"The exact sweep takes {sweep:.1f} s a pair.")
    print(points.assign(faster=sweep / points["seconds"]).round(3).to_string(index=False))
    if arguments.figure:
        interp.export(figure(points, sweep), arguments.figure)


def main():
    parts = {part.__name__: part for part in (check, curve)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--task", choices=["ioi", "greater-than", "induction"], default="ioi")
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sweeps", type=Path, default=Path("out/sweeps"))
    parser.add_argument("--figure", type=Path)
    arguments = parser.parse_args()
    parts[arguments.part](Sweeps(arguments), arguments)


if __name__ == "__main__":
    main()
