"""Wire the sink into the trained twin's weights, so that it needs no hook.

1. A learned position embedding sets the flag exactly. With rotary positions, two neurons set it from a classifier.
2. The freed neurons fire on the flag alone, and erase the token's content.
3. Each later attention reads the flag as the sink's query, key and value, and each later MLP as "off".
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import watching
from interp.removal.editable_model import EditableBranch, EditableModel
from interp.removal.rebuild import neurons
from interp.removal.rebuild.ridge import Moments, eigen, ridge
from interp.removal.rebuild.sinks import Sink
from interp.removal.rebuild.survey import Tokens

#: Rows, and which of their tokens are sinks in the original.
Marked = tuple[Tokens, Bool[Tensor, "row position"]]

_ON, _OFF = 8.0, -16.0  # Pre-activations at which GELU, SiLU and ReLU are all linear, or all silent.
#: From the classifier's log-odds to a pre-activation. It is large, so that few tokens are half flagged: such a token
#: draws attention and keeps its content, which can ruin its row.
_SHARPNESS = 100.0
_FEW = 128  # first tokens are enough once their content is gone.


def _classifier(x: Float[Tensor, "token d_model"], labels: Bool[Tensor, " token"]) -> neurons.WeightAndBias:
    """Logistic regression by Newton's method."""
    inputs, targets = nn.functional.pad(x.cpu().double(), (0, 1), value=1), labels.cpu().double()
    weight, penalty = inputs.new_zeros(inputs.shape[1]), torch.eye(inputs.shape[1]).double()
    penalty[-1, -1] = 1e-6
    for _ in range(12):
        p = (inputs @ weight).sigmoid()
        hessian = inputs.T @ (inputs * (p * (1 - p))[:, None]) + penalty
        weight -= torch.linalg.solve(hessian, inputs.T @ (p - targets) + penalty @ weight)
    return weight[:-1, None].to(x), weight[-1:].to(x)


def _detect(student: EditableModel, sink: Sink, branch: int, examples: Sequence[Marked]) -> None:
    """act(s + 4) − act(s − 4) is 0 far below s = 0, and 8 far above it."""
    mlp, pair = student.branches[branch], sink.freed[branch]
    x = torch.cat([student.residual(branch, tokens).flatten(0, 1) for tokens, _ in examples])
    weight, bias = _classifier(mlp.norm(x), torch.cat([sinks.flatten() for _, sinks in examples]))
    neurons.wire(mlp, pair, (_SHARPNESS * weight, _SHARPNESS * bias + bias.new_tensor([4, -4])))
    matrix(mlp.writer)[pair] = sink.mark / 8 * sink.mark.new_tensor([[1], [-1]])


def _steer(
    linear: Any, flag: Float[Tensor, " d_model"], x: Float[Tensor, "*sinks d_model"], to: Callable[[Tensor], Tensor]
) -> None:
    """Change what `linear` makes of the flag, so that its mean output on `x` becomes `to` of what it is."""
    mean = x.flatten(0, -2).mean(0)
    output = mean @ matrix(linear) + (0 if linear.bias is None else linear.bias)
    matrix(linear).add_((flag / (mean @ flag)).outer(to(output) - output))


def _switch_off(mlp: EditableBranch, flag: Float[Tensor, " d_model"], x: Float[Tensor, "*sinks d_model"]) -> None:
    x, gate = x.flatten(0, -2), mlp.readers[0]
    mean = x.mean(0)
    spread = ((x - (x @ flag / (mean @ flag)).outer(mean)) @ matrix(gate)).abs().amax(0)
    _steer(gate, flag, x, lambda output: output.minimum(_OFF - 2 * spread))


def _flagged(x: Float[Tensor, "*tokens d_model"], sink: Sink) -> Bool[Tensor, "*tokens"]:
    """A classifier can miss a rare first token, and such a token must not spoil the fit for the rest."""
    level = x @ sink.flag
    return (level - level.median()).abs() <= 0.05 * level.median()


def _read_flag(student: EditableModel, sink: Sink, branches: range, first: Tokens) -> None:
    """One pass, in which each sublayer is set just before it runs, since each changes what the next one reads."""

    def setter(branch: int) -> Callable[..., None]:
        def set_readers(norm: nn.Module, inputs: Any, x: Tensor) -> None:
            layer, x = student.branches[branch], x[_flagged(inputs[0], sink)]
            if layer.activation:
                return _switch_off(layer, sink.flag, x)
            for reader, output in zip(layer.readers, sink.outputs[str(branch)], strict=True):
                _steer(reader, sink.flag, x, lambda _, output=output: output)  # type: ignore[misc]
            return None

        return set_readers

    hooks = [student.norms[branch].register_forward_hook(setter(branch)) for branch in branches]
    student.residual(branches.stop, first)
    for hook in hooks:
        hook.remove()


def _erase(student: EditableModel, branch: int, sink: Sink, usual: Moments, first: Tokens) -> None:
    """The other neurons are off for a sink, so what is left of its content is linear in this MLP's input."""
    mlp, flag, freed = student.branches[branch], sink.flag, sink.freed[branch]
    with watching([mlp.norm]) as (residuals, _):
        after = student.residual(branch + 1, first)[:, 0]
    before = residuals[mlp.norm][:, 0]
    flagged = _flagged(before, sink)
    before, after, read = before[flagged], after[flagged], mlp.norm(before[flagged])
    variances, directions = (part[..., : len(freed) - 1] for part in eigen(Moments().add(read).covariance))
    directions = directions - flag.outer(flag @ directions)
    directions /= (variances + variances.median() + 1e-3 * variances[0] + 1e-12).sqrt()
    offsets = -read.mean(0) @ directions

    # Shut for other tokens by six standard deviations of what they would pass on.
    spread = ((usual.covariance @ directions) * directions).sum(0).sqrt()
    reach = (usual.mean @ directions + offsets).abs() + 6 * spread
    shut = _OFF - nn.functional.pad(0 * reach if neurons.is_gated(mlp) else reach, (0, 1))
    gates = flag.outer((_ON - shut) / (read @ flag).median())
    neurons.wire(mlp, freed[:-1], (gates[:, :-1], shut[:-1]), (directions, offsets))
    neurons.wire(mlp, freed[-1:], (gates[:, -1:], shut[-1:]))  # A constant for sinks alone.
    hidden = mlp.hidden(before)[:, freed]
    mean, content = hidden.mean(0), after - after.mean(0)
    weight, _ = ridge([(hidden[:, :-1] - mean[:-1], -content)], 1e-4)
    weight = torch.cat([weight, -(mean[:-1] @ weight)[None] / mean[-1]])
    matrix(mlp.writer)[freed] = weight - (weight @ flag).outer(flag)


def _predict(student: EditableModel, last: nn.Linear, sink: Sink, first: Tokens, example: Marked) -> None:
    """A sink has no content left, so it predicts what the original's first tokens predict on average.

    The last MLP's idlest neuron writes that. It also cancels whatever the last attention wrote, which in GPT-2 is the
    opposite of the huge vector. The map into the unembedding then has little left to correct.
    """
    branch = len(student.branches) - 1
    mlp, writer = student.branches[branch], matrix(student.branches[branch].writer)
    hidden = mlp.hidden(student.residual(branch, example[0])[~example[1]])
    sink.freed[branch] = neuron = (hidden.std(0) * writer.norm(dim=1)).argmin()[None]
    mlp.writer.bias += hidden.mean(0)[neuron] @ writer[neuron]
    writer[neuron] = 0
    with watching([mlp.norm]) as (inputs, _):
        final = student.residual(-1, first)
    flagged = _flagged(final, sink)
    read, final = inputs[mlp.norm][flagged], final[flagged].mean(0)
    gate = sink.flag[:, None] * (_ON - _OFF) / (mlp.norm(read) @ sink.flag).mean()
    neurons.wire(mlp, neuron, (gate, gate.new_tensor([_OFF])))
    change = sink.final * sink.final_scale - final
    writer[neuron] = (change - (change @ sink.flag) * sink.flag) / mlp.hidden(read)[:, neuron].mean()
    _steer(last, sink.flag, student.final(first)[flagged], lambda _: sink.final)


@torch.no_grad()
def wire_sink(student: EditableModel, last: nn.Linear, sink: Sink, first: Tokens, examples: Sequence[Marked]) -> None:
    """`first` has rows of one token. `last` is the map into the unembedding."""
    usual = {branch: Moments() for branch in sink.erasing}
    for tokens, sinks in examples:
        with sink.standing_in(student, sinks), watching((), student.norms) as (_, read):
            student.residual(sink.erasing[-1] + 1, tokens)
        for branch, moments in usual.items():
            moments.add(read[student.norms[branch]][~sinks])
    for branch, freed in sink.freed.items():
        matrix(student.branches[branch].writer)[freed] = 0

    if sink.detecting is None:
        student.embeddings[1].weight[0] += sink.mark
    else:
        _detect(student, sink, sink.detecting, examples)
    done, few = sink.start, first[:: max(1, len(first) // _FEW)]
    for branch in sink.erasing:
        _read_flag(student, sink, range(done, branch + 1), first)
        _erase(student, branch, sink, usual[branch], first)
        done = branch + 1
    _read_flag(student, sink, range(done, len(student.branches)), few)
    _predict(student, last, sink, few, examples[0])
