"""Your own measurement, as an analysis: a function of one document becomes a result with intervals and figures."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Unpack

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import Batch
from interp.data.texts import Texts
from interp.errors import NormscopeError
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Metric, Presentation, View
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Rows, Settings, answer, documented

Measure = Callable[[Any, Int[Tensor, "1 position"]], Mapping[str, Any]]

_AXES = ["layer", "head"]
#: The names of a result's own tables, columns and views.
_TAKEN = ("unit", "checkpoint", "inputs", "summary", "differences", "agreement", "component_differences", "series")


@documented
def custom(models: Models, measure: Measure, texts: Texts | None = None, **options: Unpack[Options]) -> Result:
    """The mean over documents of whatever `measure` returns, with intervals, paired differences and figures.

    Args:
        measure: A function (model, tokens [1, position]) -> {name: value}, called once for each document with the
            TransformerLens bridge. A value is a number, or has the shape [layer] or [layer, head]. Gradients are
            off unless it turns them on. Every document counts equally, whatever its length.

    Each name is a metric (its mean over layers and heads), a table and a view. Results compare only if their
    functions have the same source; what a function reads from outside itself is not recorded.
    """
    if not callable(measure):
        raise NormscopeError(f"The second argument is a function of (model, tokens), not {measure!r:.60}.")
    settings = Settings.of(options)
    return answer(Custom(measure), models, settings.text(texts), settings)


@dataclass(frozen=True)
class Custom(Question):
    measure: Measure
    ranks: dict[str, int] = field(default_factory=dict)  # Each name's number of axes, from the first document.

    @property
    def title(self) -> str:
        return getattr(self.measure, "__name__", type(self.measure).__name__)

    @property
    def options(self) -> dict[str, Any]:
        try:
            source = inspect.getsource(self.measure)
        except (OSError, TypeError):  # It has no source, so it equals only itself.
            source = repr(self.measure)
        return {"measure": f"{self.title}, hash {hashlib.sha256(source.encode()).hexdigest()[:12]}"}

    @property
    def presentation(self) -> Presentation:
        def view(name: str, rank: int) -> View:
            if rank == 2:
                return View(name, "heatmap", name, f"{name}, by head", "head", "layer", {name: name}, name)
            if rank == 1:
                return View(name, "line", name, f"{name}, by layer", "layer", name, {name: name})
            return View(name, "scatter", name, f"{name}, by document", "unit", name, {name: name, "unit": "Document"})

        return Presentation(
            "custom",
            self.title,
            (inspect.getdoc(self.measure) or "Your own measurement.").split("\n")[0],
            "Each figure is a mean over documents.",
            metrics=[Metric(name, name, name, name) for name in self.ranks],
            views=[view(name, rank) for name, rank in sorted(self.ranks.items(), key=lambda entry: not entry[1])],
            headline=list(self.ranks),
            components=[Metric(name, name, name, name, by=_AXES[:rank]) for name, rank in self.ranks.items() if rank],
        )

    def probe(self, context: Context) -> Probe:
        return _Measured(self, context)


def _value(name: Any, value: Any) -> Float[Tensor, "..."]:
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()) or name in (*_TAKEN, *_AXES):
        raise NormscopeError(f"A value cannot be named {name!r}. Use a name like a variable's, other than {_TAKEN}.")
    try:
        tensor = torch.as_tensor(value).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):
        raise NormscopeError(f"{name} is a {type(value).__name__}. Return a number or one tensor.") from None
    if tensor.ndim > len(_AXES) or not tensor.numel():
        raise NormscopeError(
            f"{name} has the shape {[*tensor.shape]}. Reduce it to a number, [layer] or [layer, head]."
        )
    return tensor


class _Measured(Probe):
    def __init__(self, question: Custom, context: Context) -> None:
        self.question, self.context = question, context

    def _rows(self, batch: Batch) -> Rows:
        model, ranks = self.context.model, self.question.ranks
        returned = self.question.measure(model.bridge, batch.tokens)
        if not isinstance(returned, Mapping) or not returned:
            raise NormscopeError(f'{self.question.title} must return a dict, such as {{"loss": loss}}.')
        values = {name: _value(name, value) for name, value in returned.items()}
        found = {name: value.ndim for name, value in values.items()}
        if ranks and found != ranks:
            raise NormscopeError(f"The names or their numbers of axes changed between calls: {ranks}, then {found}.")
        ranks.update(found)
        sizes = [model.n_layers, model.n_heads]
        for name, value in values.items():
            if [*value.shape] != sizes[: value.ndim]:  # A vector by position would pass for one by layer.
                raise NormscopeError(f"{name} has the shape {[*value.shape]}, and [layer, head] is {sizes}.")
        return {
            name: batch.frame(dict(zip(_AXES, map(range, value.shape), strict=False)), {name: value[None]})
            for name, value in values.items()
        }

    def revisit(self) -> Iterator[Rows]:
        for batch in self.context.batches():
            for unit in batch.units:
                yield self._rows(Batch.of([unit], self.context.model.device))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return {
            name: sample.table(name, _AXES[:rank], **{name: name}) if rank else sample[name]
            for name, rank in self.question.ranks.items()
        }
