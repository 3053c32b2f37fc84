"""Two passes over the input. The first finds each head's largest terms, and the second measures them in each input."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from analyses.questions.attention_scores.options import AttentionScoreOptions
from analyses.questions.attention_scores.passes import BatchScores, taps_for
from analyses.questions.attention_scores.tables import SIDES, tables_of
from interp.data.batches import Batch
from interp.errors import UnsupportedError
from interp.measures.score_terms import OTHER, ScorePairs, sender_names
from interp.models.lens.folded_weights import require_described_blocks
from interp.models.lens.model import Activations
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Probe, Rows

_TOP = 10
_MOST_TERMS = 500_000  # Kept for named heads, over all the inputs.


def _largest(values: Float[Tensor, "*shape entry"], count: int) -> Int[Tensor, "*shape kept"]:
    """Entries that are zero but for rounding stay in their own order."""
    sizes = values.abs().nan_to_num()
    sizes = (1e6 * sizes / sizes.amax(-1, keepdim=True).clamp(min=1e-30)).round()
    return sizes.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _with_rest(values: Float[Tensor, "row *shape entry"], kept: Int[Tensor, "*shape kept"]) -> Tensor:
    """The entries that are kept, and then the sum of the others, if there are any."""
    chosen = values.gather(-1, kept.to(values.device).expand(len(values), *kept.shape)).cpu().double()
    if kept.shape[-1] == values.shape[-1]:
        return chosen
    return torch.cat([chosen, (values.sum(-1).cpu() - chosen.sum(-1))[..., None]], -1)


def _by_side(terms: Float[Tensor, "*shape query_sender key_sender"]) -> Float[Tensor, "*shape side sender"]:
    return torch.stack([terms.sum(-1), terms.sum(-2)], -2)


@dataclass(frozen=True)
class _Kept:
    """What one layer's heads keep, largest first."""

    layer: int
    heads: list[int]
    senders: list[str]
    top_terms: Int[Tensor, "head rank"]  # Each is query sender × senders + key sender.
    top_senders: Int[Tensor, "head side rank"]

    def sums(self, scores: ScorePairs) -> dict[str, Tensor]:
        terms = scores.terms()
        exact, size, error = (torch.stack(x, 2) for x in zip(*map(scores.effects, SIDES), strict=True))
        attribution = _by_side(terms)
        exact = torch.cat([exact, torch.zeros_like(exact[..., :1])], -1)  # The bias cannot be taken out of the stream.
        totals = {"score": attribution[:, :, 0].sum(-1), "abs_effect": size.sum((2, 3)), "abs_error": error.sum((2, 3))}
        return {name: x.cpu().double() for name, x in totals.items()} | {
            "value": _with_rest(terms.flatten(2), self.top_terms),
            "attribution": _with_rest(attribution, self.top_senders),
            "exact": _with_rest(exact, self.top_senders),
        }

    def _named(self, axes: dict[str, list], has_rest: bool, **indices: Tensor) -> pd.DataFrame:
        names, columns = np.array([*self.senders, OTHER]), {}
        for column, index in indices.items():
            index = torch.nn.functional.pad(index, (0, int(has_rest)), value=len(self.senders))
            columns[column], axes["rank"] = names[index.flatten().numpy()], list(range(index.shape[-1]))
        table = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
        return table.assign(**columns)

    def names(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The senders that each rank of the terms stands for, and each rank of the senders."""
        count, top, axes = len(self.senders), self.top_terms, {"layer": [self.layer], "head": self.heads}
        terms = self._named(dict(axes), top.shape[-1] < count**2, query_sender=top // count, key_sender=top % count)
        has_rest = self.top_senders.shape[-1] < count
        return terms, self._named(axes | {"side": list(SIDES)}, has_rest, sender=self.top_senders)


class ScoreProbe(Probe):
    def __init__(self, options: AttentionScoreOptions, context: Context) -> None:
        self.options, self.context, self.model = options, context, context.model
        self.compared = {unit.number: options.compared_in(unit) for unit in context.units}
        require_described_blocks(self.model)
        every = [(layer, head) for layer in range(self.model.n_layers) for head in range(self.model.n_heads)]
        heads = sorted(set(options.heads or every))
        self.heads = {layer: [head for at, head in heads if at == layer] for layer, _ in heads}
        room = _MOST_TERMS // (len(heads) * len(context.units)) if options.heads else 0
        self.top, self.taps = options.top or max(_TOP, room), taps_for(self.model, list(self.heads))
        self.totals: dict[int, Tensor] = {}
        self.blind = set(self.heads)  # The layers in which no query has yet seen its key.
        self.only_batch: BatchScores | None = None  # If the input is one batch, the model need not run again.
        self.kept: dict[int, _Kept] = {}

    def _scores(self, batch: Batch, activations: Activations) -> BatchScores:
        compared = [self.compared[unit.number] for unit in batch.units]
        return BatchScores(self.model, self.heads, batch, activations, compared)

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        whole = self._scores(batch, activations)
        self.only_batch = whole if len(batch.units) == len(self.context.units) else None
        for _, layer, scores in whole.pieces(None):
            self.totals[layer] = self.totals.get(layer, 0) + scores.total_terms().cpu()
            if scores.counted.any():
                self.blind.discard(layer)
        return {}

    def _report_blind_layers(self) -> None:
        message = f"The key is outside the sliding window of layer {', '.join(map(str, sorted(self.blind)))}"
        if len(self.blind) == len(self.heads):
            raise UnsupportedError(f"{message}, so there is no score to explain.")
        if self.blind:
            self.context.notes.append(f"{message}, whose heads are left out.")

    def revisit(self) -> Iterable[Rows]:
        self._report_blind_layers()
        for layer, heads in self.heads.items():
            terms, senders = self.totals.pop(layer), sender_names(layer, self.model.n_heads)
            tops = _largest(terms.flatten(1), self.top), _largest(_by_side(terms), self.top)
            self.kept[layer] = _Kept(layer, heads, senders, *tops)
        if self.only_batch:
            yield self._measure(self.only_batch)
            return
        for batch in self.context.batches("each input's terms"):
            yield self._measure(self._scores(batch, self.model.capture(batch, [self.taps])[0]))

    def _measure(self, scores: BatchScores) -> Rows:
        batch = scores.batch
        attention = {layer: scores.attention(layer) for layer in self.heads}
        sums: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for rows, layer, piece in scores.pieces(self.context.norms):
            for name, x in self.kept[layer].sums(piece).items():
                sums[layer].setdefault(name, x.new_zeros(len(batch.units), *x.shape[1:])).index_add_(0, rows, x)
        frames = defaultdict(list)
        for layer, own in sums.items():
            own |= {"attention": attention[layer], "count": scores.counted(layer).sum((1, 2))[:, None].cpu()}
            heads = {"layer": [layer], "head": self.heads[layer]}
            terms = heads | {"rank": range(own["value"].shape[-1])}
            senders = heads | {"side": SIDES, "rank": range(own["exact"].shape[-1])}
            for name, axes, columns in (
                ("heads", heads, ["score", "attention", "abs_error", "abs_effect"]),
                ("terms", terms, ["value"]),
                ("senders", senders, ["attribution", "exact"]),
            ):
                count = own["count"].view(-1, *[1] * len(axes))
                values = {column: own[column][:, None] for column in columns} | {"count": count}
                frames[name].append(batch.frame(axes, values, count.flatten() > 0))
        return {name: pd.concat(parts, ignore_index=True) for name, parts in frames.items()}

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        terms, senders = (pd.concat(parts) for parts in zip(*(x.names() for x in self.kept.values()), strict=True))
        if (terms["query_sender"] == OTHER).any():
            self.context.notes.append(
                f"Each head keeps its {self.top:,} largest terms and senders, and the row “other” sums the rest."
            )
        return tables_of(sample, terms, senders)
