"""How `faithfulness` is measured and presented."""

import hashlib
from collections.abc import Iterator
from typing import Any

from analyses.graph_question import GraphQuestion
from analyses.questions.faithfulness.candidates import AT_RANDOM, BY_SIGN, BY_SIZE, CIRCUIT
from analyses.questions.faithfulness.options import FaithfulnessOptions
from analyses.questions.faithfulness.probe import FaithfulnessProbe
from interp.circuits.graph import Graph
from interp.circuits.scores import EdgeScores
from interp.results import ranges
from interp.results.presentation import AbsoluteSums, Metric, Presentation
from interp.results.views import Bars, Lines, View
from interp.runner import Context, Probe


def _digest(scores: EdgeScores) -> str:
    folds = sorted((digest, sorted(own)) for digest, own in scores.folds.items())
    return hashlib.sha256(scores.sums.tobytes() + repr((folds, scores.meaning)).encode()).hexdigest()[:16]


class Faithfulness(GraphQuestion):
    options: FaithfulnessOptions

    @property
    def own(self) -> dict[str, Any]:
        if (ranking := self.options.ranking) is None:
            return super().own
        if isinstance(ranking, EdgeScores):
            return super().own | {"ranking": {"file": _digest(ranking)}}
        # Results of different checkpoints' rankings compare, if these agree.
        return super().own | {"ranking": {name: ranking.options[name] for name in ("estimator", "ablation", "metric")}}

    def __repr__(self) -> str:
        """A resumed run reuses a part only if this is unchanged."""
        circuit, ranking = self.options.circuit, self.options.ranking
        if circuit is not None:
            return (
                f"{super().__repr__()} {[circuit.edges, circuit.heads, sorted(circuit._chosen_on), circuit.stability]}"
            )
        every = [EdgeScores.of(ranking, label, self.options.estimator) for label in self.options.rankings]
        return f"{super().__repr__()} {[*map(_digest, every)]}"

    def check_graph(self, graph: Graph) -> None:
        if self.options.circuit is not None:
            self.options.circuit._numbers(graph)

    def probe(self, context: Context) -> Probe:
        return FaithfulnessProbe(self.options, context)

    def _metrics(self) -> Iterator[Metric]:
        options = self.options

        def faithful(name: str, label: str, **where: list[Any]) -> Metric:
            return Metric(name, label, stats="curve", top="kept", bottom="span", where=where)

        score: dict[str, Any] = {"stats": "pairs", "unit": options.unit, "range": ranges.of_score(options.metric)}
        yield Metric("model_score", "Score with all edges", top="model_score", **score)
        yield Metric("empty_score", "Score with no edges", top="empty_score", **score)
        if options.circuit is not None:
            yield Metric("circuit_score", "Score of the circuit", top="circuit_score", **score)
            yield faithful("faithfulness", "Faithfulness", method=[CIRCUIT])
            if options.random:
                yield faithful("random_faithfulness", "Faithfulness of random circuits", method=[AT_RANDOM])
        elif options.sizes:
            for size in options.sizes:
                yield faithful(f"faithfulness_{size}", f"Faithfulness at {size:,} edges", method=[BY_SIZE], size=[size])
        else:
            area: dict[str, Any] = {"stats": "curve", "bottom": "span_part"}
            yield Metric(
                "cmd",
                "CMD (0 is best)",
                top="missed",
                across=AbsoluteSums(["share"]),
                where={"method": [BY_SIZE]},
                range=ranges.NON_NEGATIVE,
                **area,
            )
            if options.ranks_by_sign:
                yield Metric("cpr", "CPR", top="area", where={"method": [BY_SIGN]}, **area)

    def _views(self) -> Iterator[View]:
        if self.options.circuit is not None:
            title = "Faithfulness of the circuit" + ", and of random ones of its size" * bool(self.options.random)
            yield Bars(name="curve", title=title, x="order", y="faithfulness", ticks={"order": "method"})
            return
        x = "size" if self.options.sizes else "share"
        axes: dict[str, Any] = {"x": x, "log": [x], "series": "method", "hover": ["edges"]}
        yield Lines(name="curve", title="Faithfulness against the circuit's size", y="faithfulness", **axes)
        yield Lines(
            name="stability", title="Overlap of the circuits that resampled pairs choose", y="stability", **axes
        )

    @property
    def presentation(self) -> Presentation:
        metrics = list(self._metrics())
        return Presentation(
            name="faithfulness",
            title="Faithfulness",
            measures="A circuit's edges are kept and every other edge is replaced.",
            reading="Faithfulness is 0 at the score with no edges and 1 at the whole model's. It passes 1 if the edges "
            "left out work against the task.",
            metrics=metrics,
            views=list(self._views()),
            headline=[next((m.name for m in metrics if m.name in ("faithfulness", "cmd")), metrics[-1].name)],
            labels={
                "share": "Edges taken, before pruning (% of the graph)",
                "size": "Edges taken, before pruning",
                "stability": "Jaccard overlap",
                "faithfulness": "Faithfulness (0: no edges, 1: all edges)",
                "order": "",
            },
        )
