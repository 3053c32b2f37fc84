"""Results as words and printed tables. Every finding is filled in from the numbers of its own run."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from interp.results.contents import ResultContents
from interp.results.presentation import Metric

_CONTROLS = {code: repr(chr(code))[1:-1] for code in [*range(32), *range(127, 160), 0x2028, 0x2029]}


def visible(text: object) -> str:
    """Spell out newlines, NUL and other control characters."""
    return str(text).translate(_CONTROLS)


@dataclass(frozen=True)
class Line:
    """One metric across the checkpoints. Each cell is a value and its interval."""

    metric: Metric
    values: dict[str, tuple[str, str]]
    differences: dict[str, tuple[str, str]]


@dataclass(frozen=True)
class ComparisonTable:
    checkpoints: list[str]
    paired: list[str]
    lines: list[Line]

    @property
    def long(self) -> bool:
        """Whether the checkpoints are too many for a column each, and so take a row each."""
        return len(self.checkpoints) > 4


def comparison_table(results: Sequence[ResultContents], *, headline: bool = False) -> ComparisonTable:
    lines = []
    for result in results:
        metrics = {metric.name: metric for metric in result._presentation.metrics}
        for name, rows in result.summary.groupby("metric", sort=False):
            stem, _, origin = name.partition(" from ")
            if headline and name not in result._presentation.headline:
                continue
            metric = replace(metrics[stem], name=name, label=name) if origin else metrics[stem]
            paired = result.differences[(result.differences["metric"] == name) & (not metric.from_baseline)]
            lines.append(Line(metric, _cells(metric, rows), _cells(metric, paired, signed=True)))
    labels = list(dict.fromkeys(label for result in results for label in result.provenance))
    return ComparisonTable(
        labels, [label for label in labels if any(label in line.differences for line in lines)], lines
    )


def _cells(metric: Metric, rows: pd.DataFrame, *, signed: bool = False) -> dict[str, tuple[str, str]]:
    return {row.checkpoint: metric.interval(row.value, row.low, row.high, signed=signed) for row in rows.itertuples()}


def findings(result: ResultContents) -> list[str]:
    sentences = []
    for line in comparison_table([result], headline=True).lines:
        unit = f" {line.metric.unit}" if line.metric.unit not in ("", "%") else ""
        values = ", ".join(f"{value}{unit} in {label}" for label, (value, _) in line.values.items())
        sentence = f"{line.metric.label}: {values}."
        for row in result.differences[result.differences["metric"] == line.metric.name].itertuples():
            if row.checkpoint in line.differences and not math.isnan(row.low):
                verdict = "higher than" if row.low > 0 else "lower than" if row.high < 0 else "not told apart from"
                difference = " ".join(line.differences[row.checkpoint])
                sentence += f" {row.checkpoint} is {verdict} {row.baseline} (paired difference {difference})."
        sentences.append(sentence)
    return sentences + agreement(result)


def agreement(result: ResultContents) -> list[str]:
    labels = {metric.name: metric.label for metric in result._presentation.components}

    def ranks(row: Any) -> str:
        if math.isnan(row.rank_correlation + row.top_k_overlap):
            return "they cannot be ranked, because some are not finite or all are equal"
        shared = f"{row.top_k_overlap * row.top_k:.0f} of the {row.top_k} largest in common"
        return f"rank correlation {row.rank_correlation:.2f} over {row.components}, and {shared}"

    return [
        f"{labels[row.metric]}, {row.checkpoint} against {row.baseline}: {ranks(row)}."
        for row in result.tables.get("agreement", pd.DataFrame()).itertuples()
    ] + _improvement(result)


def _improvement(result: ResultContents) -> list[str]:
    """The first series of each checkpoint. The table has the rest."""
    labels = {metric.name: metric.label for metric in result._presentation.improvements}
    table = result.tables.get("improvement_summary")
    return [
        f"Improvement of {row.checkpoint} on {row.baseline} ({row.series}; {labels[row.averaging].lower()}): "
        f"mean {row.mean:+.3f}{'' if math.isnan(row.mean_low) else f' [{row.mean_low:.3f}, {row.mean_high:.3f}]'}, "
        f"SD {row.sd:.3f} over {row.layers} layers. Above 0 means less error."
        for row in (() if table is None else table.drop_duplicates(["checkpoint", "averaging"]).itertuples())
    ]


def _rows(table: ComparisonTable, headline: bool) -> list[list[str]]:
    rows = [["metric", *table.checkpoints, *(f"{label} − {table.checkpoints[0]}" for label in table.paired)]]
    if table.long:
        rows = [["metric", "checkpoint", "value", f"minus {table.checkpoints[0]}"]]
    for line in table.lines:
        name = line.metric.title if headline else line.metric.name
        values = [" ".join(line.values.get(label) or "-") for label in table.checkpoints]
        differences = {label: " ".join(line.differences.get(label) or "-") for label in table.paired}
        if table.long:
            for index, label in enumerate(table.checkpoints):
                rows.append(["" if index else name, label, values[index], differences.get(label, "")])
        else:
            rows.append([name, *values, *differences.values()])
    return rows


def as_text(results: Sequence[ResultContents], *, headline: bool = False, extra: Sequence[str] = ()) -> str:
    table = comparison_table(results, headline=headline)
    rows = [[visible(cell) for cell in row] for row in _rows(table, headline)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    printed = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    remarks = [] if headline else [sentence for result in results for sentence in agreement(result)]
    remarks += dict.fromkeys([*(note for result in results for note in result.notes), *extra])
    wrapped = [textwrap.fill(visible(remark), 110, initial_indent="* ", subsequent_indent="  ") for remark in remarks]
    title = "Comparison" if headline else ", ".join(result._presentation.title for result in results)
    return "\n".join([f"{title}, with 95% intervals", *printed, *([""] if wrapped else []), *wrapped])
