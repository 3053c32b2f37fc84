"""One block's activations for one sequence, read a block at a time so that FF maps hold only one layer's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch
from interp.models.architecture.norms import precise
from interp.models.lens.model import Model

Vectors = Float[Tensor, "position d_model"]

_SITES = ("resid_pre", "v", "pattern", "attn_out", "mlp_out", "resid_post")


@dataclass(frozen=True)
class BlockActivations:
    """What one block computed for one sequence, without padding. Shared values are repeated for each query head."""

    resid_pre: Vectors
    values: Float[Tensor, "head position d_head"]
    pattern: Float[Tensor, "head query key"]
    attn_out: Vectors
    mlp_in: Vectors  # After the norm, if one comes before the MLP.
    #: What goes into the activation and, in a gated MLP, into the linear branch.
    mlp_pre: list[Float[Tensor, "position neuron"]]
    mlp_out: Vectors
    resid_post: Vectors


def _of_row(seen: dict[str, Tensor], row: int, length: int, model: Model) -> BlockActivations:
    pattern = seen["pattern"][row, :, :length, :length]
    own = {site: tensor[row, :length] for site, tensor in seen.items() if site != "pattern"}
    values = own.pop("v").reshape(length, -1, model.architecture.d_head).transpose(0, 1)
    values = values.repeat_interleave(model.n_heads // len(values), 0)
    mlp_pre = [own.pop(matrix) for matrix in model.architecture.mlp_readers]
    return BlockActivations(values=values, pattern=pattern, mlp_pre=mlp_pre, **own)


def block_activations(
    model: Model, batch: Batch, layers: Sequence[int]
) -> Iterator[tuple[int, list[BlockActivations]]]:
    """Each of `layers` in turn, with each row's activations. Later blocks never run."""
    runner = model.runner
    residual, attention = runner.embed(batch.tokens, batch.real, token_type_ids=batch.token_types)
    seen: dict[str, Tensor] = {}

    def read(site: str, tensor: Tensor) -> None:
        # These are the large tensors, and nothing edits them once their hooks have run.
        seen[site] = precise(tensor) if site in ("pattern", "gate", "in") else precise(tensor).clone()

    for layer in range(max(layers) + 1):
        with ExitStack() as hooks:
            if layer in layers:
                for site in _SITES:
                    hooks.enter_context(model.hook(site, layer, partial(read, site)))
                for matrix in model.architecture.mlp_readers:
                    hooks.enter_context(model.around_matrix(layer, matrix, lambda _: None, partial(read, matrix)))
                if norm := model.architecture.norms_around_mlp(layer)[0]:
                    module = model.bridge.get_submodule(norm)
                    hooks.enter_context(module.register_forward_hook(lambda _, __, output: read("mlp_in", output)))
                else:
                    hooks.enter_context(model.hook("resid_mid", layer, partial(read, "mlp_in")))
            residual = runner.block(layer, residual, attention)
        if layer in layers:
            yield layer, [_of_row(seen, row, length, model) for row, length in enumerate(batch.lengths.tolist())]
            seen.clear()
