"""From the effect in every cell to each pair's statistics, which add up over pairs. NaN is never dropped."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from analyses.questions.patching.options import PatchingOptions
from interp.components import head_name
from interp.results import ranges
from interp.results.intervals import ratio

SERIES = ["site", "direction", "estimator"]
PLACE = ["layer", "position", "head"]
#: How well an estimate orders a pair's cells, as means over the pairs that have an order.
AGREEMENT = {
    "rank_correlation": ratio("rank_correlation", "ranked", range=ranges.MINUS_ONE_TO_ONE),
    "top_k_recall": ratio("top_k_recall", "ranked", range=ranges.PROPORTION),
}


def normalised(values: pd.Series, rows: pd.DataFrame, otherwise: float = 0.0) -> pd.Series:
    """Effects as shares of the gap: 1 is the whole way from the base run to the source run."""
    return (values / rows["span"]).where(rows["usable"], otherwise)


def cell_names(rows: pd.DataFrame) -> pd.Series:
    """Short enough to print on a figure: "9.6" for a head, "L3 p11" for a position, "#1" for a group but the first."""
    layer, position, head, group = (rows[key].astype("Int64").astype("string") for key in (*PLACE, "group"))
    place = (" p" + position + (" #" + group).where(group.fillna("0") != "0", "")).fillna("")
    return ((layer + "." + head).fillna("L" + layer) + place).astype(str)


def head_names(rows: pd.DataFrame) -> pd.Series:
    return pd.Series(map(head_name, rows["layer"], rows["head"]), rows.index, dtype=str)


def by_estimator(cells: pd.DataFrame, options: PatchingOptions) -> pd.DataFrame:
    """A row for each estimator, with its value in `attribution`."""
    names, rest = options.setup.estimators, cells.drop(columns=list(options.setup.estimators))
    if not names:
        return rest.assign(estimator=pd.Series(index=rest.index, dtype="str"), attribution=np.nan)
    frames = [rest.assign(estimator=name, attribution=cells[name]) for name in names]
    return pd.concat(frames).sort_values("unit", kind="stable", ignore_index=True)


def _sums(rows: pd.DataFrame, keys: list[str], **columns: pd.Series) -> pd.DataFrame:
    """Each column's sum for each value of `keys`. A sum that includes NaN is NaN."""
    groups = rows.groupby(keys, sort=False)
    index, group = groups.size().index, groups.ngroup().to_numpy()
    return pd.DataFrame({name: np.bincount(group, x.to_numpy(float), len(index)) for name, x in columns.items()}, index)


def _agreement(rows: pd.DataFrame, keys: list[str], top_k: int) -> pd.DataFrame:
    """Rank correlation and recall over each pair's live cells. The many that are zero would flatter any estimate."""
    effects = rows[["exact", "attribution"]]
    group = rows.groupby(keys, sort=False).ngroup()
    # An effect that is zero but for rounding, as outside a sliding window, ties with the other zeros.
    effects = effects.mask(effects.abs() < 1e-12 + 1e-7 * effects.abs().groupby(group).transform("max"), 0.0)
    count = group.map(group.value_counts())
    a, b = (rank - (count + 1) / 2 for _, rank in effects.groupby(group).rank().items())
    k = (count // 2).clip(1, top_k)
    found = effects.abs().groupby(group).rank(method="first", ascending=False).le(k, axis=0).all(axis=1)
    sums = _sums(rows, keys, ab=a * b, aa=a * a, bb=b * b, recall=found / k + 0 * a * b)
    ranked = sums["aa"] * sums["bb"] != 0
    return pd.DataFrame(
        {
            "rank_correlation": (sums["ab"] / np.sqrt(sums["aa"] * sums["bb"])).where(ranked, 0.0),
            "top_k_recall": sums["recall"].where(ranked, 0.0),
            "ranked": ranked.astype(float),
        }
    )


def _errors(rows: pd.DataFrame, keys: list[str], options: PatchingOptions) -> pd.DataFrame:
    """Sums of the estimates' errors. Under a screen, the weights make them estimate the sums over all cells."""
    patched, verified = rows["weight"] > 0, rows["how"] == "verified"
    error = ((rows["attribution"] - rows["exact"]).abs() * rows["weight"]).where(patched, 0.0)
    exact = (rows["exact"].abs() * rows["weight"]).where(patched, 0.0)
    columns = {"abs_error": error, "abs_exact": exact, "normalised_error": normalised(error, rows).abs()}
    if options.screen:
        columns |= {"verified_error": error.where(verified, 0.0), "verified_exact": exact.where(verified, 0.0)}
        columns["missed"] = exact.where(~verified, 0.0)
    sums = _sums(rows, keys, **columns, usable=rows["usable"])
    sums["usable"] = np.sign(sums["usable"])
    if options.is_complete:
        sums = sums.join(_agreement(rows[rows["live"]], keys, options.top_k).reindex(sums.index, fill_value=0.0))
    return sums.reset_index()


def _causes(cells: pd.DataFrame, causes: Sequence[str]) -> pd.DataFrame:
    """A cause's part is the error that goes when it alone is linearised. The interaction is what they leave."""
    rows, keys = cells[cells["weight"] > 0], ["unit", "site", "direction", "layer"]
    left = {name: (rows[name] - rows["gradient"]).abs() * rows["weight"] for name in ["exact", *causes]}
    sums = _sums(rows, keys, abs_exact=rows["exact"].abs() * rows["weight"], **left)
    removed = {cause: sums["exact"] - sums[cause] for cause in causes}
    removed["interaction"] = sums["exact"] - sum(removed.values())
    shared = sums[["exact", "abs_exact"]].rename(columns={"exact": "abs_error"})
    return pd.concat([shared.assign(cause=cause, removed=part) for cause, part in removed.items()]).reset_index()


def of_errors(cells: pd.DataFrame, options: PatchingOptions) -> dict[str, pd.DataFrame]:
    stats, keys = dict[str, pd.DataFrame](), ["unit", *SERIES]
    if options.has_errors:
        rows = by_estimator(cells, options)
        stats |= {"sites": _errors(rows, keys, options), "layers": _errors(rows, [*keys, "layer"], options)}
    if options.cause_names:
        stats["causes"] = _causes(cells, options.cause_names)
    return stats


def of_cells(cells: pd.DataFrame, options: PatchingOptions) -> dict[str, pd.DataFrame]:
    rows, keys = by_estimator(cells, options), ["unit", *SERIES]
    live = rows[rows["live"]]
    signed = live[[*keys, "group", *PLACE]].assign(cell=cell_names(live))
    signed["effect"] = live["exact" if options.is_complete else "attribution"]
    if options.setup.on_text:  # A document counts for its tokens, as in any mean loss.
        signed = signed.assign(effect=signed["effect"] * live["tokens"], tokens=live["tokens"])
    if options.has_errors and options.is_complete:
        # Each pair's gap is spread over a layer's cells, so that it counts once in the layer's sum.
        count = live.groupby([*keys, "layer"])["live"].transform("size")
        signed["error"] = (live["attribution"] - live["exact"]).where(live["usable"], 0.0)
        signed["span"] = (live["span"] / count).where(live["usable"], 0.0)
    return {"cells": signed} | of_errors(cells, options)


def recovery(
    cells: pd.DataFrame, heads: Sequence[Sequence[int]], joint: pd.DataFrame, options: PatchingOptions
) -> pd.DataFrame:
    """The effect of the first k heads at one site and direction. `joint` has each pair's, for k = 1, 2, ..."""
    order = pd.DataFrame(heads, columns=["layer", "head"]).assign(k=range(1, len(heads) + 1))
    rows = cells.merge(order).sort_values(["unit", "k"], ignore_index=True)
    alone = {"summed": "exact"} if options.is_complete else {}
    if options.setup.estimators:
        alone["attribution"] = options.setup.estimators[0]
    effects = {"exact": joint.sort_values("unit", kind="stable", ignore_index=True)["effect"]}
    effects |= {name: rows.groupby("unit")[column].cumsum(skipna=False) for name, column in alone.items()}
    frames = [
        rows[["unit", "site", "direction", "k", "layer", "head"]].assign(
            method=method, effect=effect, recovery=normalised(effect, rows), usable=rows["usable"].astype(float)
        )
        for method, effect in effects.items()
    ]
    table = pd.concat(frames)
    return table.assign(effect=table["effect"] * rows["tokens"], tokens=rows["tokens"]) if "tokens" in rows else table
