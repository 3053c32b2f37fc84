"""How `weight_circuits` is measured and presented."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from interp.components import head_name
from interp.data.batches import Source, Tokenised, Unit
from interp.data.encoder import Encoder
from interp.errors import UnsupportedError
from interp.measures import head_weights
from interp.models.architecture.description import Architecture
from interp.models.architecture.readout import Readout
from interp.models.lens.folded_weights import FoldedWeights
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Leading, Metric, Presentation
from interp.results.ranges import PROPORTION
from interp.results.views import Heatmap, NamedBars
from interp.runner import Context, Options, Probe, Question, Rows

_SHARES = {"copying": "copies", "suppression": "suppresses"}
_PARTS = {"q": "Into the query", "k": "Into the key", "v": "Into the value"}
_HEADS = ["layer", "head"]
_DRAWN = 10  # Pairs of heads in each panel of the figure.


@dataclass(frozen=True)
class _Vocabulary:
    """Single tokens as inputs, so that an interval is over the draw of tokens."""

    tokens: int | list[int]
    max_docs: int | None
    seed: int
    noun = "token"

    @property
    def options(self) -> dict[str, Any]:
        return {"max_docs": self.max_docs}

    def tokenise(self, encoder: Encoder) -> Tokenised:
        ids = self.tokens
        if isinstance(ids, int):  # A model may have spare embeddings, which no text reaches.
            known = min(len(encoder.tokenizer), encoder.vocab_size)
            ids = np.random.default_rng(self.seed).permutation(known)[:ids].tolist()
        encoder.check(ids, "tokens")
        units = [
            Unit(number, encoder.digest([token]), encoder.pieces([token])[0], np.array([token], np.int32))
            for number, token in enumerate(ids[: self.max_docs])
        ]
        return Tokenised(units)


class WeightCircuitsOptions(Options):
    tokens: int | list[int]


class WeightCircuits(Question):
    options: WeightCircuitsOptions

    def source(self) -> Source:
        self.options.refuse_packing("single tokens")
        return _Vocabulary(self.options.tokens, self.options.max_docs, self.options.seed)

    @property
    def presentation(self) -> Presentation:
        def share(name: str, label: str, **rest: Any) -> Metric:
            return Metric(name, label, stats="heads", top=name, by=_HEADS, range=PROPORTION, **rest)

        return Presentation(
            name="weight_circuits",
            title="Circuits in the weights",
            measures="From the weights alone, with the norms folded in: how much each head reads each earlier head's "
            "output, and the share of tokens whose own logit it raises most (copying) or lowers most (suppression).",
            reading="A composition near that of random matrices means nothing, and a high one shows a connection that "
            "the model can use, not that it does.",
            metrics=[
                share(name, f"Largest share of tokens that one head {verb}", across="max")
                for name, verb in _SHARES.items()
            ],
            headline=list(_SHARES),
            leading=[
                Leading(
                    title=f"The share of tokens that a head {verb}", table="heads", names=_HEADS, value=name, rows=3
                )
                for name, verb in _SHARES.items()
            ],
            components=[share(name, f"Heads' {name}") for name in _SHARES],
            labels={name: name.capitalize() for name in _SHARES},
            views=[
                NamedBars(
                    name="composition",
                    table="strongest",
                    title="The pairs of heads whose weights compose most",
                    x="composition",
                    y="pair",
                    panel="input",
                    labels={"composition": "Composition score"},
                    controls={"pair": ["Random matrices"]},
                ),
                Heatmap(
                    name="heads",
                    title="Heads that copy or suppress the token that they attend to",
                    x="head",
                    y="layer",
                    value=list(_SHARES),
                    labels={"value": "Share of tokens"},
                    floor=1,
                ),
            ],
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream("Reading circuits from weights")

    def probe(self, context: Context) -> Probe:
        if hooks := context.model.hooked:
            raise UnsupportedError(
                f"weight_circuits reads the weights alone, so your hooks would be ignored: {hooks[0]} has one. Remove "
                "them, or make your change in the weights."
            )
        return _WeightProbe(context)


class _WeightProbe(Probe):
    def __init__(self, context: Context) -> None:
        self.context, self.model, self.weights = context, context.model, FoldedWeights(context.model)
        self.layers = [self.weights.layer(layer) for layer in range(self.model.n_layers)]
        self.composition = self._composition()
        if self.model.architecture.rotary:
            context.notes.append("Positions are rotary, so Q and K composition are for a query and a key at one place.")

    def _composition(self) -> pd.DataFrame:
        heads = self.model.n_heads
        names = [head_name(layer, head) for layer in range(self.model.n_layers) for head in range(heads)]
        pairs = [(sender, receiver) for at, receiver in enumerate(names) for sender in names[: at - at % heads]]
        scores = [found.flatten(0, 1).cpu().double() for found in head_weights.composition(self.layers)]
        table = pd.DataFrame(pairs, columns=["sender", "receiver"], dtype=str)
        table[list(_PARTS)] = torch.cat([torch.empty(0, 3, dtype=torch.float64), *scores]).numpy()
        return table.assign(baseline=head_weights.random_composition(self.model.d_model))

    def revisit(self) -> Iterable[Rows]:
        readout: Readout = self.model.readout
        axes = {"layer": range(self.model.n_layers), "head": range(self.model.n_heads)}
        for batch in self.context.batches():
            tokens = batch.tokens[:, 0]
            embeddings = head_weights.effective_embeddings(self.layers[0].block, self.weights.embeddings(tokens))
            found = [head_weights.copied_and_suppressed(layer, readout, embeddings, tokens) for layer in self.layers]
            shares = (torch.stack(kind).permute(2, 0, 1) for kind in zip(*found, strict=True))
            yield {"heads": batch.frame(axes, dict(zip(_SHARES, shares, strict=True)))}

    def _strongest(self) -> pd.DataFrame:
        rows = []
        for part, words in _PARTS.items():
            best = self.composition.nlargest(_DRAWN, part)[["sender", "receiver", part]]
            rows += [(words, f"{sender} → {receiver}", score) for sender, receiver, score in best.to_numpy()]
            rows.append((words, "Random matrices", head_weights.random_composition(self.model.d_model)))
        return pd.DataFrame(rows, columns=["input", "pair", "composition"])

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        heads = sample.table("heads", _HEADS, **{name: ratio(name, range=PROPORTION) for name in _SHARES})
        return {"heads": heads, "composition": self.composition, "strongest": self._strongest()}
