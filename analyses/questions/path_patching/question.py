"""How `path_patching` is measured and presented."""

from collections.abc import Iterable
from typing import Any, Self

import pandas as pd

from analyses.graph_question import GraphProbe, GraphQuestion
from analyses.intervention import Intervention, array
from interp.circuits.graph import RECEIVER, Graph, place_of, respelt
from interp.circuits.paths import path_effects
from interp.circuits.runs import GraphRuns
from interp.errors import NormscopeError, UnsupportedError
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Leading, Metric, Presentation
from interp.results.views import Heatmap, Points
from interp.runner import Context, Probe, Rows


class PathOptions(Intervention):
    receivers: list[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.receivers:
            if not RECEIVER.fullmatch(name):
                raise NormscopeError(f"{name!r:.80} is not a receiver. Write one as 'logits', 'a9.h6<q>' or 'm8'.")
        if "logits" in self.receivers and len(self.receivers) > 1:
            raise NormscopeError("Once the logits' input is replaced, no other receiver matters. Ask for them apart.")

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        return super().of(given | {"receivers": sorted(set(map(respelt, given["receivers"])))})


class PathProbe(GraphProbe[PathOptions]):
    def _measure(self, runs: GraphRuns) -> Rows:
        receivers, score = [self.graph.receivers.index(name) for name in self.options.receivers], self.score(runs)
        rows = {"unit": [pair.number for pair in runs.pairs], "sender": self.graph.senders}
        paths = pd.MultiIndex.from_product(list(rows.values()), names=list(rows)).to_frame(index=False)
        effects = array(path_effects(runs, score, receivers)).ravel()
        return {"pairs": self.gaps(runs, score), "paths": paths.assign(effect=effects)}

    def revisit(self) -> Iterable[Rows]:
        return (rows for _, rows in self.resumable(self.groups, self._measure))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        senders = pd.DataFrame({"sender": self.graph.senders})
        senders["kind"] = senders["sender"].str[0].map({"i": "input", "a": "head", "m": "mlp"})
        depth, head = (
            axis for _, axis in pd.DataFrame(map(place_of, self.graph.senders)).astype(int).astype("Int64").items()
        )
        senders = senders.assign(
            layer=depth.where(senders["kind"] != "input"), head=head.where(senders["kind"] == "head")
        )
        paths = senders.merge(sample.table("paths", ["sender"], effect="effect"))
        return {"paths": paths, "pairs": sample["pairs"].rename(columns={"unit": "pair"})}


class PathPatching(GraphQuestion):
    options: PathOptions

    def check_graph(self, graph: Graph) -> None:
        if missing := [name for name in self.options.receivers if name not in graph.receivers]:
            raise UnsupportedError(f"There is no receiver {missing[0]} in a model with {graph}, counted from 0.")

    def probe(self, context: Context) -> Probe:
        return PathProbe(self.options, context)

    @property
    def presentation(self) -> Presentation:
        names = self.options.receivers
        target = (
            "the logits" if names == ["logits"] else ", ".join(names) if len(names) < 5 else f"{len(names)} receivers"
        )
        heads: dict[str, Any] = {"table": "paths", "where": {"kind": ["head"]}, "value": "effect", "diverging": True}
        mlps: dict[str, Any] = {"table": "paths", "where": {"kind": ["mlp"]}}
        title, sign = f"effect through {target}", self.sign("it")
        return Presentation(
            name="path_patching",
            title="Path patching",
            measures=f"Each sender's output is replaced along its paths to {target} that pass through no other head.",
            reading="With a positive gap, a sender that helps the task along those paths has a negative effect.",
            metrics=[self.gap],
            views=[
                Heatmap(name="heads", title=f"Each head's {title}. {sign}", x="head", y="layer", **heads),
                Points(name="mlps", title=f"Each MLP's {title}. {sign}", x="layer", y="effect", **mlps),
            ],
            headline=["gap"],
            leading=[
                Leading(
                    title=f"Senders with the largest {title}. {sign}", table="paths", names=["sender"], value="effect"
                )
            ],
            components=[
                Metric("effect", "Path effect", stats="paths", top="effect", by=["sender"], unit=self.options.unit)
            ],
            labels={"effect": f"Mean effect ({self.options.unit})"},
        )
