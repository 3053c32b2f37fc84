"""A plain transformers model, seen through its family's anatomy. Norm removal works on this view."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from einops import repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from interp.errors import UnsupportedError
from interp.models.architecture.families import Anatomy, Family, family_of

#: The published LN-free format sets every norm's epsilon to this, so each divides by the constant 1e6.
FROZEN_EPSILON = 1e12


def matrix(linear: Any) -> Float[Tensor, "inputs outputs"]:
    """A view of a linear layer's weight, in the orientation of `x @ W`."""
    return linear.weight if isinstance(linear, Conv1D) else linear.weight.T


class _ReachedError(Exception):
    """Carries a module's input out of a forward pass, so that nothing after it is computed."""


def call_to(target: nn.Module, module: nn.Module, *inputs: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Run `module` only as far as `target`, and return the arguments that `target` would have been called with."""

    def stop(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        raise _ReachedError(args, kwargs)

    with target.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            module(*inputs, **options)
        except _ReachedError as reached:
            return reached.args[0], reached.args[1]
    raise RuntimeError(f"{type(module).__name__} never called {type(target).__name__}")


def input_of(target: nn.Module, module: nn.Module, *inputs: Any, **options: Any) -> Float[Tensor, "*tokens width"]:
    return call_to(target, module, *inputs, **options)[0][0]


@contextmanager
def watching(
    inputs: Iterable[nn.Module] = (), outputs: Iterable[nn.Module] = ()
) -> Iterator[tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]]:
    """What these modules last read and last returned."""
    read: dict[nn.Module, Tensor] = {}
    returned: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for module in inputs:
            hooks.enter_context(module.register_forward_pre_hook(lambda at, args: read.__setitem__(at, args[0])))
        for module in outputs:
            hooks.enter_context(module.register_forward_hook(lambda at, _, out: returned.__setitem__(at, out)))
        yield read, returned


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


def anatomy_of(family: Family) -> Anatomy:
    if family.anatomy is None or not family.norm_first:
        raise UnsupportedError(
            f"Cannot remove the norms of this {family.name} model: it is post-norm. Its norms sit on the residual "
            "stream itself, so they cannot be folded into the matrices."
        )
    return family.anatomy


class EditableModel:
    def __init__(self, module: Any) -> None:
        self.family = family_of(module.config)
        self.anatomy = anatomy = anatomy_of(self.family)
        module.set_attn_implementation("sdpa")
        self.module = module
        self.embeddings = [module.get_submodule(path) for path in anatomy.embeddings]
        self.final_norm = module.get_submodule(anatomy.final_norm)
        self.centres = isinstance(self.final_norm, nn.LayerNorm)
        self.branches = [
            EditableBranch(
                block.get_submodule(paths.norm),
                block.get_submodule(paths.module),
                [block.get_submodule(path) for path in paths.readers],
                block.get_submodule(paths.writer),
                block.get_submodule(paths.activation) if paths.activation else None,
            )
            for block in module.get_submodule(anatomy.blocks)
            for paths in anatomy.branches
        ]

    @property
    def norms(self) -> list[Any]:
        """In the order of the stream. A branch is an index into this."""
        return [*(sublayer.norm for sublayer in self.branches), self.final_norm]

    @property
    def d_head(self) -> int:
        return len(matrix(self.branches[0].writer)) // self.module.config.num_attention_heads

    @property
    def value_columns(self) -> Bool[Tensor, " outputs"]:
        """Which outputs of attention's last reader are values."""
        if not self.anatomy.fused:
            return torch.ones(matrix(self.branches[0].readers[-1]).shape[1], dtype=torch.bool)
        sizes = {"head": self.module.config.num_attention_heads, "d": self.d_head}
        return repeat(torch.tensor([False, False, True]), f"part -> {self.anatomy.fused}", **sizes)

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
        self.module.config.update(dict.fromkeys(self.anatomy.bias_fields, True))
