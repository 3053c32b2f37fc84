"""The passes over the pairs: estimate every cell, patch some or all, then patch heads together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from analyses.intervention import InterventionProbe, array
from analyses.neurons import ADDED_NEURONS, ADDED_NOTE, first_added
from analyses.questions.patching import choices, notes, statistics, tables
from analyses.questions.patching.alignment import Alignment
from analyses.questions.patching.options import PatchingOptions
from interp import processes
from interp.data.batches import Unit
from interp.errors import NormscopeError
from interp.models.placement import rounding as rounding_of
from interp.patching.estimators import DIRECTIONS, PairedRuns, PatchingSetup
from interp.patching.sites import SITES, AddedNeuronSite, Patches
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Rows


class PatchingProbe(InterventionProbe[PatchingOptions]):
    """Works on one frame with a row for each pair, site, direction and cell.

    A cell is `live` if a patch there can change the answer. Its `weight` is how many cells its exact effect stands
    for: 0 if it is not patched, and more than 1 in the audit of a screen. In a twin, the cells of mlp_out also have
    each effect for the added neurons alone, as in `added_neurons exact`.
    """

    def __init__(self, options: PatchingOptions, context: Context) -> None:
        self.setup = options.setup
        if "mlp_out" in options.site and (first := first_added(context)):
            self.setup = replace(self.setup, own_sites={ADDED_NEURONS: AddedNeuronSite(first=first)})
            context.notes.append(ADDED_NOTE)
        super().__init__(options, context, {"resid_pre", *(site.name for site in self.setup.measured.values())})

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

    def _paired_runs(self, setup: PatchingSetup) -> Callable[[str, Callable[[Unit], bool]], Iterator[PairedRuns]]:
        return lambda stage, wanted: (PairedRuns(passes, setup) for passes in self.passes(stage, wanted))

    def _stage(
        self, stage: str, setup: PatchingSetup, measure: Callable[[PairedRuns], Rows], given: object = None
    ) -> dict[str, pd.DataFrame]:
        """The tables that `measure` gives, over all the groups of every process."""
        groups = self.resumable(self._paired_runs(setup), measure, stage, given=given)
        found = processes.gathered([rows for _, rows in groups])
        names = dict.fromkeys(name for rows in found for name in rows)
        return {name: pd.concat([rows[name] for rows in found if name in rows]) for name in names}

    def _checked(self, measure: Callable[[PairedRuns], Rows]) -> Callable[[PairedRuns], Rows]:
        """`measure`, which in the first group also measures the rounding."""
        unchecked = iter([self.options.exact])

        def with_rounding(runs: PairedRuns) -> Rows:
            rows = {"rounding": pd.DataFrame({"size": [runs.rounding()]})} if next(unchecked, False) else {}
            return rows | dict(measure(runs))

        return with_rounding

    def _with_gaps(self, found: dict[str, pd.DataFrame], gaps: pd.DataFrame) -> pd.DataFrame:
        """A stage's cells, in the order of the pairs and with what each is normalised by. Its rounding is noted."""
        if "rounding" in found:
            self.context.provenance["rounding"] = float(found["rounding"]["size"].max())
        cells = found.pop("cells").sort_values("unit", kind="stable", ignore_index=True)
        return cells.merge(gaps.filter(["unit", "direction", "span", "usable", "tokens"]), how="left")

    def _finish(self, stats: dict[str, pd.DataFrame], cells: pd.DataFrame | None) -> list[Rows]:
        self.context.provenance["zero_gap_pairs"] = len(notes.without_gap(stats["pairs"]))
        self.context.notes += notes.for_patching(
            stats["pairs"], cells, self.options, self.context.provenance.get("rounding", 0)
        )
        return [stats] if processes.is_main() else []  # Every process has them all.

    def revisit(self) -> Iterable[Rows]:
        if not self.units:
            return []
        self.alignment = Alignment(list(self.units.values()), self.model.encoder, self.replacement)

        def measure(runs: PairedRuns) -> Rows:
            gaps, cells = self._values(runs), pd.concat(self._estimate(runs), ignore_index=True)
            if self.options.is_complete:
                self._patch(runs, cells)
            return {"gaps": gaps, "cells": cells}

        found = self._stage("", self.setup, self._checked(measure))
        gaps = found["gaps"].sort_values(["unit", "direction"], ignore_index=True)
        self.cells = cells = self._with_gaps(found, gaps)
        # A whole head has no position, so it needs no alignment.
        cells["group"] = cells["unit"].map(self.alignment.group).astype("Int64").where(cells["position"].notna())
        if self.options.screen:
            choices.screen(cells, self.options, self.context)
            self._verify(cells)
        stats = {"pairs": gaps, **statistics.of_cells(cells, self.options)}
        if self.options.together:
            stats["recovery"] = self._together(cells)
        rows = self._finish(stats, cells)
        if any(map(self.setup.has_positions, self.setup.sites)):
            self.context.notes += self.alignment.notes
        return rows

    def _values(self, runs: PairedRuns) -> pd.DataFrame:
        """`span` is the source run's metric minus the base run's, by which effects are normalised.

        With no corrupt run it is only a sign: that of a change for the worse.
        """
        frames, numbers = [], [pair.number for pair in runs.passes.pairs]
        for direction, found in runs.values.items():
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
                columns["tokens"] = array(runs.scores[direction].counts)
                columns["total"] = columns["tokens"] * value["clean"]
            frames.append(pd.DataFrame({"unit": numbers, "direction": direction, **value, **columns}))
        return pd.concat(frames)

    def _estimate(self, runs: PairedRuns) -> Iterator[pd.DataFrame]:
        """Every cell of the prompts. Those before the group's columns are the same in both runs."""
        setup = self.setup
        numbers, lengths = np.array([(pair.number, len(pair.tokens)) for pair in runs.pairs]).T
        estimates = {direction: runs.estimates(direction) for direction in setup.directions}
        for site, direction in product(setup.sites, setup.directions):
            passes, placed = runs.base_passes(direction), setup.has_positions(site)
            differs = array(runs.differs(direction, site))
            pair, layer, position, part = np.indices(
                (*differs.shape[:2], lengths.max() if placed else 1, differs.shape[3])
            ).reshape(4, -1)
            pair, layer, position, part = (axis[position < lengths[pair]] for axis in (pair, layer, position, part))
            column = runs.columns(direction)[pair, position] if placed else position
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
            if self._has_added(site):
                columns[f"{ADDED_NEURONS} exact"] = known
                for name, by_site in estimates[direction].items():
                    columns[f"{ADDED_NEURONS} {name}"] = np.where(needed, array(by_site[ADDED_NEURONS])[index], 0.0)
            yield pd.DataFrame(columns)

    def _has_added(self, site: object) -> bool:
        return site == "mlp_out" and ADDED_NEURONS in self.setup.own_sites

    def _patch(self, runs: PairedRuns, cells: pd.DataFrame) -> None:
        """Write into `cells` the exact effects of its rows that have a weight."""
        order = {pair.number: index for index, pair in enumerate(runs.pairs)}
        for (site, direction), rows in cells[cells["weight"] > 0].groupby(["site", "direction"]):
            places = rows.reindex(columns=["layer", "position", SITES[site].part or "head"]).fillna(-1)
            layer, position, part = places.to_numpy(int).T
            pair = rows["unit"].map(order).to_numpy()
            column = np.where(position < 0, -1, runs.columns(direction)[pair, position])
            indices = (torch.tensor(x, device=self.model.device) for x in (pair, column, layer, part.clip(min=0)))
            patches = Patches.of_cells(SITES[site], *indices)
            for name, linear in {"exact": [], **{cause: [cause] for cause in self.options.cause_names}}.items():
                cells.loc[rows.index, name] = array(runs.exact(direction, patches, linear))
            if self._has_added(site):
                added = replace(patches, site=self.setup.own_sites[ADDED_NEURONS])
                cells.loc[rows.index, f"{ADDED_NEURONS} exact"] = array(runs.exact(direction, added))

    def _verify(self, cells: pd.DataFrame) -> None:
        def measure(runs: PairedRuns) -> Rows:
            own = cells[cells["unit"].isin([pair.number for pair in runs.pairs]) & (cells["weight"] > 0)].copy()
            self._patch(runs, own)
            return {"effects": own.filter(["exact", f"{ADDED_NEURONS} exact", *self.options.cause_names])}

        chosen = np.flatnonzero(cells["weight"]).tolist()
        effects = self._stage("verifying", replace(self.setup, estimators=()), measure, chosen)["effects"]
        cells.loc[effects.index, effects.columns] = effects

    def _together(self, cells: pd.DataFrame) -> pd.DataFrame:
        """For each pair and k, the effect of patching the first k heads at once, beside the sum of their own."""
        series = dict(iter(cells[cells["head"].notna()].groupby(["site", "direction"], sort=False)))
        named = choices.heads(cells[cells["head"].notna()], self.options, self.context)
        heads = {key: named[" ".join(key)] for key in series}

        def measure(runs: PairedRuns) -> Rows:
            found, count = {}, len(runs.pairs)
            for (site, direction), chosen in heads.items():
                k = torch.arange(len(chosen), device=self.model.device)
                layer, head = k.new_tensor(chosen)[k.minimum(k[:, None])].repeat(count, 1, 1).unbind(2)
                pair = torch.arange(count, device=k.device).repeat_interleave(len(chosen))
                effects = runs.exact(direction, Patches(SITES[site], pair, 0 * pair - 1, layer, head))
                units = np.repeat([pair.number for pair in runs.pairs], len(chosen))
                found[f"{site} {direction}"] = pd.DataFrame({"unit": units, "effect": array(effects)})
            return found

        setup = replace(self.setup, sites=self.options.head_sites, estimators=(), linearised=False, own_sites={})
        joint = self._stage("heads together", setup, measure, named)
        frames = [
            statistics.recovery(rows, heads[key], joint[" ".join(key)], self.options) for key, rows in series.items()
        ]
        return pd.concat(frames, ignore_index=True)

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return tables.of_effects(sample.restrict(self.cells), sample, self.options, self.alignment, self.context)
