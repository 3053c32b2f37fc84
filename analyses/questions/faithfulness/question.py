"""How `faithfulness` is measured and presented."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from analyses.graph_question import GraphQuestion
from analyses.questions.faithfulness.candidates import BY_SIGN, BY_SIZE, CIRCUIT, RANDOM
from analyses.questions.faithfulness.probe import FaithfulnessProbe
from interp.circuits.graph import Graph
from interp.circuits.scores import EdgeScores
from interp.errors import NormscopeError
from interp.patching.metrics import LABELS
from interp.results.presentation import Metric, Presentation
from interp.results.views import Bars, Lines, View
from interp.runner import Context, Options, Probe


class Faithfulness(GraphQuestion):
    def __init__(self, options: Options, defaults: Mapping[str, Any]) -> None:
        circuit, ranking = options.circuit, options.ranking
        if (circuit is None) == (ranking is None):
            raise NormscopeError("Give either circuit=, an interp.Circuit, or ranking=, a result of edge_patching.")
        if circuit is not None:
            for name in ("ranked_on", "estimator", "sizes", "search"):
                if getattr(options, name) != defaults[name]:
                    raise NormscopeError(f"{name}= chooses circuits from a ranking, so leave it out with circuit=.")
            self._content = repr([circuit.edges, circuit.heads, sorted(circuit._chosen_on), circuit.stability])
        else:
            EdgeScores.of(ranking, options.ranked_on, options.estimator)
            every = [EdgeScores.of(ranking, label, options.estimator) for label in ranking.provenance]
            self._content = repr([(hashlib.sha256(own.sums.tobytes()).hexdigest(), own.folds) for own in every])
            same_input = ("pack" in ranking.options) == (options.texts is not None)
            if options.metric is None and same_input and ranking.options["metric"] in LABELS:
                options.metric = ranking.options["metric"]
        super().__init__(options, defaults)
        if ranking is not None:  # Results of different checkpoints' rankings compare, if these agree.
            self.own["ranking"] = {name: ranking.options[name] for name in ("estimator", "ablation", "metric")}

    def __repr__(self) -> str:
        """A resumed run reuses a part only if this is unchanged."""
        return f"{super().__repr__()} {self._content}"

    @property
    def ioi_seed(self) -> int:
        return self.options.seed + 1

    def check_graph(self, graph: Graph) -> None:
        if self.options.circuit is not None:
            self.options.circuit._numbers(graph)

    def probe(self, context: Context) -> Probe:
        return FaithfulnessProbe(self.options, context)

    def _metrics(self) -> Iterator[Metric]:
        options = self.options

        def faithful(name: str, label: str, **where: list[Any]) -> Metric:
            return Metric(name, label, stats="curve", top="kept", bottom="span", where=where)

        yield Metric("model_score", "Score with all edges", stats="pairs", top="model_score", unit=self.unit)
        yield Metric("empty_score", "Score with no edges", stats="pairs", top="empty_score", unit=self.unit)
        if options.circuit is not None:
            yield Metric("circuit_score", "Score of the circuit", stats="pairs", top="circuit_score", unit=self.unit)
            yield faithful("faithfulness", "Faithfulness", method=[CIRCUIT])
            if options.random:
                yield faithful("random_faithfulness", "Faithfulness of random circuits", method=[RANDOM])
        elif options.sizes:
            for size in options.sizes:
                yield faithful(f"faithfulness_{size}", f"Faithfulness at {size:,} edges", method=[BY_SIZE], size=[size])
        else:
            area: dict[str, Any] = {"stats": "curve", "bottom": "span_part"}
            yield Metric("cmd", "CMD (0 is best)", top="missed", within=["share"], where={"method": [BY_SIZE]}, **area)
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
                "order": "",
            },
        )
