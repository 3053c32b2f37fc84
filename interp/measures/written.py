"""What a head, an MLP or a neuron writes to the stream, and the tokens whose logits that raises and lowers most."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.architecture.block import Block
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import precise
from interp.models.architecture.readout import Readout, logit_rows


def added_neurons(twin: Mapping[str, Any] | None) -> slice | None:
    """The neurons that a twin's recipe added to each MLP, from its manifest."""
    added = (twin or {}).get("added_neurons")
    return slice(added["first"], added["first"] + added["count"]) if added and added["count"] else None


def neurons_output(
    block: Block, activations: Float[Tensor, "token neuron"], neurons: slice
) -> Float[Tensor, "token d_model"]:
    """What some neurons add to the stream. A norm after the MLP is held at the σ of the whole MLP's output."""
    output = activations[:, neurons] @ precise(block.mlp_writer.weight[neurons])
    if norm := block.norm_after("mlp"):
        return norm.centre(output) * norm.gain / norm.scale(block.mlp_writer(activations))
    return output


def extreme_tokens(
    readout: Readout, written: Float[Tensor, "vector d_model"], count: int
) -> tuple[Int[Tensor, "vector token"], Float[Tensor, "vector token"]]:
    """For each vector, the `count` highest and then the `count` lowest of its logits, in falling order.

    The vectors have been multiplied by the final norm's factor. Logits are as `Readout.directions` gives them.
    """
    weight, norm = readout.unembed.weight, readout.norm
    vocab, unembed = weight.shape[1], LinearMap(weight, torch.zeros_like(readout.unembed.bias))
    ids, logits, count = [], [], min(count, vocab // 2)
    for part in written.split(logit_rows(vocab, written.device)):
        every = unembed.without_gradient(norm.centre(part) * norm.gain)
        own = torch.cat([every.topk(count).indices, every.topk(count, largest=False).indices.flip(1)], 1)
        ids.append(own)
        logits.append(every.gather(1, own) - (0 if readout.cap else every.mean(1, keepdim=True)))
    return torch.cat(ids), torch.cat(logits)
