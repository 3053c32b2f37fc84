"""What every way of removing norms is given, and the one way in which each of them trains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn
from tqdm import tqdm

from interp import processes
from interp.errors import NormscopeError
from interp.progress import progress_bar
from interp.removal.fitting_text import FittingText
from interp.training.loop import train
from interp.training.saving import History, Saving

#: A step's number, and one of its batches.
StepBatch = tuple[int, Int[Tensor, "row position"]]


@dataclass(frozen=True)
class TrainedModel:
    """A finished plain model."""

    module: Any
    history: History
    tokens_read: int
    record: dict[str, Any] = field(default_factory=dict)  # For the manifest.


@dataclass(frozen=True)
class TrainingRun:
    text: FittingText
    device: torch.device
    seed: int
    saving: Saving

    def progress(self, label: str, total: float) -> tqdm:
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
        return progress_bar(label, total=total, bar_format=shape)

    def batches(
        self, read: Callable[[int], Int[Tensor, "row position"]], accumulate: int
    ) -> Callable[[int], list[StepBatch]]:
        """Each step's batches, where `read` gives the tokens of a batch by its number."""
        return lambda step: [(step, read(n).to(self.device)) for n in range(step * accumulate, (step + 1) * accumulate)]

    def train(
        self,
        label: str,
        task: nn.Module,
        optimizer: torch.optim.Optimizer,
        batches: Callable[[int], list[StepBatch]],
        steps: int,
        schedule: Callable[[int], float],
        on_step: Callable[[int, dict[str, float]], Mapping[str, float] | None] = lambda step, record: None,
    ) -> History:
        """Run or resume. The task's state must hold all that an earlier stage decided, since that is run again."""
        if processes.count() > 1:  # Two devices need not have rounded that stage alike.
            for tensor in task.state_dict().values():
                tensor.copy_(processes.summed(tensor * processes.is_main()))
        options: dict[str, Any] = {"seed": self.seed, "saving": self.saving, "on_step": on_step, "label": label}
        outcome = train(task, optimizer, batches, steps, schedule=schedule, **options)
        if outcome.diverged_at is not None:
            raise NormscopeError(
                f"{label} stopped at step {outcome.diverged_at} of {steps}, whose loss or gradient was not finite. "
                f"No model was written. The last good state is in {self.saving.file}: delete it before another try."
            )
        return outcome.history


def state_file(folder: Path) -> Path:
    """Beside the output, which appears only when it is complete."""
    return folder.with_name(f"{folder.name}.unfinished.safetensors")
