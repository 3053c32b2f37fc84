"""Multiply in bfloat16 where the hardware does so natively, which more than halves the time."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from jaxtyping import Int
from torch import Tensor

from interp.removal.editable_model import EditableModel

_HARMLESS = 0.01  # nats of KL
_BFLOAT16 = ContextVar("bfloat16", default=False)


def is_native(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@torch.no_grad()
def is_harmless(model: EditableModel, tokens: Int[Tensor, "row position"]) -> bool:
    """Whether rounding leaves the predictions alone. Pythia's attention scores, for one, are too large for it."""
    with torch.autocast(tokens.device.type, torch.bfloat16):
        rounded = model.final(tokens).float()
    log_p, log_q = (model.module.get_output_embeddings()(x).log_softmax(-1) for x in (model.final(tokens), rounded))
    return bool((log_p.exp() * (log_p - log_q)).sum(-1).mean() < _HARMLESS)


@contextmanager
def using_bfloat16(enabled: bool) -> Iterator[None]:
    token = _BFLOAT16.set(enabled)
    try:
        yield
    finally:
        _BFLOAT16.reset(token)


def in_bfloat16() -> bool:
    return _BFLOAT16.get()


def fast_matmuls(device: torch.device) -> torch.autocast:
    """Weights, the residual stream and the optimiser stay in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16())
