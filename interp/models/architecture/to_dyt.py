"""`to_dyt`: put Dynamic Tanh in the place of every norm of a torch model."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from interp.errors import NormscopeError
from interp.models.architecture.dyt import DyT, Squash
from interp.models.architecture.norms import is_norm
from interp.validation import Positive, checked

M = TypeVar("M", bound=nn.Module)


def _width(path: str, norm: Any) -> int:
    shape = getattr(norm, "normalized_shape", None) or getattr(getattr(norm, "weight", None), "shape", ())
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    # A subclass that overrides forward may move the channels to another axis first, as ConvNeXt's does.
    moved = isinstance(norm, nn.LayerNorm) and type(norm).forward is not nn.LayerNorm.forward
    if len(shape) != 1 or (moved and getattr(norm, "data_format", None) != "channels_last"):
        raise NormscopeError(
            f"{path} ({type(norm).__name__}, shape {shape}) is not known to normalise the last axis alone, where DyT "
            "has its gain. Replace that one yourself first. Nothing was changed."
        )
    return shape[0]


def to_dyt(
    model: M, alpha: float | Callable[[str], float] = 0.5, *, squash: Squash = "tanh", learn_alpha: bool = True
) -> M:
    """Replace every LayerNorm and RMSNorm of a torch model with a fresh `DyT`, in place, and return the model.

    As in the paper, the norms' weights are discarded, so the model is for training from scratch. Make the optimiser
    afterwards. Each DyT has a bias if its norm had one.

    Args:
        model: Any torch module. For a checkpoint, the plain transformers model and not a bridge.
        alpha: α's initial value, or a function from a norm's name to it: `lambda name: 0.8 if "ln_1" in name else 0.2`.
        squash: As in `DyT`.
        learn_alpha: As in `DyT`.

    Returns:
        The same model.

    Example:
        >>> import torch
        >>> interp.to_dyt(torch.nn.Sequential(torch.nn.LayerNorm(8)))[0]
        DyT(8, squash='tanh')
    """
    if not isinstance(model, nn.Module) or hasattr(model, "original_model"):
        raise NormscopeError(f"to_dyt takes a plain torch module, not a {type(model).__name__}.")
    norms = {path: module for path, module in model.named_modules(remove_duplicate=False) if path and is_norm(module)}
    if not norms:
        raise NormscopeError(f"This {type(model).__name__} holds no LayerNorm or RMSNorm to replace.")
    made: dict[nn.Module, DyT] = {}  # A norm that is used twice stays one module.
    for path, norm in norms.items():
        start = checked("alpha", Positive, alpha(path) if callable(alpha) else alpha)
        biased = getattr(norm, "bias", None) is not None
        layer = DyT(_width(path, norm), start, squash=squash, learn_alpha=learn_alpha, bias=biased)
        floats = (weight for weight in (*norm.parameters(), *model.parameters()) if weight.is_floating_point())
        made.setdefault(norm, layer.to(next(floats, torch.zeros(()))).train(norm.training))
    for path, norm in norms.items():
        model.set_submodule(path, made[norm])
    for module in model.modules():  # In eval mode, torch's own encoder has a fused path that computes LayerNorm itself.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model
