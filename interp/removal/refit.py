"""`quick-1`: freeze each norm, repair the damage by ridge regression a sublayer at a time, and distil with Adam."""

import copy
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.removal.divergence import divergence
from interp.removal.editable_model import EditableModel, matrix
from interp.removal.fold import Head, attach, centre_writers, centred, fold
from interp.removal.precision import fast_matmuls, in_bfloat16
from interp.removal.rebuild.ridge import ridge
from interp.removal.recipes import Refit
from interp.removal.training_run import Batch, TrainedModel, TrainingRun
from interp.training.loop import warmup_then_decay

Rows = Float[Tensor, "row position d_model"]

_LEAST_SIZE = 1e-3  # So that a tensor that starts at zero still learns.


def _scales(rows: Rows) -> Float[Tensor, "row position 1"]:
    return rows.std(-1, correction=0, keepdim=True)


def _median_scale(stream: Sequence[Rows]) -> float:
    return torch.cat([_scales(rows).flatten() for rows in stream]).median().item()


def _reader(
    teacher: nn.Module, student: nn.Module, theirs: Sequence[Rows], ours: Sequence[Rows], penalty: float
) -> tuple[Float[Tensor, "d_model d_model"], Float[Tensor, " d_model"]]:
    """The affine map from the student's frozen norm to the teacher's live one, shrunk towards the identity."""
    pairs = ((student(x), teacher(y)) for x, y in zip(ours, theirs, strict=True))
    change, bias = ridge(((x, y - x) for x, y in pairs), penalty)
    change.diagonal().add_(1)
    return change, bias


@torch.no_grad()
def refit(
    teacher: EditableModel,
    student: EditableModel,
    batches: Sequence[Int[Tensor, "row position"]],
    penalty: float,
    on_sublayer: Callable[[], object],
) -> nn.Linear:
    """Freeze the norms of `student`, a copy of the folded `teacher`. Returns the map into the unembedding.

    Each writer aims at the teacher's next residual, rescaled token by token to that branch's median σ.
    This takes the huge first-token vector out of the stream, and lets a sublayer mend earlier errors.
    """
    theirs = [teacher.residual(0, tokens) for tokens in batches]
    ours = list(theirs)
    for old, new in zip(teacher.branches, student.branches, strict=True):
        student.freeze(new.norm, _median_scale(theirs))
        weight, bias = _reader(old.norm, new.norm, theirs, ours, penalty)
        for reader in new.readers:
            reader.bias += bias @ matrix(reader)
            matrix(reader).copy_(weight @ matrix(reader))

        with fast_matmuls(weight.device):
            theirs = [rows + old.writer(old.hidden(rows)) for rows in theirs]
            hidden = [new.hidden(rows) for rows in ours]
            ours = [rows + new.writer(h) for rows, h in zip(ours, hidden, strict=True)]
        scale = _median_scale(theirs)
        errors = (centred(y * scale / _scales(y) - x) for x, y in zip(ours, theirs, strict=True))
        weight, bias = ridge(zip(hidden, errors, strict=True), penalty)
        matrix(new.writer).add_(weight)
        new.writer.bias += bias
        with fast_matmuls(weight.device):
            ours = [rows + h @ weight + bias for rows, h in zip(ours, hidden, strict=True)]
        on_sublayer()

    student.freeze(student.final_norm, _median_scale(theirs))
    weight, bias = _reader(teacher.final_norm, student.final_norm, theirs, ours, penalty)
    last = nn.Linear(len(weight), len(weight), device="meta")
    last.weight, last.bias = nn.Parameter(weight.T.contiguous()), nn.Parameter(bias)
    return last


class _Task(nn.Module):
    """All but the token embedding and the head is trained."""

    def __init__(self, teacher: EditableModel, student: EditableModel, last: nn.Linear, head: Head) -> None:
        super().__init__()
        self.teacher, self.student, self.last, self.head = teacher, student, last, head
        layers = (part for layer in student.branches for part in (layer.norm, layer.module))
        self.trained = nn.ModuleList([*student.embeddings[1:], *layers]).requires_grad_()

    def forward(self, batch: Batch) -> Float[Tensor, ""]:
        with fast_matmuls(batch[1].device):
            theirs, ours = self.teacher.final(batch[1]), self.last(self.student.final(batch[1]))
        return divergence(theirs.flatten(0, 1), ours.flatten(0, 1), self.head)


def refit_and_distil(teacher: EditableModel, recipe: Refit, run: TrainingRun) -> TrainedModel:
    counts = [*recipe.refit_rows, *(recipe.step_rows[n % len(recipe.step_rows)] for n in range(recipe.steps))]
    batches = [rows.to(run.device) for rows in (run.text.first_tokens(run.text.length), *run.text.in_order(counts))]
    fitting, steps = batches[: -recipe.steps], batches[-recipe.steps :]
    head, student = fold(teacher), EditableModel(copy.deepcopy(teacher.module))
    with run.progress("Refitting", len(student.branches)) as bar:
        last = refit(teacher, student, fitting, recipe.ridge, bar.update)
    task = _Task(teacher, student, last.requires_grad_(), head.rounded(in_bfloat16()))
    sizes = {p: max(p.abs().median().item(), _LEAST_SIZE) for p in task.parameters()}
    groups = [{"params": [p], "lr": recipe.learning_rate * size} for p, size in sizes.items()]
    optimizer = torch.optim.Adam(groups, betas=recipe.betas, fused=True)
    schedule = warmup_then_decay(recipe.warmup, recipe.steps)
    history = run.train("Distilling", task, optimizer, lambda step: [(step, steps[step])], recipe.steps, schedule)
    task.requires_grad_(False)
    centre_writers(student)
    attach(student, Head(head.weight @ last.weight, head.bias + head.weight @ last.bias))
    attach(teacher, head)
    return TrainedModel(student.module, history, sum(tokens.numel() for tokens in batches))
