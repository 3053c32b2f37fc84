"""How `edge_patching` is measured and presented."""

from collections.abc import Iterator, Mapping
from typing import Any

from analyses.graph_question import GraphQuestion
from analyses.questions.edge_patching.probe import EdgeProbe
from interp.circuits.graph import Graph, split_edge
from interp.errors import NormscopeError
from interp.results.presentation import Metric, Presentation
from interp.results.views import CircuitDiagram, Points, Scatter, View
from interp.runner import Context, Options, Probe

_ESTIMATORS = {"gradient": "gradient", "integrated": "integrated gradients"}


class EdgePatching(GraphQuestion):
    unsaved = ("drawn",)

    def __init__(self, options: Options, defaults: Mapping[str, Any]) -> None:
        options.estimator = options.estimator or []
        options.exact = options.exact is not True and options.exact if options.screen else options.exact
        super().__init__(options, defaults)
        # An option that has no effect is saved as None, so that it cannot stop two results from being compared.
        self.own["steps"] = options.steps if "integrated" in options.estimator else None
        self.own["audit"] = options.audit if options.screen else None
        self.listed = [edge for edge in options.exact if split_edge(edge)] if isinstance(options.exact, list) else []
        if options.screen and (self.listed or not options.estimator):
            raise NormscopeError("screen= chooses the edges to patch by an estimate. Give an estimator, and no list.")
        if not (options.exact or options.estimator):
            raise NormscopeError("exact=False and estimator=None leave nothing to measure.")
        if options.metric == "kl" and options.ablation != "corrupt" and "gradient" in options.estimator:
            raise NormscopeError("The gradient of KL from the clean run is zero there. Use estimator='integrated'.")

    def check_graph(self, graph: Graph) -> None:
        graph.numbers(self.listed)

    def probe(self, context: Context) -> Probe:
        return EdgeProbe(self.options, context)

    def _error_metrics(self) -> Iterator[Metric]:
        """The first estimator's metrics have the plain names."""
        screen = self.options.screen
        for index, name in enumerate(self.options.estimator if screen or self.options.exact else ()):
            suffix, title = f"_{name}" * bool(index), _ESTIMATORS[name]
            of: dict[str, Any] = {"stats": "errors", "where": {"estimator": [name]}, "scale": 100, "unit": "%"}
            label = (
                f"Attribution error ({title}), NMAE{', sampled' if screen else ', listed edges' * bool(self.listed)}"
            )
            yield Metric(f"attribution_nmae{suffix}", label, top="abs_error", bottom="abs_exact", **of)
            of["choice"] = "screen"
            if screen:
                label = f"Error in the verified edges alone ({title}), NMAE"
                yield Metric(f"verified_nmae{suffix}", label, top="verified_error", bottom="verified_exact", **of)
            if screen and not index:
                yield Metric(
                    "missed_effect", "Effect outside the verified edges", top="missed", bottom="abs_exact", **of
                )

    def _views(self) -> Iterator[View]:
        options = self.options
        title = f"The {options.drawn} edges with the largest effects, pruned"
        yield CircuitDiagram(name="circuit", title=title, x="sender", y="receiver", value="effect")
        title = "The largest edges of each checkpoint"
        yield Points(name="largest", title=title, x="rank", y="effect", ticks={"rank": "edge"}, panel="checkpoint")
        if options.estimator and (options.screen or options.exact):
            series = "estimator" if len(options.estimator) > 1 else None
            title = "The estimate against the exact effect, for the largest edges that were patched"
            axes: dict[str, Any] = {"x": "exact", "y": "attribution", "hover": ["edge"], "diagonal": True}
            yield Scatter(name="scatter", table="patched", title=title, series=series, **axes)

    @property
    def presentation(self) -> Presentation:
        errors = list(self._error_metrics())
        return Presentation(
            name="edge_patching",
            title="Edge patching",
            measures="An edge's effect is the change in the metric when one receiver alone reads one sender's output "
            "from the corrupt prompt, or another replacement.",
            reading="An edge that the task depends on moves the metric towards the corrupt run's, so with a positive "
            "gap its effect is negative.",
            metrics=[self.gap, *errors],
            views=list(self._views()),
            headline=["attribution_nmae" if errors else "gap"],
            labels={
                "exact": f"Mean exact effect ({self.unit})",
                "attribution": f"Mean estimate ({self.unit})",
                "effect": f"Mean effect ({self.unit})",
                "rank": "Edge",
            },
        )
