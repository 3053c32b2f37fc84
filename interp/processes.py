"""The processes that `accelerate launch` started. Without it there is one, and all of this does nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

_ALONE = ContextVar("alone", default=False)


@cache
def _accelerator() -> Any:
    from accelerate import Accelerator

    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no")


def count() -> int:
    # Asked of the launcher first: an Accelerator is a singleton, and a notebook's own must stay the user's to set up.
    return _accelerator().num_processes if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not _ALONE.get() else 1


@contextmanager
def alone() -> Iterator[None]:
    """For work that one process does while the others wait on a lock, and so cannot join in."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def index() -> int:
    return _accelerator().process_index if count() > 1 else 0


def is_main() -> bool:
    """Only this process writes files and shows progress."""
    return index() == 0


def own_device(device: torch.device) -> torch.device:
    """`cuda` means this process's own GPU."""
    return _accelerator().device if count() > 1 and device == torch.device("cuda") else device


def wait() -> None:
    if count() > 1:
        _accelerator().wait_for_everyone()


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over processes, the same in each."""
    if count() == 1:
        return tensor
    return _accelerator().reduce(tensor.to(_accelerator().device).contiguous(), "sum").to(tensor.device)


def gathered(items: list[Any]) -> list[Any]:
    """Every process's items, in the order of the processes."""
    if count() == 1:
        return items
    from accelerate.utils import gather_object

    return gather_object(items)
