"""The passes over the pairs: estimate every cell, patch some or all, then patch heads together."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses.questions.patching import choices, notes, statistics, tables
from analyses.questions.patching.alignment import Alignment
from analyses.questions.patching.options import PatchingOptions
from interp import processes
from interp.errors import NormscopeError
from interp.models.placement import rounding as rounding_of
from interp.patching.estimators import DIRECTIONS, Experiment, PatchingSetup
from interp.patching.groups import Patchers
from interp.patching.metrics import scorable
from interp.patching.patcher import HEAD_SITES, Patches, parts_of
from interp.patching.replacement import Replacement
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Probe, Rows

#: The sites from which the last block can carry another position to the answer.
_READ_BY_LAST_BLOCK = ("resid_pre", "k", "v")


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy() if tensor.dtype == torch.bool else tensor.detach().cpu().double().numpy()


class Patched(Probe):
    """Works on one frame with a row for each pair, site, direction and cell.

    A cell is `live` if a patch there can change the answer. Its `weight` is how many cells its exact effect stands
    for: 0 if it is not patched, and more than 1 in the audit of a screen.
    """

    def __init__(self, options: PatchingOptions, context: Context) -> None:
        self.options, self.setup, self.context, self.model = options, options.setup, context, context.model
        self.pairs = {unit.number: unit for unit in scorable(context.units)}
        self.replacement = Replacement(options.ablation, context.units, context.seed)

    def _prepare(self) -> None:
        context, setup, units = self.context, self.setup, list(self.pairs.values())
        self.alignment = Alignment(units, self.model.encoder, self.replacement)
        self.patchers = Patchers(self.model, units, setup.metric, self.replacement, context.frozen_norms)
        if obstacle := self.patchers.obstacle:
            inner = [name for name in setup.estimators if name in ("relp", "atp_star")]
            if inner := inner + ["causes=True"] * setup.linearised:
                raise NormscopeError(
                    f"{context.label} {obstacle}. {inner[0]} rewrites the steps inside each block, and would ignore "
                    "that. Use the unchanged model, or only the estimators gradient and integrated."
                )
            context.notes.append(f"The model {obstacle}, so each patch was run on the whole prompt, which is slower.")
        self.replacement.measure(self.model, {"resid_pre", *setup.sites}, context.batches("means"))

    def _experiments(self, stage: str, setup: PatchingSetup) -> Iterator[Experiment]:
        return (Experiment(patcher, setup) for patcher in self.patchers.over(self.context.batches(stage)))

    def revisit(self) -> Iterable[Rows]:
        if not self.pairs:
            return []
        with torch.inference_mode(False), torch.no_grad():
            self._prepare()
            frames = []
            values: list[pd.DataFrame] = []
            rounding = []
            for experiment in self._experiments("", self.setup):
                if self.options.exact and not values:
                    rounding.append(experiment.rounding())
                values.append(self._values(experiment))
                cells = pd.concat(self._estimate(experiment), ignore_index=True)
                if self.options.is_complete:
                    self._patch(experiment, cells, cells)
                frames.append(cells)
            values, frames, rounding = map(processes.gathered, (values, frames, rounding))
            if rounding:
                self.context.provenance["rounding"] = max(rounding)
            gaps = pd.concat(values).sort_values(["unit", "direction"], ignore_index=True)
            cells = pd.concat(frames).sort_values("unit", kind="stable", ignore_index=True)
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
        frames, numbers = [], [pair.number for pair in experiment.patcher.pairs]
        for direction, found in experiment.values.items():
            value = {name: _array(values) for name, values in found.items()}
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
                columns["tokens"] = _array(experiment.scores[direction].counts)
                columns["total"] = columns["tokens"] * value["clean"]
            frames.append(pd.DataFrame({"unit": numbers, "direction": direction, **value, **columns}))
        return pd.concat(frames)

    def _estimate(self, experiment: Experiment) -> Iterator[pd.DataFrame]:
        """Every cell of the prompts. Those before the patcher's columns are the same in both runs."""
        patcher, setup = experiment.patcher, self.setup
        numbers, lengths = np.array([(pair.number, len(pair.tokens)) for pair in patcher.pairs]).T
        estimates = {direction: experiment.estimates(direction) for direction in setup.directions}
        for site, direction in product(setup.sites, setup.directions):
            differs, placed = _array(experiment.differs(site)), setup.has_positions(site)
            pair, layer, position, part = np.indices(
                (*differs.shape[:2], lengths.max() if placed else 1, differs.shape[3])
            ).reshape(4, -1)
            pair, layer, position, part = (axis[position < lengths[pair]] for axis in (pair, layer, position, part))
            column = position + patcher.end - lengths[pair] if placed else position
            index = (pair, layer, column.clip(min=0), part)
            changed = differs[index] & (column >= 0)
            stranded = (layer == self.model.n_layers - 1) & (column < patcher.width - patcher.layout.reads)
            if setup.on_text:  # A document's last token predicts nothing.
                changed &= (column < patcher.end - 1) | (not placed)
            live = changed & ~(stranded & (placed and site not in _READ_BY_LAST_BLOCK))
            needed = live if patcher.causal else changed
            columns = {
                "unit": numbers[pair],
                "site": site,
                "direction": direction,
                "layer": layer,
                "position": pd.arrays.IntegerArray(position, np.full(len(pair), not placed)),
                "head": pd.arrays.IntegerArray(part, np.full(len(pair), site not in HEAD_SITES)),
                "live": live,
                "needed": needed,
                "weight": (needed & self.options.is_complete).astype(float),
                "how": np.where(needed, "patched" if self.options.is_complete else "estimated", "no effect"),
            }
            known = np.where(needed | (not self.options.exact), np.nan, 0.0)
            columns |= dict.fromkeys(["exact", *self.options.cause_names], known)
            for name, by_site in estimates[direction].items():
                columns[name] = np.where(needed, _array(by_site[site])[index], 0.0)
            yield pd.DataFrame(columns)

    def _patch(self, experiment: Experiment, cells: pd.DataFrame, own: pd.DataFrame) -> None:
        """Write into `cells` the exact effects of the rows of `own` that have a weight."""
        patcher, device = experiment.patcher, self.model.device
        lengths = torch.tensor([len(pair.tokens) for pair in patcher.pairs], device=device)
        order = {pair.number: index for index, pair in enumerate(patcher.pairs)}
        for (site, direction), rows in own[own["weight"] > 0].groupby(["site", "direction"]):
            pair, layer, position, part = (
                torch.tensor(column.to_numpy(int), device=device)
                for column in (
                    rows["unit"].map(order),
                    rows["layer"],
                    rows["position"].fillna(-1),
                    rows["head"].fillna(0),
                )
            )
            parts = self._no_parts(site, len(rows))
            parts[torch.arange(len(rows)), layer, part] = True
            column = torch.where(position < 0, -1, position + patcher.end - lengths[pair])
            for name, linear in {"exact": [], **{cause: [cause] for cause in self.options.cause_names}}.items():
                effects = experiment.exact(direction, Patches(site, pair, column, parts), linear)
                cells.loc[rows.index, name] = _array(effects)

    def _no_parts(self, site: str, rows: int) -> Tensor:
        shape = (rows, self.model.n_layers, parts_of(site, self.model.architecture))
        return torch.zeros(shape, dtype=torch.bool, device=self.model.device)

    def _verify(self, cells: pd.DataFrame) -> None:
        effects = []
        for experiment in self._experiments("verifying", replace(self.setup, estimators=())):
            own = cells[cells["unit"].isin([pair.number for pair in experiment.patcher.pairs])]
            self._patch(experiment, cells, own)
            effects.append(cells.loc[own.index, ["exact", *self.options.cause_names]])
        joined = pd.concat(processes.gathered(effects))
        cells.loc[joined.index, joined.columns] = joined

    def _together(self, cells: pd.DataFrame) -> pd.DataFrame:
        """For each pair and k, the effect of patching the first k heads at once, beside the sum of their own."""
        series = dict(iter(cells[cells["head"].notna()].groupby(["site", "direction"], sort=False)))
        named = choices.heads(cells[cells["head"].notna()], self.options, self.context)
        heads = {key: named[" ".join(key)] for key in series}
        joint: dict[tuple[str, str], dict[int, np.ndarray]] = {key: {} for key in series}
        setup = replace(self.setup, sites=self.options.head_sites, estimators=(), linearised=False)
        for experiment in self._experiments("heads together", setup):
            pairs = experiment.patcher.pairs
            for (site, direction), chosen in heads.items():
                parts = self._no_parts(site, len(chosen))
                for k, (layer, head) in enumerate(chosen):
                    parts[k:, layer, head] = True
                pair = torch.arange(len(pairs), device=parts.device).repeat_interleave(len(chosen))
                patches = Patches(site, pair, torch.full_like(pair, -1), parts.repeat(len(pairs), 1, 1))
                effects = _array(experiment.exact(direction, patches)).reshape(len(pairs), -1)
                joint[site, direction] |= {pair.number: row for pair, row in zip(pairs, effects, strict=True)}
        joint = {key: dict(processes.gathered(list(effects.items()))) for key, effects in joint.items()}
        frames = [statistics.recovery(rows, heads[key], joint[key], self.options) for key, rows in series.items()]
        return pd.concat(frames, ignore_index=True)

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return tables.of(sample.restrict(self.cells), sample, self.options, self.alignment, self.context)
