"""What `explore` measures in one prompt's pass: the logit lens, each component's share of a logit, and attention.

A component's share of a logit is its direct logit attribution. With c its output, r the final residual, γ the final
norm's gain and w the token's column of the unembedding, that is (γ ⊙ w) · c / σ(r). The shares add up to the logit.
"""

from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.architecture.block import Block, Normalise
from interp.models.architecture.norms import Norm
from interp.models.architecture.readout import Readout, Unembed, logit_rows
from interp.models.lens.model import Model, differ
from interp.models.lens.prompt_pass import PromptPass

_TILE = 2**21  # Logits at a time on a CPU. So few stay in its cache, and need no fresh memory.
_LEAST_WIDTH = 512  # Tokens of the vocabulary at a time.


@dataclass(frozen=True)
class Predictions:
    """For each residual: its likeliest tokens, and the log probabilities of those and of the tokens asked for."""

    top: Int[Tensor, "token k"]
    top_log_probabilities: Float[Tensor, "token k"]
    log_probabilities: Float[Tensor, "token asked"]


def final_predictions(
    norm: Norm, unembed: Unembed, residuals: Float[Tensor, "token d_model"], asked: Int[Tensor, "token asked"], k: int
) -> tuple[Predictions, Float[Tensor, " token"]]:
    """The k likeliest tokens after each residual, and the entropy of each prediction."""
    rows, found = logit_rows(len(unembed.bias), residuals.device), []
    for part, tokens in zip(Normalise(norm)(residuals).split(rows), asked.split(rows), strict=True):
        for logits, ids in zip(unembed.without_gradient(part).split(8), tokens.split(8), strict=True):
            logs = logits.log_softmax(-1)
            found.append((*logs.topk(k), logs.gather(1, ids), -(logits.softmax(-1) * logs).sum(-1)))
    best, top, chosen, entropy = (torch.cat(parts) for parts in zip(*found, strict=True))
    return Predictions(top, best, chosen), entropy


def lens_predictions(
    norm: Norm, unembed: Unembed, residuals: Float[Tensor, "token d_model"], asked: Int[Tensor, "token 1"]
) -> Predictions:
    """The likeliest token after residuals of any depth. The vocabulary is read in pieces, and never held whole."""
    x, vocabulary = Normalise(norm)(residuals), len(unembed.bias)
    width = max(_LEAST_WIDTH, (_TILE if x.is_cpu else 100_000_000) // len(x) // 64 * 64)
    best, top, totals = x.new_full((len(x),), -torch.inf), torch.zeros_like(asked[:, 0]), []
    for start in range(0, vocabulary, width):
        piece = slice(start, start + width)
        logits = Unembed(unembed.weight[:, piece], unembed.bias[piece], unembed.cap).without_gradient(x)
        totals.append(logits[:, 0] - logits.log_softmax(-1)[:, 0])  # logsumexp, by a faster kernel than its own.
        better = (logits.amax(-1) > best).nonzero()[:, 0]  # Finding where a maximum is costs more than finding it.
        best[better], place = logits[better].max(-1)
        top[better] = start + place
    total = torch.stack(totals).logsumexp(0)
    return Predictions(top[:, None], (best - total)[:, None], (unembed.at(x, asked[:, 0]) - total)[:, None])


@dataclass(frozen=True)
class Shares:
    """The parts of some tokens' logits at each position."""

    embedding: Float[Tensor, "position token"]
    heads: Float[Tensor, "position token layer head"]
    mlps: Float[Tensor, "position token layer"]  # Without any added neurons.
    added: Float[Tensor, "position token layer"] | None  # The neurons that a twin's recipe added to each MLP.
    bias: Float[Tensor, "position token"]  # Attention's, the final norm's and the unembedding's.
    hooks: Float[Tensor, "position token"] | None  # What the user's hooks wrote into the stream, if they did.
    #: The mean logit over the vocabulary, which no probability depends on. The other parts leave it out. A soft cap
    #: depends on where zero is, so under one nothing is left out, and this is None.
    vocabulary_mean: Float[Tensor, "position token"] | None


def logit_shares(
    model: Model,
    blocks: list[Block],
    run: PromptPass,
    tokens: Int[Tensor, "position token"],
    added_outputs: Float[Tensor, "layer position d_model"] | None,
) -> Shares:
    """Split each token's logit among the components. A soft cap is held at the factor by which it shrinks the logit."""
    norm, unembed, final = model.final_norm, run.unembed, run.residuals[-1]
    repeated = final.repeat_interleave(tokens.shape[1], 0)
    read, biases = (x.unflatten(0, tokens.shape) for x in Readout(norm, unembed).linearised(repeated, tokens.flatten()))
    directions, mean = read * norm.factor(final)[:, None], None
    if not unembed.cap:
        centred = einsum(read[:, 0], norm.normalise(final), "p d, p d -> p") + biases[:, 0]
        mean = (unembed.at(Normalise(norm)(final), tokens[:, 0]) - centred)[:, None].expand(tokens.shape)

    def share(outputs: Float[Tensor, "position component d_model"]) -> Float[Tensor, "position token component"]:
        return directions @ outputs.mT

    heads, attention_bias = [], torch.zeros_like(final)
    rest = final - run.residuals[0] - run.mlp_outputs.sum(0)
    for block, z in zip(blocks, run.z, strict=True):
        outputs, bias = block.head_outputs(z), block.attention_bias(z)
        heads.append(share(outputs))
        attention_bias += bias
        rest -= outputs.sum(1) + bias
    is_sum = not any(differ(whole, whole - missing, model.dtype) for whole, missing in zip(final, rest, strict=True))
    if not is_sum and not model.hooked:
        raise UnsupportedError(
            f"The embedding, heads and MLPs of {model.origin.name} do not add up to its residual stream, so their "
            "shares would be wrong. If you replaced one of its modules, load it afresh."
        )
    embedding, bias, hooks = share(torch.stack([run.residuals[0], attention_bias, rest], 1)).unbind(-1)
    mlps = share(run.mlp_outputs.transpose(0, 1))
    added = None if added_outputs is None else share(added_outputs.transpose(0, 1))
    mlps = mlps if added is None else mlps - added
    return Shares(embedding, torch.stack(heads, 2), mlps, added, bias + biases, None if is_sum else hooks, mean)


def weighted_attention(block: Block, run: PromptPass) -> Float[Tensor, "head query key"]:
    """The length of what each key adds to the stream through each head (Kobayashi et al., arXiv 2004.10102)."""
    layer, z = block.layer, run.z[block.layer]
    lengths = (run.values[layer].transpose(0, 1) @ block.landed_W_O).norm(dim=-1)
    # A norm after attention divides all that a query receives by one σ.
    scale = (block.landed_z(z).norm(dim=(1, 2)) / z.norm(dim=(1, 2))).where(z.flatten(1).any(1), 1)
    return run.patterns[layer] * lengths[:, None, :] * scale[None, :, None]
