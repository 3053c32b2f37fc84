"""What every analysis returns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from interp.errors import NormscopeError
from interp.results import storage
from interp.results.comparison import Measurements
from interp.results.contents import ResultContents
from interp.results.crossed import identity, norms_of, plain_label
from interp.results.figures import series
from interp.results.figures.styling import Styling
from interp.results.text import prose
from interp.results.text.html import fragment
from interp.results.text.selection import Selection
from interp.validation import checked

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Result(ResultContents):
    """The answer to one question, for one or more checkpoints. The first checkpoint is the baseline.

    Attributes:
        analysis: The name of the analysis.
        summary: checkpoint, metric, value, low, high and n. The 95% interval is over n independent inputs.
        differences: The same columns and `baseline`, for each checkpoint minus the baseline, paired by input.
        basis: checkpoint, metric, basis and why. A figure is measured, holds by algebra, or is built in by a recipe.
        tables: Tidy tables, each with a `checkpoint` column. A column `c` has its interval in `c_low` and `c_high`.
        options: The options that the analysis ran with.
        provenance: For each checkpoint, its weights, tokens, device and package versions.
        notes: What a reader must know before quoting a number.

    Example:
        >>> result = analyses.confidence("gpt2", max_docs=4)
        >>> list(result.summary.columns)
        ['checkpoint', 'metric', 'value', 'low', 'high', 'n']
    """

    @property
    def views(self) -> list[str]:
        """The names that `plot` takes. The first is the main figure."""
        return [*self._views, *[series.NAME] * series.is_series(list(self.provenance))]

    def plot(
        self,
        view: str | None = None,
        *,
        size: str | float = "screen",
        layer: int | None = None,
        **styling: Unpack[Styling],
    ) -> "Figure":
        """Draw the main figure, or another of `views`.

        Args:
            view: One of `views`; or "series:loss", for any metric of the summary across the checkpoints.
            size: "screen", "column", "two-columns", "slide", or a paper's width in inches.
            layer: For a figure that has a menu of layers, the one to show.
            **styling: `checkpoints` and `quantities` to draw only some, as in quantities=["exact"]. Your own
                `title`, `x_title`, `y_title`, `colour_title` and `footnote`; `x_limits`, `y_limits` and
                `colour_limits`, each (low, high); `names`, such as {"gpt2": "GPT-2"}; `difference=False`, for two maps
                without their difference; `head_labels`, to print each head's behaviour on a map of heads; and `scope`,
                for FF maps' menu of scopes.

        Returns:
            A plotly Figure. `interp.export` writes it at its true size, after any changes of your own.

        Example:
            >>> result = analyses.confidence("gpt2", max_docs=4)
            >>> figure = result.plot("documents", size="column")
        """
        from interp.results.figures.plotting import plot

        return plot(self, view, size, layer, styling)

    def export(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        size: str | float = "screen",
        layer: int | None = None,
        top: int | None = None,
        by: str | None = None,
        columns: Sequence[str] | Mapping[str, str] | None = None,
        wide: bool = False,
        longtable: bool = False,
        **styling: Unpack[Styling],
    ) -> Path:
        """Write a figure to `.pdf`, `.svg`, `.png` or `.html`, or a table to `.tex`, `.md` or `.csv`.

        Args:
            path: The file. Its suffix chooses the format.
            name: The view or the table. By default the main figure, or the summary.
            size: As in `plot`. A figure has that true size. A LaTeX table fits it, and by default fits 6.5 inches.
            layer: As in `plot`.
            top: For a table, keep only this many rows of each checkpoint: those in which `by` is largest in size.
            by: The column that orders the rows. By default, the first that has an interval.
            columns: For a table, the columns to keep, or a dict from each to its header.
            wide: For a table, give each checkpoint a column in place of rows. `top` then counts the rows of the whole.
            longtable: For a LaTeX table, let it break over pages. It then needs the package longtable.
            **styling: As in `plot`. A table takes `names` and `checkpoints`.

        Returns:
            The path.

        Example:
            >>> result = analyses.confidence("gpt2", max_docs=4)
            >>> result.export("loss.tex").name
            'loss.tex'
        """
        from interp.results.exporting import export_result

        return export_result(self, path, name, size, layer, Selection(top, by, columns, wide), longtable, styling)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write Parquet tables and `result.json`, for `interp.load_result`. No other file is touched.

        Args:
            folder: A new or empty folder, or one that holds an earlier result of this analysis, which is replaced.

        Returns:
            The folder.

        Example:
            >>> result = analyses.confidence("gpt2", max_docs=4)
            >>> folder = result.save("out/loss")
        """
        return storage.write(Path(folder).expanduser(), self)

    def __repr__(self) -> str:
        return prose.as_text([self])

    def _repr_html_(self) -> str:
        return fragment(self)

    def _ipython_display_(self) -> None:
        from interp.results.exporting import show_in_notebook

        show_in_notebook(self)


def load_result(folder: str | os.PathLike[str]) -> Result:
    """Open a result that `Result.save` or the command wrote. It needs no model.

    Args:
        folder: The folder that holds `result.json`.

    Returns:
        The result, as it was saved.

    Example:
        >>> folder = analyses.confidence("gpt2", max_docs=4).save("out/loss")
        >>> interp.load_result(folder).analysis
        'confidence'
    """
    return Result(*storage.read(Path(folder).expanduser()))


def unique_label(label: str, taken: Iterable[str]) -> str:
    taken, candidate, count = set(taken), label, 1
    while candidate in taken:
        count += 1
        candidate = f"{label} ({count})"
    return candidate


def _labelled(result: Result, label: str) -> dict[str, Measurements]:
    """A result's checkpoints under the user's label: in place of the only one's, or in front of each of several."""
    plain = {old: plain_label(old, entry) for old, entry in result.provenance.items()}
    is_alone = len(set(plain.values())) == 1
    names = {old: label + old.removeprefix(stem) if is_alone else f"{label}: {old}" for old, stem in plain.items()}
    parts = {}
    for old, part in result._parts.items():
        if origin := part.provenance.get("measured_from"):
            origin = origin | {"label": names.get(origin["label"], origin["label"])}
            part = replace(part, provenance=part.provenance | {"measured_from": origin})
        parts[names[old]] = part
    return parts


def compare(*results: Result, labels: Sequence[str] | None = None) -> Result:
    """Join results of one analysis that were made apart. The first checkpoint of the first is the baseline.

    Checkpoints are paired on the inputs whose tokens are identical. Conflicting options are refused.

    Args:
        *results: Results of one analysis.
        labels: A label for each result, such as ["before", "after"]. It replaces the label of a result's only
            checkpoint, and stands in front of the labels of several.

    Returns:
        One result, as a joint call would have given it.

    Example:
        >>> apart = [analyses.direct_effect(name, max_docs=4) for name in ("gpt2", "gpt2:ln-free")]
        >>> list(interp.compare(*apart).provenance)
        ['gpt2', 'gpt2:ln-free']
    """
    if not results or not all(isinstance(result, Result) for result in results):
        raise NormscopeError("compare takes results, as in compare(a, b). Open saved ones with interp.load_result.")
    if labels is not None and not len(set(checked("labels", list[str], labels))) == len(labels) == len(results):
        raise NormscopeError(f"labels must have a different label for each of the {len(results)} results: {labels}.")
    first, defaults = results[0], {key: value for result in results for key, value in result._defaults.items()}
    parts: dict[str, Measurements] = {}
    for index, result in enumerate(results):
        if result.analysis != first.analysis:
            raise NormscopeError(f"Cannot compare a result of {first.analysis} with one of {result.analysis}.")
        # max_docs only chooses the inputs, which are matched by their tokens. Changed norms count as a checkpoint.
        for key in sorted({*first.options, *result.options} - {"max_docs", "norms"}):
            if (ours := (defaults | first.options).get(key)) != (theirs := (defaults | result.options).get(key)):
                raise NormscopeError(f"The results conflict: one has {key}={ours!r} and another {key}={theirs!r}.")
        for label, part in (_labelled(result, labels[index]) if labels else result._parts).items():
            if label not in parts or not _same_run(parts[label], part):
                parts[unique_label(label, parts)] = part
            elif parts[label].stats.keys() < part.stats.keys():
                parts[label] = part
    options = defaults | first.options
    if len({result.options.get("norms", "live") for result in results}) > 1:
        options["norms"] = "crossed" if any(norms_of(x.provenance) == "restored" for x in parts.values()) else "both"
    return Result(first._presentation, options, parts, defaults=defaults)


def _same_run(a: Measurements, b: Measurements) -> bool:
    """Whether keeping the fuller of the two loses nothing."""
    origins = [part.provenance["measured_from"]["identity"] for part in (a, b) if "measured_from" in part.provenance]
    return (
        identity(a.provenance) == identity(b.provenance)
        and all(a.provenance.get(key) == b.provenance.get(key) for key in ("token_hash", "pairs_with"))
        and origins[:1] == origins[-1:]
    )
