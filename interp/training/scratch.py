"""Train one small transformer from scratch, and measure it on the way."""

import json
import math
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp import processes
from interp.data.training_text import TokenRows, TrainingText
from interp.errors import NormscopeError
from interp.files import staged
from interp.keys import key_of
from interp.models.architecture.dyt import DyT
from interp.models.formats.toy_files import write_small
from interp.models.toy.transformer import MLP_MATRICES, SmallTransformer, ToyConfig
from interp.training.loop import train, warmup_then_decay
from interp.training.saving import Saving

RECORD = "run.json"
_FORMAT = 1
_POINTS = 25  # On each curve.
_GRADIENT_BATCHES = 4


@dataclass(frozen=True)
class Trial:
    """All that decides a run, beside its text. The rate rises linearly over `warmup` steps, then falls linearly."""

    architecture: ToyConfig
    steps: int
    batch_size: int
    rate: float
    warmup: int
    seed: int = 0
    optimizer: str = "adam"
    clip: float | None = None
    weight_decay: float = 0.0  # On matrices only.
    accumulate: int = 1
    held_out_tokens: int = 16_384
    gradients_at: tuple[int, ...] = ()  # The steps after which to take every layer's gradient.

    @property
    def marks(self) -> list[int]:
        """The steps at which the curves have their points, from 0 to the last."""
        return [*range(0, self.steps, math.ceil(self.steps / _POINTS)), self.steps]

    def key(self, streams: TrainingText) -> str:
        return key_of(_FORMAT, asdict(self), streams.digest)[:16]


class _NextToken(nn.Module):
    def __init__(self, model: SmallTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: TokenRows) -> Float[Tensor, ""]:
        rows = rows.to(self.model.embed.weight.device)
        return nn.functional.cross_entropy(self.model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    @torch.no_grad()
    def mean_loss(self, rows: TokenRows, at_once: int) -> float:
        return sum(self(some).item() * len(some) for some in rows.split(at_once)) / len(rows)

    def gradient_norms(self, rows: TokenRows, at_once: int) -> dict[str, float]:
        """As in Xiong et al.: the gradient is averaged over the batches, and then its Frobenius norm is taken."""
        weights = {
            f"gradient/{layer}/{matrix}": getattr(block, matrix).weight
            for layer, block in enumerate(self.model.blocks)
            for matrix in MLP_MATRICES
        }
        with torch.enable_grad():
            losses = (self(some) * len(some) / len(rows) for some in rows.split(at_once))
            by_batch = [torch.autograd.grad(loss, list(weights.values())) for loss in losses]
        return {name: torch.stack(parts).sum(0).norm().item() for name, *parts in zip(weights, *by_batch, strict=True)}

    @torch.no_grad()
    def alphas(self, rows: TokenRows) -> dict[str, float]:
        """Each DyT's α, and the standard deviation of its whole input."""
        sites = {name: norm for name, norm in self.model.norms.items() if isinstance(norm, DyT)}
        found = {f"alpha/{name}": norm.alpha.item() for name, norm in sites.items()}
        with ExitStack() as hooks:
            for name, norm in sites.items():

                def read(_: nn.Module, inputs: tuple[Tensor], key: str = f"std/{name}") -> None:
                    found[key] = inputs[0].std().item()

                hooks.enter_context(norm.register_forward_pre_hook(read))
            if sites:
                self(rows)
        return found


def _optimizer(model: nn.Module, trial: Trial) -> torch.optim.Optimizer:
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in learned if parameter.ndim > 1], "weight_decay": trial.weight_decay},
        {"params": [parameter for parameter in learned if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    if trial.optimizer == "sgd":
        return torch.optim.SGD(groups, trial.rate)
    return torch.optim.AdamW(groups, trial.rate, betas=(0.9, 0.98), fused=True)


def _train(task: _NextToken, trial: Trial, streams: TrainingText, saving: Saving | None, label: str | None) -> Any:
    parts = trial.accumulate * processes.count()
    if trial.batch_size % parts:
        raise NormscopeError(f"batch_size={trial.batch_size} must be a multiple of accumulate × processes, {parts}.")
    at_once, marks = trial.batch_size // parts, trial.marks
    probe = streams.held_out("validation", _GRADIENT_BATCHES * trial.batch_size * streams.context)

    def measure(done: int) -> dict[str, float]:
        on_curve, gradients = done in marks, done in trial.gradients_at
        if not (on_curve or gradients):
            return {}
        task.eval()  # So that σReparam's power iteration does not move.
        found = task.alphas(probe[::_GRADIENT_BATCHES]) if on_curve else {}
        found |= task.gradient_norms(probe, at_once) if gradients else {}
        task.train()
        return found

    start = measure(0)
    outcome = train(
        task,
        _optimizer(task, trial),
        lambda step: streams.batch(trial.batch_size, trial.seed, step).split(at_once),
        trial.steps,
        schedule=warmup_then_decay(max(trial.warmup, 1), trial.steps),
        clip=trial.clip,
        saving=saving,
        on_step=lambda step, _: measure(step + 1),
        label=label,
    )
    task.eval()
    spans = [(end, outcome.losses[first:end]) for first, end in pairwise(marks) if end <= len(outcome.history)]
    record: dict[str, Any] = {
        "diverged_at": outcome.diverged_at,
        "curve": [[end, sum(losses) / len(losses)] for end, losses in spans],
        "measured": [
            [done, name, value]
            for done, scalars in enumerate([start, *outcome.history])
            for name, value in scalars.items()
            if "/" in name
        ],
    }
    for split in ("validation", "test"):
        rows = streams.held_out(split, trial.held_out_tokens)
        record[split] = math.nan if outcome.diverged_at is not None else task.mean_loss(rows, 4 * at_once)
    return record


def run_trial(
    trial: Trial, streams: TrainingText, device: torch.device, folder: Path | None = None, label: str | None = None
) -> dict[str, Any]:
    """A run's record. Under `folder` the run resumes, is not repeated, and leaves a checkpoint named by its key."""
    key = trial.key(streams)
    if folder and (done := folder / key / RECORD).exists():
        try:
            return json.loads(done.read_bytes())
        except ValueError:
            raise NormscopeError(f"{done} is damaged. Delete its folder to train that run again.") from None
    saving = Saving(folder / f"{key}.state.safetensors", key) if folder else None
    model, began = SmallTransformer(trial.architecture, trial.seed).to(device), time.process_time()
    record: dict[str, Any] = {"format": _FORMAT, "key": key, "trial": asdict(trial)}
    record |= _train(_NextToken(model), trial, streams, saving, label)
    record["cpu_seconds"] = time.process_time() - began
    if folder and saving and processes.is_main():
        with staged(folder / key) as scratch:
            write_small(model, streams.tokenizer, scratch)
            (scratch / RECORD).write_text(json.dumps(record) + "\n", encoding="utf-8")
        saving.file.unlink(missing_ok=True)
    processes.wait()
    return record
