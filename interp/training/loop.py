"""The training loop: a module that returns its loss, an optimiser, and each step's batches."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from interp import processes
from interp.progress import progress_bar
from interp.training.saving import History, Saving


@dataclass(frozen=True)
class Outcome:
    """How a run ended. Divergence is a status, because some experiments set out to find it.

    Each step's record has the task's scalars, `gradient_norm`, `rate` (the schedule's factor) and what `on_step` gave.
    """

    history: History
    diverged_at: int | None = None

    @property
    def losses(self) -> list[float]:
        return [record["loss"] for record in self.history]


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the host and of `device`, and afterwards put back the user's random state."""
    devices, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with torch.random.fork_rng(devices, device_type=kind):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[
                torch.cuda.current_device() if device.index is None else device.index
            ].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


def warmup_then_decay(warmup: int, steps: int) -> Callable[[int], float]:
    """A learning-rate factor that rises linearly to 1, then falls linearly towards 0."""
    return lambda step: min((step + 1) / warmup, (steps - step) / max(steps - warmup, 1))


def _accumulate(
    task: nn.Module, parameters: list[Tensor], batches: Sequence[Any], seed: tuple[int, int], bfloat16: bool
) -> dict[str, float]:
    """Leave the mean gradient over the batches in every process, and return the mean of each scalar."""
    device, found = parameters[0].device, []
    for number in range(processes.index(), len(batches), processes.count()):
        # Dropout depends on the batch alone, and not on which process has it or on where the run resumed.
        own_seed = int(np.random.SeedSequence([*seed, number]).generate_state(1)[0])
        with seeded(own_seed, device), torch.enable_grad():
            with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
                scalars = task(batches[number])
            scalars = scalars if isinstance(scalars, Mapping) else {"loss": scalars}
            (scalars["loss"] / len(batches)).backward()
        found.append({name: value.item() for name, value in scalars.items()})
    if processes.count() > 1:
        used = processes.summed(torch.tensor([float(parameter.grad is not None) for parameter in parameters]))
        for parameter, users in zip(parameters, used.tolist(), strict=True):
            if users:
                parameter.grad = processes.summed(
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                )
    found = processes.gathered(found)
    return {name: sum(record[name] for record in found) / len(found) for name in found[0]}


def train(
    task: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Callable[[int], Sequence[Any]],
    steps: int,
    *,
    schedule: Callable[[int], float],
    clip: float | None = 1.0,
    seed: int = 0,
    bfloat16: bool = False,
    saving: Saving | None = None,
    on_step: Callable[[int, dict[str, float]], Mapping[str, float] | None] = lambda step, record: None,
    label: str | None = None,
) -> Outcome:
    """Run, or resume, `steps` steps. One whose loss or gradient is not finite is not applied, and ends the run.

    Args:
        task: `task(batch)` is the loss, or scalars by name with `loss` among them. Its state is what is saved.
        optimizer: Its state must be tensors.
        batches: A step's batches, the same whenever they are asked for. Their gradients are averaged, and processes
            share them out, so the number of processes changes only the rounding.
        steps: How many in all.
        schedule: The factor on each group's learning rate, by step.
        clip: The most that the gradient's norm may be.
        seed: For dropout.
        bfloat16: Multiply in bfloat16. The weights and the optimiser keep their precision.
        saving: Where to keep the state: at the start, every few minutes and at the end. The caller deletes it.
        on_step: Called in every process after each step. What it returns joins the step's record.
        label: Shows a progress bar, with the time left.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    rates = [group["lr"] for group in optimizer.param_groups]
    resumed = saving.history() if saving else None
    history, diverged_at = resumed or [], None
    if saving and resumed is not None:
        saving.restore(task, optimizer)
    processes.wait()  # Until all have read the state, none may replace it.
    saved_at, start = -math.inf if resumed is None else time.monotonic(), len(history)
    bar = progress_bar(
        label, total=steps, initial=start, unit="step", leave=True, disable=not (label and processes.is_main())
    )
    with bar, torch.random.fork_rng([parameters[0].device] if parameters[0].is_cuda else []):
        for step in range(start, steps):
            optimizer.zero_grad()
            if saving and time.monotonic() - saved_at >= saving.every:
                saving.write(task, optimizer, history)
                saved_at = time.monotonic()
            record = _accumulate(task, parameters, batches(step), (seed, step), bfloat16)
            size = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
            if not (math.isfinite(record["loss"]) and size.isfinite()):
                diverged_at = step
                break
            if clip is not None and size > clip:
                nn.utils.clip_grads_with_norm_(parameters, clip, size)
            record |= {"gradient_norm": size.item(), "rate": schedule(step)}
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * record["rate"]
            optimizer.step()
            history.append(record | dict(on_step(step, record) or {}))
            bar.set_postfix(loss=f"{record['loss']:.3f}", refresh=False)
            bar.update()
    optimizer.zero_grad()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    if saving and len(history) > start and all(parameter.isfinite().all() for parameter in parameters):
        saving.write(task, optimizer, history)
    return Outcome(history, diverged_at)
