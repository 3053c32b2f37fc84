"""Rebuild the first token's attention sink without a norm.

In the original, an early MLP gives the first token a huge vector, and every later norm then divides its own content
away. So other tokens see nearly the same key and value there, whatever the token is. The twin gets that directly: one
little-used direction of the stream is cleared for a flag that only a sink has, and some neurons are freed to erase a
sink's content. That circuit is too delicate to train through. So hooks stand in for it, and `gate` wires it last.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import watching
from interp.removal.editable_model import EditableModel
from interp.removal.precision import fast_matmuls
from interp.removal.rebuild import neurons
from interp.removal.rebuild.readers import Calibration
from interp.removal.rebuild.ridge import eigen
from interp.removal.rebuild.survey import MASSIVE, Survey, Tokens

_MOST_NEURONS = 0.4  # of one MLP


class Sink(nn.Module):
    """What is set aside for the sink. Its parameters are the query, key and value of each attention from `start`."""

    def __init__(
        self, seen: Survey, flag: Float[Tensor, " d_model"], detecting: int | None, erasing: list[int]
    ) -> None:
        super().__init__()
        self.flag, self.final = nn.Buffer(flag.contiguous()), nn.Buffer(seen.first_final)
        self.mark = nn.Buffer(
            flag * seen.scales[len(seen.scales) // 2] * len(flag) ** 0.5
        )  # A typical residual's length.
        self.detecting, self.erasing, self.final_scale = detecting, erasing, seen.scales[-1]
        self.start = 0 if detecting is None else detecting + 1  # The first branch that sees the flag.
        self.freed: dict[int, Int[Tensor, " neuron"]] = {}
        self.silenced: dict[int, list[int]] = {}  # By layer, the neurons that wrote the huge vector.
        self.unflagged: dict[nn.Module, Tensor] = {}  # Until the content is erased, a reader's mean on first tokens.
        attention = [branch for branch in range(self.start, len(seen.first_outputs)) if branch not in seen.massive]
        self.outputs: Any = nn.ModuleDict(
            {str(branch): nn.ParameterList(x.clone() for x in seen.first_outputs[branch]) for branch in attention}
        )

    @contextmanager
    def standing_in(self, student: EditableModel, sinks: Bool[Tensor, "row position"]) -> Iterator[None]:
        """Make the student treat these tokens as the wired circuit will."""
        mask = sinks[..., None]

        def reading(wanted: Tensor) -> Callable[..., Tensor]:
            def hook(reader: nn.Module, _: Any, output: Tensor) -> Tensor:
                content = output - self.unflagged[reader] if reader in self.unflagged else 0
                return torch.where(mask, (wanted + content).to(output), output)

            return hook

        with ExitStack() as hooks:
            for branch, layer in list(enumerate(student.branches))[self.start :]:
                if layer.activation:
                    hooks.enter_context(layer.writer.register_forward_hook(lambda _, __, x: x.masked_fill(mask, 0)))
                else:
                    for reader, wanted in zip(layer.readers, self.outputs[str(branch)], strict=True):
                        hooks.enter_context(reader.register_forward_hook(reading(wanted)))
            yield


def _least_used(student: EditableModel, calibration: Calibration, channel: bool) -> Float[Tensor, " d_model"]:
    """The direction, or the single channel, that is least written and least read."""
    parts = [seen.covariance + seen.mean.outer(seen.mean) for seen in calibration.inputs.values()]
    parts += [(read := torch.cat([*map(matrix, layer.readers)], 1)) @ read.T for layer in student.branches]
    use: Any = sum(part / part.trace() for part in parts)
    if channel:
        return torch.eye(len(use)).to(use)[use.diagonal().argmin()]
    return eigen(use + student.centres * use.trace() / len(use))[1][:, -1]  # LayerNorm would erase all-ones.


def _without(flag: Float[Tensor, " d_model"], weights: Iterable[Float[Tensor, "rows d_model"]]) -> None:
    for weight in weights:
        weight.addr_(weight @ flag, flag, alpha=-1)


def keep_clear(student: EditableModel, flag: Float[Tensor, " d_model"]) -> None:
    """Nothing that is trained may write the flag."""
    writers = [layer.writer for layer in student.branches]
    _without(
        flag, [*(x.weight for x in student.embeddings[1:]), *map(matrix, writers), *(x.bias[None] for x in writers)]
    )


def _plan(student: EditableModel, seen: Survey) -> tuple[int | None, dict[int, int]]:
    """The MLP that sets the flag, and how many neurons each later one gives to erasing: none if there is no sink."""
    mlps = [branch for branch, layer in enumerate(student.branches) if layer.activation][:-1]
    width, most = matrix(student.branches[-1].writer).T.shape
    most = max(2, int(_MOST_NEURONS * most))
    if not seen.has_sinks:
        return None, {}
    if not student.architecture.rotary:
        # The position embedding sets the flag. The loudest third goes at once, before a second attention can read it.
        counts = (width // 3, width - width // 3 + 2) if len(mlps) > 1 else (width,)
        return None, {branch: min(count, most) for branch, count in zip(mlps, counts, strict=False)}
    # The first MLP that helps to make the sink is the first that is sure to tell a rotary model's sinks from the rest.
    jump = next((n for n, branch in enumerate(mlps) if max(seen.ratios[: branch + 2]) > MASSIVE / 2), len(mlps))
    erasing = jump + 1
    return (mlps[erasing - 1], {mlps[erasing]: min(width, most)}) if erasing < len(mlps) else (None, {})


@torch.no_grad()
def reserve_sink(
    student: EditableModel, seen: Survey, calibration: Calibration, first: Tokens, *, channel: bool
) -> Sink | None:
    """`first` has rows of one token.

    `channel` gives the flag a channel to itself. Where channels are bent one by one, every token would leak into any
    other direction.
    """
    detecting, erasing = _plan(student, seen)
    if not erasing:
        return None
    sink = Sink(seen, _least_used(student, calibration, channel), detecting, list(erasing))
    keep_clear(student, sink.flag)
    _without(
        sink.flag, [student.embeddings[0].weight, *(matrix(x).T for layer in student.branches for x in layer.readers)]
    )
    for branch, (massive, usual) in seen.massive.items():
        if branch >= (detecting or 0):  # With no norm after them, one stray firing of these would run away.
            writer = student.branches[branch].writer
            writer.bias += usual @ matrix(writer)[massive]
            matrix(writer)[massive] = 0
            neurons.silence(student.branches[branch], massive)
            sink.silenced |= {branch // 2: massive.tolist()} if len(massive) else {}

    early = [x for layer in student.branches[sink.start : sink.erasing[0]] for x in layer.readers]
    with watching((), early) as (_, outputs):
        student.residual(sink.erasing[0], first)
    sink.unflagged = {reader: output.mean((0, 1)) for reader, output in outputs.items()}

    for branch, count in (({} if detecting is None else {detecting: 2}) | erasing).items():
        residuals = []
        for tokens, sinks in zip(calibration.batches, calibration.sinks, strict=True):
            with fast_matmuls(tokens.device), sink.standing_in(student, sinks):
                residuals.append(student.residual(branch, tokens)[~sinks])
        mlp = student.branches[branch]
        sink.freed[branch] = neurons.free(mlp, neurons.activity(mlp, residuals), count)
        neurons.silence(mlp, sink.freed[branch])
    for number, tensor in enumerate([*sink.freed.values(), *sink.unflagged.values()]):
        sink.register_buffer(f"decided_{number}", tensor)  # So that a resumed run restores them.
    return sink


@contextmanager
def standing_in(sink: Sink | None, student: EditableModel, sinks: Bool[Tensor, "row position"]) -> Iterator[None]:
    with ExitStack() as stack:
        if sink is not None:
            stack.enter_context(sink.standing_in(student, sinks))
        yield
