"""The method of Baroni et al. (arXiv 2507.02559): fine-tune, and turn each norm into a FakeLN on a schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.models.architecture.norms import Norm
from interp.models.module_hooks import watching
from interp.removal.editable_model import EditableModel
from interp.removal.precision import fast_matmuls
from interp.removal.recipes import FineTune
from interp.removal.training_run import StepBatch, TrainedModel, TrainingRun


def switches(recipe: FineTune, layers: int) -> list[tuple[int, int]]:
    """By branch, the steps from which its readers see a constant σ̄: all but the values, and then the values too.

    A phase lasts as long as the published one, whatever the model's depth.
    """

    def at(phase: int, layer: int) -> int:
        gap = recipe.gaps[phase] * recipe.layers / layers if layer else 0
        return int(recipe.starts[phase] + layer * gap + 1e-9)

    branches = [pair for n in range(layers) for pair in ((at(1, n), at(2, n)), (at(0, n), at(0, n)))]
    return [*branches, (at(3, 0), at(3, 0))]


def cosine(recipe: FineTune) -> Callable[[int], float]:
    def factor(step: int) -> float:
        if step < recipe.warmup:
            return (step + 1) / recipe.warmup
        floor, done = recipe.floor / recipe.learning_rate, (step - recipe.warmup) / (recipe.horizon - recipe.warmup)
        return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2

    return factor


def auxiliary_loss(
    scales: Float[Tensor, "row position"], tokens: Int[Tensor, "row position"], separator: int
) -> Float[Tensor, ""]:
    """Pulls every token's σ to the mean of those that are neither first nor an end of text."""
    ordinary = tokens[:, 1:] != separator
    target = (scales[:, 1:] * ordinary).sum() / ordinary.sum().clamp(min=1)
    return (scales - target.detach()).square().mean()


class FakeNorm(nn.Module):
    """A norm that can divide by σ̄ in place of each token's σ. Its gain and bias keep training."""

    mean_scale: Tensor

    def __init__(self, real: Any, mean_scale: Float[Tensor, ""], steps: tuple[int, int]) -> None:
        super().__init__()
        self.real, self.steps, self.step, self.centres = real, steps, 0, Norm.of(real).centres
        self.register_buffer("mean_scale", mean_scale)
        self.for_values: Tensor | None = None  # While the values still read the real norm.

    def forward(self, x: Float[Tensor, "*tokens d_model"]) -> Float[Tensor, "*tokens d_model"]:
        self.for_values = self.real(x) if self.steps[0] <= self.step < self.steps[1] else None
        if self.step < self.steps[0]:
            return self.real(x)
        if not self.centres:
            return self.real.weight * x / self.mean_scale
        return self.real.weight * (x - x.mean(-1, keepdim=True)) / self.mean_scale + self.real.bias


class Task(nn.Module):
    """Next-token loss. With `remove` off this is the paper's vanilla control: no FakeLN, and no auxiliary loss."""

    def __init__(self, model: EditableModel, recipe: FineTune, first: Tensor, separator: int, remove: bool) -> None:
        super().__init__()
        self.model, self.module, self.recipe, self.separator = model, model.module, recipe, separator
        self.fakes: list[FakeNorm] = []
        self._hooks = []
        if not remove:
            return
        with torch.no_grad(), watching(model.norms) as (inputs, _):
            model.final(first)
        for norm, steps in zip(model.norms, switches(recipe, len(model.branches) // 2), strict=True):
            self.fakes.append(FakeNorm(norm, model.scale(inputs[norm]).mean(), steps))
        for branch, fake in enumerate(self.fakes):
            model.replace_norm(branch, fake)
        values = model.value_columns.to(first.device)
        for layer in model.branches[::2]:

            def keep_values(reader: nn.Module, _: Any, output: Tensor, fake: FakeNorm = layer.norm) -> Tensor:
                return (
                    output if fake.for_values is None else torch.where(values, reader.forward(fake.for_values), output)
                )

            self._hooks.append(layer.readers[-1].register_forward_hook(keep_values))

    def forward(self, batch: StepBatch) -> dict[str, Tensor]:
        step, tokens = batch
        for fake in self.fakes:
            fake.step = step
        with fast_matmuls(tokens.device), watching(self.fakes) as (inputs, _):
            entropy = self.module(tokens, labels=tokens, use_cache=False).loss
        found = {"loss": entropy, "cross_entropy": entropy}
        if self.fakes:
            scales = [self.model.scale(inputs[fake].float()) for fake in self.fakes]
            found["auxiliary"] = auxiliary_loss(scales[-1], tokens, self.separator)
            found["loss"] = entropy + self.recipe.auxiliary * found["auxiliary"]
            found |= {f"scale {branch}": scale.mean() for branch, scale in enumerate(scales)}
        return found

    def track(self, step: int, record: dict[str, float]) -> dict[str, float]:
        """Move each σ̄ that is not yet frozen towards the mean over all of the step's tokens, in every process alike."""
        for branch, fake in enumerate(self.fakes):
            scale = record.pop(f"scale {branch}")
            if step < fake.steps[1]:
                fake.mean_scale.mul_(self.recipe.momentum).add_((1 - self.recipe.momentum) * scale)
        return {"frozen": sum(step >= fake.steps[1] for fake in self.fakes)}

    def export(self) -> None:
        """To the published format."""
        for hook in self._hooks:
            hook.remove()
        for branch, fake in enumerate(self.fakes):
            self.model.replace_norm(branch, fake.real)
            self.model.freeze(fake.real, fake.mean_scale.item())


def fine_tune(
    model: EditableModel, recipe: FineTune, run: TrainingRun, separator: int, *, remove: bool
) -> TrainedModel:
    """In place. The model's own dropout stays on, as in the paper."""
    batches = run.batches(lambda number: run.text.batch(number, 1), recipe.accumulate)
    task = Task(model, recipe, batches(0)[0][1], separator, remove).requires_grad_().train()
    groups = [
        {
            "params": [p for p in task.parameters() if (p.ndim > 1) == decays],
            "weight_decay": recipe.weight_decay * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, recipe.learning_rate, fused=True)
    label = "Fine-tuning" if remove else "Fine-tuning the control"
    history = run.train(label, task, optimizer, batches, recipe.steps, cosine(recipe), task.track)
    task.export()
    return TrainedModel(
        model.module.requires_grad_(False).eval(), history, recipe.steps * recipe.accumulate * run.text.length
    )
