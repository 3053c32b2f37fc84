"""`site="neurons"`: estimate every neuron, then patch the largest exactly and a sample of the others.

A model has tens of thousands of neurons, so only those that are patched have a row for each pair.
"""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from analyses.intervention import array
from analyses.neurons import VectorMeans, first_added, is_original, neuron_names, neuron_rows, with_ranks
from analyses.questions.patching import choices, statistics, tables
from analyses.questions.patching.options import NEURONS
from analyses.questions.patching.probe import PatchingProbe
from interp import processes
from interp.patching.estimators import PairedRuns
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Rows

Estimates = Float[np.ndarray, "pair neuron"]  # The neurons of all layers, in a row.


def _audit(
    sizes: Float[np.ndarray, " neuron"], count: int, generator: np.random.Generator
) -> tuple[Int[np.ndarray, " drawn"], Float[np.ndarray, " drawn"]]:
    """Some neurons, and how many each stands for. Half the draws follow the estimate's size, as a few carry most."""
    if count >= len(sizes):
        return np.arange(len(sizes)), np.ones(len(sizes))
    sizes = np.nan_to_num(sizes, posinf=0)
    chances = 1 + (sizes / sizes.mean() if sizes.any() else sizes)
    chances /= chances.sum()
    drawn, times = np.unique(generator.choice(len(sizes), count, p=chances), return_counts=True)
    return drawn, times / (count * chances[drawn])


class NeuronProbe(PatchingProbe):
    def _estimates(self, runs: PairedRuns) -> dict[tuple[str, str], Estimates]:
        """By direction and estimator."""
        return {
            (direction, name): array(by_site[NEURONS].flatten(1))
            for direction in self.setup.directions
            for name, by_site in runs.estimates(direction).items()
        }

    def _first_stage(self, runs: PairedRuns) -> Rows:
        """The estimates are one array for each pair, which is what a resumed run reads back."""
        found = {" ".join(series): list(values) for series, values in self._estimates(runs).items()}
        counts = array(next(iter(runs.scores.values())).counts)
        return {"gaps": self._values(runs), "estimates": pd.DataFrame(found | {"count": counts})}

    def _estimate_all(self) -> pd.DataFrame:
        """Fill `means`, and return the unpatched runs' values."""
        series = product(self.setup.directions, self.setup.estimators)
        self.means, gaps = {key: VectorMeans(self.context, self.options.by) for key in series}, []
        for pairs, rows in self.resumable(self._paired_runs(self.setup), self._first_stage):
            gaps.append(rows["gaps"])
            for key, means in self.means.items():
                for pair, values, count in zip(
                    pairs, rows["estimates"][" ".join(key)], rows["estimates"]["count"], strict=True
                ):
                    means.add(pair.number, values * count, count)
        for means in self.means.values():
            means.finish()
        return pd.concat(processes.gathered(gaps)).sort_values(["unit", "direction"], ignore_index=True)

    def _largest(self) -> dict[str, list[list[int]]]:
        """Each direction's top neurons. A twin's added ones are never among them, so it pairs with its original."""
        own, model = self.neurons[is_original(self.neurons, self.context)], self.model

        def top() -> dict[str, list[list[int]]]:
            first = self.setup.estimators[0]
            sizes = {name: np.abs(self.means[name, first].overall[own.index]) for name in self.setup.directions}
            ranks = {name: np.argsort(-np.nan_to_num(x, nan=np.inf), kind="stable") for name, x in sizes.items()}
            places = own[["layer", "neuron"]].to_numpy()
            return {name: sorted(places[order[: self.options.screen]].tolist()) for name, order in ranks.items()}

        return self.context.choose("screened cells", top, [model.n_layers, model.d_model, len(own)])

    def _chosen_cells(self, runs: PairedRuns, largest: dict[str, list[list[int]]]) -> Iterator[pd.DataFrame]:
        estimates, width = self._estimates(runs), self.model.architecture.d_mlp
        for direction, (row, pair) in product(self.setup.directions, enumerate(runs.pairs)):
            top = np.array(largest[direction]) @ [width, 1]
            rest = np.delete(np.arange(len(self.neurons)), top)
            sizes = np.abs(estimates[direction, self.setup.estimators[0]][row, rest])
            drawn, weights = _audit(
                sizes, self.options.audit, choices.generator(self.context, pair, NEURONS, direction)
            )
            chosen = np.append(top, rest[drawn])
            columns = {"unit": pair.number, "site": NEURONS, "direction": direction}
            columns |= {"layer": chosen // width, "neuron": chosen % width, "weight": np.append(top * 0 + 1, weights)}
            columns |= {"how": ["verified"] * len(top) + ["audited"] * len(drawn)}
            columns |= dict.fromkeys(["exact", *self.options.cause_names], np.nan)
            yield pd.DataFrame(columns | {x: estimates[direction, x][row, chosen] for x in self.setup.estimators})

    def _patch_largest(self, gaps: pd.DataFrame) -> pd.DataFrame:
        largest = self._largest()

        def measure(runs: PairedRuns) -> Rows:
            cells = pd.concat(self._chosen_cells(runs, largest), ignore_index=True)
            self._patch(runs, cells)
            return {"cells": cells}

        return self._with_gaps(self._stage("verifying", self.setup, self._checked(measure), largest), gaps)

    def revisit(self) -> Iterable[Rows]:
        if not self.units:
            return []
        self.neurons, gaps = neuron_rows(self.context, range(self.model.n_layers)), self._estimate_all()
        stats, cells = {"pairs": gaps}, None
        if self.options.exact:
            self.cells = cells = self._patch_largest(gaps)
            verified = statistics.by_estimator(cells[cells["how"] == "verified"], self.options)
            tokens = verified.get("tokens", 1.0)
            stats["cells"] = verified[["unit", *statistics.SERIES, "layer", "neuron"]].assign(
                cell=neuron_names, effect=verified["exact"] * tokens, tokens=tokens
            )
            stats |= statistics.of_errors(cells, self.options)
        if first_added(self.context):
            self.context.notes.append(
                "† The neurons that the twin's recipe added are built in, and so not findings. They are left out of "
                "the largest, and the column `basis` of the table `neurons` marks them."
            )
        return self._finish(stats, cells)

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        frames = [
            self.neurons.assign(direction=direction, estimator=name, **means.columns("attribution", sample))
            for (direction, name), means in self.means.items()
        ]
        keys = ["direction", "estimator", "layer", "neuron"]
        neurons, found = pd.concat(frames, ignore_index=True), {"pairs": tables.pairs(sample, self.options)}
        if self.options.exact:
            neurons = neurons.merge(sample.table("cells", keys, exact=ratio("effect", "tokens")), how="left")
            effects = statistics.by_estimator(sample.restrict(self.cells), self.options)
            found["effects"] = effects[["unit", *keys, "exact", "attribution", "how"]].rename(columns={"unit": "pair"})
            found |= tables.errors(sample, self.options)
        values = [f"{name}{end}" for name in ("attribution", "exact") for end in ("", "_low", "_high")]
        neurons = neurons.reindex(columns=[*keys, *values, "basis"])
        return {"neurons": neurons, "largest": self._drawn(neurons), **found}

    def _drawn(self, neurons: pd.DataFrame) -> pd.DataFrame:
        """The rows of the figures: the verified neurons, or else the largest, in the first direction and estimator."""
        first = (neurons["direction"] == self.setup.directions[0]) & (neurons["estimator"] == self.setup.estimators[0])
        rows = with_ranks(neurons[first], "exact" if self.options.exact else "attribution", self.context)
        return rows[rows["rank"].notna() | rows["exact"].notna()].reset_index(drop=True)
