"""How `edge_patching` is measured and presented."""

from collections.abc import Iterator
from typing import Any

from analyses.graph_question import GraphQuestion
from analyses.questions.edge_patching.options import EdgeOptions
from analyses.questions.edge_patching.probe import EdgeProbe
from interp.circuits.graph import Graph
from interp.results import ranges
from interp.results.presentation import Depends, Metric, Presentation
from interp.results.views import CircuitDiagram, Points, Scatter, View
from interp.runner import Context, Probe

_ESTIMATORS = {"gradient": "gradient", "integrated": "integrated gradients"}


class EdgePatching(GraphQuestion):
    options: EdgeOptions
    unsaved = ("drawn",)

    @property
    def own(self) -> dict[str, Any]:
        options = self.options
        steps = options.steps if "integrated" in options.estimator else None
        return super().own | {"steps": steps, "audit": options.audit if options.screen else None}

    def check_graph(self, graph: Graph) -> None:
        graph.numbers(self.options.listed)

    def probe(self, context: Context) -> Probe:
        return EdgeProbe(self.options, context)

    def _error_metrics(self) -> Iterator[Metric]:
        """The first estimator's metrics have the plain names."""
        screen = self.options.screen
        for index, name in enumerate(self.options.estimator if screen or self.options.exact else ()):
            suffix, title = f"_{name}" * bool(index), _ESTIMATORS[name]
            of: dict[str, Any] = {"stats": "errors", "where": {"estimator": [name]}, "scale": 100, "unit": "%"}
            scope = ", sampled" if screen else ", listed edges" * bool(self.options.listed)
            label = f"Attribution error ({title}), NMAE{scope}"
            yield Metric(
                f"attribution_nmae{suffix}", label, top="abs_error", bottom="abs_exact", range=ranges.NON_NEGATIVE, **of
            )
            of["depends"] = Depends(choice="screen")
            if screen:
                label = f"Error in the verified edges alone ({title}), NMAE"
                yield Metric(
                    f"verified_nmae{suffix}",
                    label,
                    top="verified_error",
                    bottom="verified_exact",
                    range=ranges.NON_NEGATIVE,
                    **of,
                )
            if screen and not index:
                yield Metric(
                    "missed_effect",
                    "Effect outside the verified edges",
                    top="missed",
                    bottom="abs_exact",
                    range=ranges.NON_NEGATIVE,
                    **of,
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
                "exact": f"Mean exact effect ({self.options.unit})",
                "attribution": f"Mean estimate ({self.options.unit})",
                "effect": f"Mean effect ({self.options.unit})",
                "rank": "Edge",
            },
        )
