"""Replace a model's norms, and rebuild in closed form the three things that they did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from interp.measures.tanh import fit_tanh
from interp.models.dyt import DyT
from interp.models.plain import PlainModel, watching
from interp.removal.fold import Head
from interp.removal.readers import correct_readers
from interp.removal.sinks import Sink, reserve_sink
from interp.removal.survey import Survey, Tokens, survey
from interp.removal.temperature import rebuild_temperature

_CURVE_TOKENS = 128


@dataclass(frozen=True)
class Rebuilt:
    last: nn.Linear  # From the final norm's output into the unembedding.
    seen: Survey
    sink: Sink | None
    temperature_neurons: list[int]  # Of the last MLP.


def _fit_curves(teacher: PlainModel, student: PlainModel, seen: Survey, rows: Tokens) -> None:
    """Put each norm's own A·tanh(αx) in its place. The sinks are rebuilt apart, so they are left out of the fit."""
    with watching(teacher.norms, teacher.norms) as (inputs, outputs):
        teacher.final(rows)
    _, ordinary = seen.kinds(teacher, inputs)
    for site, norm in enumerate(teacher.norms):
        x, y = (part[norm][ordinary][:: max(1, rows.numel() // _CURVE_TOKENS)] for part in (inputs, outputs))
        height, alpha = fit_tanh(x, y)
        curve = DyT(x.shape[1], alpha, bias=False).to(x).requires_grad_(False)
        curve.weight.fill_(height)
        student.replace_norm(site, curve)


@torch.no_grad()
def rebuild(
    teacher: PlainModel,
    student: PlainModel,
    head: Head,
    batches: Sequence[Tokens],
    first: Tokens,
    tanh: bool,
    samples: int,
    on_work: Callable[[], object],
) -> Rebuilt:
    """`student` is a copy of the folded `teacher`. `first` has rows of one token.

    `on_work` is called once for each batch, and twice more.
    """
    seen = survey(teacher, batches[0], first[::4])
    if tanh:
        _fit_curves(teacher, student, seen, batches[0])
    else:
        for norm, scale in zip(student.norms, seen.scales, strict=True):
            student.freeze(norm, scale)
    calibration = correct_readers(teacher, student, head, seen, batches, samples, on_work)
    # Beside the embeddings the flag is huge, and a tanh would flatten it.
    sink = reserve_sink(student, seen, calibration, first[::4], not (tanh or student.family.rotary))
    on_work()
    last, reused = rebuild_temperature(student, head, calibration, sink)
    on_work()
    return Rebuilt(last, seen, sink, reused)
