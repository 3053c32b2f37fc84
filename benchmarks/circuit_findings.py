"""The runs behind docs/findings/circuits.md, and behind the comparison of rankings in docs/circuits.md.

    python benchmarks/circuit_findings.py gpt2 gpt2:ln-free --out out/circuits

survival  The first checkpoint's circuits, ranked by integrated gradients, scored in every checkpoint.
rankings  Its circuits ranked by effects, to set beside those.
error     How far the gradient is from the edges' effects.
repair    Self-repair in the later half of the layers.

All but `rankings` cross the norms. Each finished result is kept in `--out`, so a repeated call only prints.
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
        self.choosing, self.scoring = ({x: tasks(arguments.pairs, seed)[x] for x in arguments.tasks} for seed in (0, 1))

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

    def ranking(self, task):
        pairs, metric = self.choosing[task]
        return self.kept(self.original, f"integrated-{task}", analyses.edge_patching, pairs=pairs, metric=metric)

    def effects(self, task):
        pairs, metric = self.choosing[task]
        given = {"pairs": pairs, "metric": metric, "estimator": ["local", "gradient"], "tolerance": 0.02, "audit": 16}
        return self.kept(self.original, f"effects-{task}", analyses.edge_patching, norms="crossed", **given)

    def error(self):
        """A tolerance costs an LN-free twin three times as much, so there the error is from a screen and an audit."""
        for task, (pairs, metric) in self.choosing.items():
            print(self.effects(task))
            given = {"pairs": pairs, "metric": metric, "estimator": "gradient", "screen": 40, "audit": 16}
            for name in self.arguments.models[1:]:
                print(self.kept(name, f"screen-{task}", analyses.edge_patching, norms="crossed", **given))

    def survival(self):
        for task, (pairs, _) in self.scoring.items():
            given = {"pairs": pairs, "ranking": self.ranking(task), "sizes": SIZES}
            self.crossed(f"survival-{task}", analyses.faithfulness, random=0, **given)

    def repair(self):
        sizes = load(self.original).cfg
        heads = [(layer, head) for layer in range(sizes.n_layers // 2, sizes.n_layers) for head in range(sizes.n_heads)]
        for task, (pairs, metric) in self.scoring.items():
            self.crossed(f"repair-{task}", analyses.self_repair, pairs=pairs, metric=metric, heads=heads)

    def rankings(self):
        for task, (pairs, _) in self.scoring.items():
            given = {"pairs": pairs, "ranking": self.effects(task), "ranked_on": self.original, "sizes": SIZES}
            result = self.kept(self.original, f"by-effect-{task}", analyses.faithfulness, random=0, **given)
            print(f"\n== {task}, ranked by effects\n{result.tables['curve'].round(3).to_string()}")


def main():
    parts = ["survival", "rankings", "error", "repair"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tasks", nargs="+", choices=["ioi", "greater-than", "induction"], default=["ioi"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    study = Study(arguments)
    for part in arguments.parts:
        getattr(study, part)()


if __name__ == "__main__":
    main()
