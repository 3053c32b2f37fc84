"""What the analyses of circuits share: their refusals, and the runs of each group of pairs."""

from collections.abc import Callable, Iterator

import pandas as pd

from analyses.intervention import Given, InterventionProbe, InterventionQuestion, array
from interp.circuits.graph import Graph
from interp.circuits.runs import SENDING, GraphRuns
from interp.data.batches import Batch, Unit
from interp.errors import UnsupportedError
from interp.models.architecture.description import Architecture
from interp.models.memory import free_bytes, token_budget
from interp.patching.layout import tail_of
from interp.patching.metrics import Score
from interp.patching.partial_passes import PartialPasses
from interp.results.presentation import Metric
from interp.runner import Context


class GraphQuestion(InterventionQuestion):
    @property
    def gap(self) -> Metric:
        replaced = "corrupt" if self.options.has_gap else "replaced"
        return Metric("gap", f"Clean minus {replaced}", stats="pairs", top="gap", unit=self.options.unit)

    def sign(self, subject: str) -> str:
        """What an effect's sign means, for a figure's title."""
        return f"Below 0: replacing {subject} lowers the {self.options.measured}"

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream(self.presentation.title)
        self.check_graph(Graph.of(architecture))

    def check_graph(self, graph: Graph) -> None:
        """Raise `UnsupportedError` if an option names something that the graph lacks."""


class GraphProbe(InterventionProbe[Given]):
    #: Whether one pair takes so long that each is a group of its own, and so is kept as soon as it is finished.
    one_at_a_time = False

    def __init__(self, options: Given, context: Context) -> None:
        super().__init__(options, context, SENDING)
        self.graph = Graph.of(self.model.architecture)
        context.provenance["graph"] = self.graph.cfg

    def check_model(self) -> None:
        if self.model.spread:
            raise UnsupportedError(
                "This analysis runs each head apart, so it needs the model on one device, with no device_map."
            )
        if self.grouping.obstacle:
            raise UnsupportedError(
                f"This analysis runs each head apart, outside the model's own blocks, but the model "
                f"{self.grouping.obstacle}, which would be ignored. Load it afresh, or change its weights instead."
            )

    def batched(self, units: list[Unit]) -> Iterator[Batch]:
        """Batches that fit in memory with a vector for every sender and receiver at each token."""
        model, graph = self.model, self.graph
        per_token = 8 * model.d_model * (len(graph.senders) + len(graph.receivers))
        fitting = max(1, free_bytes(model.device) // (2 * per_token))
        tokens = min(token_budget(model.architecture, model.device) // 4, 1 << (fitting.bit_length() - 1))
        widths = [self.replacement.changed(unit) + len(tail_of(unit, self.options.metric)) for unit in units]
        size = 1 if self.one_at_a_time else max(1, tokens // max(widths, default=1))
        return (Batch.of(units[start : start + size], model.device) for start in range(0, len(units), size))

    def groups(self, stage: str = "", wanted: Callable[[Unit], bool] = lambda _: True) -> Iterator[GraphRuns]:
        for passes in self.passes(stage, wanted):
            assert isinstance(passes, PartialPasses)
            yield GraphRuns(passes, self.graph)

    def score(self, runs: GraphRuns) -> Score:
        """As in `patching`, KL is measured from the corrupt run if there is one, and otherwise from the clean run."""
        return runs.score(self.options.metric, (runs.source if self.options.has_gap else runs.clean).final)

    def gaps(self, runs: GraphRuns, score: Score) -> pd.DataFrame:
        """Each pair's metric in the clean run, and in the run that the replacements come from."""
        clean, corrupt = (array(score(final, runs.everyone)) for final in (runs.clean.final, runs.replaced_final))
        units = [pair.number for pair in runs.pairs]
        return pd.DataFrame({"unit": units, "clean": clean, "corrupt": corrupt, "gap": clean - corrupt})
