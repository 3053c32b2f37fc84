"""What every analysis that intervenes shares: its specification, and its passes over each group of the input."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from analyses.neurons import first_prediction_notes
from interp.data.batches import Batch, Source, Unit
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.patching.groups import Grouping
from interp.patching.metrics import MetricFunction, label_of, prompts_for, prompts_or_ioi, saved_name, scorable
from interp.patching.passes import Passes
from interp.patching.replacement import Replacement
from interp.runner import Context, Options, Probe, Question, Rows


def array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy() if tensor.dtype == torch.bool else tensor.detach().cpu().double().numpy()


class Intervention(Options):
    """The input, the metric and the replacement, with `norms` and `resume` as every analysis has them."""

    on_text: bool
    metric: str | MetricFunction
    ablation: str

    #: What is read if the call names no input: the sample text, or else IOI pairs.
    reads_text_by_default: ClassVar[bool] = False

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        on_text = given["pairs"] is None and (given["texts"] is not None or cls.reads_text_by_default)
        metric = given["metric"] or ("loss" if on_text else "logit_difference")
        ablation = given["ablation"] or ("resample" if on_text else "corrupt")
        return super().of(given | {"on_text": on_text, "metric": metric, "ablation": ablation})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.on_text and self.has_gap:
            raise NormscopeError("Plain text has no corrupt prompt. Use another ablation, such as 'mean'.")
        if self.on_text and self.metric not in ("loss", "kl"):
            raise NormscopeError("Plain text has no answers, so its metric must be 'loss' or 'kl'. Or pass pairs=.")

    @property
    def has_gap(self) -> bool:
        """Whether each pair has a corrupt run, so that effects can be given as shares of the gap between the two."""
        return self.ablation == "corrupt"

    @property
    def measured(self) -> str:
        """The metric's name in words."""
        return label_of(self.metric)[0]

    @property
    def unit(self) -> str:
        return label_of(self.metric)[1]

    @property
    def score_title(self) -> str:
        """For an axis."""
        return self.measured[0].upper() + self.measured[1:] + " (nats)" * (self.unit == "nats")

    @property
    def change_title(self) -> str:
        return f"Change in {self.measured}" + " (nats)" * (self.unit == "nats")

    def sign(self, change: str, rise: str = "Above 0") -> str:
        """One sentence on what it means when `change`, such as "the edit", raises the metric."""
        meanings = {"loss": "makes predictions worse", "kl": "moves predictions away from the reference run's"}
        meaning = (
            meanings.get(self.metric, "favours the answer") if isinstance(self.metric, str) else "raises the metric"
        )
        return f"{rise}: {change} {meaning}."

    @property
    def ioi_seed(self) -> int:
        """The seed of the IOI pairs that are read when there is no input."""
        return self.seed


class InterventionQuestion(Question):
    options: Intervention
    sharded = True
    #: Whether a pair's prompts may differ in length. An analysis that needs every position of both leaves this off.
    aligns_prompts: ClassVar[bool] = False

    @property
    def own(self) -> dict[str, Any]:
        return super().own | {"metric": saved_name(self.options.metric)}

    def source(self) -> Source:
        options = self.options
        if options.on_text:
            return options.corpus()
        prompts = prompts_or_ioi(options.pairs, options.prompts, options.ioi_seed)
        averages_corrupt = options.ablation == "position_mean" and any("corrupt" in pair for pair in prompts.pairs)
        corrupt = options.has_gap or averages_corrupt
        return prompts_for(prompts, options.metric, corrupt=corrupt, any_length=self.aligns_prompts)

    def check(self, architecture: Architecture) -> None:
        architecture.require_next_token(self.presentation.title)


class _Group(Protocol):
    pairs: Any


Given = TypeVar("Given", bound=Intervention)
InputGroup = TypeVar("InputGroup", bound=_Group)


class InterventionProbe(Probe, Generic[Given]):
    def __init__(self, options: Given, context: Context, sites: Collection[str]) -> None:
        """`sites` are those at which something is replaced."""
        self.options, self.context, self.model = options, context, context.model
        self.units = {unit.number: unit for unit in scorable(context.units)}
        self.replacement = Replacement(options.ablation, context.units, context.seed)
        self.grouping = Grouping(self.model, context.units, options.metric, self.replacement, context.norms)
        self.check_model()
        self.replacement.measure(self.model, sites, context.batches("means"))
        if self.replacement.means:
            context.notes += self.replacement.means.notes
        if options.on_text:
            context.notes += first_prediction_notes(context)
        if uneven := sum(bool(self.replacement.surplus(unit)) for unit in self.units.values()):
            context.notes.append(
                f"In {uneven:,} of {len(self.units):,} pairs the prompts differ in length. They are aligned on the "
                "words that they share, spans that differ align at their last token, and a token with no partner is "
                "left as it is."
            )

    def check_model(self) -> None:
        """Refuse a model whose `grouping.obstacle` the analysis cannot work round."""

    def batched(self, units: list[Unit]) -> Iterable[Batch]:
        """Override this to make the groups smaller than patching needs."""
        return [Batch.of(units, self.model.device)] if units else []

    def passes(self, stage: str = "", wanted: Callable[[Unit], bool] = lambda _: True) -> Iterator[Passes]:
        """The passes over this process's share of the input, a group at a time."""
        for batch in self.context.batches(stage):
            yield from self.grouping.over(self.batched([*filter(wanted, batch.units)]))

    def resumable(
        self,
        groups: Callable[[str, Callable[[Unit], bool]], Iterable[InputGroup]],
        measure: Callable[[InputGroup], Rows],
        stage: str = "",
        wanted: Callable[[Unit], bool] = lambda _: True,
        given: object = None,
    ) -> Iterator[tuple[list[Unit], Rows]]:
        """Each group with its measurements. Those that an interrupted run finished come first, from its journal.

        `given` is whatever an earlier stage decided that `measure` reads, as JSON values.
        """

        def measured(finished: Collection[int]) -> Iterator[tuple[list[int], Rows]]:
            for group in groups(stage, lambda unit: unit.number not in finished and wanted(unit)):
                yield [pair.number for pair in group.pairs], measure(group)

        for numbers, rows in self.context.resumed(measured, stage, given):
            yield [self.units[number] for number in numbers], rows
