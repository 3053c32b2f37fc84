"""A model's weights with its norms folded in, under TransformerLens's names and shapes."""

from collections.abc import Callable
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.folding import FoldedBlock, constant_factor, require_foldable
from interp.models.architecture.norms import precise
from interp.models.architecture.readout import Readout
from interp.models.lens.by_layer import ByLayer, FactoredByLayer
from interp.models.lens.hooks import without_user_hooks
from interp.models.lens.model import Model
from interp.validation import Whole, checked


def require_described_blocks(model: Model) -> None:
    """Refuse a model whose weights do not say what it computes."""
    model.block(0)  # It names the cause if the weights cannot be read at all.
    if not model.blocks_match:
        raise UnsupportedError(
            f"{model.origin.name} does not compute what a plain {model.architecture.name} with its weights would, so "
            "the numbers would be wrong. If you replaced one of its modules, load it afresh."
        )


def _stacked(layer: Callable[[FoldedBlock], Tensor]) -> property:
    return property(lambda weights: weights.by_layer(layer))


class FoldedWeights:
    """What `interp.weights` returns. Its docstring lists the attributes."""

    W_Q = _stacked(lambda block: block.attention_reader("q").weight)
    W_K = _stacked(lambda block: block.attention_reader("k").weight)
    W_V = _stacked(lambda block: block.attention_reader("v").weight)
    W_O = _stacked(lambda block: block.W_O)
    W_in = _stacked(lambda block: block.mlp_reader(-1).weight)
    W_out = _stacked(lambda block: block.writer("mlp").weight)
    b_Q = _stacked(lambda block: block.attention_reader("q").bias)
    b_K = _stacked(lambda block: block.attention_reader("k").bias)
    b_V = _stacked(lambda block: block.attention_reader("v").bias)
    b_O = _stacked(lambda block: block.writer("attention").bias)
    b_in = _stacked(lambda block: block.mlp_reader(-1).bias)
    b_out = _stacked(lambda block: block.writer("mlp").bias)

    def __init__(self, model: Model) -> None:
        model.architecture.require_summed_stream("Folding the norms into the weights")
        require_foldable(model.norms, model.origin.name)
        require_described_blocks(model)
        self._model = model
        self._centres = all(norm.centres for norm in model.norms.values())
        #: Whether no norm has a σ of its own, so that the matrices leave nothing out.
        self.exact = all(norm.state != "live" for norm in model.norms.values())

    def layer(self, layer: int) -> FoldedBlock:
        return FoldedBlock(self._model.block(layer), self._centres)

    def by_layer(self, matrix: Callable[[FoldedBlock], Tensor]) -> ByLayer:
        return ByLayer(lambda layer: matrix(self.layer(layer)), self._model.n_layers)

    @property
    def W_gate(self) -> ByLayer | None:
        return self.by_layer(lambda block: block.mlp_reader(0).weight) if self._model.architecture.gated else None

    @property
    def b_gate(self) -> ByLayer | None:
        return self.by_layer(lambda block: block.mlp_reader(0).bias) if self._model.architecture.gated else None

    def _written(self, rows: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        return rows - rows.mean(-1, keepdim=True) if self._centres else rows.clone()

    def embeddings(self, tokens: Tensor | slice) -> Float[Tensor, "token d_model"]:
        """Some rows of W_E."""
        stored = self._model.bridge.embed.original_component.weight
        return self._written(precise(stored[tokens]) * self._model.architecture.embedding_scale)

    @cached_property
    def W_E(self) -> Float[Tensor, "vocab d_model"]:
        return self.embeddings(slice(None))

    @cached_property
    def W_pos(self) -> Float[Tensor, "position d_model"] | None:
        if self._model.architecture.rotary:
            return None
        return self._written(precise(self._model.bridge.pos_embed.original_component.weight))

    @cached_property
    def _readout(self) -> Readout:
        return Readout(self._model.final_norm, self._model.unembed)

    @cached_property
    def W_U(self) -> Float[Tensor, "d_model vocab"]:
        return self._readout.directions_of(slice(None)).mul_(constant_factor(self._readout.norm)).T

    @cached_property
    def b_U(self) -> Float[Tensor, " vocab"]:
        return self._readout.bias.clone()

    @property
    def OV(self) -> FactoredByLayer:
        return FactoredByLayer(self.by_layer(lambda block: block.for_each_query_head("v")), self.W_O)

    @property
    def QK(self) -> FactoredByLayer:
        return self.QK_at(0)

    def QK_at(self, offset: int) -> FactoredByLayer:
        """QK for a query that is `offset` tokens after its key. Only rotary positions make it depend on that."""
        model, offset = self._model, checked("offset", Whole, offset)
        if offset >= model.architecture.context:
            raise NormscopeError(f"offset must be below the model's context, {model.architecture.context:,}.")

        def turned(part: str, position: int) -> ByLayer:
            with model.evaluating(), without_user_hooks(model.bridge):
                _, inputs = model.runner.embed(torch.zeros(1, 1, dtype=torch.long, device=model.device), start=position)

            def matrix(block: FoldedBlock) -> Tensor:
                own = inputs.of_layer(model.architecture, block.block.layer)
                weight = own.rotate(block.for_each_query_head(part)[:, :, None])[:, :, 0]
                return weight if part == "q" else weight.mT

            return self.by_layer(matrix)

        return FactoredByLayer(turned("q", offset), turned("k", 0))

    @property
    def score_scale(self) -> list[float]:
        return [self._model.architecture.score_scale(layer) for layer in range(self._model.n_layers)]

    def __repr__(self) -> str:
        meaning = "resid @ W_Q + b_Q is the query" if self.exact else "each live norm's 1/σ is left out"
        names = [name for name in dir(type(self)) if name.startswith(("W_", "b_"))]
        heading = f"The weights of {self._model.origin.name}, with its norms folded in: {meaning}."
        return f"{heading}\n{', '.join(names)}, QK, OV"
