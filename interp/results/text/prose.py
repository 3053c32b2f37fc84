"""Results as words and printed tables. Every finding is filled in from the numbers of its own run."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from types import SimpleNamespace
from typing import Any

import pandas as pd

from interp.results import crossed, splits
from interp.results.contents import ResultContents
from interp.results.intervals import filtered
from interp.results.marks import MARKS
from interp.results.presentation import Metric
from interp.results.text.folding import folded_notes
from interp.results.text.headers import row_names

_ROUNDING = 1e-6  # Relative, in float32.
_FINER = {"float64": 1e-8}  # How much less another precision rounds.
_MOST_CHARACTERS = 160  # In a line of a printed table.
_CONTROLS = {code: repr(chr(code))[1:-1] for code in [*range(32), *range(127, 160), 0x2028, 0x2029]}


def visible(text: object) -> str:
    """Spell out newlines, NUL and other control characters."""
    return str(text).translate(_CONTROLS)


#: A value, and the two ends of its interval.
Estimate = tuple[float, float, float]


@dataclass(frozen=True)
class Line:
    """One metric across the checkpoints, or under `by=` one level of it. Both dicts are keyed by checkpoint."""

    metric: Metric
    estimates: dict[str, Estimate]
    paired: dict[str, Estimate]  # Each checkpoint minus the baseline.
    marks: dict[str, str]  # The key of `MARKS`, for each checkpoint whose figure is not measured.
    signed: bool = False  # Whether the estimates are themselves differences.

    @property
    def values(self) -> dict[str, tuple[str, str]]:
        """Each value and its interval, as they are printed."""
        return {label: self.metric.interval(*x, signed=self.signed) for label, x in self.estimates.items()}

    @property
    def differences(self) -> dict[str, tuple[str, str]]:
        return {label: self.metric.interval(*estimate, signed=True) for label, estimate in self.paired.items()}


@dataclass(frozen=True)
class ComparisonTable:
    checkpoints: list[str]
    paired: list[str]
    lines: list[Line]
    subject: str = "Metric"  # The header of the first column.

    @property
    def long(self) -> bool:
        """Whether the checkpoints are too many for a column each, and so take a row each."""
        return len(self.checkpoints) > 4


def _denoised(estimate: Estimate, noise: float) -> Estimate:
    """Zero, if the value and both ends of any interval are within `noise` of it."""
    value, low, high = estimate
    if abs(value) <= noise and not (abs(low) > noise or abs(high) > noise):
        return 0.0, 0 * abs(low), 0 * abs(high)
    return estimate


def _rounding(result: ResultContents) -> float:
    return _ROUNDING * max(_FINER.get(entry.get("dtype", ""), 1) for entry in result.provenance.values())


def _without_rounding(line: Line, result: ResultContents) -> Line:
    """Show rounding noise as zero. A small probability or rate is no noise, so a value needs a unit or a mark."""
    rounding = _rounding(result)
    absolute = rounding * line.metric.scale * (line.metric.unit in ("nats", "logits", "%"))
    estimates = {
        label: _denoised(estimate, 1e-4 * line.metric.scale if line.marks.get(label) == "algebra" else absolute)
        for label, estimate in line.estimates.items()
    }
    paired = {}
    for label, estimate in line.paired.items():
        own = line.estimates.get(label, (0.0,))[0]
        size = min(abs(own), abs(own - estimate[0]))
        paired[label] = _denoised(estimate, max(absolute, 3 * rounding * size) if math.isfinite(size) else absolute)
    return replace(line, estimates=estimates, paired=paired)


def _lines(result: ResultContents, headline: bool, overall: bool) -> Iterator[Line]:
    summary, differences, by = result.summary, result.differences, result._by
    if by and overall:
        summary, differences, by = result.tables["overall"], result.tables["overall_differences"], None
    metrics = {metric.name: metric for metric in result._presentation.metrics}
    marked = [row for row in result.basis.itertuples() if row.basis in MARKS]
    for name, rows in summary.groupby("metric", sort=False):
        stem, _, origin = name.partition(" from ")
        if headline and name not in result._presentation.headline:
            continue
        metric = replace(metrics[stem], name=name, label=name) if origin else metrics[stem]
        paired = differences[(differences["metric"] == name) & (not metric.depends.baseline)]
        marks = {row.checkpoint: row.basis for row in marked if row.metric == name}
        if by is None:
            yield Line(metric, _estimates(rows), _estimates(paired), marks)
            continue
        for level, own in rows.groupby(by, sort=False):
            words = splits.level_label(by, level)
            split = replace(metric, name=f"{name}, {words}", label=f"{metric.label}, {words}")
            yield Line(split, _estimates(own), _estimates(paired[paired[by] == level]), marks)


def comparison_table(
    results: Sequence[ResultContents], *, headline: bool = False, overall: bool = False
) -> ComparisonTable:
    """`headline` keeps only the metrics that open a report. `overall` undoes a split by `by=`."""
    lines = [_without_rounding(line, result) for result in results for line in _lines(result, headline, overall)]
    entries = {label: entry for result in results for label, entry in result.provenance.items()}
    paired = [label for label in entries if any(label in line.differences for line in lines)]
    if headline and len(paired) > 2:  # To fit a page, the differences of changed norms are left to each section.
        paired = [label for label in paired if crossed.norms_of(entries[label]) == "live"]
    return ComparisonTable(list(entries), paired, lines)


def _estimates(rows: pd.DataFrame) -> dict[str, Estimate]:
    return {row.checkpoint: (row.value, row.low, row.high) for row in rows.itertuples()}


def _beside_largest(estimates: dict[str, Estimate]) -> dict[str, Estimate]:
    """One of a table's largest rows, with zero for a checkpoint that has only rounding noise there."""
    noise = _ROUNDING * min(1, max(abs(value) for value, _, _ in estimates.values()))
    return {label: _denoised(estimate, noise) for label, estimate in estimates.items()}


def leading_tables(result: ResultContents) -> list[tuple[str, ComparisonTable]]:
    """The title and the largest rows of each table that the result leads with."""
    tables = []
    for lead in result._presentation.leading:
        if lead.value not in result.tables.get(lead.table, ()):
            continue
        rows, provenance = result._drawable(filtered(result.tables[lead.table], lead.where))
        rows = rows.dropna(subset=lead.value)
        sizes = rows[lead.value].abs().groupby([rows[name] for name in lead.names], dropna=False).transform("max")
        rows = rows.loc[sizes.nlargest(lead.rows * len(provenance)).index]
        rows = rows.sort_index() if lead.in_order else rows
        low, high = (rows.get(f"{lead.value}_{end}", math.nan) for end in ("low", "high"))
        subject, names = row_names(rows, lead.names)
        rows = rows.assign(value=rows[lead.value], low=low, high=high)
        lines = [
            Line(Metric(name, name, stats=lead.table, top=lead.value), _beside_largest(_estimates(own)), {}, {})
            for name, own in islice(rows.groupby(names, sort=False), lead.rows)
        ]
        if lines:
            labels = [label for label in provenance if any(label in line.estimates for line in lines)]
            tables.append((lead.title, ComparisonTable(labels, [], lines, subject)))
    return tables + _crossed_tables(result)


def _crossed_tables(result: ResultContents) -> list[tuple[str, ComparisonTable]]:
    """For each original and its LN-free partner, the four effects on each metric that the norms move at all."""
    if (rows := result.tables.get("crossed")) is None:
        return []
    metrics, by, tables = {metric.name: metric for metric in result._presentation.metrics}, result._by, []
    built_in = result.basis[result.basis["basis"] == "built in"]
    for square in crossed.squares(result.provenance):
        own, lines = rows.merge(pd.DataFrame(square.contrasts)), []
        for _, cells in own.groupby(["metric", by] if by else "metric", sort=False):
            name, of_norms = cells["metric"].iloc[0], cells["effect"].isin([crossed.IN_ORIGINAL, crossed.IN_LN_FREE])
            noise = (
                3 * _rounding(result) * max(1, result.summary["value"][result.summary["metric"] == name].abs().max())
            )
            if not (cells["value"][of_norms].abs() > noise).any():
                continue
            level = f", {splits.level_label(by, cells[by].iloc[0])}" if by else ""
            marked = cells["checkpoint"].isin(built_in["checkpoint"][built_in["metric"] == name])
            estimates = {row.effect: _denoised((row.value, row.low, row.high), noise) for row in cells.itertuples()}
            metric = replace(metrics[name], name=name + level, label=metrics[name].label + level)
            lines.append(Line(metric, estimates, {}, dict.fromkeys(cells["effect"][marked], "built in"), signed=True))
        if lines:
            title = (
                f"Crossed norms. The norms' effect is responding minus constant norms, and the weights' effect is "
                f"{square.ln_free}'s minus {square.original}'s"
            )
            tables.append((title, ComparisonTable([contrast.effect for contrast in square.contrasts], [], lines)))
    return tables


def _records(result: ResultContents, name: str) -> list[SimpleNamespace]:
    """A table's rows. Under `by=`, each checkpoint's name has its level added."""
    table = result._drawable(result.tables[name])[0] if name in result.tables else pd.DataFrame()
    return [SimpleNamespace(**row) for row in table.to_dict("records")]


def verdict(line: Line, label: str, baseline: str) -> str:
    """What the interval of a paired difference supports, and no more. Empty if it has no interval."""
    value, low, high = line.paired[label]
    if math.isnan(low):
        return ""
    difference = " ".join(line.differences[label])
    if low == value == high == 0:
        return f"{label} and {baseline} agree to within rounding."
    if low <= 0 <= high:
        return f"This input does not tell {label} from {baseline} (difference {difference})."
    return f"It is {'higher' if low > 0 else 'lower'} in {label} than in {baseline} (difference {difference})."


def findings(result: ResultContents) -> list[str]:
    sentences, baseline = [], next(iter(result.provenance))
    for line in comparison_table([result], headline=True).lines:
        unit = f" {line.metric.unit}" if line.metric.unit not in ("", "%") else ""
        values = ", ".join(
            f"{value}{unit} in {label}" + (f" {MARKS[line.marks[label]][0]}" if label in line.marks else "")
            for label, (value, _) in line.values.items()
        )
        verdicts = [verdict(line, label, baseline) for label in line.paired if label not in line.marks]
        sentences.append(" ".join([f"{line.metric.label}: {values}.", *filter(None, verdicts)]))
    return sentences + agreement(result)


def agreement(result: ResultContents) -> list[str]:
    # The points of a sweep are compared one by one, but their order is no finding.
    labels = {metric.name: metric.label for metric in result._presentation.components if metric.by != ["strength"]}

    def ranks(row: Any) -> str:
        if math.isnan(row.rank_correlation + row.top_k_overlap):
            return "they cannot be ranked, because some are not finite or all are equal"
        shared = f"{row.top_k_overlap * row.top_k:.0f} of the {row.top_k} largest in common"
        kind = "correlation" if hasattr(row, "correlation") else "rank_correlation"  # All that format 1 has.
        value, low, high = (getattr(row, kind + end) for end in ("", "_low", "_high"))
        bounds = "" if math.isnan(low) else f" [{low:z.2f}, {high:z.2f}]"
        return f"{kind.replace('_', ' ')} {value:z.2f}{bounds} over {row.components}, and {shared}"

    return [
        f"{labels[row.metric]}, {row.checkpoint} against {row.baseline}: {ranks(row)}."
        for row in _records(result, "agreement")
        if row.metric in labels
    ] + _improvement(result)


def _improvement(result: ResultContents) -> list[str]:
    """The first series of each checkpoint. The table has the rest."""
    labels = {metric.name: metric.label for metric in result._presentation.improvements}
    first: dict[tuple[str, str], SimpleNamespace] = {}
    for row in _records(result, "improvement_summary"):
        first.setdefault((row.checkpoint, row.averaging), row)

    def bounds(row: SimpleNamespace) -> str:
        return "" if math.isnan(row.mean_low) else f" [{row.mean_low:z.3f}, {row.mean_high:z.3f}]"

    return [
        f"Improvement of {row.checkpoint} on {row.baseline} ({row.series}; {labels[row.averaging].lower()}): "
        f"mean {row.mean:+z.3f}{bounds(row)}, "
        f"SD {row.sd:.3f} over {row.layers} layers. Above 0 means less error."
        for row in first.values()
    ]


def _rows(table: ComparisonTable, headline: bool, long: bool) -> list[list[str]]:
    """With `long`, each checkpoint that has a value takes a row in place of a column."""
    subject = table.subject.lower()
    rows = [[subject, *table.checkpoints, *(f"{label} − {table.checkpoints[0]}" for label in table.paired)]]
    if long:
        rows = [[subject, "checkpoint", "value", f"minus {table.checkpoints[0]}" if table.paired else ""]]
    for line in table.lines:
        name = line.metric.title if headline else line.metric.name
        symbols = {label: MARKS[kind][0] for label, kind in line.marks.items()}
        values = {label: " ".join([*value, symbols.get(label, "")]).rstrip() for label, value in line.values.items()}
        differences = {label: " ".join(line.differences.get(label) or "-") for label in table.paired}
        if long:
            for index, label in enumerate(label for label in table.checkpoints if label in values):
                rows.append(["" if index else name, label, values[label], differences.get(label, "")])
        else:
            rows.append([name, *(values.get(label, "-") for label in table.checkpoints), *differences.values()])
    return rows


def _printed(table: ComparisonTable, headline: bool) -> list[str]:
    def lines(long: bool) -> list[str]:
        rows = [[visible(cell) for cell in row] for row in _rows(table, headline, long)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    wide = lines(long=False)
    is_too_wide = len(table.checkpoints) > 2 and max(map(len, wide)) > _MOST_CHARACTERS
    return lines(long=True) if table.long or is_too_wide else wide


def mark_key(table: ComparisonTable) -> list[str]:
    """What each symbol in the table means."""
    used = {kind for line in table.lines for kind in line.marks.values()}
    return [f"{symbol} {meaning}" for kind, (symbol, meaning) in MARKS.items() if kind in used]


def _paragraph(text: str, bullet: str = "") -> str:
    return textwrap.fill(visible(text), 110, initial_indent=bullet, subsequent_indent="  ")


def as_text(
    results: Sequence[ResultContents], *, headline: bool = False, extra: Sequence[str] = (), fold: bool = True
) -> str:
    """`extra` sentences are always printed. With `fold`, only the first few notes are."""
    summary = comparison_table(results, headline=headline)
    printed = [*_printed(summary, headline), *mark_key(summary)]
    leading = [] if headline else [lead for result in results for lead in leading_tables(result)]
    if leading:
        largest = [line for title, table in leading for line in (visible(title), *_printed(table, False), "")]
        printed = ["", *largest, *printed]
    findings = [] if headline else [sentence for result in results for sentence in agreement(result)]
    shown, rest = folded_notes(results) if fold else (list(dict.fromkeys(x for one in results for x in one.notes)), [])
    wrapped = [*map(_paragraph, [*findings, *extra]), *(_paragraph(note, "* ") for note in shown)]
    if rest:
        count = f"{len(rest)} more notes are" if rest[1:] else "One more note is"
        wrapped.append(f"{count} in result.notes, and on the page that a command's --out writes.")
    title = "Comparison" if headline else ", ".join(result._presentation.title for result in results)
    return "\n".join([f"{title}, with 95% intervals", *printed, *([""] if wrapped else []), *wrapped])
