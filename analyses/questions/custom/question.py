"""How `custom` is measured and presented."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.questions.custom.arguments import Arguments
from interp.data.batches import Batch, Source
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.models.lens.float32 import WidenedProducts
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Metric, Presentation
from interp.results.views import Heatmap, Lines, Scatter, View
from interp.runner import Context, Options, Probe, Question, Rows

Measure = Callable[..., Mapping[str, Any]]

_AXES = ["layer", "head"]
#: The names of a result's own tables, columns and views.
_TAKEN = ("unit", "checkpoint", "inputs", "summary", "differences", "agreement", "component_differences", "series")


class CustomOptions(Options):
    measure: Measure


class Custom(Question):
    options: CustomOptions

    def __init__(self, options: CustomOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        if not callable(options.measure):
            raise NormscopeError(f"The second argument is a function of (model, tokens), not {options.measure!r:.60}.")
        self.measure: Measure = options.measure
        self.ranks: dict[str, int] = {}  # Each name's number of axes, from the first document.
        self.noun = "document" if options.pairs is None else "pair"
        self.arguments = Arguments(self.measure, self.title, on_pairs=options.pairs is not None)

    def source(self) -> Source:
        if self.options.pairs is None:
            return self.options.corpus()
        return self.options.prompts(self.options.pairs).needing(self.title, **self.arguments.needs)

    @property
    def title(self) -> str:
        return getattr(self.measure, "__name__", type(self.measure).__name__)

    @property
    def saved_options(self) -> dict[str, Any]:
        try:
            source = inspect.getsource(self.measure)
        except (OSError, TypeError):  # It has no source, so it equals only itself.
            source = repr(self.measure)
        digest = hashlib.sha256(source.encode()).hexdigest()[:12]
        return super().saved_options | {"measure": f"{self.title}, hash {digest}"}

    @property
    def presentation(self) -> Presentation:
        def view(name: str, rank: int) -> View:
            if rank == 2:
                return Heatmap(
                    name=name, title=f"{name}, by head", x="head", y="layer", labels={name: name}, value=name
                )
            if rank == 1:
                return Lines(name=name, title=f"{name}, by layer", x="layer", y=name, labels={name: name})
            labels = {name: name, "unit": self.noun.capitalize()}
            return Scatter(name=name, title=f"{name}, by {self.noun}", x="unit", y=name, labels=labels)

        return Presentation(
            name="custom",
            title=self.title,
            measures=(inspect.getdoc(self.measure) or "Your own measurement.").split("\n")[0],
            reading=f"Each figure is a mean over {self.noun}s.",
            metrics=[Metric(name, name, stats=name, top=name) for name in self.ranks],
            views=[view(name, rank) for name, rank in sorted(self.ranks.items(), key=lambda entry: not entry[1])],
            headline=list(self.ranks),
            components=[
                Metric(name, name, stats=name, top=name, by=_AXES[:rank]) for name, rank in self.ranks.items() if rank
            ],
        )

    def check(self, architecture: Architecture) -> None:
        if self.options.pairs is not None:
            architecture.require_next_token("A task with answers")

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
        with WidenedProducts() if model.stored_dtype != model.dtype else nullcontext():
            returned = self.question.measure(model.bridge, batch.tokens, **self.question.arguments.of(batch))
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
