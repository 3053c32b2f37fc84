"""A number for every edge, by which edges are ranked: from a result of `edge_patching`, or from a circuit file.

A result holds them summed within a few folds of the pairs. The folds take a fixed amount of memory. They let a pair be
scored by a ranking that it had no part in, and let the ranking be resampled.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from interp.circuits.folds import group_digest
from interp.circuits.graph import EdgeValues, Graph
from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents

_RESAMPLES = 20
#: An effect is exact or estimated. A ranking score has an effect's sign, but not its size. A score is another tool's.
Quantity = Literal["effect", "ranking score", "score"]


def quantity_of(estimator: str) -> Quantity:
    return "ranking score" if estimator == "integrated" else "effect"


@dataclass(frozen=True)
class Meaning:
    """What the numbers on some edges are."""

    quantity: Quantity = "effect"
    helping: Literal[-1, 1] | None = None  # The sign that an edge has if it helps the task, where that is known.

    @property
    def to_score(self) -> int:
        """The factor that gives a file's scores, in which an edge that helps is positive."""
        return 1 if self.quantity == "score" else self.helping or -1


def _folds(pairs: pd.DataFrame, units: pd.DataFrame) -> dict[str, frozenset[int]]:
    """The folds in which each prompt and each group was read."""
    digests = list(zip(pairs["prompt_hash"], pairs["fold"].tolist(), strict=True))
    if "group" in units:
        groups = zip(pairs["pair"].map(units.set_index("unit")["group"]), pairs["fold"].tolist(), strict=True)
        digests += [(group_digest(str(group)), fold) for group, fold in groups if pd.notna(group)]
    folds: dict[str, frozenset[int]] = {}
    for digest, fold in digests:
        folds[digest] = folds.get(digest, frozenset()) | {fold}
    return folds


@dataclass(frozen=True)
class EdgeScores:
    """One checkpoint's numbers, by one estimator."""

    graph: Graph
    sums: Float[np.ndarray, "fold edge"]
    counts: Int[np.ndarray, " fold"]
    folds: Mapping[str, frozenset[int]]  # By the digests of the pairs that were read; see `folds.digests_of`.
    meaning: Meaning

    @classmethod
    def of(
        cls, result: "ResultContents | EdgeScores", checkpoint: str | None = None, estimator: str | None = None
    ) -> "EdgeScores":
        """By default the first checkpoint's, and the first of the rankings in its table `folds`."""
        if isinstance(result, EdgeScores):
            if checkpoint or estimator:
                raise NormscopeError("A circuit file holds one ranking, so name no checkpoint and no estimator.")
            return result
        if (kind := getattr(result, "analysis", type(result).__name__)) != "edge_patching":
            raise NormscopeError(
                f"Edges are ranked by a result of analyses.edge_patching or by a circuit file's path, not by {kind}."
            )
        checkpoint = next(iter(result.provenance)) if checkpoint is None else checkpoint
        check_choice("checkpoint", checkpoint, result.provenance)
        part = result._parts[checkpoint]
        if "folds" not in part.tables:
            raise NormscopeError("This result scored only some edges. Rank them all with an estimator, or exact=True.")
        pairs, rows = part.tables["pairs"], part.tables["folds"]
        scored = rows["estimator"].unique().tolist()
        check_choice("estimator", estimator := estimator or scored[0], scored)
        counts = np.bincount(pairs["fold"])
        sums = rows.loc[rows["estimator"] == estimator, [f"fold_{n}" for n in range(len(counts))]].to_numpy(float).T
        if not np.isfinite(sums).all():
            raise NormscopeError(f"{checkpoint} overflowed on some pairs, so its edges cannot be ranked.")
        # Replacing an edge that helps moves the metric from the clean run's value towards the replacement's.
        meaning = Meaning(quantity_of(estimator), 1 if pairs["gap"].mean() < 0 else -1)
        graph = Graph.from_cfg(result.provenance[checkpoint]["graph"])
        return cls(graph, sums, counts, _folds(pairs, part.units), meaning)

    def folds_with(self, digests: Collection[str]) -> frozenset[int]:
        return frozenset(fold for digest in digests for fold in self.folds.get(digest, ()))

    def means(self, without: Collection[int] = ()) -> EdgeValues:
        """The mean over the pairs that are outside some folds."""
        return self.weighted(~np.isin(np.arange(len(self.counts)), list(without)))

    def weighted(self, weights: Float[np.ndarray, " fold"]) -> EdgeValues:
        return weights @ self.sums / (weights @ self.counts)

    def priority(self, means: EdgeValues, signed: bool) -> EdgeValues:
        """What edges are ranked by: their size, or else how much they help."""
        if not signed:
            return np.abs(means)
        if self.meaning.helping is None:
            raise NormscopeError("This circuit file does not say which sign helps the task, so rank its edges by size.")
        return self.meaning.helping * means

    def resampled(self, seed: int) -> Iterator[EdgeValues]:
        """The means in bootstrap resamples of the folds. One fold gives none."""
        filled, random = self.counts > 0, np.random.default_rng(seed)
        return map(
            self.weighted, random.multinomial(filled.sum(), filled / filled.sum(), _RESAMPLES * (filled.sum() > 1))
        )
