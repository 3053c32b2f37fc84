"""Rebuild the first token's attention sink without a norm.

In the original, an early MLP gives the first token a huge vector, and every later norm then divides its own content
away. So other tokens see nearly the same key and value there, whatever the token is. The twin gets that directly:

1. One little-used direction of the stream is cleared. It holds a flag, which only a sink has.
2. In one early MLP, some freed neurons fire on the flag alone, and erase the token's content.
3. Each later attention reads the flag as the original's mean query, key and value, and each later MLP as "off".

A learned position embedding sets the flag exactly. With rotary positions, two neurons set it from a linear classifier.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from interp.models.plain import PlainModel, PlainSublayer, matrix, watching
from interp.removal import neurons
from interp.removal.readers import Calibration
from interp.removal.ridge import Moments, eigen, ridge
from interp.removal.survey import MASSIVE, Survey, Tokens

_ON, _OFF = 8.0, -16.0  # Pre-activations at which GELU, SiLU and ReLU are all linear, or all silent.
_MOST_NEURONS = 0.4  # of one MLP
_SHARPNESS = 6.0  # From the classifier's log-odds to a pre-activation.
_FEW = 64  # first tokens are enough once their content is gone.


@dataclass(frozen=True)
class Gate:
    flag: Float[Tensor, " d_model"]  # Of length 1.
    neurons: dict[int, list[int]]  # By site, those that were given new work.


def _least_used(student: PlainModel, calibration: Calibration) -> Float[Tensor, " d_model"]:
    """The direction that is least written and least read."""
    parts = [seen.covariance + seen.mean.outer(seen.mean) for seen in calibration.inputs.values()]
    parts += [sum(matrix(reader) @ matrix(reader).T for reader in layer.readers) for layer in student.sublayers]
    use: Any = sum(part / part.trace() for part in parts)
    return eigen(use + student.centres * use.trace() / len(use))[1][:, -1]  # LayerNorm would erase all-ones.


def _clear(student: PlainModel, flag: Float[Tensor, " d_model"]) -> None:
    rows = [embedding.weight for embedding in student.embeddings]
    for layer in student.sublayers:
        rows += [matrix(layer.writer), layer.writer.bias[None], *(matrix(reader).T for reader in layer.readers)]
    for weight in rows:
        weight -= (weight @ flag).outer(flag)


def _classifier(x: Float[Tensor, "token d_model"], labels: Bool[Tensor, " token"]) -> neurons.Affine:
    """Logistic regression by Newton's method."""
    inputs, targets = nn.functional.pad(x.cpu().double(), (0, 1), value=1), labels.cpu().double()
    weight, penalty = inputs.new_zeros(inputs.shape[1]), torch.eye(inputs.shape[1]).double()
    penalty[-1, -1] = 1e-6
    for _ in range(12):
        p = (inputs @ weight).sigmoid()
        hessian = inputs.T @ (inputs * (p * (1 - p))[:, None]) + penalty
        weight -= torch.linalg.solve(hessian, inputs.T @ (p - targets) + penalty @ weight)
    return weight[:-1, None].to(x), weight[-1:].to(x)


def _ordinary_residuals(student: PlainModel, site: int, calibration: Calibration) -> list[Tensor]:
    pairs = zip(calibration.batches, calibration.ordinary, strict=True)
    return [student.residual(site, tokens)[ordinary] for tokens, ordinary in pairs]


def _detect(
    student: PlainModel,
    site: int,
    mark: Float[Tensor, " d_model"],
    calibration: Calibration,
    examples: list[tuple[Tokens, Bool[Tensor, "row position"]]],
) -> list[int]:
    """Make an MLP write `mark` on the sinks, in place of the huge vector that it may have written."""
    mlp, ordinary = student.sublayers[site], _ordinary_residuals(student, site, calibration)
    x = torch.cat([*(student.residual(site, tokens).flatten(0, 1) for tokens, _ in examples), *ordinary])
    labels = torch.cat([sinks.flatten() for _, sinks in examples])
    labels = nn.functional.pad(labels, (0, len(x) - len(labels)))
    usual, writer = neurons.activity(mlp, ordinary), matrix(mlp.writer)

    on_sinks, typical = mlp.hidden(x[labels]).abs().mean(0), x[~labels].norm(dim=-1).median()
    elsewhere = (usual.covariance.diagonal() + usual.mean.square()).sqrt()
    massive = (on_sinks * writer.norm(dim=1) > typical / 4) & (on_sinks > 5 * elsewhere)
    mlp.writer.bias += usual.mean[massive] @ writer[massive]
    writer[massive] = 0

    # act(s + 4) − act(s − 4) is 0 far below s = 0, and 8 far above it.
    pair, (weight, bias) = neurons.free(mlp, usual, 2), _classifier(mlp.norm(x), labels)
    neurons.wire(mlp, pair, (_SHARPNESS * weight, _SHARPNESS * bias + bias.new_tensor([4, -4])))
    writer[pair] = mark / 8 * mark.new_tensor([[1], [-1]])
    return sorted({*pair.tolist(), *massive.nonzero()[:, 0].tolist()})


def steer(
    linear: Any, flag: Float[Tensor, " d_model"], x: Float[Tensor, "*sinks d_model"], to: Callable[[Tensor], Tensor]
) -> None:
    """Change what `linear` makes of the flag, so that its mean output on `x` becomes `to` of what it is."""
    mean = x.flatten(0, -2).mean(0)
    output = mean @ matrix(linear) + (0 if linear.bias is None else linear.bias)
    matrix(linear).add_((flag / (mean @ flag)).outer(to(output) - output))


def switch_off(mlp: PlainSublayer, flag: Float[Tensor, " d_model"], x: Float[Tensor, "*sinks d_model"]) -> None:
    x, gate = x.flatten(0, -2), mlp.readers[0]
    mean = x.mean(0)
    spread = ((x - (x @ flag / (mean @ flag)).outer(mean)) @ matrix(gate)).abs().amax(0)
    steer(gate, flag, x, lambda output: output.minimum(_OFF - 2 * spread))


def _read_flag(student: PlainModel, seen: Survey, flag: Tensor, sites: range, erased: int, first: Tokens) -> None:
    """One pass, in which each sublayer is set just before it runs, since each changes what the next one reads."""

    def setter(site: int) -> Callable[..., None]:
        def set_readers(norm: nn.Module, inputs: Any, x: Tensor) -> None:
            layer = student.sublayers[site]
            if layer.activation and site >= erased:
                return switch_off(layer, flag, x)
            for reader, mean in zip(layer.readers, seen.first_outputs[site], strict=True):
                steer(reader, flag, x, lambda _, mean=mean: mean)  # type: ignore[misc]
            return None

        return set_readers

    hooks = [student.norms[site].register_forward_hook(setter(site)) for site in sites]
    student.residual(sites.stop, first)
    for hook in hooks:
        hook.remove()


def _erase(student: PlainModel, site: int, flag: Tensor, freed: Tensor, usual: Moments, first: Tokens) -> None:
    """The other neurons are off for a sink, so what is left of its content is linear in this MLP's input."""
    mlp = student.sublayers[site]
    with watching([mlp.norm]) as (residuals, _):
        after = student.residual(site + 1, first)[:, 0]
    before = residuals[mlp.norm][:, 0]
    level = mlp.norm(before) @ flag
    flagged = (level - level.median()).abs() <= 0.05 * level.median()
    before, after, read = before[flagged], after[flagged], mlp.norm(before[flagged])
    variances, directions = (part[..., : len(freed) - 1] for part in eigen(Moments().add(read).covariance))
    directions = directions - flag.outer(flag @ directions)
    directions /= (variances + variances.median() + 1e-3 * variances[0] + 1e-12).sqrt()
    offsets = -read.mean(0) @ directions

    # Shut for other tokens by six standard deviations of what they would pass on.
    spread = ((usual.covariance @ directions) * directions).sum(0).sqrt()
    shut = _OFF - (0 if neurons.is_gated(mlp) else (usual.mean @ directions + offsets).abs() + 6 * spread)
    shut = nn.functional.pad(torch.zeros_like(offsets) + shut, (0, 1), value=_OFF)
    gates = flag.outer((_ON - shut) / level.median())
    neurons.wire(mlp, freed[:-1], (gates[:, :-1], shut[:-1]), (directions, offsets))
    neurons.wire(mlp, freed[-1:], (gates[:, -1:], shut[-1:]))  # A constant for sinks alone.
    hidden = mlp.hidden(before)[:, freed]
    mean, content = hidden.mean(0), after - after.mean(0)
    weight, _ = ridge([(hidden[:, :-1] - mean[:-1], -content)], 1e-4)
    weight = torch.cat([weight, -(mean[:-1] @ weight)[None] / mean[-1]])
    matrix(mlp.writer)[freed] = weight - (weight @ flag).outer(flag)


def plan(student: PlainModel, seen: Survey, exact: bool) -> tuple[int | None, int] | None:
    """The MLPs that set the flag and erase the content. None if there is no sink, or it forms too late."""
    mlps = [site for site, layer in enumerate(student.sublayers) if layer.activation]
    jump = next((n for n, site in enumerate(mlps) if max(seen.ratios[: site + 2]) > MASSIVE), len(mlps))
    # Only the MLP that made the sink is sure to tell a rotary model's first token from the rest.
    erasing = jump if exact else max(1, jump + student.family.rotary)
    return (None if exact else mlps[erasing - 1], mlps[erasing]) if erasing < len(mlps) - 1 else None


@torch.no_grad()
def rebuild_sinks(
    teacher: PlainModel,
    student: PlainModel,
    seen: Survey,
    calibration: Calibration,
    first: Tokens,
    starts: Tokens,
    exact: bool,
) -> Gate | None:
    """`first` has rows of one token and `starts` rows of a few. `exact` puts the flag in the position embedding."""
    if not (sites := plan(student, seen, exact)):
        return None
    (detecting, erasing), flag = sites, _least_used(student, calibration)
    _clear(student, flag)
    mark = flag * seen.scales[len(seen.scales) // 2] * len(flag) ** 0.5  # As long as a typical residual.
    reused = {}
    if detecting is None:
        student.embeddings[1].weight[0] += mark
    else:
        examples = [(rows, seen.sinks(teacher.scale(teacher.residual(seen.peak, rows)))) for rows in (first, starts)]
        reused[detecting] = _detect(student, detecting, mark, calibration, examples)

    mlp = student.sublayers[erasing]
    count = min(len(flag), max(2, int(_MOST_NEURONS * len(matrix(mlp.writer)))))
    early = range(0 if detecting is None else detecting + 1, erasing + 1)
    _read_flag(student, seen, flag, early[:-1], erasing, first)
    freed = neurons.free(mlp, neurons.activity(mlp, _ordinary_residuals(student, erasing, calibration)), count)
    _read_flag(student, seen, flag, early[-1:], erasing, first)
    _erase(student, erasing, flag, freed, calibration.inputs[erasing], first)
    _read_flag(student, seen, flag, range(erasing + 1, len(student.sublayers)), erasing, first[:_FEW])
    return Gate(flag, reused | {erasing: sorted(freed.tolist())})
