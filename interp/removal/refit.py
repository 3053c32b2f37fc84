"""The first stage of `quick-1`: freeze each norm, and repair the damage by ridge regression, a sublayer at a time."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.models.plain import PlainModel, matrix
from interp.removal.fold import centred
from interp.removal.precision import fast_matmuls
from interp.removal.ridge import ridge

Rows = Float[Tensor, "row position d_model"]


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
    teacher: PlainModel,
    student: PlainModel,
    batches: Sequence[Int[Tensor, "row position"]],
    penalty: float,
    on_sublayer: Callable[[], object],
) -> nn.Linear:
    """Freeze the norms of `student`, a copy of the folded `teacher`. Returns the map into the unembedding.

    Each writer aims at the teacher's next residual, rescaled token by token to that site's median σ.
    This takes the huge first-token vector out of the stream, and lets a sublayer mend earlier errors.
    """
    theirs = [teacher.residual(0, tokens) for tokens in batches]
    ours = list(theirs)
    for old, new in zip(teacher.sublayers, student.sublayers, strict=True):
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
