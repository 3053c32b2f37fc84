"""Rebuild what the final norm did: it set each prediction's temperature, which no linear map can.

Added neurons of the last MLP multiply the stream by a linear estimate s of that temperature. For a small u,
act(s + u) − act(s) ≈ act′(s)·u, so one neuron serves one direction; a gated MLP multiplies as it is. Their slope is
centred on zero, so that earlier components keep their direct paths to the logits. Before that, one regression fits the
MLP's output matrix and the map into the unembedding to the original's final state, with the temperature taken out.
Fitted with it in, least squares would flatten the few very confident predictions.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import watching
from interp.removal.divergence import States, divergence
from interp.removal.editable_model import EditableBranch, EditableModel
from interp.removal.fold import Unembedding
from interp.removal.precision import fast_matmuls
from interp.removal.rebuild import neurons
from interp.removal.rebuild.readers import Calibration
from interp.removal.rebuild.ridge import Moments, eigen, ridge
from interp.removal.rebuild.sinks import Sink, standing_in
from interp.removal.recipes import Rebuild
from interp.removal.settings import SinkSettings, TemperatureSettings


@dataclass(frozen=True)
class _Batch:
    read: States  # The residual that the last MLP reads.
    rest: States  # The final residual, without that MLP's output.
    target: States  # The original's final state.


@dataclass(frozen=True)
class _Trial:
    mlp: EditableBranch
    last: Float[Tensor, "d_model d_model"]  # Into the unembedding.
    multipliers: Int[Tensor, " neuron"]
    predicting: Int[Tensor, " neuron"]  # Set aside for a sink's prediction.


def _predicting(width: int, sink: SinkSettings) -> int:
    """The neurons that make a sink's own prediction, with one for its mean."""
    return max(1, width // sink.predicting_one_in) + 1


def neurons_needed(width: int, sink: SinkSettings) -> int:
    """In the last MLP, for a stream of this width. No other MLP needs more."""
    return width + 1 + _predicting(width, sink)


def _multipliers(
    mlp: EditableBranch,
    chosen: Int[Tensor, " neuron"],
    read: States,
    factor: Float[Tensor, "token 1"],
    fisher: Tensor,
    settings: TemperatureSettings,
) -> Float[Tensor, "neuron d_model"]:
    """Wire the neurons. Returns what they must write to add (factor − 1) times the centred `read`."""
    inputs = Moments().add(read, factor - 1)
    probe, offset = inputs.solve(settings.probe_penalty)
    estimate = read @ probe + offset
    probe, offset, s = (settings.spread / (estimate.std() + 1e-12) * x for x in (probe, offset, estimate))

    def slope(shift: Tensor) -> Tensor:
        act = mlp.activation
        return (
            act(s + shift)
            if neurons.is_gated(mlp)
            else (act(s + shift + settings.small) - act(s + shift - settings.small)) / 2 / settings.small
        )

    shifts = torch.linspace(-1.5, 0.5, 81).to(s)
    shift = shifts[slope(shifts).mean(0).abs().argmin()]

    # The directions in which a wrong temperature costs most.
    variances, axes = eigen(inputs.covariance)
    sizes = (variances + 0.05 * variances.median() + 1e-12).sqrt()
    turn = eigen((axes * sizes).T @ fisher @ (axes * sizes))[1][:, : len(chosen) - 1]
    into, back = settings.small * (axes / sizes) @ turn, ((axes * sizes) @ turn).T / settings.small
    neurons.wire(mlp, chosen[:1], (probe, offset + shift))  # It carries s alone, to cancel act(s) in the others.
    neurons.wire(mlp, chosen[1:], (probe, offset + shift), (into, -inputs.mean @ into))
    back *= (estimate * slope(shift)).sum() / (slope(shift).square().sum() + 1e-12)
    return torch.cat([-back.sum(0, keepdim=True) * (not neurons.is_gated(mlp)), back])


def _fit(
    mlp: EditableBranch, final_norm: nn.Module, batches: Sequence[_Batch], fixed: Tensor, penalty: float
) -> Float[Tensor, "d_model d_model"]:
    """Regress the target on the final state and the neurons. `fixed` projects onto directions that must stay clear."""
    width, writer = len(fixed), matrix(mlp.writer)

    def features(batch: _Batch) -> tuple[Tensor, Tensor]:
        hidden = mlp.hidden(batch.read)
        state = final_norm(batch.rest + mlp.writer(hidden))
        return torch.cat([state / 2, hidden], 1), batch.target - state

    change, bias = ridge(map(features, batches), penalty)
    identity = torch.eye(width).to(fixed)
    last = identity + (identity - fixed) @ change[:width] @ (identity - fixed) / 2
    unit = 1e-3 * (identity - fixed)[0]
    gain = final_norm(unit).norm() / unit.norm()
    through = torch.linalg.solve(last.T.cpu().double(), (identity - fixed).T.cpu().double()).T.to(last) / gain
    writer += change[width:] @ through
    mlp.writer.bias += bias @ through
    return last


@torch.no_grad()
def rebuild_temperature(
    student: EditableModel, head: Unembedding, calibration: Calibration, sink: Sink | None, recipe: Rebuild
) -> tuple[nn.Linear, list[int]]:
    """The map into the unembedding, and the neurons that multiply: none, if that is better on a batch kept back."""
    mlp, batches = student.branches[-1], []
    parts = calibration.batches, calibration.sinks, calibration.ordinary, calibration.finals
    for tokens, sinks, ordinary, target in zip(*parts, strict=True):
        watched = watching([mlp.norm], [mlp.writer])
        with standing_in(sink, student, sinks), fast_matmuls(tokens.device), watched as (residuals, outputs):
            final = student.residual(-1, tokens)
        read, rest = residuals[mlp.norm][ordinary], (final - outputs[mlp.writer])[ordinary]
        sound = (sizes := rest.norm(dim=-1)) <= recipe.writers.runaway * sizes.median()
        batches.append(_Batch(read[sound], rest[sound], target[sound]))
    *fitting, check = batches
    fisher = calibration.curvature.covariance
    width = len(fisher)
    fixed = torch.full_like(fisher, student.centres / width) + (0 if sink is None else sink.flag.outer(sink.flag))

    def state(of: EditableBranch, batch: _Batch) -> States:
        return student.final_norm(batch.rest + of.writer(of.hidden(batch.read)))

    read = torch.cat([batch.read for batch in fitting])
    predicting = _predicting(width, recipe.sink) if sink is not None and sink.predicts else 0

    sizes = [student.scale(state(mlp, batch))[:, None] for batch in fitting]
    sizes = [size.clamp(min=torch.cat(sizes).median() / 4) for size in sizes]

    def attempt(multipliers: int) -> _Trial:
        trial = copy.deepcopy(mlp)
        chosen = neurons.last(trial, multipliers + predicting)
        if not multipliers:
            return _Trial(
                trial, _fit(trial, student.final_norm, fitting, fixed, recipe.temperature.penalty), chosen[:0], chosen
            )
        factor, normed = 1 / torch.cat(sizes), trial.norm(read)
        level = [replace(x, target=x.target * size) for x, size in zip(fitting, sizes, strict=True)]
        last = _fit(trial, student.final_norm, level, fixed, recipe.temperature.penalty)
        back = _multipliers(trial, chosen[:multipliers], normed, factor / factor.mean(), fisher, recipe.temperature)
        matrix(trial.writer)[chosen[:multipliers]] = (back - back @ fixed) * (read.norm() / normed.norm())
        return _Trial(trial, last * factor.mean(), chosen[:multipliers], chosen[multipliers:].clone())

    def error(trial: _Trial) -> float:
        ours = state(trial.mlp, check) @ trial.last
        return divergence(check.target, ours, head, recipe.samples).nan_to_num(torch.inf).item()

    best = min(attempt(0), attempt(width + 1), key=error)
    mlp.module.load_state_dict(best.mlp.module.state_dict())
    if sink is not None and sink.predicts:
        sink.neurons[len(student.branches) - 1] = best.predicting
    last = nn.Linear(width, width, bias=False, device="meta")
    last.weight = nn.Parameter(best.last.T.contiguous())
    return last, sorted(best.multipliers.tolist())


@torch.no_grad()
def sharpen(mlp: EditableBranch, multipliers: list[int], read: States, factor: float) -> None:
    """Strengthen the trained multipliers about their mean on the residuals `read`."""
    writer = matrix(mlp.writer)
    mlp.writer.bias -= (factor - 1) * mlp.hidden(read)[:, multipliers].mean(0) @ writer[multipliers]
    writer[multipliers] *= factor
