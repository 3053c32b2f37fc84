"""The passes of `edge_patching`: estimate every edge, and patch all of them, a list, or the best of a screen."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from analyses.graph_question import GraphProbe
from analyses.intervention import array
from analyses.questions.edge_patching import tables
from analyses.questions.edge_patching.options import EdgeOptions
from analyses.questions.edge_patching.sums import FoldSums
from interp.circuits import search
from interp.circuits.edge_effects import exact_effects
from interp.circuits.edge_estimates import estimates
from interp.circuits.runs import GraphRuns
from interp.data.batches import Unit
from interp.patching.metrics import Score
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Rows

ByEdge = Float[np.ndarray, "pair edge"]
#: The share of an audit's draws that ignores the estimate, so that it can find an edge that the estimate misses.
_UNIFORM = 0.3


def _flat(effects: ByEdge) -> pd.DataFrame:
    return pd.DataFrame({"effect": effects.ravel()})


class EdgeProbe(GraphProbe[EdgeOptions]):
    def __init__(self, options: EdgeOptions, context: Context) -> None:
        super().__init__(options, context)
        self.sums = FoldSums(context.units, options.by)
        self.one_at_a_time = options.exact is True
        #: The edges that are patched in every pair.
        self.patched = np.arange(len(self.graph)) if options.exact is True else self.graph.numbers(options.listed)

    def _estimate(self, runs: GraphRuns) -> Rows:
        score, options = self.score(runs), self.options
        found = {name: array(estimates(runs, score, name, options.steps)) for name in options.estimator}
        rows = {"pairs": self.gaps(runs, score), **{name: _flat(effects) for name, effects in found.items()}}
        return {**rows, **self._patch(runs, score, found)} if options.exact else rows

    def _verify(self, runs: GraphRuns) -> Rows:
        kept = [self.context.spill.get(("edges", pair.number), torch.device("cpu")) for pair in runs.pairs]
        found = {name: np.stack([array(own[name]) for own in kept]) for name in self.options.estimator}
        return self._patch(runs, self.score(runs), found)

    def _summed(self, pairs: Sequence[Unit], rows: Rows) -> Rows:
        """Add a group's effects to the sums, and return its other tables."""
        names = [name for name in (*self.options.estimator, "exact") if name in rows]
        effects = {name: rows[name]["effect"].to_numpy().reshape(len(pairs), -1) for name in names}
        for name, values in effects.items():
            self.sums.add(name, pairs, values)
        for row, pair in enumerate(pairs if self.options.screen and "exact" not in rows else ()):
            self.context.spill.put(("edges", pair.number), **{name: torch.tensor(effects[name][row]) for name in names})
        return {name: table for name, table in rows.items() if name not in names}

    def revisit(self) -> Iterable[Rows]:
        options = self.options
        yield from starmap(self._summed, self.resumable(self.groups, self._estimate))
        self.sums.join(options.estimator)
        if options.screen:
            yield from self._screen()
        self.sums.join(["exact"])

    def _screen(self) -> Iterator[Rows]:
        options, graph = self.options, self.graph
        sizes = np.abs(self.sums.by_fold(options.estimator[0]).sum(0))
        self.patched = graph.numbers(
            self.context.choose("screen", lambda: graph.names(search.ranked(sizes)[: options.screen]), [str(graph)])
        )
        yield from starmap(
            self._summed, self.resumable(self.groups, self._verify, "verifying", given=self.patched.tolist())
        )
        if len(self.patched) < len(graph):
            self.context.notes.append(
                f"Only the top {len(self.patched)} edges were patched in every pair. The error over all edges is "
                f"estimated from those and from {options.audit} others in each pair, drawn at random."
            )

    def _audit(self, pair: Unit, estimate: Float[np.ndarray, " edge"]) -> tuple[Int[np.ndarray, " draw"], np.ndarray]:
        """Some edges outside the screen, and how many each stands for. A larger estimate makes an edge likelier."""
        rest = np.setdiff1d(np.arange(len(self.graph)), self.patched, assume_unique=True)
        if not self.options.screen or not len(rest):
            return rest[:0], np.zeros(0)
        sizes = np.nan_to_num(np.abs(estimate[rest]), posinf=0) + np.finfo(np.float32).tiny
        chances = _UNIFORM / len(rest) + (1 - _UNIFORM) * sizes / sizes.sum()
        random = np.random.default_rng([self.context.seed, *pair.digest.encode()])
        drawn = random.choice(len(rest), self.options.audit, p=chances)
        return rest[drawn], 1 / (chances[drawn] * len(drawn))

    def _patch(self, runs: GraphRuns, score: Score, found: Mapping[str, ByEdge]) -> Rows:
        """The exact effects, and each pair's sums of errors. Under a screen those stand for all the edges."""
        count, shared = len(runs.pairs), len(self.patched)
        edges, weights = np.tile(self.patched, (count, 1)), np.ones((count, shared))
        if self.options.screen:
            drawn, stand_for = zip(*map(self._audit, runs.pairs, next(iter(found.values()))), strict=True)
            edges, weights = np.hstack([edges, np.stack(drawn)]), np.hstack([weights, np.stack(stand_for)])
        pair = runs.everyone.repeat_interleave(edges.shape[1])
        exact = array(exact_effects(runs, score, pair, torch.as_tensor(edges.ravel(), device=runs.device)))
        exact = exact.reshape(edges.shape)
        frames = []
        for name, estimate in found.items():
            error, size = np.abs(np.take_along_axis(estimate, edges, 1) - exact) * weights, np.abs(exact) * weights
            columns = {"abs_error": error, "abs_exact": size, "missed": size[:, shared:]}
            columns |= {"verified_error": error[:, :shared], "verified_exact": size[:, :shared]}
            sums = {column: values.sum(1) for column, values in columns.items()}
            frames.append(pd.DataFrame({"unit": [pair.number for pair in runs.pairs], "estimator": name, **sums}))
        return {"exact": _flat(exact[:, :shared])} | ({"errors": pd.concat(frames)} if frames else {})

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return tables.of(self.graph, self.sums, self.patched, sample, self.options)
