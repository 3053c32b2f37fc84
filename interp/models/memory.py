"""How many tokens to run at once, from the model's size and the device's free memory, and what to do if that fails."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from interp import processes
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture

_T = TypeVar("_T")

#: A larger batch is no faster.
_MOST_TOKENS_CPU, _MOST_TOKENS = 1024, 8192


@dataclass
class _Attempt:
    """One try at a piece of work."""

    limit: int  # On every token budget.
    largest: int = 0  # The largest budget that was handed out.


_ATTEMPT: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def free_bytes(device: torch.device) -> int:
    """What can still be allocated, with the blocks that PyTorch holds for reuse."""
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available


def token_budget(architecture: Architecture, device: torch.device, length: int = 0) -> int:
    """How many tokens a batch may have, in rows of `length`. They are to take at most half of the free memory.

    A token is reckoned at four float32 residuals kept from every layer, with one layer's neurons and attention scores.
    """
    neurons = architecture.d_mlp
    numbers = 4 * architecture.n_layers * architecture.d_model + 4 * neurons + 4 * architecture.n_heads * length
    most = _MOST_TOKENS_CPU if device.type == "cpu" else _MOST_TOKENS
    fitting = max(1, free_bytes(device) // (2 * 4 * numbers))
    # A power of two, so that a small change in the free memory changes no batch, and so no rounding.
    budget = min(most, 1 << (fitting.bit_length() - 1))
    if attempt := _ATTEMPT.get():
        budget = min(budget, attempt.limit)
        attempt.largest = max(attempt.largest, budget)
    return budget


def halving_batches(work: Callable[[], _T], label: str, least_tokens: int) -> _T:
    """Call `work`, and after each out-of-memory error call it afresh with every `token_budget` halved.

    It ends in an error once the budget is down to `least_tokens`, which is one row, or if `work` asked for none.
    Processes that work in step do not try again, because the others would wait for ever.
    """
    limit = _MOST_TOKENS
    while True:
        token = _ATTEMPT.set(attempt := _Attempt(limit))
        try:
            return work()
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                raise
        finally:
            _ATTEMPT.reset(token)
        gc.collect()  # Outside the handler, whose traceback holds the failed batch.
        clear_device_cache()
        if attempt.largest <= least_tokens or processes.count() > 1:
            raise NormscopeError(
                f"{label} ran out of memory. Lower max_tokens or batch_size, or load it with dtype='bfloat16'."
            )
        limit = attempt.largest // 2


@contextmanager
def room_for(name: str, weights: int, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Around the loading of so many weights onto an accelerator: a clear error, at once if they cannot fit."""
    if device.type == "cpu":
        yield
        return
    needed, free = weights * dtype.itemsize, free_bytes(device)
    narrower = "dtype='bfloat16', " if dtype.itemsize == 4 else ""
    refusal = NormscopeError(
        f"{name} does not fit on {device}, which has {free / 1e9:.3g} GB free: its weights alone take "
        f"{needed / 1e9:.3g} GB. Try {narrower}device_map='auto' or device='cpu'."
    )
    if needed > free:
        raise refusal
    try:
        yield
    except torch.OutOfMemoryError:
        raise refusal from None
