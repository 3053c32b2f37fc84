"""How `head_behaviour` is measured and presented."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch, Source, Tokenised, Unit
from interp.data.encoder import Encoder
from interp.data.tasks.induction import induction
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Activations, Tap
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Heatmap
from interp.runner import Context, Options, Probe, Question, Rows

_SCORES = {"previous_token": "previous token", "duplicate_token": "duplicate token", "induction": "induction"}
_SCORES |= {"sink": "sink"}
_INPUTS = 16
_SHORTEST = 4  # Tokens in one copy. With fewer, the four keys would not all differ.


@dataclass(frozen=True)
class _RepeatedTokens:
    """Inputs that each hold distinct random tokens, and then the same again."""

    count: int
    max_tokens: int
    bos: bool
    seed: int
    noun = "input"

    @property
    def options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "max_docs": self.count, "bos": self.bos}

    def tokenise(self, encoder: Encoder) -> Tokenised:
        before, _ = encoder.frame(self.bos)
        length = (min(self.max_tokens, encoder.context) - len(before)) // 2
        if length < _SHORTEST:
            raise NormscopeError(f"max_tokens must be at least {2 * _SHORTEST + len(before)}, to hold two copies.")
        units = []
        for number, pair in enumerate(induction(self.count, self.seed, length=length, tokenizer=encoder.tokenizer)):
            ids = before + 2 * pair["clean"][:length]
            encoder.check(ids, f"Input {number}")
            units.append(Unit(number, encoder.digest(ids), "".join(encoder.pieces(ids)), np.array(ids, np.int32)))
        return Tokenised(units, encoder.bos_record(self.bos))


class BehaviourOptions(Options):
    threshold: float


class HeadBehaviour(Question):
    options: BehaviourOptions
    sharded = True

    def source(self) -> Source:
        options = self.options
        options.refuse_packing("random tokens")
        return _RepeatedTokens(options.max_docs or _INPUTS, options.max_tokens, options.bos is not False, options.seed)

    @property
    def presentation(self) -> Presentation:
        heads: dict[str, Any] = {"stats": "heads", "by": ["layer", "head"]}
        scores: dict[str, Any] = {"table": "heads", "x": "head", "y": "layer", "floor": 1}
        return Presentation(
            name="head_behaviour",
            title="Heads' behaviour",
            measures="On random tokens that are repeated once, each head is scored by its mean attention to the "
            "previous token, to the token's earlier copy, to the token after that copy (induction) and to the first "
            "token (sink).",
            reading=f"A head takes the label of its strongest score above {self.options.threshold:g}, and is a sink "
            "only if it has no other.",
            metrics=[
                Metric(
                    name, f"Strongest head's score: {words}", top=name, across="max", range=ranges.ZERO_TO_ONE, **heads
                )
                for name, words in _SCORES.items()
            ],
            headline=["induction"],
            components=[
                Metric("induction", "Heads' induction score", top="induction", range=ranges.ZERO_TO_ONE, **heads)
            ],
            labels={name: words.capitalize() for name, words in _SCORES.items()} | {"value": "Mean attention"},
            views=[
                Heatmap(
                    name="labels",
                    title="Each head's behaviour on repeated random tokens",
                    value="score",
                    cell_text="behaviour",
                    labels={"score": "Score of its label, or else its highest"},
                    difference=False,
                    **scores,
                ),
                Heatmap(
                    name="scores",
                    title="Where each head looks on repeated random tokens",
                    value=list(_SCORES),
                    difference=False,
                    **scores,
                ),
                *(
                    Heatmap(
                        name=name,
                        title=f"Each head's {words} score",
                        value=name,
                        labels={name: f"Mean attention: {words}"},
                        **scores,
                    )
                    for name, words in _SCORES.items()
                ),
            ],
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_next_token("The test for induction heads")

    def probe(self, context: Context) -> Probe:
        return _Scores(self.options.threshold)


def _scores(pattern: Float[Tensor, "row head query key"]) -> Float[Tensor, "row head score"]:
    """The queries are the second copy without its first token, for which nothing has been repeated yet."""
    end = pattern.shape[-1]
    queries = torch.arange(end - end // 2 + 1, end, device=pattern.device)
    keys = (queries - 1, queries - end // 2, queries - end // 2 + 1, 0 * queries)
    return torch.stack([pattern[:, :, queries, key].mean(-1) for key in keys], -1)


class _Scores(Probe):
    def __init__(self, threshold: float) -> None:
        self.threshold, self.taps = threshold, {"scores": Tap("pattern", keep=_scores)}

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        scores = torch.stack(activations["scores"], 1)
        heads = {"layer": range(scores.shape[1]), "head": range(scores.shape[2])}
        return {"heads": batch.frame(heads, dict(zip(_SCORES, scores.unbind(-1), strict=True)))}

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        heads = sample.table(
            "heads", ["layer", "head"], **{name: ratio(name, range=ranges.ZERO_TO_ONE) for name in _SCORES}
        )
        patterns = heads[[name for name in _SCORES if name != "sink"]].fillna(0)
        fallback = np.where(heads["sink"] > self.threshold, "sink", "")
        labels = patterns.idxmax(axis=1).map(_SCORES).where(patterns.max(axis=1) > self.threshold, fallback)
        heads.insert(2, "behaviour", labels)
        chosen = [labels == words for words in _SCORES.values()]
        score = np.select(chosen, [heads[name] for name in _SCORES], heads[list(_SCORES)].max(axis=1))
        return {"heads": heads.assign(score=score)}
