"""How `edge_patching` is measured and presented."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from analyses.graph_question import GraphQuestion
from analyses.questions.edge_patching.options import EdgeOptions
from analyses.questions.edge_patching.probe import EdgeProbe
from interp.circuits.graph import Graph
from interp.circuits.scores import quantity_of
from interp.results import ranges
from interp.results.presentation import Depends, Leading, Metric, Presentation
from interp.results.views import CircuitDiagram, Points, Scatter, View
from interp.runner import Context, Probe

_ERRORS = {
    "local": "Error of the local estimate",
    "gradient": "Error of the gradient's estimate",
    "integrated": "Distance of the ranking score from the effect",
}
_percent = partial(Metric, scale=100, unit="%", range=ranges.NON_NEGATIVE)


class EdgePatching(GraphQuestion):
    options: EdgeOptions
    unsaved = ("drawn",)

    @property
    def own(self) -> dict[str, Any]:
        options = self.options
        steps = options.steps if "integrated" in options.estimator else None
        return super().own | {"steps": steps, "audit": options.audit if options.audited else None}

    def check_graph(self, graph: Graph) -> None:
        graph.numbers(self.options.listed)

    def probe(self, context: Context) -> Probe:
        return EdgeProbe(self.options, context)

    def _tolerance_metrics(self) -> Iterator[Metric]:
        if self.options.tolerance:
            label, audit = "Error left after patching, NMAE", Depends(sampled="draw", inputs=False)
            yield _percent(
                "remaining_nmae", label, stats="remaining", top="abs_error", bottom="abs_exact", depends=audit
            )
            yield Metric("patched_edges", "Edges patched", stats="patched", top="patched", range=ranges.NON_NEGATIVE)

    def _error_metrics(self) -> Iterator[Metric]:
        """The first estimator's metrics have the plain names."""
        options, chosen = self.options, Depends(choice="screen")
        scope = ", sampled" if options.audited else ", listed edges" * bool(options.listed)
        for index, name in enumerate(options.estimator if options.audited or options.exact else ()):
            suffix, own = f"_{name}" * bool(index), partial(_percent, stats="errors", where={"estimator": [name]})
            yield own(f"attribution_nmae{suffix}", f"{_ERRORS[name]}, NMAE{scope}", top="abs_error", bottom="abs_exact")
            if options.screen:
                label = f"{_ERRORS[name]} in the verified edges alone, NMAE"
                yield own(
                    f"verified_nmae{suffix}", label, top="verified_error", bottom="verified_exact", depends=chosen
                )
            if options.screen and not index:
                label = "Effect outside the verified edges"
                yield own("missed_effect", label, top="missed", bottom="abs_exact", depends=chosen)

    @property
    def quantity(self) -> str:
        """What the figures and `Circuit.top` rank edges by."""
        options = self.options
        return "effect" if options.exact is True or not options.estimator else quantity_of(options.estimator[0])

    def _largest(self) -> str:
        lowers = "lowers" if self.quantity == "effect" else "tends to lower"
        return f"Edges with the largest {self.quantity}. Below 0: replacing it {lowers} the {self.options.measured}"

    def _views(self) -> Iterator[View]:
        options, quantity = self.options, self.quantity
        title = f"The {options.drawn} edges with the largest {quantity}s, pruned"
        yield CircuitDiagram(name="circuit", title=title, x="sender", y="receiver", value="effect", quantity=quantity)
        yield Points(
            name="largest", title=self._largest(), x="rank", y="effect", ticks={"rank": "edge"}, panel="checkpoint"
        )
        if options.estimator and (options.audited or options.exact):
            series = "estimator" if len(options.estimator) > 1 else None
            title = f"The largest edges that were patched. {self.sign('the edge')}"
            axes: dict[str, Any] = {"x": "exact", "y": "attribution", "hover": ["edge"], "diagonal": True}
            yield Scatter(name="scatter", table="patched", title=title, series=series, **axes)

    @property
    def presentation(self) -> Presentation:
        options, errors = self.options, [*self._tolerance_metrics(), *self._error_metrics()]
        attributed = dict.fromkeys(quantity_of(name).replace("effect", "estimate") for name in options.estimator)
        reading = (
            "An edge that the task depends on moves the metric towards the corrupt run's, so with a positive gap its "
            f"{self.quantity} is negative."
        )
        if "integrated" in options.estimator:
            reading += " Integrated gradients rank edges into circuits. For each edge's effect, pass tolerance=0.02."
        return Presentation(
            name="edge_patching",
            title="Edge patching",
            measures="An edge's effect is the change in the metric when one receiver alone reads one sender's output "
            "from the corrupt prompt, or another replacement.",
            reading=reading,
            metrics=[self.gap, *errors],
            views=list(self._views()),
            headline=[errors[0].name if errors else "gap"],
            leading=[Leading(title=self._largest(), table="largest", names=["edge"], value="effect")],
            labels={
                "exact": f"Mean exact effect ({options.unit})",
                "attribution": f"Mean {' or '.join(attributed) or 'estimate'} ({options.unit})",
                "effect": f"Mean {self.quantity} ({options.unit})",
                "rank": "Edge",
            },
        )
