"""Refit the matrices that write the stream, so that the twin's stream is brought back to the original's in each block.

Without norms, a token that is too long makes the next block write too much, and the error compounds. A correction to a
reader is linear in the stream, and cannot stop that. The heads' z and the MLP's neurons are not linear in it, and they
predict most of the error. Blocks are fitted in order, each on what the refitted blocks before it give.

A sink begins to grow before it is flagged, and a BOS sooner than other tokens. Until then, a sink's target is the
original's stream at the usual σ, which is what the original's next block reads.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import input_of, watching
from interp.removal.editable_model import EditableModel
from interp.removal.precision import fast_matmuls
from interp.removal.rebuild.ridge import Fit, Moments
from interp.removal.rebuild.sinks import Sink, standing_in
from interp.removal.rebuild.survey import Mask, Survey, Tokens
from interp.removal.settings import WriterSettings

Stream = Float[Tensor, "row position d_model"]
Features = Float[Tensor, "row position feature"]  # What some writers read, side by side.


@dataclass
class _Batch:
    """Both models' streams at one depth."""

    theirs: Stream
    ours: Stream
    sinks: Mask
    ordinary: Mask
    arguments: dict[nn.Module, tuple[Any, dict[str, Any]]]  # What each block of the original gets beside its stream.


def _embedded(teacher: EditableModel, student: EditableModel, seen: Survey, tokens: Tokens) -> _Batch:
    arguments: dict[nn.Module, tuple[Any, dict[str, Any]]] = {}

    def note(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        arguments[block] = args[1:], kwargs

    with ExitStack() as hooks, fast_matmuls(tokens.device), watching(teacher.norms) as (residuals, _):
        for block in teacher.blocks:
            hooks.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        teacher.final(tokens)
    return _Batch(residuals[teacher.norms[0]], student.residual(0, tokens), *seen.kinds(teacher, residuals), arguments)


def _refit(
    writers: Sequence[Any],
    written: Sequence[Features],
    errors: Sequence[Stream],
    sound: Sequence[Mask],
    sink: Sink | None,
    penalty: float,
) -> Fit:
    """Make `writers` also write the part of the `errors` that their inputs predict. Returns what was added to them."""
    moments, widths = Moments(), [len(matrix(writer)) for writer in writers]
    for features, error, counted in zip(written, errors, sound, strict=True):
        moments.add(features[counted], error[counted])
    variances = moments.covariance.diagonal()  # Heads and neurons have units of their own.
    units = torch.cat([part.median().expand_as(part) for part in variances.split(widths)]).clamp(min=1e-30)
    change, bias = moments.solve(penalty * len(units) / moments.count * units / variances.median().clamp(min=1e-30))
    if sink is not None:
        change, bias = change - (change @ sink.flag).outer(sink.flag), bias - bias @ sink.flag * sink.flag
    for writer, part in zip(writers, change.split(widths), strict=True):
        matrix(writer).add_(part)
    writers[-1].bias += bias
    return change, bias


def _centre_offsets(
    teacher: EditableModel, student: EditableModel, sink: Sink, branch: int, batches: Sequence[_Batch]
) -> None:
    """The refitted blocks have moved the sinks' streams. Make this attention read the original's mean there again."""
    old, new = teacher.branches[branch], student.branches[branch]
    theirs = old.norm(torch.cat([batch.theirs[batch.sinks] for batch in batches])).mean(0)
    ours = new.norm(torch.cat([batch.ours[batch.sinks] for batch in batches])).mean(0)
    for offset, wanted, own in zip(sink.offsets[str(branch)], old.readers, new.readers, strict=True):
        offset.copy_(wanted(theirs) - own(ours))


@torch.no_grad()
def refit_writers(
    teacher: EditableModel,
    student: EditableModel,
    seen: Survey,
    sink: Sink | None,
    rows: Sequence[Tokens],
    settings: WriterSettings,
    on_block: Callable[[], object],
) -> None:
    batches = [_embedded(teacher, student, seen, tokens) for tokens in rows]

    def through(model: EditableModel, layer: int, batch: _Batch, stream: Stream, *, whole: bool) -> Stream:
        """The stream after a block, or after its attention."""
        (args, kwargs), block = batch.arguments[teacher.blocks[layer]], model.blocks[layer]
        with fast_matmuls(stream.device):
            if whole:
                return block(stream, *args, **kwargs)
            return input_of(model.norms[2 * layer + 1], block, stream, *args, **kwargs)

    for layer in range(len(student.blocks)):
        attention, mlp = 2 * layer, 2 * layer + 1
        if sink is not None and str(attention) in sink.offsets:
            _centre_offsets(teacher, student, sink, attention, batches)
        unflagged = sink is not None and mlp < sink.start
        for branches in [(attention, mlp)] if student.architecture.parallel else [(attention,), (mlp,)]:
            writers, whole = [student.branches[branch].writer for branch in branches], mlp in branches
            silent = whole and sink is not None and mlp >= sink.start  # This MLP writes nothing at a sink.
            written, errors, sound = [], [], []
            for batch in batches:
                theirs = through(teacher, layer, batch, batch.theirs, whole=whole)
                with standing_in(sink, student, batch.sinks), watching(writers) as (inputs, _):
                    ours = through(student, layer, batch, batch.ours, whole=whole)
                inputs[writers[-1]] = inputs[writers[-1]].masked_fill(batch.sinks[..., None] & silent, 0)
                written.append(torch.cat([inputs[writer].float() for writer in writers], -1))
                usual, shrunk = seen.scales[branches[-1] + 1], batch.sinks & (unflagged and whole)
                errors.append(theirs * (usual / teacher.scale(theirs)).where(shrunk, 1)[..., None] - ours)
                sound.append(shrunk | batch.ordinary & (student.scale(ours) < settings.runaway * usual))
                if whole:
                    batch.theirs, batch.ours = theirs, ours
            change, bias = _refit(writers, written, errors, sound, sink, settings.penalty)
            for batch, features in zip(batches, written, strict=True) if whole else ():
                batch.ours += features @ change + bias * ~(batch.sinks[..., None] & silent)
        on_block()
