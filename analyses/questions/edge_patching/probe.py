"""The passes of `edge_patching`: estimate every edge, and patch all, a list, a screen or enough for a tolerance."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch

from analyses.graph_question import GraphProbe
from analyses.intervention import array
from analyses.questions.edge_patching import errors, tables
from analyses.questions.edge_patching.errors import ByEdge
from analyses.questions.edge_patching.options import EdgeOptions
from analyses.questions.edge_patching.sums import FoldSums
from interp import processes
from interp.circuits import audit, search
from interp.circuits.edge_effects import exact_effects, rounding_error
from interp.circuits.edge_estimates import estimates
from interp.circuits.runs import GraphRuns
from interp.data.batches import Unit
from interp.errors import NormscopeError
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Rows

_NO_EDGES = np.zeros(0, int)
#: With no tolerance, the share of all effects above which their rounding error gets a note.
_MOST_ROUNDING = 0.02


def _flat(effects: ByEdge) -> pd.DataFrame:
    return pd.DataFrame({"effect": effects.ravel()})


def _by_edge(table: pd.DataFrame, pairs: Sequence[Unit]) -> ByEdge:
    return table["effect"].to_numpy().reshape(len(pairs), len(table) // len(pairs))


class EdgeProbe(GraphProbe[EdgeOptions]):
    def __init__(self, options: EdgeOptions, context: Context) -> None:
        super().__init__(options, context)
        self.sums = FoldSums(context.units, options.by, len(self.graph))
        self.one_at_a_time = options.exact is True
        #: The edges that are patched in every pair.
        self.patched = np.arange(len(self.graph)) if options.exact is True else self.graph.numbers(options.listed)
        #: What is kept of each pair for the rounds of patching: its estimates, and the first estimator's risk.
        self.kept = [*options.estimator, *["risk"] * options.audited]
        self.verified: list[pd.DataFrame] = []  # From each round, for this process's pairs.
        self.only_group: GraphRuns | None = None

    def groups(self, stage: str = "", wanted: Callable[[Unit], bool] = lambda _: True) -> Iterator[GraphRuns]:
        """If one group holds all the pairs, its runs serve every round."""
        if self.only_group:
            yield from [self.only_group] * all(map(wanted, self.only_group.pairs))
            return
        for runs in super().groups(stage, wanted):
            self.only_group = runs if len(runs.pairs) == len(self.units) else None
            yield runs

    def _patch(
        self, runs: GraphRuns, found: Mapping[str, ByEdge], new: search.Edges, draws: int, seed: list[int]
    ) -> Rows:
        """The exact effects of the `new` edges and their errors, with an audit of those that are not yet patched."""
        rest, units = np.setdiff1d(np.arange(len(self.graph)), self.patched), [pair.number for pair in runs.pairs]
        drawn, weights = np.zeros((len(units), 0), int), np.zeros((len(units), 0))
        if draws:
            randoms = [np.random.default_rng([*seed, *pair.digest.encode()]) for pair in runs.pairs]
            audits = [
                audit.draw_edges(risk, rest, draws, own) for risk, own in zip(found["risk"], randoms, strict=True)
            ]
            drawn, weights = (np.stack(part) for part in zip(*audits, strict=True))
        edges = torch.as_tensor(np.hstack([np.tile(new, (len(units), 1)), drawn]), device=runs.device)
        pair = runs.everyone.repeat_interleave(edges.shape[1])
        exact = array(exact_effects(runs, self.score(runs), pair, edges.flatten()).view(edges.shape))
        rows, own = {"exact": _flat(exact[:, : len(new)])}, {name: found[name] for name in self.options.estimator}
        if not own:
            return rows
        guess = np.zeros((len(units), len(self.graph)))
        if self.options.tolerance:
            guess[:, rest] = np.abs(own[self.options.estimator[0]][:, rest])
        rows["verified"] = errors.on_patched(units, own, new, exact[:, : len(new)])
        return rows | {"audit": errors.audited(units, own, drawn, weights, exact[:, len(new) :], guess)}

    def _estimate(self, runs: GraphRuns) -> Rows:
        score, options, found = self.score(runs), self.options, dict[str, ByEdge]()
        for name in options.estimator:
            values, risk = estimates(runs, score, name, options.steps)
            found[name] = array(values)
            if options.audited and name == options.estimator[0]:
                found["risk"] = array(risk())
        rows = {"pairs": self.gaps(runs, score), **{name: _flat(found[name]) for name in self.kept}}
        if options.exact:
            rows |= self._patch(runs, found, self.patched, 0, [])
        if options.checks_whole_graph:
            effects = found[options.estimator[0]] if options.audited else _by_edge(rows["exact"], runs.pairs)
            rows["rounding"] = pd.DataFrame({"error": array(rounding_error(runs, score)), "size": abs(effects).sum(1)})
        return rows

    def _note_rounding(self, own: list[pd.DataFrame]) -> None:
        error, size = pd.concat(processes.gathered(own))[["error", "size"]].sum()
        if size and error / size > (self.options.tolerance or _MOST_ROUNDING):
            self.context.notes.append(
                f"Rounding alone gives this model's exact effects an error of roughly {100 * error / size:.3g}%, which "
                "no figure here includes. Run again with dtype='float64'."
            )

    def _first_pass(self) -> Iterator[Rows]:
        rounding = []
        for pairs, rows in self.resumable(self.groups, self._estimate):
            found = {name: _by_edge(rows[name], pairs) for name in self.kept}
            for name, values in found.items():
                self.sums.add(name, pairs, values, slice(None))
            for row, pair in enumerate(pairs if self.options.audited else ()):
                self.context.spill.put(("edges", pair.number), **{x: torch.tensor(found[x][row]) for x in found})
            if "exact" in rows:
                self.sums.add("exact", pairs, _by_edge(rows["exact"], pairs), self.patched)
            if "rounding" in rows:
                rounding.append(rows["rounding"])
            yield {"pairs": rows["pairs"]}
            if "verified" in rows:
                yield {"errors": errors.by_pair(rows["verified"], rows["audit"])}
        self.sums.join(self.kept)
        if self.options.checks_whole_graph:
            self._note_rounding(rounding)

    def _revisit(self, new: search.Edges, draws: int, seed: list[int], runs: GraphRuns) -> Rows:
        kept = [self.context.spill.get(("edges", pair.number), torch.device("cpu")) for pair in runs.pairs]
        return self._patch(
            runs, {name: np.stack([array(x[name]) for x in kept]) for name in self.kept}, new, draws, seed
        )

    def _round(self, stage: str, new: search.Edges, draws: int, seed: list[int]) -> list[pd.DataFrame]:
        """Patch some more edges in every pair, and return the audit of the rest for this process's pairs."""
        self.patched, audits = np.concatenate([self.patched, new]), []
        measure, given = partial(self._revisit, new, draws, seed), [self.patched.tolist(), len(new), draws]
        for pairs, rows in self.resumable(self.groups, measure, stage, given=given):
            self.sums.add("exact", pairs, _by_edge(rows["exact"], pairs), new)
            self.verified.append(rows["verified"])
            audits.append(rows["audit"])
        return audits

    def _screen(self) -> Iterator[Rows]:
        options, graph = self.options, self.graph
        sizes = np.abs(self.sums.by_fold(options.estimator[0]).sum(0))
        names = self.context.choose("screen", lambda: graph.names(search.ranked(sizes)[: options.screen]), [str(graph)])
        if audits := self._round("verifying", graph.numbers(names), options.audit, [self.context.seed]):
            yield {"errors": errors.by_pair(pd.concat(self.verified), pd.concat(audits))}
        if len(self.patched) < len(graph):
            self.context.notes.append(
                f"Only the top {len(self.patched)} edges were patched in every pair. The error over all edges is "
                f"estimated from those and from {options.audit} others in each pair, drawn at random."
            )

    def _left(self, audits: list[pd.DataFrame]) -> pd.DataFrame:
        """Each draw's part of the error that is left, in every process's pairs."""
        verified, audited = (pd.concat(processes.gathered(own)) for own in (self.verified, audits))
        rows = errors.remaining(verified, audited, self.options.estimator[0])
        if not np.isfinite(rows[["abs_error", "abs_exact"]].to_numpy()).all():
            raise NormscopeError(f"{self.context.label} overflowed on some pairs, so no tolerance can be reached.")
        return rows

    def _bound(self, audits: list[pd.DataFrame]) -> float:
        rows = self._left(audits)
        by_draw = rows.pivot(index="unit", columns="draw", values="abs_error").to_numpy()
        return audit.upper_bound(by_draw, rows["abs_exact"].sum())

    def _to_tolerance(self, tolerance: float) -> Iterator[Rows]:
        options, seed, estimator = self.options, self.context.seed, self.options.estimator[0]
        schedule = audit.PatchOrder.of(self.graph, *(self.sums.by_fold(name).sum(0) for name in (estimator, "risk")))
        count, draws, rounds = schedule.first, audit.draws_each(len(self.units)), 1
        while True:
            audits = self._round(f"round {rounds}", schedule.order[len(self.patched) : count], draws, [seed, rounds])
            if (bound := self._bound(audits)) <= tolerance:
                break
            count, rounds = schedule.after(count, bound / tolerance), rounds + 1
        # The audit that ended the rounds is biased low, because a high one would not have ended them.
        draws = max(draws, options.audit)
        if audits := self._round("audit", _NO_EDGES, draws, [seed, 0]):
            verified, audited = pd.concat(self.verified), pd.concat(audits)
            counts = pd.DataFrame({"unit": verified["unit"].unique(), "patched": float(count)})
            yield {"errors": errors.by_pair(verified, audited), "patched": counts}
            yield {"remaining": errors.remaining(verified, audited, estimator)}
        left = self._left(audits)
        if (found := left["abs_error"].sum()) > tolerance * (total := left["abs_exact"].sum()):
            self.context.notes.append(
                f"The rounds stopped too early: the fresh audit finds an error of {found / total:.1%}, which is above "
                "the tolerance. Run again with a lower tolerance."
            )
        self.context.notes.append(
            f"{count:,} of the {len(self.graph):,} edges were patched in every pair."
            + f" The error of the rest is from a fresh audit of {draws} in each pair." * (count < len(self.graph))
        )

    def revisit(self) -> Iterable[Rows]:
        yield from self._first_pass()
        if self.options.screen:
            yield from self._screen()
        if self.options.tolerance:
            yield from self._to_tolerance(self.options.tolerance)
        self.sums.join(["exact"])
        self.only_group = None

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return tables.edge_tables(self.graph, self.sums, self.patched, sample, self.options)
