"""Rebuild what the final norm did: it set each prediction's temperature, which no linear map can.

Freed neurons of the last MLP multiply the stream by a linear estimate s of that temperature. For a small u,
act(s + u) − act(s) ≈ act′(s)·u, so one neuron serves one direction; a gated MLP multiplies as it is. Their slope is
centred on zero, so that earlier components keep their direct paths to the logits. Then one regression fits the MLP's
output matrix and the map into the unembedding together.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import watching
from interp.removal.divergence import States, divergence
from interp.removal.editable_model import EditableBranch, EditableModel
from interp.removal.fold import Head
from interp.removal.precision import fast_matmuls
from interp.removal.rebuild import neurons
from interp.removal.rebuild.readers import Calibration
from interp.removal.rebuild.ridge import Moments, eigen, ridge
from interp.removal.rebuild.sinks import Sink, standing_in

_SPREAD, _SMALL = 0.35, 0.1  # The standard deviations of s and of each u.
_SHARE = 0.25  # of the MLP's neurons, at most
_STEPS = (0.0, -0.5, 0.5)  # Three neurons carry s alone, at these offsets, so that its own curve can be cancelled.
_PENALTY, _SAMPLES = 3.0, 16
_RUNAWAY = 5.0  # A residual this many times the median would decide a least-squares fit alone.


@dataclass(frozen=True)
class _Batch:
    read: States  # The residual that the last MLP reads.
    rest: States  # The final residual, without that MLP's output.
    target: States  # The original's final state.


def _multipliers(
    mlp: EditableBranch, freed: Int[Tensor, " neuron"], read: States, factor: Float[Tensor, "token 1"], fisher: Tensor
) -> Float[Tensor, "neuron d_model"]:
    """Wire the neurons. Returns what they must write to add (factor − 1) times the centred `read`."""
    inputs = Moments().add(read, factor - 1)
    probe, offset = inputs.solve(0.3)
    estimate = read @ probe + offset
    probe, offset, s = (_SPREAD / (estimate.std() + 1e-12) * x for x in (probe, offset, estimate))

    def slope(shift: Tensor) -> Tensor:
        act = mlp.activation
        return (
            act(s + shift)
            if neurons.is_gated(mlp)
            else (act(s + shift + _SMALL) - act(s + shift - _SMALL)) / 2 / _SMALL
        )

    shifts = torch.linspace(-1.5, 0.5, 81).to(s)
    shift = shifts[slope(shifts).mean(0).abs().argmin()]

    # The directions in which a wrong temperature costs most.
    variances, axes = eigen(inputs.covariance)
    sizes = (variances + 0.05 * variances.median() + 1e-12).sqrt()
    turn = eigen((axes * sizes).T @ fisher @ (axes * sizes))[1][:, : len(freed) - len(_STEPS)]
    into, back = _SMALL * (axes / sizes) @ turn, ((axes * sizes) @ turn).T / _SMALL
    alone, carriers = freed[: len(_STEPS)], freed[len(_STEPS) :]
    neurons.wire(mlp, alone, (probe, offset + shift + s.new_tensor(_STEPS)))
    neurons.wire(mlp, carriers, (probe, offset + shift), (into, -inputs.mean @ into))
    back *= (estimate * slope(shift)).sum() / (slope(shift).square().sum() + 1e-12)
    cancel = torch.zeros_like(back[:1]).repeat(len(_STEPS), 1)
    cancel[0] = 0 if neurons.is_gated(mlp) else -back.sum(0)
    return torch.cat([cancel, back])


def _fit(
    mlp: EditableBranch, final_norm: nn.Module, batches: Sequence[_Batch], new: Tensor, fixed: Tensor
) -> Float[Tensor, "d_model d_model"]:
    """Regress the target on the final state and the neurons. `fixed` projects onto directions that must stay clear."""
    width, writer = len(fixed), matrix(mlp.writer)

    def features(batch: _Batch) -> tuple[Tensor, Tensor]:
        hidden = mlp.hidden(batch.read)
        state = final_norm(batch.rest + mlp.writer(hidden))
        return torch.cat([state / 2, hidden], 1), batch.target - state

    penalty = torch.full((width + len(writer),), _PENALTY)
    penalty[width + new.cpu()] *= 0.03
    penalty[width + new[: len(_STEPS)].cpu()] *= 0.003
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
    student: EditableModel, head: Head, calibration: Calibration, sink: Sink | None
) -> tuple[nn.Linear, list[int]]:
    """The map into the unembedding, and the neurons that were reused: none, if that is better on a batch kept back."""
    mlp, batches = student.branches[-1], []
    parts = calibration.batches, calibration.sinks, calibration.ordinary, calibration.finals
    for tokens, sinks, ordinary, target in zip(*parts, strict=True):
        watched = watching([mlp.norm], [mlp.writer])
        with standing_in(sink, student, sinks), fast_matmuls(tokens.device), watched as (residuals, outputs):
            final = student.residual(-1, tokens)
        read, rest = residuals[mlp.norm][ordinary], (final - outputs[mlp.writer])[ordinary]
        sound = (sizes := rest.norm(dim=-1)) <= _RUNAWAY * sizes.median()
        batches.append(_Batch(read[sound], rest[sound], target[sound]))
    *fitting, check = batches
    fisher = calibration.curvature.covariance
    width = len(fisher)
    fixed = torch.full_like(fisher, student.centres / width) + (0 if sink is None else sink.flag.outer(sink.flag))

    def state(of: EditableBranch, batch: _Batch) -> States:
        return student.final_norm(batch.rest + of.writer(of.hidden(batch.read)))

    trials = [(copy.deepcopy(mlp), torch.arange(0, device=fisher.device))]
    count = min(width + len(_STEPS), int(_SHARE * len(matrix(mlp.writer))))
    if count > len(_STEPS):
        ours = torch.cat([state(mlp, batch) for batch in fitting])
        ours, theirs = (x - x.mean(0) for x in (ours, torch.cat([batch.target for batch in fitting])))
        weighted = ours @ fisher
        factor = ((weighted * theirs).sum(1) / (weighted * ours).sum(1).clamp(min=1e-12)).clamp(0, 4)[:, None]
        trial, residual = copy.deepcopy(mlp), torch.cat([batch.read for batch in fitting])
        # The plain length counts too, which spares the entropy neurons: they write much that the logits cannot see.
        metric = fisher / fisher.trace() + 0.1 * torch.eye(width).to(fisher) / width
        freed = neurons.free(trial, neurons.activity(trial, (batch.read for batch in fitting)), count, metric)
        read = trial.norm(residual)
        back = _multipliers(trial, freed, read, factor / factor.mean(), fisher) * (residual.norm() / read.norm())
        matrix(trial.writer)[freed] = back - back @ fixed
        trials.append((trial, freed))

    maps = [_fit(trial, student.final_norm, fitting, freed, fixed) for trial, freed in trials]
    errors = [
        divergence(check.target, state(trial, check) @ last, head, _SAMPLES).nan_to_num(torch.inf)
        for (trial, _), last in zip(trials, maps, strict=True)
    ]
    best = int(torch.stack(errors).argmin())
    mlp.module.load_state_dict(trials[best][0].module.state_dict())
    last = nn.Linear(width, width, bias=False, device="meta")
    last.weight = nn.Parameter(maps[best].T.contiguous())
    return last, sorted(trials[best][1].tolist())
