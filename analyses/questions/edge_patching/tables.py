"""The tables of `edge_patching`."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats

from analyses.questions.edge_patching.options import EdgeOptions
from analyses.questions.edge_patching.sums import FoldSums
from interp.circuits import search
from interp.circuits.graph import Graph
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio

_LARGEST, _SCATTERED = 20, 1000


def _means(name: str, sums: Float[np.ndarray, "fold edge"], counts: Int[np.ndarray, " fold"]) -> dict[str, np.ndarray]:
    """Each edge's mean, with Student's 95% interval from the spread between the folds."""
    folds, mean = np.count_nonzero(counts), sums.sum(0) / counts.sum()
    half = np.full_like(mean, np.nan)
    if folds > 1:
        variance = np.square(sums - counts[:, None] * mean).sum(0) * folds / (folds - 1)
        half = stats.t.ppf(0.975, folds - 1) * np.sqrt(variance) / counts.sum()
    return {name: mean, f"{name}_low": mean - half, f"{name}_high": mean + half}


def _errors(sample: UnitStatistics, screened: bool) -> pd.DataFrame:
    columns = {"nmae": ratio("abs_error", "abs_exact", 100, range=ranges.NON_NEGATIVE)}
    if screened:
        columns["verified_nmae"] = ratio("verified_error", "verified_exact", 100, range=ranges.NON_NEGATIVE)
        columns["missed_effect"] = ratio("missed", "abs_exact", 100, range=ranges.NON_NEGATIVE)
    return sample.table("errors", ["estimator"], **columns)


def of(
    graph: Graph, sums: FoldSums, patched: search.Edges, sample: UnitStatistics, options: EdgeOptions
) -> dict[str, pd.DataFrame]:
    pairs = sample["pairs"].assign(
        fold=lambda rows: rows["unit"].map(sums.folds), prompt_hash=lambda rows: rows["unit"].map(sums.prompts)
    )
    counts, units = np.bincount(pairs["fold"], minlength=max(sums.folds.values()) + 1), pairs["unit"].tolist()
    exact = np.full((len(counts), len(graph)), np.nan)
    if len(patched):
        exact[:, patched] = sums.by_fold("exact", units)
    #: What can rank every edge, the best first.
    complete = {"exact": exact} if len(patched) == len(graph) else {}
    complete |= {name: sums.by_fold(name, units) for name in options.estimator}

    sender, receiver = np.array(graph.senders)[graph.ends[0]], np.array(graph.receivers)[graph.ends[1]]
    names = pd.DataFrame({"edge": graph.names(), "sender": sender, "receiver": receiver})
    exact_means = _means("exact", exact, counts)
    estimators: list[Any] = [*options.estimator] or [None]
    by_estimator = [
        names.assign(estimator=name, **_means("attribution", complete.get(name, exact * np.nan), counts), **exact_means)
        for name in estimators
    ]
    edges = pd.concat(by_estimator).astype({"estimator": "str"})
    tables = {"edges": edges if options.estimator else edges.loc[np.sort(patched)]}
    tables["pairs"] = pairs.rename(columns={"unit": "pair"})

    best = names.assign(**_means("effect", next(iter(complete.values()), exact), counts))
    order = search.ranked(np.abs(best["effect"].to_numpy()))[: len(graph) if complete else len(patched)]
    drawn = order[: options.drawn]
    tables["circuit"] = best.loc[search.pruned(graph, drawn) if complete else drawn]
    tables["largest"] = best.loc[order[:_LARGEST]].assign(rank=lambda rows: range(1, len(rows) + 1))
    if "errors" in sample.stats:
        largest = patched[search.ranked(np.abs(exact_means["exact"][patched]))[:_SCATTERED]]
        tables["patched"] = edges.loc[largest, ["edge", "estimator", "attribution", "exact"]]
        tables["errors"] = _errors(sample, bool(options.screen))
    if complete and len(sample.hashes) == len(sums.folds):  # A level of `by=` has no folds of its own.
        frames = [pd.DataFrame(own.T).add_prefix("fold_").assign(estimator=name) for name, own in complete.items()]
        tables["folds"] = pd.concat(frames)
    return {name: table.reset_index(drop=True) for name, table in tables.items()}
