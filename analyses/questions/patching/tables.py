"""The tables that users see."""

import numpy as np
import pandas as pd

from analyses.questions.patching.alignment import DRAWN, Alignment
from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.statistics import PLACE, SERIES, by_estimator, cell_names, normalised
from interp.results.intervals import UnitStatistics, ratio

_EFFECTS = ["exact", "attribution"]
_HEADS_DRAWN = 20
_CELLS_AT_ONCE = 5000


def _panel(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(panel=table["site"] + ", " + table["direction"].str.replace("_", " "))


def _in_order(table: pd.DataFrame, options: PatchingOptions) -> pd.DataFrame:
    """Sites, estimators and causes in the order that they were asked for, which the bootstrap's tables lose."""
    order = {"site": options.setup.sites, "direction": options.setup.directions}
    order |= {"estimator": options.setup.estimators, "cause": [*options.cause_names, "interaction"]}
    keys = [key for key in order if key in table]

    def rank(column: pd.Series) -> pd.Series:
        return column.map({name: index for index, name in enumerate(order[column.name])})

    return _panel(table.sort_values(keys, key=rank, kind="stable", ignore_index=True))


def _means(rows: pd.DataFrame, keys: list[str], sample: UnitStatistics) -> pd.DataFrame:
    """A mean is null unless every pair has the value, since the pairs that a screen patched are no fair sample."""
    cells = rows.groupby(keys, dropna=False, sort=False)
    table = cells["needed"].agg(pairs="size", live="any").reset_index()
    cell = cells.ngroup().to_numpy()
    columns = {name: (rows[name], np.ones(len(rows))) for name in _EFFECTS}
    columns |= {f"{name}_normalised": (normalised(rows[name], rows), rows["usable"]) for name in _EFFECTS}
    found: dict[str, np.ndarray] = {}
    for name, (values, counts) in columns.items():
        with np.errstate(invalid="ignore"):
            mean = np.bincount(cell, values) / np.bincount(cell, counts)
        several = np.bincount(cell, counts) > 1
        bounds = np.tile(np.where(several, mean, np.nan), (2, 1))
        stats = pd.DataFrame({"unit": rows["unit"], "cell": cell, "value": values, "count": counts})
        # The bootstrap is spared the cells that are zero in every pair, and takes the rest a block at a time.
        wanted = np.flatnonzero(table["live"] & several & np.isfinite(mean))
        for start in range(0, len(wanted), _CELLS_AT_ONCE):
            block = wanted[start : start + _CELLS_AT_ONCE]
            part = UnitStatistics({"cells": stats[np.isin(cell, block)]}, sample.hashes, sample.seed)
            bounds[:, block] = part.table("cells", ["cell"], mean=ratio("value", "count"))[["mean_low", "mean_high"]].T
        found |= {name: mean, f"{name}_low": bounds[0], f"{name}_high": bounds[1]}
    found |= {f"error{kind}": found[f"attribution{kind}"] - found[f"exact{kind}"] for kind in ("", "_normalised")}
    return pd.concat([table, pd.DataFrame(found)], axis=1)


def _largest_heads(rows: pd.DataFrame) -> pd.DataFrame:
    """A map by head and position has a row for each of the heads with the largest effects."""
    size = rows["exact"].fillna(rows["attribution"]).abs().groupby([rows["layer"], rows["head"]]).sum()
    heads = size.sort_values(ascending=False, kind="stable")[:_HEADS_DRAWN].sort_index().index.to_frame(index=False)
    names = heads["layer"].astype(str) + "." + heads["head"].astype(str)
    return rows.merge(heads.assign(y=range(len(heads)), row=names))


def _maps(cells: pd.DataFrame, roles: pd.DataFrame | None, alignment: Alignment) -> pd.DataFrame:
    """What the heat maps draw: a grid of `x` and `y` for each series and `panel`."""
    whole, everyone = cells[cells["position"].isna()], f"n={len(alignment.group)}"
    if alignment.by_role and roles is not None:
        placed = roles.assign(x=roles["role"].map(alignment.role_order), label=roles["role"], panel=everyone)
    else:
        placed = cells[cells["group"].fillna(DRAWN) < DRAWN].sort_values("group", kind="stable")
        prefix = "#" + placed["group"].astype(str) + " " if len(alignment.groups) > 1 else ""
        placed = placed.assign(x=placed["position"], panel=prefix + "n=" + placed["pairs"].astype(str))
    by_head = placed[placed["head"].notna()].groupby([*SERIES, "panel"], dropna=False, sort=False)
    layers = pd.concat([whole.assign(x=whole["head"], panel=everyone), placed[placed["head"].isna()]])
    table = pd.concat([layers.assign(y=layers["layer"]), *(_largest_heads(rows) for _, rows in by_head)])
    values = [f"{name}{kind}" for kind in ("", "_normalised") for name in (*_EFFECTS, "error")]
    table = table.reset_index(drop=True).reindex(columns=[*SERIES, "panel", "x", "y", "label", "row", *values])
    return table.astype({"x": int, "y": int, "label": "str", "row": "str"})


def _errors(sample: UnitStatistics, options: PatchingOptions) -> dict[str, pd.DataFrame]:
    columns = {"nmae": ratio("abs_error", "abs_exact", 100)}
    if options.is_complete:
        columns |= {name: ratio(name, "ranked") for name in ("rank_correlation", "top_k_recall")}
    per_gap = ratio("normalised_error", "usable")
    tables = {
        "errors": sample.table("sites", SERIES, **columns),
        "layers": sample.table("layers", [*SERIES, "layer"], **columns, normalised_error=per_gap),
    }
    if options.screen:
        tables["screening"] = sample.table(
            "sites",
            SERIES,
            verified_nmae=ratio("verified_error", "verified_exact", 100),
            missed_effect=ratio("missed", "abs_exact", 100),
        )
    if options.cause_names:
        keys = ["site", "direction", "cause"]
        parts = {"share": ratio("removed", "abs_error", 100), "nmae_points": ratio("removed", "abs_exact", 100)}
        order = {cause: index for index, cause in enumerate([*options.cause_names, "interaction"])}
        tables["causes"] = sample.table("causes", keys, **parts).assign(order=lambda table: table["cause"].map(order))
        tables["causes_by_layer"] = sample.table("causes", [*keys, "layer"], **parts)
    return tables


def of(
    cells: pd.DataFrame, sample: UnitStatistics, options: PatchingOptions, alignment: Alignment
) -> dict[str, pd.DataFrame]:
    rows = by_estimator(cells, options).merge(alignment.tokens.drop(columns="group"), how="left")
    effects = rows[["unit", *SERIES, *PLACE, *_EFFECTS]].assign(
        **{f"{name}_normalised": normalised(rows[name], rows, np.nan) for name in _EFFECTS},
        **{name: rows[name] for name in ("how", "token", "corrupt_token", "role", "group")},
        **{f"linear_{cause}": rows[cause] for cause in options.cause_names},
    )
    pairs = sample["pairs"].assign(zero_gap=~sample["pairs"]["usable"], group=lambda t: t["unit"].map(alignment.group))
    tables = {
        "effects": effects.rename(columns={"unit": "pair"}),
        "pairs": pairs.drop(columns=["span", "usable"]).rename(columns={"unit": "pair"}),
    }
    means = _means(rows, [*SERIES, "group", *PLACE], sample)
    means = means.merge(alignment.labels.astype({"group": "Int64"}), how="left")
    tables["cells"] = _panel(means.drop(columns="label")).assign(cell=cell_names)
    if len(named := rows[rows["role"].notna()]):
        tables["roles"] = _means(named, [*SERIES, "layer", "role", "head"], sample)
    tables["maps"] = _maps(means, tables.get("roles"), alignment)
    others = _errors(sample, options) if options.has_errors else {}
    if options.together:
        keys = ["site", "direction", "method", "k", "layer", "head"]
        curve = sample.table("recovery", keys, recovery=ratio("recovery", "usable"), effect="effect")
        others["recovery"] = curve.sort_values("method", key=lambda names: names != "exact", kind="stable")
    return tables | {name: _in_order(table, options) for name, table in others.items() if len(table)}
