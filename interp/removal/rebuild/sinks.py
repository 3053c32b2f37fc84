"""Rebuild the first token's attention sink without a norm.

In the original, an early MLP gives the first token a huge vector, and every later norm then divides its own content
away. So other tokens see nearly the same key and value there, whatever the token is. The twin gets that directly: one
little-used direction of the stream is cleared for a flag that only a sink has, and some added neurons erase a sink's
content. That circuit is too delicate to train through. So during training hooks imitate it, and `wire_sink` writes its
weights afterwards.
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
from interp.removal.rebuild import neurons
from interp.removal.rebuild.first_token import Rewrite
from interp.removal.rebuild.readers import Calibration
from interp.removal.rebuild.ridge import eigen
from interp.removal.rebuild.survey import Survey, Tokens


class Sink(nn.Module):
    """The direction and the neurons that are reserved for the attention sink.

    Its parameters, by branch, are what each attention's readers give at a sink: `offsets` to their own output while the
    token's content is there, and constant `outputs` once it is erased.
    """

    def __init__(
        self, seen: Survey, flag: Float[Tensor, " d_model"], detecting: int | None, erasing: list[int]
    ) -> None:
        super().__init__()
        self.settings = seen.sink
        self.flag = nn.Buffer(flag.contiguous())
        typical_length = seen.scales[len(seen.scales) // 2] * len(flag) ** 0.5
        self.mark = nn.Buffer(flag * typical_length)
        self.detecting, self.erasing, self.final_scale = detecting, erasing, seen.scales[-1]
        self.start = 0 if detecting is None else detecting + 1  # The first branch that sees the flag.
        self.neurons: dict[int, Int[Tensor, " neuron"]] = {}
        self.silenced: dict[int, list[int]] = {}  # By layer, the neurons that wrote the huge vector.
        self.rewrite: Rewrite | None = None
        self.offsets: Any = nn.ModuleDict()
        self.outputs: Any = nn.ModuleDict()
        self._sizes = [[x.abs().median() for x in outputs] for outputs in seen.first_outputs]
        for branch, outputs in list(enumerate(seen.first_outputs))[self.start :]:
            if branch not in seen.massive and branch < erasing[-1]:
                self.offsets[str(branch)] = nn.ParameterList(torch.zeros_like(x) for x in outputs)
            elif branch not in seen.massive:
                self.outputs[str(branch)] = nn.ParameterList(x.clone() for x in outputs)

    @property
    def predicts(self) -> bool:
        """Whether what is left of a sink's token is turned into its prediction, and not all sinks predict alike.

        A classifier also flags later tokens. They attend to their context, which would be magnified with the token.
        """
        return self.detecting is None

    def sizes(self) -> dict[Tensor, Tensor]:
        """Each parameter's typical size, which its learning rate follows."""
        return {
            parameter: factor * size
            for group, factor in ((self.offsets, self.settings.offset_rate), (self.outputs, 1))
            for branch, parameters in group.items()
            for parameter, size in zip(parameters, self._sizes[int(branch)], strict=True)
        }

    @contextmanager
    def standing_in(self, student: EditableModel, sinks: Bool[Tensor, "row position"]) -> Iterator[None]:
        """Make the student treat these tokens as the wired circuit will."""
        mask = sinks[..., None]

        def constant(value: Tensor) -> Callable[..., Tensor]:
            return lambda _, __, output: torch.where(mask, value.to(output), output)

        def shifted(offset: Tensor) -> Callable[..., Tensor]:
            return lambda _, __, output: output + mask * offset.to(output)

        def rewritten(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return output.masked_scatter(mask, self.rewrite(inputs[0][sinks]).to(output)) if self.rewrite else output

        with ExitStack() as hooks:
            for branch, layer in list(enumerate(student.branches))[self.start :]:
                if layer.activation:
                    hooks.enter_context(layer.writer.register_forward_hook(constant(self.flag.new_zeros(()))))
                    continue
                hook, group = (shifted, self.offsets) if str(branch) in self.offsets else (constant, self.outputs)
                for reader, value in zip(layer.readers, group[str(branch)], strict=True):
                    hooks.enter_context(reader.register_forward_hook(hook(value)))
            hooks.enter_context(student.branches[1].module.register_forward_hook(rewritten))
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


def keep_clear(student: EditableModel, flag: Float[Tensor, " d_model"], *others: Tensor) -> None:
    """Nothing that is trained may write the flag. `others` are rows that are added to the stream too."""
    writers = [layer.writer for layer in student.branches]
    _without(flag, others)
    _without(
        flag, [*(x.weight for x in student.embeddings[1:]), *map(matrix, writers), *(x.bias[None] for x in writers)]
    )


def _plan(student: EditableModel, seen: Survey) -> tuple[int | None, dict[int, int]]:
    """The MLP that sets the flag, and how many neurons each later one gives to erasing: none if there is no sink."""
    mlps = [branch for branch, layer in enumerate(student.branches) if layer.activation][:-1]
    width = student.architecture.d_model
    if not seen.has_sinks:
        return None, {}
    if not student.architecture.rotary:
        # The position embedding sets the flag. One MLP rewrites the loudest directions, and the next erases the rest.
        loudest = width // seen.sink.rewritten_one_in
        counts = (loudest, width - loudest + 2) if len(mlps) > 1 else (width,)
        return None, dict(zip(mlps, counts, strict=False))
    # The first MLP that helps to make the sink is the first that is sure to tell a rotary model's sinks from the rest.
    jump = next(
        (n for n, branch in enumerate(mlps) if max(seen.ratios[: branch + 2]) > seen.sink.massive / 2), len(mlps)
    )
    erasing = jump + 1
    return (mlps[erasing - 1], {mlps[erasing]: width}) if erasing < len(mlps) else (None, {})


@torch.no_grad()
def reserve_sink(
    teacher: EditableModel,
    student: EditableModel,
    seen: Survey,
    calibration: Calibration,
    first: Tokens,
    *,
    channel: bool,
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

    every = torch.ones_like(first, dtype=torch.bool)
    for branch in map(int, sink.offsets):
        if branch > sink.erasing[0] and erasing[1] > 1:
            with sink.standing_in(student, every):
                sink.rewrite = Rewrite(
                    teacher, student, first, sink.flag, erasing[1] - 1, seen.scales[branch], seen.sink
                )
        readers = student.branches[branch].readers
        with sink.standing_in(student, every[: seen.sink.for_means]), watching((), readers) as (_, outputs):
            student.residual(branch + 1, first[: seen.sink.for_means])
        for offset, reader, wanted in zip(sink.offsets[str(branch)], readers, seen.first_outputs[branch], strict=True):
            offset.copy_(wanted - outputs[reader].mean((0, 1)))

    for branch, count in (({} if detecting is None else {detecting: 2}) | erasing).items():
        sink.neurons[branch] = neurons.last(student.branches[branch], count)
    return sink


@torch.no_grad()
def quieten_last_attention(student: EditableModel, sink: Sink, calibration: Calibration) -> None:
    """Make the last attention write no more than a usual residual's length at a sink.

    In GPT-2 it writes the opposite of the huge vector there, which the twin does not have. The sink's values change
    least in the heads through which other tokens read them most.
    """
    branch = len(student.branches) - 2
    layer, value = student.branches[branch], sink.outputs[str(branch)][-1]
    columns, tokens, sinks = student.value_columns, calibration.batches[1], calibration.sinks[1]
    z = []
    for shift in (0, 1):
        value[columns] += shift
        with sink.standing_in(student, sinks), watching([layer.writer]) as (read, _):
            student.residual(branch + 1, tokens)
        z.append(read[layer.writer][~sinks].cpu().double())
        value[columns] -= shift
    attention = (z[1] - z[0]).square().mean(0).sqrt()  # On the sink, for each entry of z.
    writer, identity = matrix(layer.writer).cpu().double(), torch.eye(int(columns.sum())).double()
    into_z = identity.view(-1, student.d_head, len(identity))  # Heads may share their values.
    into_z = into_z.repeat_interleave(len(writer) // len(identity), 0).flatten(0, 1)
    heads = torch.block_diag(*(rows @ rows.T for rows in (writer * attention[:, None]).split(student.d_head)))
    cost, effect = into_z.T @ heads @ into_z, into_z.T @ writer
    written = value[columns].cpu().double() @ effect + layer.writer.bias.cpu()
    change, overlap = torch.zeros(len(identity)).double(), effect @ effect.T
    for weight in torch.logspace(-7, 1, 33).tolist():
        if (written + change @ effect).norm() <= sink.final_scale * len(written) ** 0.5:
            break
        system = cost + weight * overlap
        change = -torch.linalg.solve(system + 1e-9 * system.trace() / len(system) * identity, weight * effect @ written)
    value[columns] += change.to(value)


@contextmanager
def standing_in(sink: Sink | None, student: EditableModel, sinks: Bool[Tensor, "row position"]) -> Iterator[None]:
    with ExitStack() as stack:
        if sink is not None:
            stack.enter_context(sink.standing_in(student, sinks))
        yield
