"""Add neurons to every MLP, and give them work. The original's own neurons keep their places."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.removal.editable_model import EditableBranch, EditableModel

#: x ↦ x @ weight + bias, for some neurons or for all alike.
WeightAndBias = tuple[Float[Tensor, "d_model neuron"], Float[Tensor, " neuron"]]


def _resize(linear: Any, weight: Float[Tensor, "inputs outputs"], bias: Float[Tensor, " outputs"]) -> None:
    stored = weight.T if isinstance(linear, nn.Linear) else weight
    linear.weight, linear.bias = (nn.Parameter(x.contiguous(), requires_grad=False) for x in (stored, bias))
    sizes = ("in_features", "out_features") if isinstance(linear, nn.Linear) else ("nx", "nf")
    vars(linear).update(zip(sizes, weight.shape, strict=True))


def widen(model: EditableModel, count: int) -> None:
    """Append `count` neurons to every MLP. Each reads a blend of two old ones and writes zero, so nothing changes."""
    for mlp in model.branches[1::2]:
        writer = matrix(mlp.writer)
        first, second = torch.randint(len(writer), (2, count)).to(writer.device)
        for reader in mlp.readers:
            weight = matrix(reader)
            blend = (weight[:, first] + weight[:, second]) / 2**0.5
            _resize(reader, torch.cat([weight, blend], 1), torch.cat([reader.bias, reader.bias[first]]))
        _resize(mlp.writer, nn.functional.pad(writer, (0, 0, 0, count)), mlp.writer.bias)
    setattr(model.module.config, model.family.neurons_field, len(writer) + count)


def last(mlp: EditableBranch, count: int) -> Int[Tensor, " neuron"]:
    """The last `count` of the added neurons, silenced until they are wired."""
    writer = matrix(mlp.writer)
    chosen = torch.arange(len(writer) - count, len(writer), device=writer.device)
    writer[chosen] = 0
    silence(mlp, chosen)
    return chosen


def is_gated(mlp: EditableBranch) -> bool:
    return len(mlp.readers) > 1


def wire(
    mlp: EditableBranch, neurons: Int[Tensor, " neuron"], gate: WeightAndBias, value: WeightAndBias | None = None
) -> None:
    """Make neurons pass on `value` as far as `gate` opens them: act(gate + value), or act(gate) · value if gated.

    With no value, each is act(gate).
    """
    value = value or (0 * gate[0], torch.full_like(gate[1], is_gated(mlp)))
    parts = [gate, value] if is_gated(mlp) else [(gate[0] + value[0], gate[1] + value[1])]
    for reader, (weight, bias) in zip(mlp.readers, parts, strict=True):
        matrix(reader)[:, neurons] = weight.expand(-1, len(neurons))
        reader.bias[neurons] = bias.expand(len(neurons))


def silence(mlp: EditableBranch, neurons: Int[Tensor, " neuron"]) -> None:
    """Switch neurons so far off that training cannot find a use for them."""
    bias = mlp.writer.bias
    wire(mlp, neurons, (torch.zeros_like(bias)[:, None], bias.new_tensor([-200.0])))
