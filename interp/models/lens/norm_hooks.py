"""Frozen and restored norms in the bridge's own blocks, on which the user's hooks fire."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from interp.errors import NormscopeError
from interp.models.architecture.changed_norms import ChangedNorm, Key, NormMode, NormRecord, acts_on
from interp.models.architecture.norms import Norm
from interp.models.lens.model import Model

EVERY_ROW = slice(None)


class _NormHooks:
    """Adds to a bridge's norm what `record.norms` changes about it. In the untouched run that is exactly zero."""

    def __init__(self, norm: Norm, key: Key, record: NormRecord, rows: Tensor | slice) -> None:
        self.norm, self.key, self.record, self.rows = norm, key, record, rows

    def measure(self, _: object, __: object, x: Tensor) -> None:
        norm = self.norm.to(x.device)
        own = norm.squared_length(x)
        untouched = self.record.squared.setdefault(self.key, own.detach())[self.rows]
        self.change = ChangedNorm(norm, self.record.norms, untouched).minus_own(x, own)

    def add(self, _: object, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0] + self.change


@contextmanager
def changing_norms(
    model: Model, record: NormRecord, rows: Tensor | slice = EVERY_ROW, names: Iterable[str] | None = None
) -> Iterator[None]:
    """Change the norms `names`, or all, in passes over some `rows` of an untouched run.

    The first pass to meet a norm is the untouched one, and notes in `record` what the norm read.
    """
    with ExitStack() as hooks:
        for name in model.norms if names is None else names:
            if acts_on(model.norms[name], record.norms):
                own, module = _NormHooks(model.norms[name], (name, 0), record, rows), model.bridge.get_submodule(name)
                hooks.enter_context(module.hook_in.register_forward_hook(own.measure))
                hooks.enter_context(module.hook_out.register_forward_pre_hook(own.add))
        yield


def refuse_hooks_inside_norms(model: Model, norms: NormMode) -> None:
    inside = [name for name in model.hooked if name.endswith(("hook_scale", "hook_normalized"))]
    if inside and norms != "live":
        raise NormscopeError(
            f"{norms.capitalize()} norms set each norm's scale, and so may your hook on {inside[0]}. Remove it."
        )
