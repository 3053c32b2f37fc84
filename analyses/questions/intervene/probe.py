"""The sweep over each group of inputs, and its tables."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.intervention import InterventionProbe, array
from analyses.neurons import first_added
from analyses.questions.intervene.options import InterveneOptions
from interp.data.batches import Unit, batches
from interp.data.positions import Places, positions_at
from interp.models.architecture.changed_norms import Key
from interp.patching.edited_runs import Addition, ColumnMask, DirectionSwap, EditedRuns, PlacedEdit, part_swaps
from interp.patching.edits import Add, Edit, MeanDifference
from interp.patching.mean_difference import FittedDifference
from interp.patching.passes import Passes
from interp.patching.sites import SITES
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context, Rows


def _keys(edit: Edit) -> list[Key]:
    return [(SITES[edit.site].name, layer) for layer in edit.layers]


class SweepProbe(InterventionProbe[InterveneOptions]):
    """Draw 0 of an edit's vector is the user's own, and the others are the random directions."""

    def __init__(self, options: InterveneOptions, context: Context) -> None:
        super().__init__(options, context, options.replaced_sites)
        self.replacement.first_edit = {number: self._first_edit(unit) for number, unit in self.units.items()}
        self.fitted = {difference: self._fit(difference) for difference in options.differences}
        if options.on_text and all(edit.at == [-1] for edit in options.edits):
            context.notes.append("A document's last token predicts nothing, so an edit there alone has no effect.")
        if first_added(context) and any(x.kind == "mlp" for edit in options.edits for x in edit.components):
            context.notes.append(
                "† An MLP is replaced with the neurons that the twin's recipe added, whose part is built in. "
                "analyses.ablate gives that part apart."
            )

    def _first_edit(self, unit: Unit) -> int:
        """Before the first token that differs, another prompt's activations are the unit's own."""
        moving = [edit for edit in self.options.edits if isinstance(edit, Add) or not self.replacement.from_prompt]
        return min((positions_at(unit, edit.at)[0] for edit in moving), default=len(unit.tokens))

    def _fit(self, difference: MeanDifference) -> FittedDifference:
        context, fitting = self.context, self.options.fitting_pairs(difference, self.model.encoder)
        keys = sorted({key for edit in self.options.edits if edit.vector is difference for key in _keys(edit)})
        fitted = FittedDifference(
            fitting,
            self.model,
            keys,
            batches(fitting.pairs, self.model.device, context.batch_size, context.token_budget),
        )
        if layers := sorted({layer for site, layer in keys if fitted.cancels((site, layer))}):
            context.notes.append(
                f"In layer {', '.join(map(str, layers))} the mean difference is no longer than its standard error. "
                "Read it where the prompts differ, and put the same class on the clean side of every pair."
            )
        return fitted

    def _vectors(self, edit: Edit, key: Key, passes: Passes) -> Float[Tensor, "draw pair width"]:
        """A random direction is the same in every pair, layer and edit, as one vector would be."""
        if isinstance(edit.vector, MeanDifference):
            own = self.fitted[edit.vector].cross_fitted(key, passes.pairs)
        else:
            own = torch.as_tensor(edit.vector).expand(len(passes.pairs), -1)
        first_use = [_same_vector(edit, other) for other in self.options.edits].index(True)
        random = np.random.default_rng([self.context.seed, first_use]).normal(size=(self.options.random, own.shape[1]))
        directions = torch.nn.functional.normalize(torch.as_tensor(random), dim=-1)[:, None]
        return torch.cat([own[None], directions * own.norm(dim=-1, keepdim=True)]).to(passes.embedded["clean"])

    def _columns(self, at: Places, passes: Passes) -> ColumnMask:
        """Every position includes the tokens of an answer phrase."""
        marks = [np.isin(np.arange(len(pair.tokens)), positions_at(pair, at)) for pair in passes.pairs]
        return passes.by_column(marks, 0, at is None).bool()

    def _placed(self, passes: Passes) -> Iterator[PlacedEdit]:
        for edit in self.options.edits:
            where, kind = self._columns(edit.at, passes), Addition if isinstance(edit, Add) else DirectionSwap
            yield from part_swaps(edit.components, where, self.model.architecture)
            for key in _keys(edit):
                yield kind(SITES[edit.site], key[1], where, self._vectors(edit, key, passes))

    def _sums(self, passes: Passes) -> Rows:
        """Each input's metric in each run, times the number of predictions that it is the mean of."""
        options = self.options
        runs = EditedRuns(passes, options.metric, options.replaced_sites)
        edited = array(runs.edited([*self._placed(passes)], options.strengths, 1 + options.random))
        levels: list[Any] = [[x.number for x in passes.pairs], range(1 + options.random), options.strengths]
        rows = pd.MultiIndex.from_product(levels, names=["unit", "draw", "strength"]).to_frame(index=False)
        tokens, clean = (np.repeat(array(x), edited[0].size) for x in (runs.score.counts, runs.untouched))
        rows = rows.assign(tokens=tokens, clean=clean * tokens, edited=edited.ravel() * tokens)
        rows["effect"] = rows["edited"] - rows["clean"]
        own = rows["draw"] == 0
        return {"strengths": rows[own].drop(columns="draw")} | ({"random": rows[~own]} if options.random else {})

    def revisit(self) -> Iterable[Rows]:
        return (rows for _, rows in self.resumable(self.passes, self._sums))

    def _kept_vectors(self) -> Iterator[pd.DataFrame]:
        """A mean difference is kept as the mean over all its pairs, which is the one to use on other inputs."""
        for number, edit in enumerate(self.options.edits):
            for key in _keys(edit):
                values = edit.vector
                if isinstance(values, MeanDifference):
                    values = self.fitted[values].mean(key).numpy()
                assert values is not None
                columns = {"edit": number, "site": edit.site, "layer": key[1], "channel": range(len(values))}
                yield pd.DataFrame(columns | {"value": values})

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        options, scores = self.options, ranges.of_score(self.options.metric)
        means = {"edited": ratio("edited", "tokens", range=scores), "effect": ratio("effect", "tokens")}
        tables = {"strengths": sample.table("strengths", ["strength"], **means)}
        curves = [tables["strengths"].assign(direction="own")]
        if 0 not in options.strengths:
            start = sample.table("strengths", ["strength"], edited=ratio("clean", "tokens", range=scores))[:1]
            curves.append(start.assign(strength=0.0, effect=0.0, effect_low=0.0, effect_high=0.0, direction="own"))
        if options.random:
            tables["random"] = sample.table("random", ["draw", "strength"], **means)
            curves.append(_spread(tables["random"]).assign(direction="random"))
        tables["curves"] = pd.concat(curves, ignore_index=True)
        sums = sample.restrict(sample["strengths"])
        each = sums[["unit", "strength"]].join(sums[["clean", "edited", "effect"]].div(sums["tokens"], axis=0))
        if options.on_text:
            tables["documents"] = each.assign(tokens=sums["tokens"].astype(int))
        else:
            tables["pairs"] = each.rename(columns={"unit": "pair"})
        if vectors := [*self._kept_vectors()]:
            tables["vectors"] = pd.concat(vectors, ignore_index=True)
        return tables


def _same_vector(a: Edit, b: Edit) -> bool:
    if isinstance(a.vector, np.ndarray) and isinstance(b.vector, np.ndarray):
        return np.array_equal(a.vector, b.vector)
    return a.vector is b.vector


def _spread(random: pd.DataFrame) -> pd.DataFrame:
    """The random directions' mean curve, in a band from the lowest to the highest of them. It starts at strength 0."""
    columns = {}
    for name in ("edited", "effect"):
        curves = random.pivot(index="strength", columns="draw", values=name)
        curves.loc[0.0] = (random["edited"] - random["effect"]).iloc[0] if name == "edited" else 0.0
        for suffix, summary in (("", np.mean), ("_low", np.min), ("_high", np.max)):
            columns[name + suffix] = pd.Series(summary(curves.to_numpy(), axis=1), curves.index)
    return pd.DataFrame(columns).reset_index()
