"""From checkpoints' statistics to the summary, the paired differences and the agreement between components."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.stats import rankdata

from interp.results import improvement, splits
from interp.results.intervals import Draws, UnitStatistics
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


def identity(provenance: Mapping[str, Any]) -> list[Any]:
    """Equal for two runs of the same model. A hook can do anything, so a hooked run equals only itself."""
    keys = ("weights_hash", "epsilon", "dtype", "hooked_run")
    return [provenance.get(key) for key in keys] + ["frozen norms"] * provenance.get("frozen_norms", False)


def _unlike_choices(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The names of the choices (heads, neurons, cells) in which two checkpoints differ."""
    a, b = (
        {name: (choice["shape"], choice["chosen"]) for name, choice in provenance.get("choices", {}).items()}
        for provenance in (ours, theirs)
    )
    return [name for name in a if name in b and a[name] != b[name]]


@dataclass
class Comparison:
    summary: pd.DataFrame
    differences: pd.DataFrame
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    views: list[View] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _row(label: str, name: str, draws: Draws) -> dict[str, Any]:
    return {"checkpoint": label, "metric": name, **draws.table().iloc[0].to_dict(), "n": draws.n}


def _summary(
    presentation: Presentation, parts: Mapping[str, Measurements], seed: int, notes: list[str]
) -> pd.DataFrame:
    baseline = next(iter(parts.values())).provenance
    rows = []
    for label, part in parts.items():
        for metric in presentation.metrics:
            draws, name = part.sample(seed).draw(metric), metric.name
            if draws is None:
                continue
            if metric.from_baseline and (origin := part.provenance["measured_from"])["identity"] != identity(baseline):
                if origin["identity"] == identity(part.provenance):
                    continue
                name = f"{name} from {origin['label']}"
                notes.append(f"{label}: divergences were measured from {origin['label']}, not from this baseline.")
            if draws.defined[0, 0]:
                rows.append(_row(label, name, draws))
            else:
                notes.append(f"{label}: {name} is left out, because its denominator is zero on this input.")
    return pd.DataFrame(rows, columns=SUMMARY)


def _spearman(a: Float[np.ndarray, "draw cell"], b: Float[np.ndarray, "draw cell"]) -> Float[np.ndarray, "draw 1"]:
    a, b = (rankdata(x, axis=1) - (x.shape[1] + 1) / 2 for x in (a, b))
    with np.errstate(invalid="ignore"):
        return ((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1)))[:, None]


def _agreement(ours: Draws, theirs: Draws) -> dict[str, Any]:
    """Rank correlation of the signed values, and the overlap of the largest by size."""
    both = ours.defined[0] & theirs.defined[0]
    a, b = ours.values[:, both], theirs.values[:, both]
    k = min(TOP_K, max(1, a.shape[1] // 2))
    tops = [set(np.argsort(-np.abs(x[0]), kind="stable")[:k]) for x in (a, b)]
    overlap = len(tops[0] & tops[1]) / k if np.isfinite(a[0] + b[0]).all() else np.nan
    rho = _spearman(a, b)
    table = Draws(pd.DataFrame(index=[0]), rho, np.ones_like(rho, bool), ours.n).table(
        "rank_correlation", "rank_correlation_low", "rank_correlation_high"
    )
    return {**table.iloc[0].to_dict(), "top_k": k, "top_k_overlap": overlap, "components": a.shape[1], "n": ours.n}


def _scatter(metric: Metric, baseline: str, other: str, first: bool, caveat: str) -> View:
    return Scatter(
        name="agreement" if first else f"agreement_{metric.name}",
        table="component_differences",
        title=f"{metric.label}: each checkpoint against the baseline",
        x="baseline_value",
        y="value",
        labels={"baseline_value": f"{metric.title}, {baseline}", "value": f"{metric.title}, {other}"},
        where={"metric": [metric.name]},
        hover=metric.by,
        diagonal=True,
        twin_caveat=caveat,
    )


def _compare(presentation: Presentation, parts: Mapping[str, Measurements], seed: int) -> Comparison:
    notes: list[str] = []
    summary = _summary(presentation, parts, seed, notes)
    reported = set(zip(summary["checkpoint"], summary["metric"], strict=True))
    (baseline, first), *others = parts.items()
    differences, components, agreement, gains = [], [], [], []
    for label, part in others:
        shared = set(first.units["hash"]) & set(part.units["hash"])
        if not shared:
            notes.append(f"{label} and {baseline} read different tokens, so they have no paired differences.")
            continue
        if (mine := part.provenance.get("pairs_with")) != (base := first.provenance.get("pairs_with")):
            notes.append(f"{label} measured {mine} and {baseline} measured {base}, so they are not paired.")
            continue
        unlike = _unlike_choices(part.provenance, first.provenance)
        if unlike:
            chose = f"{label} and {baseline} each chose their own {' and '.join(unlike)}"
            if set(unlike) - {metric.choice for metric in [*presentation.metrics, *presentation.components]}:
                notes.append(f"{chose}, so they are not paired.")
                continue
            notes.append(f"{chose}, so what depends on that choice has no difference.")
        if len(shared) < max(len(first.units), len(part.units)):
            notes.append(f"{label} is paired with {baseline} on only the {len(shared)} inputs that both read alike.")
        ours, theirs = part.sample(seed).only(shared), first.sample(seed).only(shared)
        for metric in presentation.metrics:
            wanted = {(label, metric.name), (baseline, metric.name)} <= reported and metric.choice not in unlike
            if wanted and (a := ours.draw(metric)) and (b := theirs.draw(metric)) and a.n == b.n:
                differences.append({**_row(label, metric.name, a.minus(b)), "baseline": baseline})
        gains += improvement.measure(presentation, ours, theirs, label, baseline)
        for metric in presentation.components:
            a, b = ours.draw(metric), theirs.draw(metric)
            if a is None or b is None or a.n != b.n or metric.choice in unlike:
                continue
            if not a.cells.equals(b.cells):
                notes.append(f"{label} and {baseline} differ in shape, so only their overall figures are compared.")
                continue
            names = {"checkpoint": label, "baseline": baseline, "metric": metric.name}
            table = a.minus(b).table("difference", "difference_low", "difference_high")
            for name, draws in (("baseline_value", b), ("value", a)):
                table = draws.table(name, f"{name}_low", f"{name}_high").join(table.drop(columns=metric.by))
            components.append(pd.DataFrame(names, index=table.index).join(table))
            agreement.append(names | _agreement(a, b))

    paired = pd.DataFrame(differences, columns=[*SUMMARY, "baseline"])
    result = Comparison(summary, paired, notes=list(dict.fromkeys(notes)))
    if agreement:
        compared = [
            metric for metric in presentation.components if any(row["metric"] == metric.name for row in agreement)
        ]
        other, caveat = others[0][0] if len(others) == 1 else "other checkpoint", presentation.views[0].twin_caveat
        views = [_scatter(metric, baseline, other, metric is compared[0], caveat) for metric in compared]
        tables = {
            "agreement": pd.DataFrame(agreement),
            "component_differences": pd.concat(components, ignore_index=True),
        }
        result = replace(result, tables=tables, views=views)
    if gains:
        result.tables |= improvement.tables(gains)
        result.views += improvement.views(presentation, baseline)
    return result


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
    return Comparison(summary, differences, tables, whole.views, whole.notes + own)
