"""Rebuild what the norms did, then train on the KL divergence from the original."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import watching
from interp.removal.damping import Damping
from interp.removal.divergence import divergence
from interp.removal.editable_model import EditableModel
from interp.removal.fold import Unembedding, attach, centre_writers, fold
from interp.removal.precision import fast_matmuls, in_bfloat16
from interp.removal.rebuild.closed_form import Rebuilt, rebuild
from interp.removal.rebuild.sink_classifier import SinkExamples
from interp.removal.rebuild.sink_wiring import wire_sink
from interp.removal.rebuild.sinks import keep_clear, standing_in
from interp.removal.rebuild.survey import Tokens
from interp.removal.rebuild.temperature import sharpen
from interp.removal.recipes import Rebuild
from interp.removal.samples import Sampler
from interp.removal.training_run import StepBatch, TrainedModel, TrainingRun
from interp.training.loop import warmup_then_decay


class _Task(nn.Module):
    def __init__(
        self, teacher: EditableModel, student: EditableModel, rebuilt: Rebuilt, head: Unembedding, recipe: Rebuild
    ) -> None:
        super().__init__()
        self.teacher, self.student, self.seen, self.head, self.recipe = teacher, student, rebuilt.seen, head, recipe
        self.dampings: Any = nn.ModuleList()
        self.context = teacher.module.config.max_position_embeddings
        self.body, self.last, self.sink = student.module.base_model, rebuilt.last, rebuilt.sink
        self.early = nn.ParameterList(
            torch.zeros_like(x.weight[: recipe.rows.early_positions]) for x in student.embeddings[1:]
        )

    @contextmanager
    def _moving_early_positions(self) -> Iterator[None]:
        """`early` is added to the first position embeddings. It is a tensor apart, to have a learning rate apart."""

        def hook(_: nn.Module, positions: Any, output: Tensor) -> Tensor:
            return output + nn.functional.pad(self.early[0], (0, 0, 0, 1))[positions[0].clamp(max=len(self.early[0]))]

        with ExitStack() as hooks:
            for embedding in self.student.embeddings[1:]:
                hooks.enter_context(embedding.register_forward_hook(hook))
            yield

    def find_loud_directions(self, batches: Sequence[Tokens]) -> None:
        linears = [linear for branch in self.student.branches for linear in (*branch.readers, branch.writer)]
        read: dict[nn.Module, list[Tensor]] = {linear: [] for linear in linears}
        for tokens in batches:
            sinks = self.theirs(tokens)[1]
            with watching(linears) as (inputs, _):
                self.ours(tokens, sinks)
            for linear in linears:
                read[linear].append(inputs[linear][~sinks])
        self.dampings.extend(Damping(x, torch.cat(read.pop(x)).float(), self.recipe.damped) for x in linears)

    def finish(self) -> None:
        self.requires_grad_(False)
        for embedding, change in zip(self.student.embeddings[1:], self.early, strict=True):
            embedding.weight[: len(change)] += change

    def theirs(self, tokens: Tokens) -> tuple[Float[Tensor, "row position d_model"], Bool[Tensor, "row position"]]:
        """The original's final state, and which tokens the twin makes sinks of."""
        with fast_matmuls(tokens.device), watching(self.teacher.norms) as (inputs, _):
            final = self.teacher.final(tokens)
        sinks, _ = self.seen.kinds(self.teacher, inputs)
        if self.sink is None or self.sink.detecting is None:
            sinks[:, self.sink is not None :] = False
        return final, sinks

    def ours(self, tokens: Tokens, sinks: Bool[Tensor, "row position"]) -> Float[Tensor, "row position d_model"]:
        with fast_matmuls(tokens.device), standing_in(self.sink, self.student, sinks), self._moving_early_positions():
            return self.last(self.student.final(tokens))

    def forward(self, batch: StepBatch) -> Float[Tensor, ""]:
        theirs, sinks = self.theirs(batch[1])
        counted = ~sinks
        counted[:, -1] &= counted.shape[1] < self.context  # GPT-2 never trained its last position's embedding.
        weights = 1 + self.recipe.rows.early_weight / torch.ones_like(counted).cumsum(1)
        return divergence(
            theirs[counted], self.ours(batch[1], sinks)[counted], self.head, self.recipe.samples, weights[counted]
        )

    @torch.no_grad()
    def after_step(self, step: int, record: dict[str, float]) -> None:
        if self.sink is not None:
            keep_clear(self.student, self.sink.flag, *self.early)


def _optimiser(task: _Task, recipe: Rebuild) -> torch.optim.Adam:
    """Each tensor's rate follows its size. The token embedding, the head and the frozen norms stay as they are."""
    student = task.student
    sizes: dict[Tensor, Any] = {task.last.weight: len(task.last.weight) ** -0.5}
    for layer in student.branches:
        for linear in (*layer.readers, layer.writer):
            size = linear.weight.abs().median()
            sizes |= {linear.weight: recipe.matrix_rate * size, linear.bias: size}
    sizes |= {embedding.weight: embedding.weight.abs().median() for embedding in student.embeddings[1:]}
    sizes |= {
        change: recipe.sink.rate * student.embeddings[1].weight[: len(change)].abs().mean() for change in task.early
    }
    sizes |= {} if task.sink is None else {x: recipe.sink.rate * size for x, size in task.sink.sizes().items()}
    sizes |= {norm.alpha: norm.alpha.abs() for norm in student.norms if recipe.tanh}
    # The rates are rounded, so that two processes or two machines agree on them.
    groups = [
        {"params": [x.requires_grad_()], "lr": float(f"{recipe.learning_rate * float(size):.2g}")}
        for x, size in sizes.items()
    ]
    optimizer = torch.optim.Adam(groups, betas=recipe.betas, eps=1e-12, fused=True)
    for damping in task.dampings:
        optimizer.register_step_pre_hook(damping.before_step)
        optimizer.register_step_post_hook(damping.after_step)
    return optimizer


@torch.no_grad()
def rebuild_and_distil(teacher: EditableModel, recipe: Rebuild, run: TrainingRun) -> TrainedModel:
    text, device = run.text, run.device
    first = text.first_tokens(max(text.length, recipe.rows.first_tokens * teacher.architecture.d_model)).to(device)
    head, student = fold(teacher), EditableModel(copy.deepcopy(teacher.module))
    fast = head.rounded(in_bfloat16())
    sampler, fitted = Sampler(teacher, fast, text.encoder, recipe.rows.temperature), len(recipe.fit_rows)

    def unwritten(number: int) -> Tokens:
        rows = (
            recipe.fit_rows[number] if number < fitted else recipe.step_rows[(number - fitted) % len(recipe.step_rows)]
        )
        return text.varied_batch(number, rows, recipe.rows, repeats=number >= fitted)

    @lru_cache(2)
    def written(start: int) -> list[Tokens]:
        batches = [
            unwritten(number) for number in range(start, min(start + recipe.rows.sampled_together, recipe.batches_read))
        ]
        sampler.complete(batches, np.random.default_rng([run.seed, 4, start]))
        return batches

    def read(number: int) -> Tokens:
        return written(number - number % recipe.rows.sampled_together)[number % recipe.rows.sampled_together]

    def for_step(number: int) -> Tokens:
        return read(fitted + number)

    fitting = [read(number).to(device) for number in range(fitted)]
    refitting = (
        range(recipe.steps * recipe.accumulate)[-recipe.writers.batches :] if teacher.architecture.rotary else None
    )
    more = None if refitting is None else [for_step(number).to(device) for number in refitting]
    with run.progress("Rebuilding", len(fitting) + len(teacher.blocks) * (more is not None) + 2) as bar:
        rebuilt = rebuild(teacher, student, fast, fitting, more, first, recipe, bar.update)

    task = _Task(teacher, student, rebuilt, fast, recipe)
    task.find_loud_directions(fitting[: recipe.damping_batches])
    optimizer = _optimiser(task, recipe)
    batches = run.batches(for_step, recipe.accumulate)
    schedule = warmup_then_decay(recipe.warmup, recipe.steps)
    history = run.train("Distilling", task, optimizer, batches, recipe.steps, schedule, task.after_step)
    task.finish()
    sinks = task.theirs(fitting[0])[1]
    with standing_in(rebuilt.sink, student, sinks):
        last_input = student.residual(len(student.branches) - 1, fitting[0])[~sinks]
    sharpen(student.branches[-1], rebuilt.temperature_neurons, last_input, recipe.temperature.sharper)

    if rebuilt.sink is not None:
        rows = [fitting[0]]
        if rebuilt.sink.detecting is not None:
            starts = (
                text.batch(number, text.length // length or 1)
                for number, length in enumerate(recipe.sink.classifier_rows)
            )
            rare = first[: len(first) // 32 * 32].view(-1, 32)
            rows += [first, rare, *fitting[1:], *(more or ()), *(tokens.to(device) for tokens in starts)]
        examples = SinkExamples(rows, lambda tokens: task.theirs(tokens)[1], text.vocabulary)
        wire_sink(student, rebuilt, first, teacher.final(first)[:, 0], examples)
    if not recipe.tanh:
        centre_writers(student)
    attach(student, Unembedding(head.weight @ rebuilt.last.weight, head.bias))
    attach(teacher, head)
    silenced = rebuilt.sink.silenced if rebuilt.sink else {}
    own = teacher.architecture.d_mlp
    added = {"first": own, "count": len(matrix(student.branches[-1].writer)) - own}
    record: dict[str, Any] = {"added_neurons": added, "silenced_neurons": silenced}
    record["clamped"] = rebuilt.clamped
    record["sink_classifier"] = rebuilt.sink is not None and rebuilt.sink.detecting is not None
    return TrainedModel(
        student.module, history, (len(fitting) + recipe.steps * recipe.accumulate) * text.length, record
    )
