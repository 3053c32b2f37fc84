"""The runs behind docs/findings/circuits.md: circuits, attribution error and self-repair, with and without norms.

    python benchmarks/circuit_findings.py gpt2 gpt2:control gpt2:ln-free --text docs.jsonl --out out/circuits

The first checkpoint is also run with frozen norms, and its circuits are scored in the others. Each finished result is
kept in `--out`, so a repeated call only prints. The default sizes take about two minutes of one core for each column.
"""

import argparse
from pathlib import Path

import pandas as pd

import analyses
import interp
from analyses.reproduce.experiments import slug

SIZES = [200, 1000]


def tasks(n, seed):
    """Each task's pairs and metric. One IOI pair in five is taken, so that no two share their names."""
    return {
        "ioi": (interp.ioi(5 * n, seed)[::5], "logit_difference"),
        "greater-than": (interp.greater_than(n, seed), "probability_difference"),
        "induction": (interp.induction(n, seed, length=6), "logit_difference"),
    }


def measure(name, original, arguments):
    """One checkpoint's results, by part. `original` has the first checkpoint's, or is None for the first."""
    found, opened = {}, {}

    def keep(part, analysis, **options):
        folder = arguments.out / slug(name) / part
        if not folder.exists():
            opened[name] = opened.get(name) or interp.load(name)
            analysis(opened, norms="live" if original else "both", **options).save(folder)
        found[part] = interp.load_result(folder)
        return found[part]

    others = tasks(arguments.pairs, 1)
    for task, (pairs, metric) in tasks(arguments.pairs, 0).items():
        estimators = {"estimator": ["integrated", "gradient"], "screen": 40, "audit": 24}
        own = keep(f"edges-{task}", analyses.edge_patching, pairs=pairs, metric=metric, **estimators)
        scoring = {"pairs": others[task][0], "sizes": SIZES}
        keep(f"own-{task}", analyses.faithfulness, ranking=own, random=1, **scoring)
        first = (original or found)[f"edges-{task}"]
        keep(
            f"original-{task}", analyses.faithfulness, ranking=first, ranked_on=arguments.models[0], random=0, **scoring
        )
    graph = own.provenance[name]["graph"]
    heads = [(n, head) for n in range(graph["n_layers"] // 2, graph["n_layers"]) for head in range(graph["n_heads"])]
    keep("repair-ioi", analyses.self_repair, pairs=others["ioi"][0], heads=heads)
    keep("repair-text", analyses.self_repair, texts=arguments.text, heads=heads, max_docs=arguments.docs, max_tokens=32)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=24)
    parser.add_argument("--docs", type=int, default=16)
    arguments = parser.parse_args()
    columns = []
    for name in arguments.models:
        columns.append(measure(name, columns[0] if columns else None, arguments))
    for part in columns[0]:
        result = interp.compare(*(column[part] for column in columns))
        print(f"\n== {part}\n{result.summary.round(3).to_string()}\n{result.differences.round(3).to_string()}")
        if part.startswith("edges"):
            circuits = {label: interp.Circuit.top(result, SIZES[0], checkpoint=label) for label in result.provenance}
            first = circuits[arguments.models[0]]
            rows = {
                label: {"size": len(x), "stability": x.stability, **first.overlap(x)} for label, x in circuits.items()
            }
            print(pd.DataFrame(rows).T.round(2).to_string())
        if part.startswith("own"):
            print(result.tables["curve"].query("method == 'random'")[["checkpoint", "size", "faithfulness"]].round(3))


if __name__ == "__main__":
    main()
