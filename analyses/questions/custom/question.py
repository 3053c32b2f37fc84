"""How `custom` is measured and presented."""

import hashlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.neurons import VectorMeans, ranked_view, with_ranks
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

_BY_HEAD, _BY_NEURON = ["layer", "head"], ["layer", "neuron"]
#: The names of a result's own tables, columns and views.
_TAKEN = ("unit", "checkpoint", "inputs", "summary", "differences", "agreement", "component_differences", "series")
#: The columns that the table of a long vector has beside it.
_BESIDE_VECTORS = ("index", "neuron", "rank", "name")


class CustomOptions(Options):
    measure: Measure


class Custom(Question):
    options: CustomOptions

    def __init__(self, options: CustomOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        if not callable(options.measure):
            raise NormscopeError(f"The second argument is a function of (model, tokens), not {options.measure!r:.60}.")
        self.measure: Measure = options.measure
        self.axes: dict[str, list[str]] = {}  # Of each name, from the first document.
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
        def view(name: str, axes: list[str]) -> View:
            labels = {name: name, "unit": self.noun.capitalize()}
            if axes == _BY_HEAD:
                return Heatmap(name=name, title=f"{name}, by head", x="head", y="layer", labels=labels, value=name)
            if axes == ["layer"]:
                return Lines(name=name, title=f"{name}, by layer", x="layer", y=name, labels=labels)
            if axes == _BY_NEURON:
                return ranked_view(name, name, name=name, table=f"{name}_largest", title=f"{name}: the largest neurons")
            x, by = ("index", "index") if axes else ("unit", self.noun)
            return Scatter(name=name, title=f"{name}, by {by}", x=x, y=name, labels=labels)

        return Presentation(
            name="custom",
            title=self.title,
            measures=(inspect.getdoc(self.measure) or "Your own measurement.").split("\n")[0],
            reading=f"Each figure is a mean over {self.noun}s.",
            metrics=[Metric(name, name, stats=name, top=name) for name in self.axes],
            views=[view(name, axes) for name, axes in sorted(self.axes.items(), key=lambda entry: not entry[1])],
            headline=list(self.axes),
            components=[
                Metric(name, name, stats=name, top=name, by=axes)
                for name, axes in self.axes.items()
                if axes and not _is_long(axes)
            ],
        )

    def check(self, architecture: Architecture) -> None:
        if self.options.pairs is not None:
            architecture.require_next_token("A task with answers")

    def probe(self, context: Context) -> Probe:
        return _Measured(self, context)


def _value(name: Any, value: Any) -> Float[Tensor, "..."]:
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()) or name in (*_TAKEN, *_BY_HEAD):
        raise NormscopeError(f"A value cannot be named {name!r}. Use a name like a variable's, other than {_TAKEN}.")
    try:
        return torch.as_tensor(value).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):
        raise NormscopeError(f"{name} is a {type(value).__name__}. Return a number or one tensor.") from None


def _axes(name: str, shape: list[int], architecture: Architecture) -> list[str]:
    layers, heads, neurons = architecture.n_layers, architecture.n_heads, architecture.d_mlp
    known = [([], []), ([layers], ["layer"]), ([layers, heads], _BY_HEAD), ([layers, neurons], _BY_NEURON)]
    if found := [axes for sizes, axes in known if sizes == shape]:
        return found[0]
    if len(shape) > 1 or not shape[0]:
        raise NormscopeError(
            f"{name} has the shape {shape}. Reduce it to a number, a vector, [layer, head], which is "
            f"{[layers, heads]}, or [layer, neuron], which is {[layers, neurons]}."
        )
    return ["index"]


def _is_long(axes: list[str]) -> bool:
    """Whether a value can have too many entries to keep a row for each input and entry."""
    return axes in (["index"], _BY_NEURON)


class _Measured(Probe):
    def __init__(self, question: Custom, context: Context) -> None:
        self.question, self.context = question, context
        self.shapes: dict[str, list[int]] = {}
        self.means = defaultdict[str, VectorMeans](lambda: VectorMeans(context, question.options.by))

    def _values(self, batch: Batch) -> dict[str, Tensor]:
        question, model = self.question, self.context.model
        with WidenedProducts() if model.stored_dtype != model.dtype else nullcontext():
            returned = question.measure(model.bridge, batch.tokens, **question.arguments.of(batch))
        if not isinstance(returned, Mapping) or not returned:
            raise NormscopeError(f'{question.title} must return a dict, such as {{"loss": loss}}.')
        values = {name: _value(name, value) for name, value in returned.items()}
        shapes = {name: [*value.shape] for name, value in values.items()}
        if self.shapes and shapes != self.shapes:
            raise NormscopeError(
                f"The names or their shapes changed between calls: {self.shapes}, then {shapes}. A value cannot have "
                "an entry for each position, since inputs differ in length."
            )
        axes = {name: _axes(name, shape, model.architecture) for name, shape in shapes.items()}
        if question.axes and axes != question.axes:
            raise NormscopeError(f"The names or their axes changed between checkpoints: {question.axes}, then {axes}.")
        if taken := [name for name in _BESIDE_VECTORS if _is_long(axes.get(name, []))]:
            raise NormscopeError(f"A vector cannot be named {taken[0]!r}, which is a column of its table.")
        self.shapes, question.axes = shapes, axes
        return values

    def _rows(self, batch: Batch) -> Rows:
        rows = {}
        for name, value in self._values(batch).items():
            axes = self.question.axes[name]
            if _is_long(axes):
                self.means[name].add(batch.units[0].number, value.flatten().numpy())
                value, axes = value.mean(), []
            rows[name] = batch.frame(dict(zip(axes, map(range, value.shape), strict=True)), {name: value[None]})
        return rows

    def revisit(self) -> Iterator[Rows]:
        for batch in self.context.batches():
            for unit in batch.units:
                yield self._rows(Batch.of([unit], self.context.model.device))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        tables = {}
        for name, axes in self.question.axes.items():
            if not _is_long(axes):
                tables[name] = sample.table(name, axes, **{name: name}) if axes else sample[name]
                continue
            entries = pd.MultiIndex.from_product([*map(range, self.shapes[name])], names=axes).to_frame(index=False)
            tables[name] = entries.assign(**self.means[name].columns(name, sample))
            if axes == _BY_NEURON:
                largest = with_ranks(tables[name], name, self.context).dropna(subset="rank")
                tables[f"{name}_largest"] = largest.reset_index(drop=True)
        return tables
