"""The passes over the pairs: estimate every cell, patch some or all, then patch heads together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses.questions.patching import statistics, tables
from analyses.questions.patching.alignment import Alignment
from analyses.questions.patching.options import PatchingOptions
from interp import processes
from interp.data.pairs import Pair
from interp.errors import NormscopeError
from interp.patching.estimators import DIRECTIONS, Experiment, PatchingSetup, groups
from interp.patching.hooked_passes import HookedPatcher, user_hooks
from interp.patching.partial_passes import PartialPassPatcher
from interp.patching.patcher import HEAD_SITES, Patcher, Patches, parts_of
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Probe, Rows
from interp.runner.provenance import some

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
        self.pairs = {unit.number: unit for unit in context.units if isinstance(unit, Pair)}
        self.alignment = Alignment(list(self.pairs.values()), self.model.encoder)
        self.unembed = self.model.unembed

    def _patcher(self) -> type[Patcher]:
        shortest = [min(self.pairs.values(), key=lambda pair: len(pair.tokens))]
        if hooks := user_hooks(self.model):
            HookedPatcher(self.model, shortest).check()
            reason = f"has your hooks on {some(hooks)}"
        elif self.model.blocks_match:
            return PartialPassPatcher
        else:
            reason = f"does not compute what a plain {self.model.architecture.name} with its weights would"
        inner = [name for name in self.setup.estimators if name in ("relp", "atp_star")]
        if inner := inner + ["causes=True"] * self.setup.linearised:
            raise NormscopeError(
                f"{self.context.label} {reason}. {inner[0]} rewrites the steps inside each block, and would ignore "
                "that. Use the unchanged model, or only the estimators gradient and integrated."
            )
        self.context.notes.append(f"The model {reason}, so each patch was run on the whole prompt, which is slower.")
        return HookedPatcher

    def _experiments(self, stage: str, setup: PatchingSetup) -> Iterator[Experiment]:
        for batch in self.context.batches(stage):
            for pairs in groups(batch.units, self.kind is HookedPatcher, 256 if batch.tokens.is_cpu else 2048):
                yield Experiment(self.kind(self.model, pairs), setup, self.unembed)

    def revisit(self) -> Iterable[Rows]:
        with torch.inference_mode(False), torch.no_grad():
            self.kind, frames = self._patcher(), []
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
            self.cells = cells = cells.merge(gaps[["unit", "direction", "span", "usable"]], how="left")
            if self.options.screen:
                self._screen(cells, self.options.screen)
                self._verify(cells)
            stats = {"pairs": gaps, **statistics.of(cells, self.options)}
            if self.options.together:
                stats["recovery"] = self._together(cells)
        self._note(gaps)
        return [stats] if processes.is_main() else []  # Every process has them all.

    def _values(self, experiment: Experiment) -> pd.DataFrame:
        """`span` is the source run's metric minus the base run's, by which effects are normalised."""
        frames, numbers = [], [pair.number for pair in experiment.patcher.pairs]
        for direction, found in experiment.values.items():
            value = {name: _array(values) for name, values in found.items()}
            span = np.subtract(*(value[name] for name in DIRECTIONS[direction]))
            # Logits are rounded whatever the size of their difference. The user's metric may be on any scale.
            size = np.abs([*value.values()]).max(0, initial=0 if callable(self.setup.metric) else 1)
            zero = np.abs(span) <= min(1e3 * torch.finfo(self.model.dtype).eps, 1e-2) * size
            columns = {"gap": value["clean"] - value["corrupt"], "span": span, "usable": ~(zero & np.isfinite(span))}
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
            column = position + patcher.width - lengths[pair] if placed else position
            index = (pair, layer, column.clip(min=0), part)
            changed = differs[index] & (column >= 0)
            stranded = (layer == self.model.n_layers - 1) & (column < patcher.width - 1)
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
            column = torch.where(position < 0, -1, position + patcher.width - lengths[pair])
            for name, linear in {"exact": [], **{cause: [cause] for cause in self.options.cause_names}}.items():
                effects = experiment.exact(direction, Patches(site, pair, column, parts), linear)
                cells.loc[rows.index, name] = _array(effects)

    def _no_parts(self, site: str, rows: int) -> Tensor:
        shape = (rows, self.model.n_layers, parts_of(site, self.model.architecture))
        return torch.zeros(shape, dtype=torch.bool, device=self.model.device)

    def _screen(self, cells: pd.DataFrame, top: int) -> None:
        """The same top cells for all the pairs that are aligned, and a sample of the rest for each pair."""
        live, series = cells[cells["needed"]].fillna({"group": 0}), ["site", "direction", "group"]
        keys = [*series, "layer", "position", "head"]
        size = live[self.setup.estimators[0]].abs().fillna(np.inf).groupby([live[key] for key in keys], dropna=False)
        ranks = size.sum().groupby(series).rank(method="first", ascending=False).to_numpy()
        best = ranks[size.ngroup().to_numpy()] <= top
        cells.loc[live.index[best], ["weight", "how"]] = [1.0, "verified"]
        weights: dict[int, float] = {}
        for (unit, *names), rows in live[~best].groupby(["unit", "site", "direction"]):
            entropy = [self.context.seed, *" ".join([self.pairs[unit].digest, *names]).encode()]
            drawn = np.random.default_rng(entropy).permutation(rows.index)[: self.options.audit]
            weights |= dict.fromkeys(drawn, len(rows) / len(drawn))
        cells.loc[list(weights), "weight"], cells.loc[list(weights), "how"] = list(weights.values()), "audited"

    def _verify(self, cells: pd.DataFrame) -> None:
        effects = []
        for experiment in self._experiments("verifying", replace(self.setup, estimators=())):
            own = cells[cells["unit"].isin([pair.number for pair in experiment.patcher.pairs])]
            self._patch(experiment, cells, own)
            effects.append(cells.loc[own.index, ["exact", *self.options.cause_names]])
        joined = pd.concat(processes.gathered(effects))
        cells.loc[joined.index, joined.columns] = joined

    def _ranked(self, cells: pd.DataFrame) -> Sequence[tuple[int, int]]:
        """The user's heads, or those that move the metric furthest towards the source run's."""
        if not isinstance(self.options.together, int):
            return self.options.together or ()
        effect = cells["exact" if self.options.is_complete else self.setup.estimators[0]] * np.sign(cells["span"])
        totals = effect.groupby([cells["layer"], cells["head"]]).sum().sort_values(ascending=False, kind="stable")
        return list(totals.index[: self.options.together])

    def _together(self, cells: pd.DataFrame) -> pd.DataFrame:
        """For each pair and k, the effect of patching the first k heads at once, beside the sum of their own."""
        series = dict(iter(cells[cells["head"].notna()].groupby(["site", "direction"], sort=False)))
        heads = {key: self._ranked(rows) for key, rows in series.items()}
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

    def _note(self, gaps: pd.DataFrame) -> None:
        notes, zero = self.context.notes, gaps["unit"][~gaps["usable"]].unique().tolist()
        self.context.provenance["zero_gap_pairs"] = len(zero)
        if zero:
            notes.append(
                f"The clean and corrupt runs score the same in {len(zero)} of {len(self.pairs)} pairs ({some(zero)}). "
                "Their raw effects are kept, and they are left out of normalised means."
            )
        size = gaps["gap"].abs()
        if small := gaps["unit"][gaps["usable"] & (size < size.mean() / 20)].unique().tolist():
            notes.append(
                f"The gap is under a twentieth of the mean in {len(small)} of {len(self.pairs)} pairs ({some(small)}). "
                "Dividing by it can swamp a normalised mean, so look at the raw effects too."
            )
        typical = self.cells["exact"][self.cells["weight"] > 0].abs().mean()
        if (rounding := self.context.provenance.get("rounding", 0)) > typical / 100:
            notes.append(
                f"Patching a run with its own activations moves the metric by up to {rounding:.1g}, and the mean size "
                f"of an exact effect is {typical:.1g}. Rounding counts as error here, so try dtype='float64'."
            )
        if self.options.screen:
            notes.append(
                f"Only the top {self.options.screen} cells of each site were patched in every pair. Errors over all "
                f"cells are estimated from those and from {self.options.audit} others in each pair, drawn at random."
            )
        if any(map(self.setup.has_positions, self.setup.sites)):
            notes += self.alignment.notes

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return tables.of(self.cells, sample, self.options, self.alignment)
