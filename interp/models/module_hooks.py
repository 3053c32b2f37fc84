"""Read what torch modules receive and return, or run a module only as far as one of its parts."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn


class _ReachedError(Exception):
    """Carries a module's input out of a forward pass, so that nothing after it is computed."""


def call_to(target: nn.Module, module: nn.Module, *inputs: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Run `module` only as far as `target`, and return the arguments that `target` would have been called with."""

    def stop(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        raise _ReachedError(args, kwargs)

    with target.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            module(*inputs, **options)
        except _ReachedError as reached:
            return reached.args[0], reached.args[1]
    raise RuntimeError(f"{type(module).__name__} never called {type(target).__name__}")


def input_of(target: nn.Module, module: nn.Module, *inputs: Any, **options: Any) -> Float[Tensor, "*tokens width"]:
    return call_to(target, module, *inputs, **options)[0][0]


@contextmanager
def watching(
    inputs: Iterable[nn.Module] = (), outputs: Iterable[nn.Module] = ()
) -> Iterator[tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]]:
    """Yield two dicts, which hold the last input of each of `inputs` and the last output of each of `outputs`."""
    read: dict[nn.Module, Tensor] = {}
    returned: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for module in inputs:
            hooks.enter_context(module.register_forward_pre_hook(lambda at, args: read.__setitem__(at, args[0])))
        for module in outputs:
            hooks.enter_context(module.register_forward_hook(lambda at, _, out: returned.__setitem__(at, out)))
        yield read, returned
