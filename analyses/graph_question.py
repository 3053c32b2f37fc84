"""What the analyses of circuits share: their input, their refusals, and the runs of each group of pairs."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp import processes
from interp.circuits.graph import Graph
from interp.circuits.runs import SENDING, GraphRuns
from interp.data.batches import Batch, Source, Unit
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.models.memory import free_bytes, token_budget
from interp.patching.groups import Patchers
from interp.patching.hooked_passes import user_hooks
from interp.patching.layout import tail_of
from interp.patching.metrics import Score, check_text_metric, label_of, prompts_for, prompts_or_ioi, saved_name
from interp.patching.partial_passes import PartialPassPatcher
from interp.patching.replacement import Replacement
from interp.results.presentation import Metric
from interp.runner import Context, Options, Probe, Question, Rows
from interp.runner.resume import key_of


def array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


class GraphQuestion(Question):
    """Reads the options `pairs`, `texts`, `ablation` and `metric`, and fills in the last two if they are None."""

    sharded = True

    def __init__(self, options: Options, defaults: Mapping[str, Any]) -> None:
        self.on_text = options.texts is not None
        if self.on_text and options.pairs is not None:
            raise NormscopeError("Give pairs or texts, not both.")
        options.ablation = options.ablation or ("resample" if self.on_text else "corrupt")
        options.metric = options.metric or ("loss" if self.on_text else "logit_difference")
        if self.on_text and options.ablation == "corrupt":
            raise NormscopeError("Plain text has no corrupt prompt. Use ablation='mean', 'resample' or 'zero'.")
        if options.resume is not None and callable(options.metric):
            raise NormscopeError("resume= takes only a named metric: a change to your function could go unnoticed.")
        super().__init__(options, defaults)
        self.own["metric"] = saved_name(options.metric)

    @property
    def ioi_seed(self) -> int:
        """The seed of the IOI pairs that are read when there is no input."""
        return self.options.seed

    @property
    def unit(self) -> str:
        return label_of(self.options.metric)[1]

    @property
    def gap(self) -> Metric:
        replaced = "corrupt" if self.options.ablation == "corrupt" else "replaced"
        return Metric("gap", f"Clean minus {replaced}", stats="pairs", top="gap", unit=self.unit)

    def source(self) -> Source:
        options = self.options
        if self.on_text:
            check_text_metric(options.metric)
            return options.corpus()
        prompts = prompts_or_ioi(options.pairs, options.prompts, self.ioi_seed)
        return prompts_for(prompts, options.metric, corrupt=options.ablation == "corrupt")

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream(self.presentation.title)
        self.check_graph(Graph.of(architecture))

    def check_graph(self, graph: Graph) -> None:
        """Raise `UnsupportedError` if an option names something that the graph lacks."""


class GraphProbe(Probe):
    #: Whether one pair takes so long that each is a group of its own, and so is kept as soon as it is finished.
    one_at_a_time = False

    def __init__(self, options: Options, context: Context) -> None:
        self.options, self.context, self.model = options, context, context.model
        self.graph = Graph.of(self.model.architecture)
        context.provenance["graph"] = self.graph.cfg
        if hooks := user_hooks(self.model):
            raise UnsupportedError(
                f"This analysis runs each head apart, outside the model's own blocks, so your hook on {hooks[0]} would "
                "be ignored. Remove it, or make the same change to the weights."
            )
        if self.model.spread:
            raise UnsupportedError(
                "This analysis runs each head apart, so it needs the model on one device, with no device_map."
            )
        if not self.model.blocks_match:
            raise UnsupportedError(
                f"This analysis runs each head apart, and the model does not compute what a plain "
                f"{self.model.architecture.name} with its weights would. If you replaced a module, load it afresh."
            )
        self.replacement = Replacement(options.ablation, context.units, context.seed)
        self.replacement.measure(self.model, SENDING, context.batches("means"))

    def _fitting(self, units: Sequence[Unit]) -> Iterator[Batch]:
        """Batches that fit in memory with a vector for every sender and receiver at each token."""
        model, graph = self.model, self.graph
        per_token = 8 * graph.d_model * (len(graph.senders) + len(graph.receivers))
        fitting = max(1, free_bytes(model.device) // (2 * per_token))
        tokens = min(token_budget(model.architecture, model.device) // 4, 1 << (fitting.bit_length() - 1))
        widths = [self.replacement.changed(unit) + len(tail_of(unit, self.options.metric)) for unit in units]
        size = 1 if self.one_at_a_time else max(1, tokens // max(widths, default=1))
        return (Batch.of(units[start : start + size], model.device) for start in range(0, len(units), size))

    def groups(self, stage: str = "", wanted: Callable[[Unit], bool] = lambda _: True) -> Iterator[GraphRuns]:
        """The runs of this process's share of the input, a group at a time."""
        context = self.context
        patchers = Patchers(self.model, context.units, self.options.metric, self.replacement, context.frozen_norms)
        with torch.inference_mode(False), torch.no_grad():
            for batch in context.batches(stage):
                for patcher in patchers.over(self._fitting([*filter(wanted, batch.units)])):
                    assert isinstance(patcher, PartialPassPatcher)
                    yield GraphRuns(patcher, self.graph)

    def measured(
        self,
        measure: Callable[[GraphRuns], Rows],
        stage: str = "",
        wanted: Callable[[Unit], bool] = lambda _: True,
        given: object = None,
    ) -> Iterator[tuple[list[Unit], Rows]]:
        """Each group with its measurements. Those that an interrupted run finished come first, from its journal.

        `given` is whatever an earlier stage decided that `measure` reads, as JSON values.
        """
        journal, name, left = self.context.journal, key_of(stage, given)[:16], {x.number: x for x in self.context.units}
        for numbers, kept in journal.read(name) if journal else ():
            yield [left.pop(number) for number in numbers], kept
        if (count := len(self.context.units) - len(left)) and processes.is_main():
            print(f"Resuming {self.context.label}. Finished inputs reused: {count}.", file=sys.stderr)
        for runs in self.groups(stage, lambda unit: unit.number in left and wanted(unit)):
            rows = measure(runs)
            if journal:
                journal.write(name, [pair.number for pair in runs.pairs], rows)
            yield list(runs.pairs), rows

    def score(self, runs: GraphRuns) -> Score:
        """As in `patching`, KL is measured from the corrupt run if there is one, and otherwise from the clean run."""
        reference = runs.source if self.options.ablation == "corrupt" else runs.clean
        return runs.score(self.options.metric, reference.final)

    def gaps(self, runs: GraphRuns, score: Score) -> pd.DataFrame:
        """Each pair's metric in the clean run, and in the run that the replacements come from."""
        clean, corrupt = (array(score(final, runs.everyone)) for final in (runs.clean.final, runs.replaced_final))
        units = [pair.number for pair in runs.pairs]
        return pd.DataFrame({"unit": units, "clean": clean, "corrupt": corrupt, "gap": clean - corrupt})
