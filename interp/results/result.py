"""What every analysis returns."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.errors import NormscopeError, check_choice
from interp.files import staged
from interp.results import storage
from interp.results.comparison import Comparison, Measurements, compare_checkpoints, identity
from interp.results.figures import series
from interp.results.figures.sizes import size_of
from interp.results.intervals import filtered
from interp.results.presentation import Presentation, View
from interp.results.text import prose, tables

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Result:
    """The answer to one question, for one or more checkpoints. The first checkpoint is the baseline.

    Attributes:
        analysis: The name of the analysis.
        summary: checkpoint, metric, value, low, high and n. The interval is a 95% bootstrap over the n inputs.
        differences: The same columns and `baseline`, for each checkpoint minus the baseline, paired by input.
        tables: Tidy tables, each with a `checkpoint` column. A column `c` has its interval in `c_low` and `c_high`.
        options: The options that the analysis ran with.
        provenance: For each checkpoint, its weights, tokens, device and package versions.
        notes: What a reader must know before quoting a number.
    """

    def __init__(
        self,
        presentation: Presentation,
        options: Mapping[str, Any],
        parts: Mapping[str, Measurements],
        derived: Comparison | None = None,
    ) -> None:
        self._presentation, self._parts = presentation, dict(parts)
        self._derived = derived or compare_checkpoints(presentation, parts, options["seed"])
        self.analysis = presentation.name
        self.options = dict(options)
        self.summary, self.differences = self._derived.summary, self._derived.differences
        own = {label: part.tables | {"inputs": part.units} for label, part in parts.items()}
        self.tables = storage.stack(own) | self._derived.tables
        self.provenance = {label: part.provenance for label, part in parts.items()}
        self.notes = prose.checkpoint_notes(self.provenance) + self._derived.notes

    @property
    def _views(self) -> dict[str, View]:
        views = [*self._presentation.views, *self._derived.views]
        present = [view for view in views if view.table in self.tables]
        return {view.name: view for view in present if len(filtered(self.tables[view.table], view.where))}

    @property
    def views(self) -> list[str]:
        """The names that `plot` takes. The first is the main figure."""
        return [*self._views, *[series.NAME] * series.is_series(list(self.provenance))]

    def plot(self, view: str | None = None, *, size: str | float = "screen", layer: int | None = None) -> "Figure":
        """Draw the main figure, or another of `views`, as a plotly Figure.

        Args:
            view: One of `views`; or "series:loss", for any metric of the summary across the checkpoints.
            size: "screen", "column", "two-columns", "slide", or a paper's width in inches.
            layer: For a figure that has a menu of layers, the one to show.
        """
        from interp.results.figures.charts import draw

        views = self._views
        view = next(iter(views), series.NAME) if view is None else view
        if view not in views and str(view).partition(":")[0] == series.NAME:
            chosen, table = series.view(view, self._presentation, self.summary, list(self.provenance))
        else:
            check_choice("view", view, [*views, series.NAME])
            chosen, table = views[view], self.tables[views[view].table]
        if layer is not None:
            if chosen.picker != "layer":
                raise NormscopeError(f"The view {view!r} has no menu of layers, so leave out layer.")
            check_choice("layer", layer, table["layer"].unique().tolist())
            table = table[table["layer"] == layer]
        return draw(chosen, table, self.provenance, size_of(size))

    def export(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        size: str | float = "screen",
        layer: int | None = None,
    ) -> Path:
        """Write a figure to `.pdf`, `.svg`, `.png` or `.html`, or a table to `.tex`, `.md` or `.csv`.

        `name` picks the view or the table. The defaults are the main figure and the summary. `size` and `layer` are
        as in `plot`, and the file has that true size.
        """
        path = Path(path).expanduser()
        kind = path.suffix.lower()
        check_choice("file type", kind, (".pdf", ".svg", ".png", ".html", *tables.KINDS))
        if kind in tables.KINDS:
            if size != "screen" or layer is not None:
                raise NormscopeError(f"size and layer are for figures, and a {kind} file holds a table.")
            content = tables.render(self, name or "summary", kind)
            with staged(path) as scratch:
                scratch.write_bytes(content)
        else:
            from interp.results.figures.export import write_figures

            write_figures({path: self.plot(name, size=size, layer=layer)}, size)
        return path

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write Parquet tables and `result.json`, for `interp.load_result`. Replaces a result saved there before."""
        return storage.write(Path(folder).expanduser(), self._presentation, self.options, self._parts, self._derived)

    def __repr__(self) -> str:
        return prose.as_text([self])

    def _repr_html_(self) -> str:
        from interp.results.page import fragment

        return fragment(self)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        if self.views:
            display(self.plot())


def load_result(folder: str | os.PathLike[str]) -> Result:
    """Open a result that `Result.save` or the command wrote. It needs no model."""
    return Result(*storage.read(Path(folder).expanduser()))


def unique_label(label: str, taken: Iterable[str]) -> str:
    taken, candidate, count = set(taken), label, 1
    while candidate in taken:
        count += 1
        candidate = f"{label} ({count})"
    return candidate


def compare(*results: Result) -> Result:
    """Join results of one analysis that were made apart. The first checkpoint of the first is the baseline.

    Checkpoints are paired on the inputs whose tokens are identical. Conflicting options are refused.
    """
    if not results or not all(isinstance(result, Result) for result in results):
        raise NormscopeError("compare takes results, as in compare(a, b). Open saved ones with interp.load_result.")
    first = results[0]
    parts: dict[str, Measurements] = {}
    for result in results:
        if result.analysis != first.analysis:
            raise NormscopeError(f"Cannot compare a result of {first.analysis} with one of {result.analysis}.")
        # max_docs only chooses the inputs, and those are matched by their tokens.
        for key in sorted({*first.options, *result.options} - {"max_docs"}):
            if (ours := first.options.get(key)) != (theirs := result.options.get(key)):
                raise NormscopeError(f"The results conflict: one has {key}={ours!r} and another {key}={theirs!r}.")
        for label, part in result._parts.items():
            if label not in parts or not _same_run(parts[label], part):
                parts[unique_label(label, parts)] = part
            elif parts[label].stats.keys() < part.stats.keys():
                parts[label] = part
    return Result(first._presentation, first.options, parts)


def _same_run(a: Measurements, b: Measurements) -> bool:
    """Whether keeping the fuller of the two loses nothing."""
    origins = [part.provenance["measured_from"]["identity"] for part in (a, b) if "measured_from" in part.provenance]
    return (
        identity(a.provenance) == identity(b.provenance)
        and all(a.provenance.get(key) == b.provenance.get(key) for key in ("token_hash", "pairs_with"))
        and origins[:1] == origins[-1:]
    )
