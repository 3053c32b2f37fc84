"""How far the estimates are from the exact effects: on the edges that were patched, and by an audit on the rest."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from interp.circuits.search import Edges
from interp.results.groupwise import keeping_nan

ByEdge = Float[np.ndarray, "pair edge"]
ByDraw = Float[np.ndarray, "pair draw"]
_KEYS = ["unit", "estimator"]


def on_patched(units: Sequence[int], found: Mapping[str, ByEdge], edges: Edges, exact: ByEdge) -> pd.DataFrame:
    """Each pair's and estimator's sums over some edges that were patched."""
    size = np.abs(exact).sum(1)
    errors = {name: np.abs(estimate[:, edges] - exact).sum(1) for name, estimate in found.items()}
    return pd.concat(
        pd.DataFrame({"unit": units, "estimator": name, "verified_error": error, "verified_exact": size})
        for name, error in errors.items()
    )


def audited(
    units: Sequence[int],
    found: Mapping[str, ByEdge],
    drawn: Int[np.ndarray, "pair draw"],
    weights: ByDraw,
    exact: ByDraw,
    guess: ByEdge,
) -> pd.DataFrame:
    """A row for each pair, estimator and draw. Over a pair's draws, `error` and `missed` sum to those of all the rest.

    `guess` is near |exact| on the rest and zero elsewhere. Only the difference from it has to be sampled.
    """
    count = drawn.shape[1]
    missed = (np.abs(exact) - np.take_along_axis(guess, drawn, 1)) * weights + guess.sum(1)[:, None] / max(count, 1)
    place = {"unit": np.repeat(units, count), "draw": np.tile(np.arange(count), len(units)), "missed": missed.ravel()}
    errors = {name: np.abs(np.take_along_axis(own, drawn, 1) - exact) * weights for name, own in found.items()}
    return pd.concat(pd.DataFrame({**place, "estimator": name, "error": own.ravel()}) for name, own in errors.items())


def by_pair(patched: pd.DataFrame, audit: pd.DataFrame) -> pd.DataFrame:
    """Each pair's and estimator's sums over all the edges that `on_patched` and `audited` rows stand for."""
    sums = keeping_nan(patched.groupby(_KEYS, sort=False), "sum")
    rest = keeping_nan(audit.groupby(_KEYS)[["error", "missed"]], "sum").reindex(sums.index, fill_value=0.0)
    whole = {"abs_error": sums["verified_error"] + rest["error"], "abs_exact": sums["verified_exact"] + rest["missed"]}
    return sums.assign(**whole, missed=rest["missed"]).reset_index()


def remaining(patched: pd.DataFrame, audit: pd.DataFrame, estimator: str) -> pd.DataFrame:
    """For each pair and draw, its part of the error that is left and of Σ |exact|. With nothing left, one row of 0."""
    known = keeping_nan(patched[patched["estimator"] == estimator].groupby("unit")["verified_exact"], "sum")
    if (rows := audit[audit["estimator"] == estimator]).empty:
        return pd.DataFrame({"draw": 0, "abs_error": 0 * known, "abs_exact": known}).reset_index()
    size = rows["missed"] + rows["unit"].map(known) / rows["draw"].nunique()
    return rows[["unit", "draw"]].assign(abs_error=rows["error"], abs_exact=size).reset_index(drop=True)
