"""From checkpoints' statistics to the summary, the paired differences and the agreement between components."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.stats import rankdata

from interp.results import improvement, splits
from interp.results.crossed import identity, squares
from interp.results.intervals import Draws, UnitStatistics
from interp.results.jackknife import Replicates, correlation_between
from interp.results.presentation import Metric, Presentation
from interp.results.views import Scatter, View

SUMMARY = ["checkpoint", "metric", "value", "low", "high", "n"]
TOP_K = 10


@dataclass(frozen=True)
class Measurements:
    """All that one checkpoint brings to a result.

    Beside where the numbers came from, `provenance` holds `notes`, and `pairs_with`: checkpoints are
    paired only where that is equal. With a divergence it also holds `measured_from`.
    """

    provenance: dict[str, Any]
    units: pd.DataFrame
    stats: dict[str, pd.DataFrame]
    tables: dict[str, pd.DataFrame]

    def sample(self, seed: int) -> UnitStatistics:
        return UnitStatistics.of(self.stats, self.units, seed)


def _unlike_choices(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The names of the choices (heads, neurons, cells) in which two checkpoints differ, or that only one records."""
    a, b = (
        {name: (choice["shape"], choice["chosen"]) for name, choice in provenance.get("choices", {}).items()}
        for provenance in (ours, theirs)
    )
    return [name for name in a | b if a.get(name) != b.get(name)]


@dataclass
class Comparison:
    summary: pd.DataFrame
    differences: pd.DataFrame
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    views: list[View] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _row(label: str, name: str, draws: Draws) -> dict[str, Any]:
    value, low, high = (float(column[0]) for column in draws.estimates())
    return {"checkpoint": label, "metric": name, "value": value, "low": low, "high": high, "n": draws.n}


def _summary(
    presentation: Presentation,
    parts: Mapping[str, Measurements],
    samples: Mapping[str, UnitStatistics],
    notes: list[str],
) -> pd.DataFrame:
    baseline = next(iter(parts.values())).provenance
    rows = []
    for label, part in parts.items():
        for metric in presentation.metrics:
            draws, name = samples[label].draw(metric), metric.name
            if draws is None:
                continue
            if metric.depends.baseline and (origin := part.provenance["measured_from"])["identity"] != identity(
                baseline
            ):
                if origin["identity"] == identity(part.provenance):
                    continue
                name = f"{name} from {origin['label']}"
                notes.append(f"{label}: divergences were measured from {origin['label']}, not from this baseline.")
            if draws.defined[0, 0]:
                rows.append(_row(label, name, draws))
            elif metric.at_least:
                notes.append(f"{label}: {name} is left out, because it needs {metric.at_least:g} or more predictions.")
            else:
                notes.append(f"{label}: {name} is left out, because its denominator is zero on this input.")
    return pd.DataFrame(rows, columns=SUMMARY)


def _pearson(a: Replicates, b: Replicates) -> Float[np.ndarray, " draw"]:
    a, b = (x - x.sum(1, keepdims=True) / x.shape[1] for x in (a, b))
    return (a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))


def _spearman(a: Replicates, b: Replicates) -> Float[np.ndarray, " draw"]:
    """Values that are zero but for rounding rank as ties."""
    a, b = (np.where(np.abs(x) < 1e-7 * np.abs(x).max(1, keepdims=True, initial=0), 0, x) for x in (a, b))
    return _pearson(rankdata(a, axis=1), rankdata(b, axis=1))


def _agreement(ours: Draws, theirs: Draws) -> dict[str, Any]:
    """Two correlations of the signed values, and the overlap of the largest by size."""
    both = ours.defined[0] & theirs.defined[0]
    a, b = ours.values[0, both], theirs.values[0, both]
    k = min(TOP_K, max(1, len(a) // 2))
    tops = [set(np.argsort(-np.abs(x), kind="stable")[:k]) for x in (a, b)]
    overlap = len(tops[0] & tops[1]) / k if np.isfinite(a + b).all() else np.nan
    row: dict[str, Any] = {}
    for name, correlation in (("correlation", _pearson), ("rank_correlation", _spearman)):
        row |= zip([name, f"{name}_low", f"{name}_high"], correlation_between(ours, theirs, correlation), strict=True)
    return row | {"top_k": k, "top_k_overlap": overlap, "components": len(a), "n": ours.n}


def _paired(part: Measurements, first: Measurements, shared: set[str], seed: int) -> list[UnitStatistics]:
    """Two checkpoints' statistics on the inputs that they share, in the same groups."""
    units = [one.units[one.units["hash"].isin(shared)] for one in (part, first)]
    if grouped := [table.set_index("hash")["group"] for table in units if "group" in table]:
        units = [table.assign(group=table["hash"].map(grouped[-1])) for table in units]
    return [UnitStatistics.of(one.stats, table, seed) for one, table in zip((part, first), units, strict=True)]


def _difference(ours: Draws, theirs: Draws, same_model: bool) -> Draws:
    """A model differs from itself by exactly nothing, however few the inputs are."""
    difference = ours.minus(theirs)
    return difference.derived(difference.values) if same_model else difference


def _components(names: Mapping[str, str], ours: Draws, theirs: Draws, same_model: bool) -> pd.DataFrame:
    columns = {"value": ours, "baseline_value": theirs, "difference": _difference(ours, theirs, same_model)}
    found: dict[str, Any] = {}
    for name, draws in columns.items():
        found |= zip([name, f"{name}_low", f"{name}_high"], draws.estimates(), strict=True)
    return pd.concat([pd.DataFrame(names, ours.cells.index), ours.cells, pd.DataFrame(found)], axis=1)


def _scatter(metric: Metric, baseline: str, other: str, first: bool) -> View:
    return Scatter(
        name="agreement" if first else f"agreement_{metric.name}",
        table="component_differences",
        title=f"{metric.label}: each checkpoint against the baseline",
        x="baseline_value",
        y="value",
        labels={"baseline_value": f"{metric.title}, {baseline}", "value": f"{metric.title}, {other}"},
        where={"metric": [metric.name]},
        hover=metric.by,
        point_names="cell" if "cell" in metric.by else None,
        diagonal=True,
        symmetric_log=True,
        metrics=[metric.name],
    )


def _independence_notes(sample: UnitStatistics) -> list[str]:
    inputs = len(sample.hashes)
    groups = inputs if sample.groups is None else sample.groups.nunique()
    if groups == inputs:
        return []
    why = "Inputs that are identical, or of one group such as an IOI scene, count as one"
    return [f"{why}. " + (f"The {inputs:,} inputs make n = {groups:,}." if groups > 1 else "That leaves no interval.")]


def _compare(presentation: Presentation, parts: Mapping[str, Measurements], seed: int) -> Comparison:
    notes: list[str] = []
    samples = {label: part.sample(seed) for label, part in parts.items()}
    summary = _summary(presentation, parts, samples, notes)
    notes += _independence_notes(samples[next(iter(parts))])
    reported = set(zip(summary["checkpoint"], summary["metric"], strict=True))
    (baseline, first), *others = parts.items()
    differences, components, agreement, gains = [], [], [], []
    for label, part in others:
        shared = set(first.units["hash"].tolist()) & set(part.units["hash"].tolist())
        if not shared:
            notes.append(f"{label} and {baseline} read different tokens, so they have no paired differences.")
            continue
        if (mine := part.provenance.get("pairs_with")) != (base := first.provenance.get("pairs_with")):
            notes.append(f"{label} measured {mine} and {baseline} measured {base}, so they are not paired.")
            continue
        unlike = _unlike_choices(part.provenance, first.provenance)
        if unlike:
            chose = f"{label} and {baseline} each chose their own {' and '.join(unlike)}"
            if set(unlike) - {metric.depends.choice for metric in [*presentation.metrics, *presentation.components]}:
                notes.append(f"{chose}, so they are not paired.")
                continue
            notes.append(f"{chose}, so what depends on that choice has no difference.")
        if len(shared) < max(len(first.units), len(part.units)):
            notes.append(f"{label} is paired with {baseline} on only the {len(shared)} inputs that both read alike.")
        ours, theirs = samples[label], samples[baseline]
        if not part.units.equals(first.units):
            ours, theirs = _paired(part, first, shared, seed)
        same_model = identity(part.provenance) == identity(first.provenance)
        for metric in presentation.metrics:
            wanted = {(label, metric.name), (baseline, metric.name)} <= reported and metric.depends.choice not in unlike
            if wanted and (a := ours.draw(metric)) and (b := theirs.draw(metric)) and a.n == b.n:
                differences.append({**_row(label, metric.name, _difference(a, b, same_model)), "baseline": baseline})
        gains += improvement.measure(presentation, ours, theirs, label, baseline)
        for metric in presentation.components:
            a, b = ours.draw(metric), theirs.draw(metric)
            if a is None or b is None or a.n != b.n or metric.depends.choice in unlike:
                continue
            if not a.cells.equals(b.cells):
                notes.append(f"{label} and {baseline} have unlike components, so only overall figures are compared.")
                continue
            names = {"checkpoint": label, "baseline": baseline, "metric": metric.name}
            components.append(_components(names, a, b, same_model))
            agreement.append(names | _agreement(a, b))

    paired = pd.DataFrame(differences, columns=[*SUMMARY, "baseline"])
    result = Comparison(summary, paired, notes=list(dict.fromkeys(notes)))
    if agreement:
        compared = [
            metric for metric in presentation.components if any(row["metric"] == metric.name for row in agreement)
        ]
        other = others[0][0] if len(others) == 1 else "other checkpoint"
        views = [_scatter(metric, baseline, other, metric is compared[0]) for metric in compared]
        tables = {
            "agreement": pd.DataFrame(agreement),
            "component_differences": pd.concat(components, ignore_index=True),
        }
        result = replace(result, tables=tables, views=views)
    if gains:
        result.tables |= improvement.tables(gains)
        result.views += improvement.views(presentation, baseline)
    if crossed := _crossed(presentation, parts, seed):
        result.tables["crossed"] = pd.concat(crossed, ignore_index=True)
    return result


def _crossed(presentation: Presentation, parts: Mapping[str, Measurements], seed: int) -> list[pd.DataFrame]:
    """The norms' effect in each set of weights, and the weights' own, each as a paired difference of two runs."""
    found = squares({label: part.provenance for label, part in parts.items()})
    overall, tables = replace(presentation, components=[], improvements=[]), []
    for effect, label, baseline in dict.fromkeys(contrast for square in found for contrast in square.contrasts):
        differences = _compare(overall, {baseline: parts[baseline], label: parts[label]}, seed).differences
        tables.append(differences.assign(effect=effect)[["effect", "checkpoint", "baseline", *SUMMARY[1:]]])
    return [table for table in tables if len(table)]


def compare_checkpoints(
    presentation: Presentation, parts: Mapping[str, Measurements], seed: int, by: str | None = None
) -> Comparison:
    """With `by`, each table has rows for each level, and `overall` and `overall_differences` cover all the input."""
    whole = _compare(presentation, parts, seed)
    if by is None:
        return whole
    subsets: dict[Any, dict[str, Measurements]] = {}
    for label, part in parts.items():
        for level, units in splits.subsets(part.units, by).items():
            subsets.setdefault(level, {})[label] = replace(part, units=units)
    found = {level: _compare(presentation, subset, seed) for level, subset in subsets.items()}
    tables = {
        name: splits.joined(by_level)
        for name in whole.tables
        if (by_level := {level: one.tables[name] for level, one in found.items() if name in one.tables})
    }
    summary = splits.joined({level: one.summary for level, one in found.items()})
    differences = splits.joined({level: one.differences for level, one in found.items()})
    tables |= {"overall": whole.summary, "overall_differences": whole.differences}
    own = [
        f"Where {by} is {level}: {note}"
        for level, one in found.items()
        for note in one.notes
        if note not in whole.notes
    ]
    spellings = splits.spelling_notes(next(iter(parts.values())).units, by)
    return Comparison(summary, differences, tables, whole.views, spellings + whole.notes + own)
