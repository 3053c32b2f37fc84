"""A transformers model whose weights norm removal rewrites, with its modules found through its family's entry."""

from dataclasses import dataclass
from typing import Any

import torch
from einops import repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.errors import UnsupportedError
from interp.models.architecture.description import Architecture
from interp.models.architecture.linear import matrix
from interp.models.module_hooks import input_of

#: The published LN-free format sets every norm's epsilon to this, so each divides by the constant 1e6.
FROZEN_EPSILON = 1e12


@dataclass
class EditableBranch:
    """Attention or an MLP: a norm, the matrices that read it, and the matrix that writes the residual stream."""

    norm: Any
    module: nn.Module
    readers: list[Any]
    writer: Any
    activation: Any  # None in attention.

    def hidden(self, residual: Float[Tensor, "*tokens d_model"]) -> Float[Tensor, "*tokens hidden"]:
        """The MLP's neurons, or without rotary positions the heads' z. Rows hold no padding, so they need no mask."""
        return input_of(self.writer, self.module, self.norm(residual))


def check_editable(architecture: Architecture) -> None:
    if architecture.post_norm:
        raise UnsupportedError(
            f"Cannot remove the norms of this {architecture.name} model: it is post-norm. Its norms sit on the "
            "residual stream itself, so they cannot be folded into the matrices."
        )
    if architecture.normed_outputs or architecture.normed_qk:
        where = "follow its branches" if architecture.normed_outputs else "act on each head's queries and keys"
        raise UnsupportedError(
            f"Cannot remove the norms of this {architecture.name} model: some {where}, and the recipes replace only "
            'norms that matrices read. To see what its norms do, pass norms="both" to an analysis that intervenes.'
        )
    if not architecture.family.embeddings:
        raise UnsupportedError(
            f"Cannot remove the norms of this {architecture.name} model: the recipes do not cover its family. To see "
            'what its norms do, pass norms="both" to an analysis that intervenes.'
        )


class EditableModel:
    def __init__(self, module: Any) -> None:
        self.architecture = Architecture(module.config)
        self.family, self.d_head = self.architecture.family, self.architecture.d_head
        check_editable(self.architecture)
        module.set_attn_implementation("sdpa")
        self.module = module
        self.embeddings = [module.get_submodule(path) for path in self.family.embeddings]
        self.final_norm = module.get_submodule(self.family.final_norm)
        self.centres = isinstance(self.final_norm, nn.LayerNorm)
        self.blocks = list(module.get_submodule(self.family.blocks))
        self.branches = [
            EditableBranch(
                block.get_submodule(paths.norms["before"]),
                block.get_submodule(paths.module),
                [block.get_submodule(path) for path in paths.readers],
                block.get_submodule(paths.writer),
                block.get_submodule(paths.activation) if paths.activation else None,
            )
            for block in self.blocks
            for paths in (self.family.attention, self.family.mlp)
        ]

    @property
    def norms(self) -> list[Any]:
        """In the order of the stream. A branch is an index into this."""
        return [*(sublayer.norm for sublayer in self.branches), self.final_norm]

    @property
    def value_columns(self) -> Bool[Tensor, " outputs"]:
        """Which outputs of attention's last reader are values."""
        if not self.family.fused_qkv:
            return torch.ones(matrix(self.branches[0].readers[-1]).shape[1], dtype=torch.bool)
        sizes = {"head": self.module.config.num_attention_heads, "d": self.d_head}
        return repeat(torch.tensor([False, False, True]), f"part -> {self.family.fused_qkv}", **sizes)

    def residual(self, branch: int, tokens: Int[Tensor, "row position"]) -> Float[Tensor, "row position d_model"]:
        """What a norm reads. Nothing after it is run."""
        return input_of(self.norms[branch], self.module.base_model, tokens, use_cache=False)

    def final(self, tokens: Int[Tensor, "row position"]) -> Float[Tensor, "row position d_model"]:
        """The final norm's output."""
        return self.module.base_model(tokens, use_cache=False).last_hidden_state

    def scale(self, x: Float[Tensor, "*tokens d_model"]) -> Float[Tensor, "*tokens"]:
        """σ, without epsilon."""
        return x.std(-1, correction=0) if self.centres else x.square().mean(-1).sqrt()

    @torch.no_grad()
    def freeze(self, norm: Any, scale: float) -> None:
        """Make a norm divide by a constant, in the published format."""
        norm.weight.mul_(FROZEN_EPSILON**0.5 / scale)
        setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", FROZEN_EPSILON)
        setattr(self.module.config, self.family.epsilon_field, FROZEN_EPSILON)

    def replace_norm(self, branch: int, new: nn.Module) -> None:
        path = next(path for path, module in self.module.named_modules() if module is self.norms[branch])
        self.module.set_submodule(path, new)
        if branch < len(self.branches):
            self.branches[branch].norm = new
        else:
            self.final_norm = new

    def add_biases(self) -> None:
        """Give every reader and writer a bias, of zeros if it had none. The stock architecture has room for them."""
        for sublayer in self.branches:
            for linear in (*sublayer.readers, sublayer.writer):
                if linear.bias is None:
                    linear.bias = nn.Parameter(linear.weight.new_zeros(len(linear.weight)), requires_grad=False)
        self.module.config.update(dict.fromkeys(self.family.bias_fields, True))
