"""The passes of `edge_patching`: estimate every edge, and patch all of them, a list, or the best of a screen."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from analyses.graph_question import GraphProbe, array
from analyses.questions.edge_patching import tables
from analyses.questions.edge_patching.sums import FoldSums
from interp.circuits import search
from interp.circuits.edge_effects import estimates, exact_effects
from interp.circuits.runs import GraphRuns
from interp.data.batches import Unit
from interp.patching.metrics import Score
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Options, Rows

ByEdge = Float[np.ndarray, "pair edge"]
#: The share of an audit's draws that ignores the estimate, so that it can find an edge that the estimate misses.
_UNIFORM = 0.3


class EdgeProbe(GraphProbe):
    def __init__(self, options: Options, context: Context) -> None:
        super().__init__(options, context)
        self.sums = FoldSums(context.units, options.by)
        listed = options.exact if isinstance(options.exact, list) else []
        #: The edges that are patched in every pair.
        self.patched = np.arange(len(self.graph)) if options.exact is True else self.graph.numbers(listed)

    def revisit(self) -> Iterable[Rows]:
        options, spill = self.options, self.context.spill
        for runs in self.groups():
            score = self.score(runs)
            found = {name: estimates(runs, score, name, options.steps).cpu() for name in options.estimator}
            for name, effects in found.items():
                self.sums.add(name, runs.pairs, array(effects))
            yield {"pairs": self.gaps(runs, score)}
            if options.exact:
                yield self._patch(runs, score, {name: array(effects) for name, effects in found.items()})
            for row, pair in enumerate(runs.pairs if options.screen else ()):
                spill.put(("edges", pair.number), **{name: effects[row] for name, effects in found.items()})
        self.sums.join(options.estimator)
        if options.screen:
            yield from self._screen()
        self.sums.join(["exact"])

    def _screen(self) -> Iterator[Rows]:
        options, graph, cpu = self.options, self.graph, torch.device("cpu")
        sizes = np.abs(self.sums.by_fold(options.estimator[0]).sum(0))
        self.patched = graph.numbers(
            self.context.choose("screen", lambda: graph.names(search.ranked(sizes)[: options.screen]), [str(graph)])
        )
        for runs in self.groups("verifying"):
            kept = [self.context.spill.get(("edges", pair.number), cpu) for pair in runs.pairs]
            found = {name: np.stack([array(own[name]) for own in kept]) for name in options.estimator}
            yield self._patch(runs, self.score(runs), found)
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
        """Each pair's sums of errors. Under a screen they are weighted to stand for all the edges."""
        count, shared = len(runs.pairs), len(self.patched)
        edges, weights = np.tile(self.patched, (count, 1)), np.ones((count, shared))
        if self.options.screen:
            drawn, stand_for = zip(*map(self._audit, runs.pairs, next(iter(found.values()))), strict=True)
            edges, weights = np.hstack([edges, np.stack(drawn)]), np.hstack([weights, np.stack(stand_for)])
        pair = runs.everyone.repeat_interleave(edges.shape[1])
        exact = array(exact_effects(runs, score, pair, torch.as_tensor(edges.ravel(), device=runs.device)))
        exact = exact.reshape(edges.shape)
        self.sums.add("exact", runs.pairs, exact[:, :shared])
        frames = []
        for name, estimate in found.items():
            error, size = np.abs(np.take_along_axis(estimate, edges, 1) - exact) * weights, np.abs(exact) * weights
            columns = {"abs_error": error, "abs_exact": size, "missed": size[:, shared:]}
            columns |= {"verified_error": error[:, :shared], "verified_exact": size[:, :shared]}
            sums = {column: values.sum(1) for column, values in columns.items()}
            frames.append(pd.DataFrame({"unit": [pair.number for pair in runs.pairs], "estimator": name, **sums}))
        return {"errors": pd.concat(frames)} if frames else {}

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return tables.of(self.graph, self.sums, self.patched, sample, self.options)
