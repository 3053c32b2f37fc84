"""Exact rewrites of a model's weights, which leave each norm as a bare division by σ, or take a frozen one out."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.models.architecture.linear import LinearMap, matrix
from interp.models.architecture.norms import Norm
from interp.models.architecture.readout import Readout
from interp.removal.editable_model import EditableModel


@dataclass(frozen=True)
class Unembedding:
    """A `Readout`'s directions, or some of them, and the bias that transformers' `lm_head` has no room for."""

    weight: Float[Tensor, "vocab d_model"]
    bias: Float[Tensor, " vocab"]

    def rounded(self, bfloat16: bool) -> "Unembedding":
        return Unembedding(self.weight.bfloat16(), self.bias) if bfloat16 else self


def centred(x: Float[Tensor, "*shape"], dim: int = -1) -> Float[Tensor, "*shape"]:
    return x - x.mean(dim, keepdim=True)


@torch.no_grad()
def fold(model: EditableModel) -> Unembedding:
    """Move every norm's gain and bias into the matrices that read it. Under LayerNorm, centre the stream's writers.

    The model's own `lm_head` is stale afterwards, until `attach` replaces it.
    """
    model.add_biases()
    readout = Readout(Norm.of(model.final_norm), LinearMap.of(model.module.get_output_embeddings()))
    head = Unembedding(readout.directions, readout.bias)
    for sublayer in model.branches:
        norm = Norm.of(sublayer.norm)
        for reader in sublayer.readers:
            reader.bias += norm.bias @ matrix(reader)
            matrix(reader).copy_(norm.centre(matrix(reader).T * norm.gain).T)
    for module in model.norms:
        for name, parameter in module.named_parameters():
            parameter.fill_(name == "weight")
    centre_writers(model)
    return head


@torch.no_grad()
def centre_writers(model: EditableModel) -> None:
    """LayerNorm ignores the stream's mean, so this changes no prediction."""
    writers = [sublayer.writer for sublayer in model.branches]
    for weight in (
        *(part.weight for part in model.embeddings),
        *map(matrix, writers),
        *(part.bias for part in writers),
    ):
        if model.centres:
            weight.copy_(centred(weight))


@torch.no_grad()
def attach(model: EditableModel, head: Unembedding) -> None:
    """Store a head as an untied `lm_head`, its bias included. The final norm's gain must be uniform.

    A LayerNorm's output then has no component along the all-ones direction, so that direction is free to carry the
    bias exactly: β is all ones, and each token's row gains its bias divided by the width. RMSNorm brings no bias.
    """
    output, weight = model.module.get_output_embeddings(), head.weight
    if isinstance(model.final_norm, nn.LayerNorm):
        model.final_norm.bias.fill_(1)
        weight = centred(weight) + head.bias[:, None] / weight.shape[1]
    elif head.bias.any():  # The norms were replaced, and normscope's own format has room for it.
        output.bias = nn.Parameter(head.bias, requires_grad=False)
    output.weight = nn.Parameter(weight, requires_grad=False)
    model.module.config.tie_word_embeddings = False


def fold_away(model: EditableModel) -> None:
    """Replace the frozen norms of an LN-free model by the identity."""
    head = fold(model)
    for branch in range(len(model.norms)):
        model.replace_norm(branch, nn.Identity())
    attach(model, head)
