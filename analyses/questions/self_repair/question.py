"""How `self_repair` is measured and presented."""

from typing import Any

from analyses.graph_question import GraphQuestion
from analyses.questions.self_repair.probe import PairProbe, RepairOptions, TextProbe
from interp.circuits.graph import Graph
from interp.components import require_heads
from interp.results.presentation import Metric, Presentation
from interp.results.views import Heatmap, Lines, Scatter
from interp.runner import Context, Probe

_PARTS = {"by_heads": "later heads", "by_mlps": "MLPs", "by_norm": "the final norm"}


class SelfRepair(GraphQuestion):
    options: RepairOptions

    @property
    def own(self) -> dict[str, Any]:
        own = super().own | ({"metric": "logit"} if self.options.on_logit else {})
        return own if self.options.on_text else own | {"top_share": None}

    def check_graph(self, graph: Graph) -> None:
        require_heads(self.options.heads or (), graph.n_layers, graph.n_heads)

    def probe(self, context: Context) -> Probe:
        return (TextProbe if self.options.on_text else PairProbe)(self.options, context)

    @property
    def presentation(self) -> Presentation:
        slope: dict[str, Any] = {"stats": "heads", "bottom": "direct_squared", "scale": 100, "unit": "%"}
        metrics = [Metric("repaired", "Direct effect that is made up for", top="against_self_repair", **slope)]
        metrics += [
            Metric(f"repaired_{part}", f"By {by}", top=f"against_{part}", **slope) for part, by in _PARTS.items()
        ]
        by_head: dict[str, Any] = {
            "stats": "heads",
            "bottom": "count",
            "by": ["layer", "head"],
            "unit": self.options.unit,
        }
        points: dict[str, Any] = {"table": "heads", "hover": ["layer", "head"], "diagonal": True}
        maps: dict[str, Any] = {"table": "heads", "x": "head", "y": "layer", "diverging": True, "grey_gaps": True}
        measured = "true token's logit" if self.options.on_logit else self.options.measured
        title = f"Self-repair is a head's distance from the diagonal. Below 0: replacing the head lowers the {measured}"
        parts = f"Each head's self-repair, by what does it. Above 0: that response raises the {measured}"
        layers = "Self-repair by the head's layer. Above 0: the response makes up for the head"
        return Presentation(
            name="self_repair",
            title="Self-repair",
            measures="One head's output is replaced, and the rest of the model's response is split among later heads, "
            "MLPs and the final norm.",
            reading="At 100% the model makes up for all of a head's lost direct effect, and at 0% for none of it.",
            metrics=metrics,
            views=[
                Scatter(name="effects", title=title, x="direct_effect", y="total_effect", **points),
                Heatmap(name="heads", title=parts, value=list(_PARTS), **maps),
                Lines(name="layers", title=layers, x="layer", y="repaired", panel="part"),
            ],
            headline=["repaired"],
            components=[Metric("self_repair", "Self-repair", top="self_repair", **by_head)],
            published="On text, Rushing and Nanda put the final norm's share at up to 30% of a head's direct effect, "
            "with each token's share clipped to between 0 and 1.",
            labels={
                "direct_effect": f"Change in the head's direct effect ({self.options.unit})",
                "total_effect": f"Total effect ({self.options.unit})",
                "repaired": "Made up for (%)",
                "value": f"Self-repair ({self.options.unit})",
                **{part: f"by {by}" for part, by in _PARTS.items()},
            },
        )
