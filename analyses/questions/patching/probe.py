"""The passes over the pairs: estimate every cell, patch some or all, then patch heads together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from analyses.intervention import InterventionProbe, array
from analyses.questions.patching import choices, notes, statistics, tables
from analyses.questions.patching.alignment import Alignment
from analyses.questions.patching.options import PatchingOptions
from interp import processes
from interp.data.batches import Unit
from interp.errors import NormscopeError
from interp.models.placement import rounding as rounding_of
from interp.patching.estimators import DIRECTIONS, Experiment, PatchingSetup
from interp.patching.sites import SITES, Patches
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Rows


class PatchingProbe(InterventionProbe[PatchingOptions]):
    """Works on one frame with a row for each pair, site, direction and cell.

    A cell is `live` if a patch there can change the answer. Its `weight` is how many cells its exact effect stands
    for: 0 if it is not patched, and more than 1 in the audit of a screen.
    """

    def __init__(self, options: PatchingOptions, context: Context) -> None:
        super().__init__(options, context, {"resid_pre", *options.site})
        self.setup = options.setup

    def check_model(self) -> None:
        if obstacle := self.grouping.obstacle:
            inner = [name for name in self.options.setup.estimators if name in ("relp", "atp_star")]
            if inner := inner + ["causes=True"] * self.options.causes:
                raise NormscopeError(
                    f"{self.context.label} {obstacle}. {inner[0]} rewrites the steps inside each block, and would "
                    "ignore that. Use the unchanged model, or only the estimators gradient and integrated."
                )
            self.context.notes.append(
                f"The model {obstacle}, so each patch was run on the whole prompt, which is slower."
            )

    def _stage(
        self, stage: str, setup: PatchingSetup, measure: Callable[[Experiment], Rows], given: object = None
    ) -> dict[str, pd.DataFrame]:
        """The tables that `measure` gives, over all the groups of every process."""

        def experiments(stage: str, wanted: Callable[[Unit], bool]) -> Iterator[Experiment]:
            return (Experiment(passes, setup) for passes in self.passes(stage, wanted))

        found = processes.gathered([rows for _, rows in self.resumable(experiments, measure, stage, given=given)])
        names = dict.fromkeys(name for rows in found for name in rows)
        return {name: pd.concat([rows[name] for rows in found if name in rows]) for name in names}

    def revisit(self) -> Iterable[Rows]:
        if not self.units:
            return []
        self.alignment = Alignment(list(self.units.values()), self.model.encoder, self.replacement)
        unchecked = iter([self.options.exact])  # Only the first group measures the rounding.

        def measure(experiment: Experiment) -> Rows:
            rows = {"rounding": pd.DataFrame({"size": [experiment.rounding()]})} if next(unchecked, False) else {}
            rows |= {
                "gaps": self._values(experiment),
                "cells": pd.concat(self._estimate(experiment), ignore_index=True),
            }
            if self.options.is_complete:
                self._patch(experiment, rows["cells"])
            return rows

        found = self._stage("", self.setup, measure)
        if "rounding" in found:
            self.context.provenance["rounding"] = float(found["rounding"]["size"].max())
        gaps = found["gaps"].sort_values(["unit", "direction"], ignore_index=True)
        cells = found.pop("cells").sort_values("unit", kind="stable", ignore_index=True)
        # A whole head has no position, so it needs no alignment.
        cells["group"] = cells["unit"].map(self.alignment.group).astype("Int64").where(cells["position"].notna())
        self.cells = cells = cells.merge(gaps.filter(["unit", "direction", "span", "usable", "tokens"]), how="left")
        if self.options.screen:
            choices.screen(cells, self.options, self.context)
            self._verify(cells)
        stats = {"pairs": gaps, **statistics.of(cells, self.options)}
        if self.options.together:
            stats["recovery"] = self._together(cells)
        self.context.provenance["zero_gap_pairs"] = len(notes.without_gap(gaps))
        self.context.notes += notes.of(gaps, cells, self.options, self.context.provenance.get("rounding", 0))
        if any(map(self.setup.has_positions, self.setup.sites)):
            self.context.notes += self.alignment.notes
        return [stats] if processes.is_main() else []  # Every process has them all.

    def _values(self, experiment: Experiment) -> pd.DataFrame:
        """`span` is the source run's metric minus the base run's, by which effects are normalised.

        With no corrupt run it is only a sign: that of a change for the worse.
        """
        frames, numbers = [], [pair.number for pair in experiment.passes.pairs]
        for direction, found in experiment.values.items():
            value = {name: array(values) for name, values in found.items()}
            columns: dict[str, Any] = {"span": 1.0 if self.setup.metric in ("loss", "kl") else -1.0, "usable": False}
            if self.options.has_gap:
                span = np.subtract(*(value[name] for name in DIRECTIONS[direction]))
                # Logits are rounded whatever the size of their difference. Other metrics may be on any scale.
                unscaled = callable(self.setup.metric) or self.setup.metric == "probability_difference"
                size = np.abs([*value.values()]).max(0, initial=0 if unscaled else 1)
                zero = np.abs(span) <= min(1e3 * rounding_of(found["clean"].dtype, self.model.device), 1e-2) * size
                columns = {
                    "gap": value["clean"] - value["corrupt"],
                    "span": span,
                    "usable": ~(zero & np.isfinite(span)),
                }
            if self.setup.on_text:
                columns["tokens"] = array(experiment.scores[direction].counts)
                columns["total"] = columns["tokens"] * value["clean"]
            frames.append(pd.DataFrame({"unit": numbers, "direction": direction, **value, **columns}))
        return pd.concat(frames)

    def _estimate(self, experiment: Experiment) -> Iterator[pd.DataFrame]:
        """Every cell of the prompts. Those before the group's columns are the same in both runs."""
        setup = self.setup
        numbers, lengths = np.array([(pair.number, len(pair.tokens)) for pair in experiment.pairs]).T
        estimates = {direction: experiment.estimates(direction) for direction in setup.directions}
        for site, direction in product(setup.sites, setup.directions):
            passes, placed = experiment.base_passes(direction), setup.has_positions(site)
            differs = array(experiment.differs(direction, site))
            pair, layer, position, part = np.indices(
                (*differs.shape[:2], lengths.max() if placed else 1, differs.shape[3])
            ).reshape(4, -1)
            pair, layer, position, part = (axis[position < lengths[pair]] for axis in (pair, layer, position, part))
            column = experiment.columns(direction)[pair, position] if placed else position
            index = (pair, layer, column.clip(min=0), part)
            changed = differs[index] & (column >= 0)
            stranded = (layer == self.model.n_layers - 1) & (column < passes.width - passes.layout.reads)
            if setup.on_text:  # A document's last token predicts nothing.
                changed &= (column < passes.end - 1) | (not placed)
            live = changed & ~(stranded & (placed and not SITES[site].read_by_attention))
            needed = live if passes.causal else changed
            columns = {
                "unit": numbers[pair],
                "site": site,
                "direction": direction,
                "layer": layer,
                "position": pd.arrays.IntegerArray(position, np.full(len(pair), not placed)),
                "head": pd.arrays.IntegerArray(part, np.full(len(pair), not SITES[site].part)),
                "live": live,
                "needed": needed,
                "weight": (needed & self.options.is_complete).astype(float),
                "how": np.where(needed, "patched" if self.options.is_complete else "estimated", "no effect"),
            }
            known = np.where(needed | (not self.options.exact), np.nan, 0.0)
            columns |= dict.fromkeys(["exact", *self.options.cause_names], known)
            for name, by_site in estimates[direction].items():
                columns[name] = np.where(needed, array(by_site[site])[index], 0.0)
            yield pd.DataFrame(columns)

    def _patch(self, experiment: Experiment, cells: pd.DataFrame) -> None:
        """Write into `cells` the exact effects of its rows that have a weight."""
        passes, device = experiment.passes, self.model.device
        order = {pair.number: index for index, pair in enumerate(passes.pairs)}
        for (site, direction), rows in cells[cells["weight"] > 0].groupby(["site", "direction"]):
            pair, layer, position, part = (
                torch.tensor(column.to_numpy(int), device=device)
                for column in (
                    rows["unit"].map(order),
                    rows["layer"],
                    rows["position"].fillna(-1),
                    rows["head"].fillna(0),
                )
            )
            column = pair.new_tensor(experiment.columns(direction))[pair, position].where(position >= 0, -1)
            for name, linear in {"exact": [], **{cause: [cause] for cause in self.options.cause_names}}.items():
                effects = experiment.exact(direction, Patches.of_cells(SITES[site], pair, column, layer, part), linear)
                cells.loc[rows.index, name] = array(effects)

    def _verify(self, cells: pd.DataFrame) -> None:
        def measure(experiment: Experiment) -> Rows:
            own = cells[cells["unit"].isin([pair.number for pair in experiment.pairs]) & (cells["weight"] > 0)].copy()
            self._patch(experiment, own)
            return {"effects": own[["exact", *self.options.cause_names]]}

        chosen = np.flatnonzero(cells["weight"]).tolist()
        effects = self._stage("verifying", replace(self.setup, estimators=()), measure, chosen)["effects"]
        cells.loc[effects.index, effects.columns] = effects

    def _together(self, cells: pd.DataFrame) -> pd.DataFrame:
        """For each pair and k, the effect of patching the first k heads at once, beside the sum of their own."""
        series = dict(iter(cells[cells["head"].notna()].groupby(["site", "direction"], sort=False)))
        named = choices.heads(cells[cells["head"].notna()], self.options, self.context)
        heads = {key: named[" ".join(key)] for key in series}

        def measure(experiment: Experiment) -> Rows:
            found, count = {}, len(experiment.pairs)
            for (site, direction), chosen in heads.items():
                k = torch.arange(len(chosen), device=self.model.device)
                layer, head = k.new_tensor(chosen)[k.minimum(k[:, None])].repeat(count, 1, 1).unbind(2)
                pair = torch.arange(count, device=k.device).repeat_interleave(len(chosen))
                effects = experiment.exact(direction, Patches(SITES[site], pair, 0 * pair - 1, layer, head))
                units = np.repeat([pair.number for pair in experiment.pairs], len(chosen))
                found[f"{site} {direction}"] = pd.DataFrame({"unit": units, "effect": array(effects)})
            return found

        setup = replace(self.setup, sites=self.options.head_sites, estimators=(), linearised=False)
        joint = self._stage("heads together", setup, measure, named)
        frames = [
            statistics.recovery(rows, heads[key], joint[" ".join(key)], self.options) for key, rows in series.items()
        ]
        return pd.concat(frames, ignore_index=True)

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return tables.of(sample.restrict(self.cells), sample, self.options, self.alignment, self.context)
