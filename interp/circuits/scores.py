"""Every edge's mean effect, as a result of `edge_patching` holds it: summed within a few folds of the pairs.

The folds take a fixed amount of memory. They let a pair be scored by a ranking that it had no part in, and let the
ranking be resampled.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from interp.circuits.graph import EdgeValues, Graph
from interp.errors import NormscopeError, check_choice
from interp.results.contents import ResultContents

FOLDS = 16
_RESAMPLES = 20


def prompt_hash(clean: str) -> str:
    """Identifies a pair by its clean prompt's text, so that it is recognised under any tokenizer, metric or BOS."""
    return hashlib.sha256(clean.encode(errors="replace")).hexdigest()[:16]


def deal_folds(groups: Mapping[str, str | None]) -> dict[str, int]:
    """Each prompt's fold, in any order of the input. A group of prompts shares one, unless it is the only group."""
    first = {group: prompt for prompt, group in sorted(groups.items(), reverse=True) if group is not None}
    leaders = {prompt: prompt if group is None else first[group] for prompt, group in groups.items()}
    leaders = leaders if len(set(leaders.values())) > 1 else {prompt: prompt for prompt in groups}
    folds = {leader: place % FOLDS for place, leader in enumerate(sorted(set(leaders.values())))}
    return {prompt: folds[leader] for prompt, leader in leaders.items()}


@dataclass(frozen=True)
class EdgeScores:
    """One checkpoint's effects, by one estimator."""

    graph: Graph
    sums: Float[np.ndarray, "fold edge"]
    counts: Int[np.ndarray, " fold"]
    folds: Mapping[str, int]  # By `prompt_hash`.
    gap: float  # The mean metric of the clean prompts minus that of the replacement.

    @classmethod
    def of(cls, result: ResultContents, checkpoint: str | None = None, estimator: str | None = None) -> "EdgeScores":
        """By default the first checkpoint's exact effects if it has them all, and otherwise its first estimator's."""
        if (kind := getattr(result, "analysis", type(result).__name__)) != "edge_patching":
            raise NormscopeError(f"Edges are ranked by a result of analyses.edge_patching, not by one of {kind}.")
        checkpoint = next(iter(result.provenance)) if checkpoint is None else checkpoint
        check_choice("checkpoint", checkpoint, result.provenance)
        tables = result._parts[checkpoint].tables
        if "folds" not in tables:
            raise NormscopeError("This result scored only some edges. Rank them all with an estimator, or exact=True.")
        scored = tables["folds"]["estimator"].unique().tolist()
        check_choice("estimator", estimator := estimator or scored[0], scored)
        pairs, rows = tables["pairs"], tables["folds"][tables["folds"]["estimator"] == estimator]
        counts = np.bincount(pairs["fold"])
        sums = rows[[f"fold_{fold}" for fold in range(len(counts))]].to_numpy(float).T
        if not np.isfinite(sums).all():
            raise NormscopeError(f"{checkpoint} overflowed on some pairs, so its edges cannot be ranked.")
        folds = dict(zip(pairs["prompt_hash"], pairs["fold"].tolist(), strict=True))
        return cls(Graph.from_cfg(result.provenance[checkpoint]["graph"]), sums, counts, folds, pairs["gap"].mean())

    def effects(self, without: int | None = None) -> EdgeValues:
        """The mean over all the pairs, or over those outside one fold."""
        return self.weighted(np.arange(len(self.counts)) != without)

    def weighted(self, weights: Float[np.ndarray, " fold"]) -> EdgeValues:
        return weights @ self.sums / (weights @ self.counts)

    def priority(self, effects: EdgeValues, signed: bool) -> EdgeValues:
        """What edges are ranked by: the effect's size, or else how much of the gap is lost without the edge."""
        return -np.copysign(1, self.gap) * effects if signed else np.abs(effects)

    def resampled(self, seed: int) -> Iterator[EdgeValues]:
        """The mean effects in bootstrap resamples of the folds. One fold gives none."""
        filled, random = self.counts > 0, np.random.default_rng(seed)
        return map(
            self.weighted, random.multinomial(filled.sum(), filled / filled.sum(), _RESAMPLES * (filled.sum() > 1))
        )
