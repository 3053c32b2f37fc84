"""One batch's pairs of a query and a key, in pieces that are small enough to split by sender."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from analyses.questions.attention_scores.options import Compared
from interp.data.batches import Batch
from interp.errors import NormscopeError
from interp.measures.score_terms import ScorePairs, Senders, block_scores, gives_pattern, read_side
from interp.models.architecture.attention import AttentionInputs
from interp.models.architecture.changed_norms import NormMode
from interp.models.lens.model import Activations, Model, Tap
from interp.models.lens.packed_blocks import blocks_of

_MOST_OUTPUTS = 2**22  # Numbers in the senders' outputs at one piece's queries, and at its keys.
PositionIndex = Int[Tensor, "row position"]


def taps_for(model: Model, layers: Sequence[int]) -> dict[str, Tap]:
    """Under hooks the model's own attention is read too, to check that they have not changed it."""
    last = max(layers)
    taps = {"resid_pre": Tap("resid_pre", range(last + 1))} | {
        site: Tap(site, range(last)) for site in ("z", "mlp_out")
    }
    return taps | ({"pattern": Tap("pattern", layers)} if model.hooked else {})


def _chunks(positions: list[int], size: int) -> list[list[int]]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]


@dataclass(frozen=True)
class BatchScores:
    model: Model
    heads: Mapping[int, list[int]]  # By layer.
    batch: Batch
    activations: Activations
    compared: list[Compared]  # For each row.

    @cached_property
    def _inputs(self) -> AttentionInputs:
        return self.model.runner.embed(self.batch.tokens)[1]

    @cached_property
    def _named(self) -> Bool[Tensor, "kind row position"]:
        """Each row's queries, its keys, and the keys that those are set against."""
        named = torch.zeros(3, *self.batch.tokens.shape, dtype=torch.bool)
        for row, kinds in enumerate(self.compared):
            for kind, positions in enumerate(kinds):
                named[kind, row, positions] = True
        return named.to(self.model.device)

    def counted(self, layer: int) -> Bool[Tensor, "row query key"]:
        """The pairs in which the query sees the key, and every key that it is set against."""
        (queries, keys, against), hidden = (
            self._named,
            self._inputs.of_layer(self.model.architecture, layer).hidden[:, 0],
        )
        sees_against = ~(hidden & against[:, None]).any(-1)
        return ~hidden & (queries & sees_against)[:, :, None] & keys[:, None]

    def attention(self, layer: int) -> Float[Tensor, "row head"]:
        """The sum of the weights of the pairs that count."""
        scores = block_scores(blocks_of(self.model)[layer], self.activations["resid_pre"][layer], self._inputs)
        if "pattern" in self.activations:
            own = self.activations["pattern"][list(self.heads).index(layer)]
            if not gives_pattern(scores, own):
                raise NormscopeError(
                    f"Your hooks change the queries, keys or attention of layer {layer}, so its scores are no sum over "
                    "senders. Remove that hook, or move it to the residual stream."
                )
        return scores[:, self.heads[layer]].softmax(-1).where(self.counted(layer)[:, None], 0).sum((2, 3))

    def _tiles(self) -> Iterator[tuple[Int[Tensor, " row"], PositionIndex, PositionIndex, PositionIndex]]:
        """Rows, each with equally many queries, keys and keys to set those against. A long row appears many times."""
        model = self.model
        size = max(1, min(128, _MOST_OUTPUTS // ((1 + max(self.heads) * (model.n_heads + 1)) * model.d_model)))
        by_shape = defaultdict(list)
        for row, (queries, keys, against) in enumerate(self.compared):
            for some_queries, some_keys in product(_chunks(queries, size), _chunks(keys, size)):
                if some_keys[0] <= some_queries[-1]:
                    shape = len(some_queries), len(some_keys) + len(against), len(against)
                    by_shape[shape].append((row, some_queries, some_keys, against))
        for shape, tiles in by_shape.items():
            step = max(1, size // max(shape))
            for start in range(0, len(tiles), step):
                columns = zip(*tiles[start : start + step], strict=True)
                rows, queries_, keys_, against_ = (torch.tensor(x, dtype=torch.long).to(model.device) for x in columns)
                yield rows, queries_, keys_, against_

    def _senders(self, rows: Int[Tensor, " row"], positions: PositionIndex) -> Senders:
        each = rows.repeat_interleave(positions.shape[1])
        return Senders.at(blocks_of(self.model), self.activations, self._inputs, each, positions.flatten())

    def pieces(self, norms: NormMode | None) -> Iterator[tuple[Int[Tensor, " row"], int, ScorePairs]]:
        """The rows, the layer and the scores of each piece. With `norms`, they have exact effects too."""
        counted = {layer: self.counted(layer) for layer in self.heads}
        for rows, queries, keys, against in self._tiles():
            at_queries, at_keys = self._senders(rows, queries), self._senders(rows, torch.cat([keys, against], 1))
            for layer, heads in self.heads.items():
                block, scale = blocks_of(self.model)[layer], self.model.architecture.score_scale(layer)
                sides = read_side(block, "q", heads, at_queries, norms), read_side(block, "k", heads, at_keys, norms)
                own = counted[layer][rows[:, None, None], queries[:, :, None], keys[:, None]]
                yield rows.cpu(), layer, ScorePairs(*sides, own, scale)
