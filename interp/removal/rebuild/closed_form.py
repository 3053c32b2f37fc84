"""Replace a model's norms, and rebuild in closed form the three things that they did."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.errors import NormscopeError
from interp.measures.tanh import fit_tanh
from interp.models.architecture.clamp import Clamp
from interp.models.architecture.dyt import DyT
from interp.models.module_hooks import watching
from interp.removal.editable_model import EditableModel
from interp.removal.fold import Unembedding
from interp.removal.rebuild.drift import refit_writers
from interp.removal.rebuild.neurons import is_gated, widen
from interp.removal.rebuild.readers import Calibration, correct_readers
from interp.removal.rebuild.sinks import Sink, quieten_last_attention, reserve_sink, standing_in
from interp.removal.rebuild.survey import Survey, Tokens, survey
from interp.removal.rebuild.temperature import neurons_needed, rebuild_temperature
from interp.removal.recipes import Rebuild


@dataclass(frozen=True)
class Rebuilt:
    last: nn.Linear  # From the final norm's output into the unembedding.
    seen: Survey
    sink: Sink | None
    temperature_neurons: list[int]  # Of the last MLP.
    clamped: bool
    fisher: Float[Tensor, "d_model d_model"]  # The KL's mean Hessian in the final state.


def _fit_curves(teacher: EditableModel, student: EditableModel, seen: Survey, rows: Tokens, count: int) -> None:
    """Put each norm's own A·tanh(αx) in its place. The sinks are rebuilt apart, so they are left out of the fit."""
    with watching(teacher.norms, teacher.norms) as (inputs, outputs):
        teacher.final(rows)
    _, ordinary = seen.kinds(teacher, inputs)
    for branch, norm in enumerate(teacher.norms):
        x, y = (part[norm][ordinary][:: max(1, rows.numel() // count)] for part in (inputs, outputs))
        height, alpha = fit_tanh(x, y)
        curve = DyT(x.shape[1], alpha, bias=False).to(x).requires_grad_(False)
        curve.weight.fill_(height)
        student.replace_norm(branch, curve)
    student.centres = False


def _clamp(student: EditableModel, seen: Survey, calibration: Calibration, sink: Sink | None, limit: float) -> None:
    """Give each norm but the last fixed limits. The sink's flag, and the MLP that erases its content, need none."""
    for branch, usual in calibration.inputs.items():
        if sink is not None and branch in sink.erasing:
            continue
        scale, reach = seen.scales[branch], limit * usual.covariance.diagonal().clamp(min=0).sqrt()
        if sink is not None:
            reach = reach.masked_fill(sink.flag > 0, torch.inf)
        clamp = Clamp(len(reach)).to(reach)
        clamp.weight.fill_(1 / scale)
        clamp.low.copy_(scale * (usual.mean - reach).clamp(max=0))
        clamp.high.copy_(scale * (usual.mean + reach).clamp(min=0))
        student.replace_norm(branch, clamp)


def _lost(student: EditableModel, sink: Sink | None, calibration: Calibration, size: float) -> float:
    """The share of tokens whose residual has run away."""
    with standing_in(sink, student, calibration.sinks[0]):
        sizes = student.scale(student.final(calibration.batches[0]))
    return 1 - (sizes < size).float().mean().item()


@torch.no_grad()
def rebuild(
    teacher: EditableModel,
    student: EditableModel,
    head: Unembedding,
    batches: Sequence[Tokens],
    more: Sequence[Tokens] | None,
    first: Tokens,
    recipe: Rebuild,
    on_work: Callable[[], object],
) -> Rebuilt:
    """`student` is a copy of the folded `teacher`. `first` has rows of one token.

    Unless `more` is None, the writers are refitted on those batches and on `batches`. `on_work` is called once for
    each of `batches`, once for each refitted block, and twice more.
    """
    tanh, readers = recipe.tanh, recipe.readers
    seen = survey(teacher, batches[0], first[:: recipe.sink.surveyed_one_in], recipe.sink)
    if tanh:
        _fit_curves(teacher, student, seen, batches[0], readers.curve_tokens)
    else:
        for norm, scale in zip(student.norms, seen.scales, strict=True):
            student.freeze(norm, scale)
    calibration = correct_readers(teacher, student, head, seen, batches, recipe, on_work)
    own = teacher.architecture
    widen(student, max(round(recipe.added_share * own.d_mlp), neurons_needed(own.d_model, recipe.sink)))
    # A gated MLP's output grows with the square of its input, and only the norms held that in check.
    before = copy.deepcopy(student.module.state_dict()) if is_gated(student.branches[-1]) and not tanh else None
    sink = reserve_sink(teacher, student, seen, calibration, first, channel=tanh)
    if clamped := before is not None and _lost(student, sink, calibration, readers.lost) > 0:
        student.module.load_state_dict(before)
        sink = reserve_sink(teacher, student, seen, calibration, first, channel=True)
        _clamp(student, seen, calibration, sink, readers.clamp_reach)
    del before
    if (
        lost := _lost(student, sink, calibration, readers.lost)
    ) > readers.most_lost:  # Distillation could not bring them back.
        raise NormscopeError(
            f"This model's norms cannot be removed by this recipe. Without them, the residual of {lost:.0%} of tokens "
            f"grows to over {readers.lost:.0f} times its size. No model was written."
        )
    if more is not None:
        refit_writers(teacher, student, seen, sink, [*batches, *more], recipe.writers, on_work)
    if sink is not None:
        quieten_last_attention(student, sink, calibration)
    on_work()
    last, multipliers = rebuild_temperature(student, head, calibration, sink, recipe)
    on_work()
    return Rebuilt(last, seen, sink, multipliers, clamped, calibration.curvature.covariance)
