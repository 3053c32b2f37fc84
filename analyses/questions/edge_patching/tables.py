"""The tables of `edge_patching`."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from analyses.questions.edge_patching.options import EdgeOptions
from analyses.questions.edge_patching.sums import FoldSums
from interp.circuits import search
from interp.circuits.graph import Graph
from interp.results import ranges
from interp.results.intervals import UnitStatistics, mean_intervals, ratio

_LARGEST, _SCATTERED = 20, 1000
#: Each edge's mean and the ends of its interval, or NaN for an edge that has none.
_Means = Float[np.ndarray, "3 edge"]


def _columns(name: str, means: _Means) -> dict[str, np.ndarray]:
    return dict(zip([name, f"{name}_low", f"{name}_high"], means, strict=True))


def _errors(sample: UnitStatistics, audited: bool) -> pd.DataFrame:
    columns = {"nmae": ratio("abs_error", "abs_exact", 100, range=ranges.NON_NEGATIVE)}
    if audited:
        columns["verified_nmae"] = ratio("verified_error", "verified_exact", 100, range=ranges.NON_NEGATIVE)
        columns["missed_effect"] = ratio("missed", "abs_exact", 100, range=ranges.NON_NEGATIVE)
    return sample.table("errors", ["estimator"], **columns)


def _means(sums: Float[np.ndarray, "fold edge"], counts: Int[np.ndarray, " fold"], edges: np.ndarray) -> _Means:
    """Only `edges`, a mask, have any."""
    means = np.full((3, len(edges)), np.nan)
    means[:, edges] = mean_intervals(sums[:, edges], counts)
    return means


def edge_tables(
    graph: Graph, sums: FoldSums, patched: search.Edges, sample: UnitStatistics, options: EdgeOptions
) -> dict[str, pd.DataFrame]:
    pairs = sample["pairs"].assign(
        fold=lambda rows: rows["unit"].map(sums.folds), prompt_hash=lambda rows: rows["unit"].map(sums.prompts)
    )
    counts, units = np.bincount(pairs["fold"], minlength=max(sums.folds.values()) + 1), pairs["unit"].tolist()
    is_patched, every = np.isin(np.arange(len(graph)), patched), np.ones(len(graph), bool)
    by_fold = {name: sums.by_fold(name, units) for name in ("exact", *options.estimator)}
    means = {name: _means(own, counts, is_patched if name == "exact" else every) for name, own in by_fold.items()}
    exact = means["exact"]
    if options.tolerance:
        by_fold["effect"] = np.where(is_patched, by_fold["exact"], by_fold[options.estimator[0]])
        means["effect"] = np.where(is_patched, exact, means[options.estimator[0]])
    #: What can rank every edge, the best first.
    rankings = [*["exact"] * bool(is_patched.all()), *["effect"] * bool(options.tolerance), *options.estimator]

    sender, receiver = np.array(graph.senders)[graph.ends[0]], np.array(graph.receivers)[graph.ends[1]]
    names = pd.DataFrame({"edge": graph.names(), "sender": sender, "receiver": receiver})

    def rows_of(estimator: str | None, estimate: _Means) -> pd.DataFrame:
        effect = _columns("effect", np.where(is_patched, exact, estimate))
        columns = _columns("attribution", estimate) | _columns("exact", exact) | effect
        return names.assign(estimator=estimator, **columns).astype({"estimator": "str"})

    if options.estimator:
        edges = pd.concat(rows_of(name, means[name]) for name in options.estimator)
    else:
        edges = rows_of(None, exact * np.nan)[is_patched]
    tables = {"edges": edges, "pairs": pairs.rename(columns={"unit": "pair"})}

    best = names.assign(**_columns("effect", means[rankings[0]] if rankings else exact))
    order = search.ranked(np.abs(best["effect"].to_numpy()))[: len(graph) if rankings else len(patched)]
    drawn = order[: options.drawn]
    tables["circuit"] = best.loc[search.pruned(graph, drawn) if rankings else drawn]
    tables["largest"] = best.loc[order[:_LARGEST]].assign(rank=lambda rows: range(1, len(rows) + 1))
    if "errors" in sample.stats:
        largest = patched[search.ranked(np.abs(exact[0, patched]))[:_SCATTERED]]
        tables["patched"] = edges.loc[largest, ["edge", "estimator", "attribution", "exact"]]
        tables["errors"] = _errors(sample, options.audited)
    if rankings and len(sample.hashes) == len(sums.folds):  # A level of `by=` has no folds of its own.
        frames = [pd.DataFrame(by_fold[name].T).add_prefix("fold_").assign(estimator=name) for name in rankings]
        tables["folds"] = pd.concat(frames)
    return {name: table.reset_index(drop=True) for name, table in tables.items()}
