"""Independent training runs, side by side. A small model cannot keep two cores busy, but two models can."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from joblib import Parallel, delayed, parallel_config

from interp import processes

Found = TypeVar("Found")

_MOST_WORKERS = 8  # Each holds its own copy of torch.
_LEAST_STEPS = 2000  # In all. Fewer are over before a worker has started.


def side_by_side(jobs: Sequence[Callable[[], Found]], device: torch.device, steps: int) -> Iterable[Found]:
    """What each job returns, in order. On a CPU, worker processes share out torch's threads."""
    threads = torch.get_num_threads()
    workers = min(threads, len(jobs), _MOST_WORKERS)
    if workers < 2 or device.type != "cpu" or processes.count() > 1 or steps < _LEAST_STEPS:
        return (job() for job in jobs)
    with parallel_config("loky", inner_max_num_threads=threads // workers):
        return Parallel(workers, return_as="generator", batch_size=1)(delayed(job)() for job in jobs)
