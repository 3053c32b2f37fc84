"""The untouched pass and the changed ones, each of which reads the attention to position 0."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch
from interp.models.architecture.attention import Attend, KeyValues
from interp.models.architecture.block import Block, Normalise, Residual, Step, Visitor
from interp.models.architecture.changed_norms import NormRecord
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import Norm
from interp.models.lens.model import Model
from interp.models.lens.packed_blocks import blocks_of

UNTOUCHED = "none"
INTERVENTIONS = [UNTOUCHED, "query bias", "norm bias", "both biases", "position", "channels", "writers"]


@dataclass(frozen=True, kw_only=True)
class SinkEdit:
    """What a pass changes, in every layer."""

    query_bias: bool = False  # The stored query bias is zero.
    norm_bias: bool = False  # The norm's β does not reach the queries.
    position: bool = False  # Position 0 gets position 1's embedding.
    channels: Sequence[int] = ()  # W_K ignores these.
    writers: Sequence[Sequence[int]] = ()  # These neurons, as (layer, neuron), are zero at position 0.


def _norm_before_queries(block: Block) -> Norm | None:
    name = block.architecture.norm_at("attention", "before")
    return block.norms[name] if name else None


def edits_for(model: Model, channels: Sequence[int], writers: Sequence[Sequence[int]]) -> dict[str, SinkEdit]:
    """The interventions for which the model has the weights, by name."""
    blocks, token = blocks_of(model), torch.zeros(1, 1, dtype=torch.long, device=model.device)
    query_bias = any(block.q.bias.any() for block in blocks)
    norm_bias = any(norm and norm.bias.any() for norm in map(_norm_before_queries, blocks))
    positions = not torch.equal(model.runner.embed(token)[0], model.runner.embed(token, start=1)[0])
    edits = {
        "query bias": query_bias and SinkEdit(query_bias=True),
        "norm bias": norm_bias and SinkEdit(norm_bias=True),
        "both biases": query_bias and norm_bias and SinkEdit(query_bias=True, norm_bias=True),
        "position": positions and SinkEdit(position=True),
        "channels": SinkEdit(channels=channels),
        "writers": SinkEdit(writers=writers),
    }
    return {name: edit for name, edit in edits.items() if edit}


def middle_layer(model: Model) -> int:
    """The layer after which the residual is read: 5 of GPT-2's 12."""
    return max(model.n_layers // 2 - 1, 0)


@dataclass
class SinkPass(Visitor):
    """One pass over a batch. With no `edit` it is the untouched one, and fills in `record`."""

    model: Model
    batch: Batch
    layers: Sequence[int]  # Those whose attention is read.
    record: NormRecord
    edit: SinkEdit | None = None

    #: For each of `layers`.
    sinks: list[Float[Tensor, " row"]] = field(default_factory=list)
    #: For each layer up to the middle one.
    first_neurons: list[Float[Tensor, "row neuron"]] = field(default_factory=list)
    middle: Residual = field(init=False)
    _block: Block = field(init=False)

    def run(self, depth: int) -> Residual:
        """The stream after the first `depth` blocks."""
        x, inputs = self.model.runner.embed(self.batch.tokens)
        if self.edit and self.edit.position:
            x = torch.cat([self.model.runner.embed(self.batch.tokens[:, :1], start=1)[0], x[:, 1:]], 1)
        for block in blocks_of(self.model)[:depth]:
            self._block = block
            x = block(x, inputs, KeyValues(), self)
            if block.layer == middle_layer(self.model):
                self.middle = x
        return x

    def measure(self) -> list[Float[Tensor, " row"]]:
        """Run the whole model, and give each row's summed loss, its sink and its first token's norm."""
        model, batch = self.model, self.batch
        final = self.step("ln_final", model.n_layers, Normalise(model.final_norm), self.run(model.n_layers))
        pieces = (x[batch.predicting].split(model.readout.chunk) for x in (final, batch.next_tokens))
        losses = [
            torch.nn.functional.cross_entropy(model.unembed.without_gradient(x), tokens, reduction="none")
            for x, tokens in zip(*pieces, strict=True)
        ]
        first_norm = self.middle[:, 0].norm(dim=-1).cpu().double()
        return [batch.sum_rows(torch.cat(losses), batch.predicting), torch.stack(self.sinks).mean(0), first_norm]

    def project(self, linear_map: LinearMap, x: Tensor) -> Tensor:
        edit, block = self.edit or SinkEdit(), self._block
        if linear_map is block.k and edit.channels:
            x = x.index_fill(-1, torch.tensor(edit.channels, device=x.device), 0)
        if linear_map is block.q and edit.norm_bias and (norm := _norm_before_queries(block)):
            x = x - norm.bias
        y = linear_map.without_gradient(x)
        return y - linear_map.bias if linear_map is block.q and edit.query_bias else y

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        if name != "mlp_post" or layer > middle_layer(self.model):
            return x
        if self.edit:
            x[:, 0, [neuron for own, neuron in self.edit.writers if own == layer]] = 0
            return x
        # Where a norm follows the MLP, a neuron's output lands in the stream divided by that norm's σ.
        first, norm = x[:, 0], self._block.norm_after("mlp")
        self.first_neurons.append(first / norm.scale(self._block.mlp_writer(first)) if norm else first.clone())
        return x

    def step(self, name: str, layer: int, step: Step, *inputs: Tensor) -> Tensor:
        if isinstance(step, Attend) and layer in self.layers:
            self.sinks.append(self._sink(step, layer, *inputs[:2]))
        if self.edit:
            return self.record.changed((name, layer), step, slice(None), inputs[0].shape[1])(*inputs)
        return self.record.recording((name, layer), step, inputs[0])(*inputs)

    def _sink(self, attend: Attend, layer: int, q: Tensor, k: Tensor) -> Float[Tensor, " row"]:
        """The heads' mean attention to position 0, from the second half of the queries that can see it."""
        batch, first = self.batch, attend.scores(q, attend.keys(k)).softmax(-1)[..., 0].mean(1)
        seeing = batch.lengths.clamp(max=self.model.architecture.window(layer) or batch.tokens.shape[1])[:, None]
        late = (batch.positions >= seeing // 2) & (batch.positions < seeing)
        return batch.sum_rows(first[late], late) / late.sum(1).cpu()
