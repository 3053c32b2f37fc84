"""The passes of `faithfulness`: one under each circuit's mask, and one with no edges."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from analyses.graph_question import GraphProbe
from analyses.intervention import array
from analyses.questions.faithfulness import candidates
from analyses.questions.faithfulness.options import FaithfulnessOptions
from interp.circuits.folds import digests_of
from interp.circuits.masked_pass import masked_final
from interp.circuits.runs import GraphRuns
from interp.circuits.scores import EdgeScores
from interp.data.batches import Unit
from interp.errors import NormscopeError, UnsupportedError
from interp.results import ranges
from interp.results.groupwise import keeping_nan
from interp.results.intervals import UnitStatistics, ratio
from interp.runner import Context, Rows

_OR_LIKE = "counting mirrors and members of the same group"
_FIX = "Give other pairs, or pass held_out=False to accept a score that flatters it."


class FaithfulnessProbe(GraphProbe[FaithfulnessOptions]):
    def __init__(self, options: FaithfulnessOptions, context: Context) -> None:
        super().__init__(options, context)
        digests = {unit.number: digests_of(unit) for unit in context.units}
        if options.circuit is not None:
            self.candidates = candidates.of_circuit(options.circuit, self.graph, options)
            chosen_on, every = options.circuit._chosen_on, frozenset([0])
            folds = {number: every if own & chosen_on else candidates.NO_FOLDS for number, own in digests.items()}
        else:
            scores = self._scores()
            self.candidates = candidates.of_ranking(scores, options)
            every = frozenset(np.flatnonzero(scores.counts).tolist())
            folds = {number: scores.folds_with(own) for number, own in digests.items()}
        #: For each pair, the folds that its circuit is chosen without.
        self.folds = folds if options.held_out else dict.fromkeys(folds, candidates.NO_FOLDS)
        self.left_out = {number for number, own in self.folds.items() if own == every}
        self._note(sum(map(bool, folds.values())))

    def _scores(self) -> EdgeScores:
        options, label, labels = self.options, self.context.label, self.options.rankings
        source = options.ranked_on or (labels[0] if len(labels) == 1 else label)
        if source not in labels:
            raise NormscopeError(
                f"The ranking has no checkpoint {source!r}. Name one with ranked_on=: {', '.join(map(repr, labels))}."
            )
        scores = EdgeScores.of(options.ranking, source, options.estimator)
        if str(scores.graph) != str(self.graph):
            raise UnsupportedError(f"The ranking is of a model with {scores.graph}, and this one has {self.graph}.")
        self.context.provenance["ranked_on"] = source
        if source not in (label, None):
            self.context.notes.append(f"The circuits were chosen in {source}.")
        if not (options.sizes or options.ranks_by_sign):
            self.context.notes.append("There is no CPR, because the file does not say which sign helps the task.")
        return scores

    def _note(self, chose: int) -> None:
        total, left_out = len(self.context.units), len(self.left_out)
        if left_out == total:
            raise NormscopeError(f"Every pair here helped to choose the circuit, {_OR_LIKE}. {_FIX}")
        if not self.options.held_out:
            fate = "They flatter it."
        elif left_out == chose:
            fate = "They are left out."
        else:
            fate = "Each is scored with the circuit that the other folds of the pairs choose."
            fate += f" For {left_out} there is no other fold, so they are left out." * bool(left_out)
        if chose:
            self.context.notes.append(f"{chose} of the {total} pairs helped to choose the circuit, {_OR_LIKE}. {fate}")

    def _is_scored(self, unit: Unit) -> bool:
        return unit.number not in self.left_out

    def _measure(self, runs: GraphRuns) -> Rows:
        score, units = runs.score(self.options.metric, runs.clean.final), [pair.number for pair in runs.pairs]
        folds = [self.folds[number] for number in units]
        full = array(score(runs.clean.final, runs.everyone))
        empty = array(score(runs.final(runs.replaced_residual, runs.visitor()), runs.everyone))
        frames = []
        for candidate in self.candidates:
            if candidate.size >= len(self.graph) and self.options.ranking is not None:
                own = full
            else:
                at = candidates.columns_kept(candidate.heads, runs) if candidate.heads else None
                final = masked_final(runs, candidates.edges_kept(candidate, runs, folds), at)
                own = array(score(final, runs.everyone))
            columns = {"score": own, "model_score": full, "kept": own - empty, "span": full - empty}
            columns |= {"area": candidate.weight * (own - empty), "missed": candidate.weight * (full - own)}
            columns["span_part"] = (full - empty) / len(candidates.SHARES)  # It counts once in a whole curve.
            place = {"method": candidate.method, "share": candidate.share, "size": candidate.size}
            frames.append(pd.DataFrame({"unit": units, **place, **columns}))
        curve = keeping_nan(pd.concat(frames).groupby(["unit", "method", "share", "size"], sort=False), "mean")
        pairs = pd.DataFrame({"unit": units, "model_score": full, "empty_score": empty})
        if self.options.circuit is not None:
            pairs["circuit_score"] = frames[0]["score"]
        return {"pairs": pairs, "curve": curve.reset_index()}

    def revisit(self) -> Iterable[Rows]:
        return (rows for _, rows in self.resumable(self.groups, self._measure, wanted=self._is_scored))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        keys = ["method", "share", "size"]
        rows = [
            (own.method, own.share, own.size, len(own.edges(candidates.NO_FOLDS)), own.stability)
            for own in self.candidates
        ]
        circuits = pd.DataFrame(rows, columns=[*keys, "edges", "stability"]).drop_duplicates(keys)
        score = ratio("score", range=ranges.of_score(self.options.metric))
        curve = circuits.merge(sample.table("curve", keys, faithfulness=ratio("kept", "span"), score=score))
        tables = {"pairs": sample["pairs"].rename(columns={"unit": "pair"})}
        if self.options.circuit is not None:
            return tables | {"curve": curve.assign(order=range(len(curve)))}
        stable = curve.dropna(subset="stability")[[*keys, "edges", "stability"]].reset_index(drop=True)
        return tables | {"curve": curve, "stability": stable}
