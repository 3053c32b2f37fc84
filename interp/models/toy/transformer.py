"""A small causal transformer whose norm can be moved, replaced or left out.

The three methods that need no norm follow their own papers:

- Fixup (Zhang et al., arXiv 1901.09321). Each branch's last matrix and the unembedding start at zero. Its first
  matrix is scaled by B^(−1/2), for B branches of two layers. A branch has a scalar multiplier, and each linear layer a
  scalar bias on its input. The layer's own bias stands for the scalar that the paper puts before the activation.
- SkipInit (De and Smith, arXiv 2002.10444). Each branch ends in a scalar multiplier that starts at zero.
- σReparam (Zhai et al., arXiv 2303.06296). Each matrix is γ·W/σ(W), where σ is the spectral norm, from one power
  iteration a step, and γ is learned from 1.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from interp.errors import NormscopeError
from interp.models.architecture.dyt import DyT, Squash
from interp.validation import AtLeastTwo, Count, Positive, checked

EPSILON = 1e-5
MLP_MATRICES = {"mlp_in": "First MLP matrix", "mlp_out": "Second MLP matrix"}

ToyStream = Float[Tensor, "row position d_model"]


@dataclass(frozen=True)
class ToyConfig:
    """What a small transformer is made of. Its MLP uses ReLU, its positions are learned, and nothing is tied.

    Attributes:
        width, depth, heads, context: The residual's size, the blocks, the heads and the longest row.
        mlp_ratio: The MLP's width, in multiples of `width`.
        vocab_size: 257 is the bytes and an end-of-text token. Any more are merges learned from the training text.
        placement: `pre` normalises each branch's input and the final residual. `post` normalises each sum.
        norm: `layernorm`, `rmsnorm` or `dyt`; or no norm, with `fixup`, `skipinit`, `sigma_reparam` or `none`.
        squash, learn_alpha: As in `DyT`.
        alpha: DyT's initial α.
        attention_alpha: The initial α at attention, if it differs.
        embedding_scale: Multiply the embeddings by a learned scalar that starts at √width.
        init: `xavier`, under which scaled embeddings have unit variance, or `gpt2` (standard deviation 0.02).
    """

    width: AtLeastTwo = 64
    depth: Count = 4
    heads: Count = 4
    context: AtLeastTwo = 32
    mlp_ratio: Count = 2
    vocab_size: Count = 257
    placement: Literal["pre", "post"] = "pre"
    norm: Literal["layernorm", "rmsnorm", "dyt", "none", "fixup", "skipinit", "sigma_reparam"] = "layernorm"
    squash: Squash = "tanh"
    learn_alpha: bool = True
    alpha: Positive = 1.0
    attention_alpha: Positive | None = None
    embedding_scale: bool = True
    init: Literal["xavier", "gpt2"] = "xavier"

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, checked(field.name, field.type, getattr(self, field.name)))
        if self.width % self.heads:
            raise NormscopeError(f"width={self.width} cannot be shared equally between heads={self.heads}.")
        if self.placement == "post" and self.norm not in ("layernorm", "rmsnorm", "dyt"):
            raise NormscopeError(f"norm={self.norm!r} leaves no norm to place. Use placement='pre'.")

    def make_norm(self, *, attention: bool = False) -> nn.Module:
        if self.norm == "dyt":
            alpha = self.attention_alpha if attention and self.attention_alpha is not None else self.alpha
            return DyT(self.width, alpha, squash=self.squash, learn_alpha=self.learn_alpha)
        kinds = {"layernorm": nn.LayerNorm, "rmsnorm": nn.RMSNorm}
        return kinds[self.norm](self.width, eps=EPSILON) if self.norm in kinds else nn.Identity()


def _scalar(value: float) -> nn.Parameter:
    return nn.Parameter(torch.full((1,), value))


class _Gain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = _scalar(1.0)

    def forward(self, weight: Float[Tensor, "outputs inputs"]) -> Float[Tensor, "outputs inputs"]:
        return self.gain * weight


class Linear(nn.Linear):
    """multiplier · (W(x + shift) + b). The two scalars exist only under Fixup and SkipInit."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.shift: nn.Parameter | None = None
        self.multiplier: nn.Parameter | None = None

    def folded(self) -> tuple[Float[Tensor, "outputs inputs"], Float[Tensor, " outputs"]]:
        """The weight and bias of an ordinary linear layer that computes the same function."""
        weight: Tensor = self.weight
        bias = self.bias if self.shift is None else self.bias + self.shift * weight.sum(1)
        return (weight, bias) if self.multiplier is None else (self.multiplier * weight, self.multiplier * bias)

    def forward(self, x: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        return nn.functional.linear(x, *self.folded())


class ToyBlock(nn.Module):
    def __init__(self, architecture: ToyConfig) -> None:
        super().__init__()
        width, hidden = architecture.width, architecture.width * architecture.mlp_ratio
        self.heads, self.norm_first, self.causal = architecture.heads, architecture.placement == "pre", True
        self.ln1, self.ln2 = architecture.make_norm(attention=True), architecture.make_norm()
        self.qkv, self.attn_out = Linear(width, 3 * width), Linear(width, width)
        self.mlp_in, self.mlp_out = Linear(width, hidden), Linear(hidden, width)

    def attention(self, x: ToyStream) -> ToyStream:
        q, k, v = self.qkv(x).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        z = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.attn_out(rearrange(z, "row head position d_head -> row position (head d_head)"))

    def mlp(self, x: ToyStream) -> ToyStream:
        return self.mlp_out(self.mlp_in(x).relu())

    def forward(self, x: ToyStream) -> ToyStream:
        if self.norm_first:
            x = x + self.attention(self.ln1(x))
            return x + self.mlp(self.ln2(x))
        x = self.ln1(x + self.attention(x))
        return self.ln2(x + self.mlp(x))


class SmallTransformer(nn.Module):
    """The norm lab's transformer. Models of one size and seed start from the same matrices, whatever their norms."""

    def __init__(self, architecture: ToyConfig, seed: int = 0) -> None:
        super().__init__()
        self.architecture, width = architecture, architecture.width
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.embed = nn.Embedding(architecture.vocab_size, width)
            self.pos_embed = nn.Embedding(architecture.context, width)
            self.embedding_scale = _scalar(math.sqrt(width)) if architecture.embedding_scale else None
            self.blocks: Any = nn.ModuleList(ToyBlock(architecture) for _ in range(architecture.depth))
            self.ln_final = architecture.make_norm() if architecture.placement == "pre" else nn.Identity()
            self.unembed = Linear(width, architecture.vocab_size)
            with torch.no_grad():
                self._draw_weights()
                self._stand_in_for_norms()

    @property
    def linears(self) -> list[Linear]:
        return [module for module in self.modules() if isinstance(module, Linear)]

    @property
    def norms(self) -> dict[str, nn.Module]:
        """The model's norms, in the order of the stream, under the bridge's names."""
        names = [f"blocks.{layer}.ln{k}" for layer in range(len(self.blocks)) for k in (1, 2)]
        return {name: self.get_submodule(name) for name in names + ["ln_final"] * self.blocks[0].norm_first}

    def _draw_weights(self) -> None:
        xavier = self.architecture.init == "xavier"
        for embedding in (self.embed, self.pos_embed):
            embedding.weight.normal_(std=(2 * self.architecture.width) ** -0.5 if xavier else 0.02)
        for linear in self.linears:
            linear.weight.normal_(std=math.sqrt(2 / sum(linear.weight.shape)) if xavier else 0.02)
            linear.bias.zero_()
        for block in self.blocks:
            if xavier:
                block.qkv.weight.mul_(math.sqrt(2))  # It is three square matrices.
            else:
                for writer in (block.attn_out, block.mlp_out):
                    writer.weight.div_(math.sqrt(2 * len(self.blocks)))

    def _stand_in_for_norms(self) -> None:
        method = self.architecture.norm
        writers = [linear for block in self.blocks for linear in (block.attn_out, block.mlp_out)]
        if method in ("fixup", "skipinit"):
            for writer in writers:
                writer.multiplier = _scalar(float(method == "fixup"))
        if method == "fixup":
            for linear in self.linears:
                linear.shift = _scalar(0.0)
                linear.weight.mul_(0 if linear in (*writers, self.unembed) else len(writers) ** -0.5)
        if method == "sigma_reparam":
            for linear in self.linears:
                parametrize.register_parametrization(parametrizations.spectral_norm(linear), "weight", _Gain())

    def embedded(self, tokens: Int[Tensor, "row position"]) -> ToyStream:
        x = self.embed(tokens) + self.pos_embed.weight[: tokens.shape[1]]
        return x if self.embedding_scale is None else x * self.embedding_scale

    def logits_from(self, x: ToyStream) -> Float[Tensor, "row position vocab"]:
        for block in self.blocks:
            x = block(x)
        return self.unembed(self.ln_final(x))

    def forward(self, tokens: Int[Tensor, "row position"]) -> Float[Tensor, "row position vocab"]:
        return self.logits_from(self.embedded(tokens))
