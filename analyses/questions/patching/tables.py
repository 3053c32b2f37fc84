"""The tables that users see."""

import numpy as np
import pandas as pd

from analyses.neurons import ADDED_NEURONS
from analyses.questions.patching.alignment import GROUPS_DRAWN, UNNAMED, Alignment
from analyses.questions.patching.choices import drawn_heads
from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.statistics import (
    AGREEMENT,
    PLACE,
    SERIES,
    by_estimator,
    cell_names,
    head_names,
    normalised,
)
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context

_EFFECTS = ["exact", "attribution"]
_CELLS_AT_ONCE = 5000


def _panel(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(panel=table["site"] + ", " + table["direction"].str.replace("_", " "))


def _in_order(table: pd.DataFrame, options: PatchingOptions) -> pd.DataFrame:
    """Sites, estimators and causes in the order that they were asked for, which grouping loses."""
    order = {"site": options.setup.sites, "direction": options.setup.directions}
    order |= {"estimator": options.setup.estimators, "cause": [*options.cause_names, "interaction"]}
    keys = [key for key in order if key in table]

    def rank(column: pd.Series) -> pd.Series:
        return column.map({name: index for index, name in enumerate(order[column.name])})

    return _panel(table.sort_values(keys, key=rank, kind="stable", ignore_index=True))


def _means(rows: pd.DataFrame, keys: list[str], sample: UnitStatistics) -> pd.DataFrame:
    """Each cell's mean effects. One is null unless every pair has it: a screen's pairs are no fair sample."""
    cells = rows.groupby(keys, dropna=False, sort=False)
    table = cells["needed"].agg(pairs="size", live="any").reset_index()
    cell = cells.ngroup().to_numpy()
    weights = rows.get("tokens", np.ones(len(rows)))
    columns = {name: (rows[name] * weights, weights) for name in _EFFECTS}
    columns |= {f"{name}_normalised": (normalised(rows[name], rows), rows["usable"]) for name in _EFFECTS}
    stats = pd.DataFrame({"unit": rows["unit"], "cell": cell})
    for name, (values, counts) in columns.items():
        stats[name], stats[f"{name}_count"] = values, np.asarray(counts, float)
    sums = {name: np.bincount(cell, stats[name]) for name in stats.columns[2:]}
    found: dict[str, np.ndarray] = {}
    for name in columns:
        with np.errstate(invalid="ignore"):
            mean = sums[name] / sums[f"{name}_count"]
        bounds = np.where(np.bincount(cell, stats[f"{name}_count"] > 0) > 1, mean, np.nan)
        found |= {name: mean, f"{name}_low": bounds, f"{name}_high": bounds.copy()}
    # Intervals are needed only where a patch can have an effect, and are taken a block of cells at a time.
    wanted, means = np.flatnonzero(table["live"]), {name: ratio(name, f"{name}_count") for name in columns}
    for start in range(0, len(wanted), _CELLS_AT_ONCE):
        block = wanted[start : start + _CELLS_AT_ONCE]
        part = sample.with_stats({"cells": stats[np.isin(cell, block)]}).table("cells", ["cell"], **means)
        for name in part.filter(regex="_(low|high)$"):
            found[name][block] = part[name]
    found |= {f"error{kind}": found[f"attribution{kind}"] - found[f"exact{kind}"] for kind in ("", "_normalised")}
    return pd.concat([table, pd.DataFrame(found)], axis=1)


def _largest_heads(rows: pd.DataFrame, context: Context, name: str) -> pd.DataFrame:
    """A map by head and position has a row for each of the heads with the largest effects."""
    heads = pd.DataFrame(drawn_heads(rows, context, name), columns=["layer", "head"])
    return rows.merge(heads.assign(y=range(len(heads)), row=head_names))


def _place_names(rows: pd.DataFrame) -> pd.Series:
    """A map's cells in words: "a9.h9", "Layer 3 at S2", or with no roles "Layer 3 at position 7"."""
    places = rows.reindex(columns=["role", "position"]).astype({"role": "string", "position": "Int64"})
    place = places["role"].where(places["position"].isna(), "position " + places["position"].astype("string"))
    label = " (" + rows["label"].astype("string").str.strip().where(places["position"].notna()) + ")"
    group = (", " + rows["panel"].astype(str).str.lower()).where(rows["panel"] != "", "")
    part = head_names(rows).where(rows["head"].notna(), "Layer " + rows["layer"].astype(str))
    return (part + (" at " + place).fillna("") + label.fillna("") + group).astype(str)


def _by_role(rows: pd.DataFrame) -> pd.DataFrame:
    """Each pair's effect at each role, and the sum of those at its other positions. NaN is never dropped."""
    rows = rows[rows["position"].notna() & rows["unit"].isin(rows["unit"][rows["role"].notna()])]
    unnamed, keys = rows[rows["role"].isna()], ["unit", *SERIES, "layer", "head"]
    groups = unnamed.groupby(keys, dropna=False, sort=False)
    sums = groups.agg(needed=("needed", "any"), span=("span", "first"), usable=("usable", "first")).reset_index()
    for name in _EFFECTS:
        sums[name] = np.bincount(groups.ngroup(), unnamed[name], len(sums))
    return pd.concat([rows[rows["role"].notna()], sums.assign(role=UNNAMED)])[[*sums, "role"]].reset_index(drop=True)


def _maps(cells: pd.DataFrame, roles: pd.DataFrame | None, alignment: Alignment, context: Context) -> pd.DataFrame:
    """What the heat maps draw: a grid of `x` and `y` for each series and `panel`, from the first live position on."""
    whole = cells[cells["position"].isna()]
    if alignment.by_role and roles is not None:
        placed = roles.assign(x=roles["role"].map(alignment.role_order), label=roles["role"], panel="")
    else:
        placed = cells[cells["group"].fillna(GROUPS_DRAWN) < GROUPS_DRAWN].sort_values("group", kind="stable")
        names = "Template " + (placed["group"] + 1).astype(str) if len(alignment.groups) > 1 else ""
        placed = placed.assign(x=placed["position"], panel=names)
    first = placed["x"].where(placed["live"]).groupby(placed["panel"]).transform("min")
    placed = placed[placed["x"] >= first.fillna(0)]
    by_head = placed[placed["head"].notna()].groupby([*SERIES, "panel"], dropna=False, sort=False)
    layers = pd.concat([whole.assign(x=whole["head"].fillna(0), panel=""), placed[placed["head"].isna()]])
    heads = [_largest_heads(rows, context, str(key)) for key, rows in by_head]
    table = pd.concat([layers.assign(y=layers["layer"]), *heads])
    values = [f"{name}{kind}" for kind in ("", "_normalised") for name in (*_EFFECTS, "error")]
    values += [f"{name}_{end}" for name in _EFFECTS for end in ("low", "high")]
    table = table.reset_index(drop=True).assign(name=_place_names)
    table = table.reindex(columns=[*SERIES, "panel", "x", "y", "label", "row", "name", *values])
    return table.astype({"x": int, "y": int, "label": "string", "row": "string"})


def errors(sample: UnitStatistics, options: PatchingOptions) -> dict[str, pd.DataFrame]:
    columns = {"nmae": ratio("abs_error", "abs_exact", 100, range=ranges.NON_NEGATIVE)}
    if options.is_complete:
        columns |= AGREEMENT
    per_gap = ratio("normalised_error", "usable", range=ranges.NON_NEGATIVE)
    tables = {
        "errors": sample.table("sites", SERIES, **columns),
        "layers": sample.table("layers", [*SERIES, "layer"], **columns, normalised_error=per_gap),
    }
    if options.screen:
        tables["screening"] = sample.table(
            "sites",
            SERIES,
            verified_nmae=ratio("verified_error", "verified_exact", 100, range=ranges.NON_NEGATIVE),
            missed_effect=ratio("missed", "abs_exact", 100, range=ranges.NON_NEGATIVE),
        )
    if options.cause_names:
        keys = ["site", "direction", "cause"]
        parts = {"share": ratio("removed", "abs_error", 100), "nmae_points": ratio("removed", "abs_exact", 100)}
        order = {cause: index for index, cause in enumerate([*options.cause_names, "interaction"])}
        tables["causes"] = sample.table("causes", keys, **parts).assign(order=lambda table: table["cause"].map(order))
        tables["causes_by_layer"] = sample.table("causes", [*keys, "layer"], **parts)
    return {name: _in_order(table, options) for name, table in tables.items() if len(table)}


def pairs(sample: UnitStatistics, options: PatchingOptions) -> pd.DataFrame:
    table = sample.restrict(sample["pairs"])
    if options.has_gap:
        table = table.assign(zero_gap=~table["usable"])
    return table.drop(columns=["span", "usable", "total"], errors="ignore").rename(columns={"unit": "pair"})


def _averaged(
    rows: pd.DataFrame, sample: UnitStatistics, alignment: Alignment, context: Context
) -> dict[str, pd.DataFrame]:
    """The tables `cells`, `roles` and `maps`."""
    means = _means(rows, [*SERIES, "group", *PLACE], sample)
    means = means.merge(alignment.labels.astype({"group": "Int64"}), how="left")
    cells = _panel(means.drop(columns="label")).assign(cell=cell_names)
    tables = {"cells": cells.assign(name=cells["cell"].str.replace(r"^(\d+)\.", r"a\1.h", regex=True))}
    if rows["role"].notna().any():
        tables["roles"] = _means(_by_role(rows), [*SERIES, "layer", "role", "head"], sample)
    return tables | {"maps": _maps(means, tables.get("roles"), alignment, context)}


def _of_added_neurons(
    cells: pd.DataFrame, sample: UnitStatistics, options: PatchingOptions, alignment: Alignment, context: Context
) -> dict[str, pd.DataFrame]:
    """As for mlp_out, when only the neurons that a twin's recipe added are patched."""
    cells = cells[cells["site"] == "mlp_out"]
    cells = cells.assign(**{name: cells[f"{ADDED_NEURONS} {name}"] for name in ["exact", *options.setup.estimators]})
    rows = by_estimator(cells, options).merge(alignment.tokens.drop(columns="group"), how="left")
    found = _averaged(rows, sample, alignment, context)
    return {ADDED_NEURONS: found["cells"].assign(basis="built in"), "added_maps": found["maps"]}


def of_effects(
    cells: pd.DataFrame, sample: UnitStatistics, options: PatchingOptions, alignment: Alignment, context: Context
) -> dict[str, pd.DataFrame]:
    rows = by_estimator(cells, options).merge(alignment.tokens.drop(columns="group"), how="left")
    effects = rows[["unit", *SERIES, *PLACE, *_EFFECTS]].assign(
        **{f"{name}_normalised": normalised(rows[name], rows, np.nan) for name in _EFFECTS},
        **{name: rows[name] for name in ("how", "token", "corrupt_token", "role", "group")},
        **{f"linear_{cause}": rows[cause] for cause in options.cause_names},
    )
    tables = {
        "effects": effects.rename(columns={"unit": "pair"}),
        "pairs": pairs(sample, options).assign(group=lambda table: table["pair"].map(alignment.group)),
        **_averaged(rows, sample, alignment, context),
    }
    if f"{ADDED_NEURONS} exact" in cells:
        tables |= _of_added_neurons(cells, sample, options, alignment, context)
    if options.has_errors:
        tables |= errors(sample, options)
    if options.together:
        keys = ["site", "direction", "method", "k", "layer", "head"]
        effect = ratio("effect", "tokens" if options.setup.on_text else None)
        curve = sample.table("recovery", keys, recovery=ratio("recovery", "usable"), effect=effect)
        curve = curve.assign(added=head_names).sort_values("method", key=lambda x: x != "exact", kind="stable")
        tables["recovery"] = _in_order(curve, options)
    return tables
