"""Wire the sink into the trained twin's weights, so that it needs no hook.

1. A learned position embedding sets the flag exactly. With rotary positions, two neurons set it from a classifier.
2. The added neurons fire on the flag alone, and erase all but a little of the token's content.
3. Each later attention reads the flag as the sink's query, key and value, and each later MLP as "off".
4. With learned positions, added neurons of the last MLP turn what is left of the token into its prediction.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import watching
from interp.removal.editable_model import EditableBranch, EditableModel
from interp.removal.rebuild import neurons
from interp.removal.rebuild.closed_form import Rebuilt
from interp.removal.rebuild.first_token import Directions, loudest_directions, predictive_directions
from interp.removal.rebuild.ridge import Moments, ridge
from interp.removal.rebuild.sink_classifier import SinkExamples, sink_classifier
from interp.removal.rebuild.sinks import Sink
from interp.removal.rebuild.survey import Tokens


def _detect(student: EditableModel, sink: Sink, branch: int, examples: SinkExamples) -> None:
    """act(s + 4) − act(s − 4) is 0 far below s = 0, and 8 far above it."""
    mlp, pair = student.branches[branch], sink.neurons[branch]
    weight, bias = sink_classifier(lambda tokens: mlp.norm(student.residual(branch, tokens)), examples)
    neurons.wire(
        mlp, pair, (sink.settings.sharpness * weight, sink.settings.sharpness * bias + bias.new_tensor([4, -4]))
    )
    matrix(mlp.writer)[pair] = sink.mark / 8 * sink.mark.new_tensor([[1], [-1]])


def _steer(
    linear: Any, flag: Float[Tensor, " d_model"], x: Float[Tensor, "*sinks d_model"], to: Callable[[Tensor], Tensor]
) -> None:
    """Change what `linear` makes of the flag, so that its mean output on `x` becomes `to` of what it is."""
    mean = x.flatten(0, -2).mean(0)
    output = mean @ matrix(linear) + (0 if linear.bias is None else linear.bias)
    matrix(linear).add_((flag / (mean @ flag)).outer(to(output) - output))


def _switch_off(mlp: EditableBranch, sink: Sink, x: Float[Tensor, "*sinks d_model"]) -> None:
    x, gate, flag = x.flatten(0, -2), mlp.readers[0], sink.flag
    mean = x.mean(0)
    spread = ((x - (x @ flag / (mean @ flag)).outer(mean)) @ matrix(gate)).abs().amax(0)
    _steer(gate, flag, x, lambda output: output.minimum(sink.settings.off - 2 * spread))


def _flagged(x: Float[Tensor, "*tokens d_model"], sink: Sink) -> Bool[Tensor, "*tokens"]:
    """A first token that the classifier misses must not spoil the fit for the rest."""
    level = x @ sink.flag
    return (level - level.median()).abs() <= 0.05 * level.median()


def _read_flag(student: EditableModel, sink: Sink, branches: range, first: Tokens) -> None:
    """One pass, in which each sublayer is set just before it runs, since each changes what the next one reads."""

    def setter(branch: int) -> Callable[..., None]:
        def set_readers(norm: nn.Module, inputs: Any, x: Tensor) -> None:
            layer, x = student.branches[branch], x[_flagged(inputs[0], sink)]
            if layer.activation:
                return _switch_off(layer, sink, x)
            constant = str(branch) in sink.outputs
            values = (sink.outputs if constant else sink.offsets)[str(branch)]
            for reader, value in zip(layer.readers, values, strict=True):
                _steer(reader, sink.flag, x, lambda own, value=value: value if constant else own + value)  # type: ignore[misc]
            return None

        return set_readers

    hooks = [student.norms[branch].register_forward_hook(setter(branch)) for branch in branches]
    student.residual(branches.stop, first)
    for hook in hooks:
        hook.remove()


def _pass_on(
    mlp: EditableBranch,
    chosen: Tensor,
    sink: Sink,
    read: Tensor,
    directions: Directions,
    usual: Moments,
    margin: float,
) -> None:
    """Make neurons pass on a sink's projections on `directions`. The last neuron is a constant for sinks alone.

    For other tokens, each is shut by `margin` standard deviations of what it would pass on.
    """
    offsets = -read.mean(0) @ directions
    spread = ((usual.covariance @ directions) * directions).sum(0).clamp(min=0).sqrt()  # Some have no spread.
    reach = (usual.mean @ directions + offsets).abs() + margin * spread
    shut = sink.settings.off - nn.functional.pad(0 * reach if neurons.is_gated(mlp) else reach, (0, 1))
    shut = shut.bfloat16().to(shut)  # These are large, and must not move if the twin is loaded in bfloat16.
    gates = sink.flag.outer((sink.settings.on - shut) / (read @ sink.flag).median())
    neurons.wire(mlp, chosen[:-1], (gates[:, :-1], shut[:-1]), (directions, offsets))
    neurons.wire(mlp, chosen[-1:], (gates[:, -1:], shut[-1:]))


def _write(mlp: EditableBranch, chosen: Tensor, sink: Sink, before: Tensor, wanted: Tensor) -> Tensor:
    """Fit what the neurons of `_pass_on` write to `wanted`, on the sinks' residuals `before`. Returns their output."""
    hidden = mlp.hidden(before)[:, chosen]
    weight, bias = ridge([(hidden[:, :-1], wanted)], sink.settings.penalties[0])
    weight = torch.cat([weight, bias[None] / hidden[:, -1].mean()])
    matrix(mlp.writer)[chosen] = weight - (weight @ sink.flag).outer(sink.flag)
    return hidden @ matrix(mlp.writer)[chosen]


def _erase(student: EditableModel, branch: int, sink: Sink, usual: Moments, first: Tokens) -> None:
    """The other neurons are off for a sink, so what is left of its content is linear in this MLP's input."""
    mlp, flag, chosen = student.branches[branch], sink.flag, sink.neurons[branch]
    with watching([mlp.norm]) as (residuals, _):
        after = student.residual(branch + 1, first)[:, 0]
    flagged = _flagged(residuals[mlp.norm][:, 0], sink)
    before, after = residuals[mlp.norm][:, 0][flagged], after[flagged]
    read = mlp.norm(before)
    directions: Directions
    if sink.rewrite is not None and branch == sink.erasing[0]:
        directions, wanted = sink.rewrite.directions, sink.rewrite(read) - mlp.writer.bias
    else:
        directions = loudest_directions(read, flag, len(chosen) - 1)
        wanted = (1 - sink.settings.kept * sink.predicts) * (after.mean(0) - after)
    _pass_on(mlp, chosen, sink, read, directions, usual, sink.settings.margins[0])
    _write(mlp, chosen, sink, before, wanted)


def _predict(
    student: EditableModel, rebuilt: Rebuilt, sink: Sink, usual: Moments, first: Tokens, theirs: Tensor
) -> None:
    """Make the last MLP turn what is left of a sink's token into `theirs`, the original's final state for it."""
    branch, flag = len(student.branches) - 1, sink.flag
    mlp, chosen = student.branches[branch], sink.neurons[branch]
    with watching([mlp.norm]) as (inputs, _):
        final = student.residual(-1, first)[:, 0]
    flagged = _flagged(final, sink)
    before, final, theirs = inputs[mlp.norm][:, 0][flagged], final[flagged], theirs[flagged]
    read = mlp.norm(before)
    content = read - read.mean(0)
    content -= (content @ flag).outer(flag)
    directions = predictive_directions(content, theirs, rebuilt.fisher, len(chosen) - 1, sink.settings.penalties[2])
    directions /= (content @ directions).abs().amax(0) / (sink.settings.on / 2) + 1e-12
    _pass_on(mlp, chosen, sink, read, directions, usual, sink.settings.margins[1])
    # The map into the unembedding is undone for what differs between sinks, and then steered for their mean.
    mean = theirs.mean(0)
    wanted = mean + torch.linalg.solve(rebuilt.last.weight, (theirs - mean).T).T
    final += _write(mlp, chosen, sink, before, wanted * sink.final_scale - final)
    _steer(rebuilt.last, flag, student.final_norm(final), lambda _: mean)


@torch.no_grad()
def wire_sink(
    student: EditableModel,
    rebuilt: Rebuilt,
    first: Tokens,
    theirs: Float[Tensor, "row d_model"],
    examples: SinkExamples,
) -> None:
    """`first` has rows of one token, and `theirs` has the original's final state for each."""
    sink, last = rebuilt.sink, len(student.branches) - 1
    assert sink is not None
    usual = {branch: Moments() for branch in (*sink.erasing, last)}
    for tokens, sinks in examples.marked[: sink.settings.for_spread]:
        with sink.standing_in(student, sinks), watching((), student.norms) as (_, read):
            student.residual(-1, tokens)
        for branch, moments in usual.items():
            moments.add(read[student.norms[branch]][~sinks])
    for branch, chosen in sink.neurons.items():
        matrix(student.branches[branch].writer)[chosen] = 0
    for reader in (reader for layer in student.branches for reader in layer.readers):
        # No token had the flag in training, so what a reader makes of it is Adam's noise.
        matrix(reader).addr_(sink.flag, sink.flag @ matrix(reader), alpha=-1)

    if sink.detecting is None:
        student.embeddings[1].weight[0] += sink.mark
    else:
        _detect(student, sink, sink.detecting, examples)
    done = sink.start
    for branch in sink.erasing:
        _read_flag(student, sink, range(done, branch + 1), first)
        _erase(student, branch, sink, usual[branch], first)
        done = branch + 1
    _read_flag(student, sink, range(done, len(student.branches)), first[: sink.settings.for_constants])
    if sink.predicts:
        _predict(student, rebuilt, sink, usual[last], first, theirs)
    else:
        final = student.residual(-1, first[: sink.settings.for_constants])
        _steer(rebuilt.last, sink.flag, student.final_norm(final[_flagged(final, sink)]), lambda _: theirs.mean(0))
