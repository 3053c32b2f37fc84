"""What heads' weights say, with no text: how heads compose, and whether they copy or suppress tokens.

Composition is from Elhage et al. (2021), and copying and suppression from McDougall et al. (arXiv 2310.04625).
No d_model × d_model product is formed for a pair of heads, and no vocabulary × vocabulary matrix for a head.
"""

from collections.abc import Iterator

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.architecture import kernels
from interp.models.architecture.attention import AttentionInputs, KeyValues
from interp.models.architecture.block import Block, Visitor
from interp.models.architecture.folding import FoldedBlock
from interp.models.architecture.readout import Readout

#: A token is copied if it is among this many of its own highest logits, and suppressed if among as many of the lowest.
RANKS = 10
_PIECE = 4096  # Tokens of the vocabulary at a time.
Factor = Float[Tensor, "head d_model d_head"]


def _reduced(facing: Factor, far: Factor) -> Float[Tensor, "head d_head d_model"]:
    """d_head rows that give every vector the length that far · facingᵀ does, over that matrix's Frobenius norm."""
    rows = torch.linalg.qr(far.cpu(), mode="r").R.to(far.device) @ facing.mT
    return rows / torch.linalg.matrix_norm(rows, keepdim=True)


def composition(layers: list[FoldedBlock]) -> Iterator[Float[Tensor, "receiver sender qkv"]]:
    """For each layer but the first: ‖A·B‖ / (‖A‖ ‖B‖) of each earlier head's OV with its heads' QK, QKᵀ and OV."""
    senders: list[Tensor] = []
    for layer in layers:
        (W_Q, W_K, W_V), W_O = map(layer.for_each_query_head, "qkv"), layer.W_O
        heads, d_head, _ = W_O.shape
        if senders:
            receivers = torch.stack([_reduced(W_Q, W_K), _reduced(W_K, W_Q), _reduced(W_V, W_O.mT)], 1).flatten(0, 2)
            products = (kernels.linear(receivers, rows, None).view(heads, 3, d_head, heads, d_head) for rows in senders)
            yield torch.cat([x.square_().sum(4).sum(2).sqrt() for x in products], 2).mT
        senders.append(_reduced(W_O.mT, W_V).flatten(0, 1))


def random_composition(d_model: int) -> float:
    """The root mean square of the composition of two matrices that are turned at random, whatever their ranks."""
    return d_model**-0.5


def effective_embeddings(first: Block, embeddings: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
    """The stream after the first block, for tokens that have no position and attend only to themselves."""
    alone = AttentionInputs(torch.zeros(1, 1, 1, 1, dtype=torch.bool, device=embeddings.device), ())
    return first(embeddings[:, None], alone, KeyValues(), Visitor())[:, 0]


def copied_and_suppressed(
    layer: FoldedBlock, readout: Readout, embeddings: Float[Tensor, "token d_model"], tokens: Int[Tensor, " token"]
) -> tuple[Bool[Tensor, "head token"], Bool[Tensor, "head token"]]:
    """Whether each token, sent through each head's OV, is among its own highest logits, and among its lowest.

    The vocabulary is read in pieces. Most tokens are soon passed on both sides, and are then followed no further.
    A tie counts against the token, so a head that writes nothing neither copies nor suppresses.
    """
    values, W_O = embeddings @ layer.for_each_query_head("v"), layer.W_O.contiguous()
    own = (values * (readout.directions_of(tokens) @ W_O.mT)).sum(-1)
    above, below = torch.zeros_like(own), torch.zeros_like(own)
    vocab = readout.unembed.weight.shape[1]
    starts = [0, *range(min(_PIECE // 16, vocab), vocab, _PIECE)]  # A small first piece settles most tokens.
    for start, end in zip(starts, [*starts[1:], vocab], strict=True):
        directions = readout.directions_of(slice(start, end)).contiguous()
        for head, writer in enumerate(W_O):
            (unsettled,) = (torch.minimum(above[head], below[head]) < RANKS).nonzero(as_tuple=True)
            if not len(unsettled):
                continue
            if len(unsettled) > len(writer):
                logits = kernels.linear(values[head, unsettled], kernels.linear(directions, writer, None), None)
            else:
                logits = kernels.linear(directions, values[head, unsettled] @ writer, None).T
            ids = tokens[unsettled]
            inside = (start <= ids) & (ids < end)
            margins = logits.sub_(own[head, unsettled, None])
            margins[inside, ids[inside] - start] = torch.nan  # A token does not compete with itself.
            above[head, unsettled] += (margins >= 0).sum(1, dtype=torch.int32)
            below[head, unsettled] += (margins <= 0).sum(1, dtype=torch.int32)
    return (above < RANKS) & own.isfinite(), (below < RANKS) & own.isfinite()
