"""The runs behind docs/findings/circuits.md, and behind the comparison of rankings in docs/circuits.md.

    python benchmarks/circuit_findings.py gpt2 gpt2:ln-free --text docs.jsonl --out out/circuits

error     Every edge's effect on IOI to 2%, and how far the gradient is from it.
survival  The first checkpoint's circuits, scored in every checkpoint.
repair    Self-repair in the later half of the layers, on IOI and on text.
rankings  In the first checkpoint, circuits ranked by effects beside those ranked by integrated gradients.

All but the last run with crossed norms. Each finished result is kept in `--out`, so a repeated call only prints.
"""

import argparse
from functools import cache
from pathlib import Path

import analyses
import interp
from analyses.reproduce.experiments import slug

SIZES = [200, 1000]
load = cache(interp.load)


def tasks(n, seed):
    """Each task's pairs and metric. One IOI pair in five is taken, so that no two share their names."""
    return {
        "ioi": (interp.ioi(5 * n, seed)[::5], "logit_difference"),
        "greater-than": (interp.greater_than(n, seed), "probability_difference"),
        "induction": (interp.induction(n, seed, length=6), "logit_difference"),
    }


class Study:
    def __init__(self, arguments):
        self.arguments, self.original = arguments, arguments.models[0]
        self.choosing, self.scoring = tasks(arguments.pairs, 0), tasks(arguments.pairs, 1)

    def kept(self, name, part, analysis, **options):
        folder = self.arguments.out / slug(name) / part
        if not folder.exists():
            analysis({name: load(name)}, **options).save(folder)
        return interp.load_result(folder)

    def crossed(self, part, analysis, **options):
        results = [self.kept(name, part, analysis, norms="crossed", **options) for name in self.arguments.models]
        result = interp.compare(*results) if len(results) > 1 else results[0]
        print(f"\n== {part}\n{result}\n{result.summary.round(3).to_string()}")
        return result

    def ranking(self, task, estimator, **options):
        pairs, metric = self.choosing[task]
        given = {"pairs": pairs, "metric": metric, "estimator": estimator, **options}
        return self.kept(self.original, f"{estimator}-{task}", analyses.edge_patching, **given)

    def error(self):
        given = {"pairs": self.choosing["ioi"][0], "estimator": ["local", "gradient"], "tolerance": 0.02}
        return self.crossed("error", analyses.edge_patching, audit=16, **given)

    def survival(self):
        for task, (pairs, _) in self.scoring.items():
            given = {"pairs": pairs, "ranking": self.ranking(task, "integrated"), "sizes": SIZES}
            self.crossed(f"survival-{task}", analyses.faithfulness, random=0, **given)

    def repair(self):
        sizes = load(self.original).cfg
        heads = [(layer, head) for layer in range(sizes.n_layers // 2, sizes.n_layers) for head in range(sizes.n_heads)]
        self.crossed("repair-ioi", analyses.self_repair, pairs=self.scoring["ioi"][0], heads=heads)
        text = {"texts": self.arguments.text, "max_docs": self.arguments.pairs, "max_tokens": 32}
        self.crossed("repair-text", analyses.self_repair, heads=heads, **text)

    def rankings(self):
        for task, (pairs, _) in self.scoring.items():
            effects = self.error() if task == "ioi" else self.ranking(task, "local", tolerance=0.02, audit=4)
            for name, ranking in {"effect": effects, "integrated": self.ranking(task, "integrated")}.items():
                given = {"pairs": pairs, "ranking": ranking, "ranked_on": self.original, "sizes": [100, 200, 500, 1000]}
                result = self.kept(self.original, f"by-{name}-{task}", analyses.faithfulness, random=0, **given)
                print(f"\n== {task}, ranked by {name}\n{result.tables['curve'].round(3).to_string()}")


def main():
    parts = ["error", "survival", "repair", "rankings"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    study = Study(arguments)
    for part in arguments.parts:
        getattr(study, part)()


if __name__ == "__main__":
    main()
