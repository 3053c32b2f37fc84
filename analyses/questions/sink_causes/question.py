"""What `sink_causes` refuses, and how its result is presented."""

from dataclasses import asdict, replace

from analyses.questions.sink_causes.passes import UNTOUCHED
from analyses.questions.sink_causes.probe import EFFECTS, SinkProbe
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.removal.basis import Mark
from interp.results import ranges
from interp.results.presentation import Leading, Metric, Presentation
from interp.results.views import Bars, Points, View
from interp.runner import Context, Options, Probe, Question

_LABELS = {
    "order": "Intervention",
    "sink_left": "Sink left (%)",
    "first_norm": "First token's norm",
    "loss_change": "Change in loss (nats)",
    "rank": "Rank",
}
_BUILT_IN = [
    Mark("sink_causes", "loss", "measured", ""),
    Mark("sink_causes", "*", "built in", "The recipe takes the first token's huge vector out, and rebuilds the sink."),
]


class SinkCauseOptions(Options):
    channels: int
    writers: int
    layers: list[int] | None


def _effect(name: str, label: str, column: str, intervention: str) -> Metric:
    where, unit = {"intervention": [intervention]}, "%" if column == "sink_left" else ""
    return replace(EFFECTS[column], name=name, label=label, stats="interventions", where=where, unit=unit)


def _views() -> list[View]:
    def bars(name: str, title: str, y: str) -> View:
        return Bars(name=name, table="interventions", title=title, x="order", y=y, ticks={"order": "intervention"})

    def ranked(name: str, title: str, column: str, value: str) -> View:
        return Points(
            name=name, title=title, x="rank", y="value", point_names=column, most_named=3, labels={"value": value}
        )

    return [
        bars("interventions", "The attention sink that each intervention leaves", "sink_left"),
        bars("first_norm", "The first token's norm under each intervention", "first_norm"),
        bars("loss", "What each intervention costs", "loss_change"),
        ranked("channels", "The first token's largest channels", "channel", "Mean at position 0"),
        ranked("writers", "The neurons that write the first token's vector", "neuron", "Length written along it"),
    ]


class SinkCauses(Question):
    options: SinkCauseOptions
    sharded = True

    @property
    def presentation(self) -> Presentation:
        silenced, ignored = (
            f"{self.options.writers} writers silenced",
            f"{self.options.channels} channels hidden from keys",
        )
        loss = Metric("loss", "Loss", stats="interventions", top="loss", bottom="predictions", unit="nats")
        return Presentation(
            name="sink_causes",
            title="Causes of the attention sink",
            measures="The sink is the attention from the second half of a document to its first token. Each "
            "intervention removes one possible cause, and the sink, that token's norm and the loss are measured again.",
            reading="If the first token's norm falls and the sink stays, the sink does not need that norm's size.",
            metrics=[
                replace(loss, where={"intervention": [UNTOUCHED]}, range=ranges.NON_NEGATIVE),
                _effect("attention", "Attention to position 0", "attention", UNTOUCHED),
                _effect("first_norm", "First token's norm", "first_norm", UNTOUCHED),
                Metric(
                    "later_huge",
                    "Documents with a later huge token",
                    stats="documents",
                    top="later_huge",
                    range=ranges.PROPORTION,
                ),
                _effect("writers_first_norm", f"First token's norm, {silenced}", "first_norm", "writers"),
                _effect("writers_sink_left", f"Sink left, {silenced}", "sink_left", "writers"),
                _effect("channels_sink_left", f"Sink left, {ignored}", "sink_left", "channels"),
            ],
            headline=["writers_sink_left"],
            leading=[
                Leading(
                    title="Largest writers of the first token's vector",
                    table="writers",
                    names=["neuron"],
                    value="value",
                )
            ],
            labels=_LABELS,
            views=_views(),
            published="For GPT-2, arXiv 2604.14722 gives an attention of 0.563. Of that, 44.7% is left with no query "
            "bias, 3.0% with position 1's embedding at position 0, and 65.2% when the keys ignore three channels.",
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream("sink_causes")
        if (last := max(self.options.layers or [0])) >= architecture.n_layers:
            raise UnsupportedError(f"There is no layer {last}: the model has {architecture.n_layers}, counted from 0.")
        neurons = max(architecture.n_layers // 2, 1) * architecture.d_mlp
        for name, most in (("channels", architecture.d_model), ("writers", neurons)):
            if (count := getattr(self.options, name)) > most:
                raise UnsupportedError(f"{name}={count} is more than the {most:,} that the model has to choose from.")

    def probe(self, context: Context) -> Probe:
        model, options = context.model, self.options
        if model.spread:
            raise UnsupportedError("sink_causes needs the model on one device, with no device_map.")
        if model.hooked or not model.blocks_match:
            cause = f"your hook on {model.hooked[0]}" if model.hooked else "a module that was replaced"
            raise UnsupportedError(
                f"sink_causes runs the blocks from their weights, so {cause} would be ignored. Load the model afresh, "
                "and make your change in the weights."
            )
        if (lone := sum(len(unit.tokens) == 1 for unit in context.units)) == len(context.units):
            raise NormscopeError("sink_causes needs a document of two or more tokens: one token has no later query.")
        if lone:
            context.notes.append(f"Inputs of one token are left out ({lone}): a lone token can only attend to itself.")
        if (model.origin.twin or {}).get("silenced_neurons"):
            context.provenance["marks"] = [asdict(mark) for mark in _BUILT_IN]
        layers = options.layers or range(model.n_layers // 4, max(model.n_layers - 1, 1))
        return SinkProbe(context, layers, options.channels, options.writers)
