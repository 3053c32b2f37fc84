"""What FF maps read of one block: its weights, and what flows through it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch
from interp.errors import UnsupportedError
from interp.models.architecture.linear import LinearMap, mlp_maps
from interp.models.architecture.norms import Norm, precise
from interp.models.lens.block_runner import BlockRunner
from interp.models.lens.model import Model

Vectors = Float[Tensor, "position d_model"]

#: transformers' names for the activations, and the function that each computes.
_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "relu": "relu",
}
_SITES = ("resid_pre", "v", "pattern", "attn_out", "mlp_out", "resid_post")


def activation_of(config: Any) -> str:
    name = getattr(config, "activation_function", None) or config.hidden_act
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"Splitting the MLP needs one of the activations {', '.join(_ACTIVATIONS)}, not {name}.")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Weights:
    """One block's weights, as they are stored: nothing is folded or centred."""

    W_O: Float[Tensor, "head d_head d_model"]
    b_O: Float[Tensor, " d_model"]
    norm_before: Norm  # The MLP reads its output.
    readers: tuple[LinearMap, ...]  # The activation's input and, in a gated MLP, the linear branch.
    writer: LinearMap
    norm_after: Norm  # The next to read the MLP's output. In a pre-norm model it belongs to what follows the block.

    @classmethod
    def of(cls, model: Model, layer: int) -> "Weights":
        before, after = f"blocks.{layer}.ln1", f"blocks.{layer}.ln2"
        if model.family.norm_first:
            before, after = after, f"blocks.{layer + 1}.ln1" if layer + 1 < model.n_layers else "ln_final"
        *readers, writer = (linear_map.precise() for linear_map in mlp_maps(model, layer))
        return cls(model.W_O(layer), model.b_O(layer), model.norms[before], tuple(readers), writer, model.norms[after])


@dataclass(frozen=True)
class BlockActivations:
    """What one block computed for one sequence, without padding. Shared values are repeated for each query head."""

    resid_pre: Vectors
    values: Float[Tensor, "head position d_head"]
    pattern: Float[Tensor, "head query key"]
    attn_out: Vectors
    mlp_in: Vectors  # After the norm.
    mlp_out: Vectors
    resid_post: Vectors


def _flow(seen: dict[str, Tensor], row: int, length: int, model: Model) -> BlockActivations:
    pattern = seen["pattern"][row, :, :length, :length]
    own = {site: tensor[row, :length] for site, tensor in seen.items() if site != "pattern"}
    values = own.pop("v").reshape(length, -1, model.bridge.cfg.d_head).transpose(0, 1)
    return BlockActivations(values=values.repeat_interleave(model.n_heads // len(values), 0), pattern=pattern, **own)


def flows(model: Model, batch: Batch, layers: Sequence[int]) -> Iterator[tuple[int, list[BlockActivations]]]:
    """Each of `layers` in turn, with a flow for each row. One block is held at a time, and later ones never run."""
    runner = BlockRunner(model)
    residual, frame = runner.embed(batch.tokens, batch.real)
    seen: dict[str, Tensor] = {}

    def read(site: str, tensor: Tensor) -> None:
        # The pattern is the one large tensor, and nothing edits it once its hooks have run.
        seen[site] = precise(tensor) if site == "pattern" else precise(tensor).clone()

    for layer in range(max(layers) + 1):
        with ExitStack() as hooks:
            if layer in layers:
                for site in _SITES:
                    hooks.enter_context(model.hook(site, layer, partial(read, site)))
                norm: torch.nn.Module = getattr(model.bridge.blocks[layer], "ln2" if model.family.norm_first else "ln1")
                hooks.enter_context(norm.register_forward_hook(lambda _, __, output: read("mlp_in", output)))
            residual = runner.block(layer, residual, frame)
        if layer in layers:
            yield layer, [_flow(seen, row, length, model) for row, length in enumerate(batch.lengths.tolist())]
            seen.clear()
