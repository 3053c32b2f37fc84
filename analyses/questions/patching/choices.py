"""The cells and heads that patching picks by their effects. The baseline picks, so that differences compare alike."""

import numpy as np
import pandas as pd

from analyses.questions.patching.options import PatchingOptions
from interp.data.batches import Unit
from interp.runner import Context

_HEADS_DRAWN = 20
_CELL = ["site", "direction", "group", "layer", "position", "head"]


def _shape(context: Context) -> list[int]:
    architecture = context.model.architecture
    return [architecture.n_layers, architecture.n_heads, architecture.n_kv_heads, architecture.d_model]


def generator(context: Context, unit: Unit, *names: str) -> np.random.Generator:
    """For a pair's audit. It follows from the pair's tokens, and not from its place in the input."""
    return np.random.default_rng([context.seed, *" ".join([unit.digest, *names]).encode()])


def screen(cells: pd.DataFrame, options: PatchingOptions, context: Context) -> None:
    """Set `weight` and `how`: the same top cells for all the pairs that are aligned, and a sample of the rest."""
    live = cells[cells["needed"]].fillna({"group": 0, "position": -1, "head": -1})

    def top() -> list[list[object]]:
        size = live[options.setup.estimators[0]].abs().fillna(np.inf).groupby([live[key] for key in _CELL]).sum()
        ranks = size.groupby(_CELL[:3]).rank(method="first", ascending=False)
        return size[ranks <= options.screen].index.to_frame().astype(object).to_numpy().tolist()

    # A cell's position means the same only in checkpoints that read the same tokens.
    chosen = context.choose("screened cells", top, [*_shape(context), context.model.encoder.vocabulary_digest])
    best = pd.MultiIndex.from_frame(live[_CELL]).isin(set(map(tuple, chosen)))
    cells.loc[live.index[best], ["weight", "how"]] = [1.0, "verified"]
    units, weights = {unit.number: unit for unit in context.units}, dict[int, float]()
    for (unit, *names), rows in live[~best].groupby(["unit", "site", "direction"]):
        drawn = generator(context, units[unit], *names).permutation(rows.index)[: options.audit]
        weights |= dict.fromkeys(drawn, len(rows) / len(drawn))
    cells.loc[list(weights), "weight"], cells.loc[list(weights), "how"] = list(weights.values()), "audited"


def _largest(values: pd.Series, rows: pd.DataFrame, count: int) -> list[list[int]]:
    totals = values.groupby([rows["layer"], rows["head"]]).sum().sort_values(ascending=False, kind="stable")
    return [[int(layer), int(head)] for layer, head in totals.index[:count]]


def heads(cells: pd.DataFrame, options: PatchingOptions, context: Context) -> dict[str, list[list[int]]]:
    """The heads to patch together, by "site direction": the user's, or those that move the metric the most."""
    series = cells.groupby(["site", "direction"])
    if not isinstance(count := options.together, int):
        return {" ".join(key): [list(head) for head in count or ()] for key, _ in series}

    def top() -> dict[str, list[list[int]]]:
        effect = cells["exact" if options.is_complete else options.setup.estimators[0]]
        effect = effect * np.sign(cells["span"]) * cells.get("tokens", 1)
        return {" ".join(key): _largest(effect[rows.index], rows, count) for key, rows in series}

    return context.choose("top heads", top, _shape(context))


def drawn_heads(rows: pd.DataFrame, context: Context, name: str) -> list[list[int]]:
    """The rows of a map by head and position: the heads with the largest effects, in the model's order."""
    largest = sorted(_largest(rows["exact"].fillna(rows["attribution"]).abs(), rows, _HEADS_DRAWN))
    return context.memo.setdefault(f"drawn heads {name} {_shape(context)}", largest)
