"""Hooks on a bridge: adding normscope's own for a while, and finding or suspending the user's."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from interp.models.lens.bridge import TransformerBridge

Hook = Callable[[Tensor], Tensor | None]
_TORCH_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


@contextmanager
def hooked(point: Any, function: Hook, device: torch.device | None = None) -> Iterator[None]:
    """Call `function` at a hook point, after the user's own hooks. What it returns replaces the activation.

    With `device`, the function gets the activation there, wherever a `device_map` has put that layer.
    """

    def call(tensor: Tensor, hook: Any) -> Tensor | None:
        if device is None or tensor.device == device:
            return function(tensor)
        edited = function(moved := tensor.to(device))
        return (moved if edited is None else edited).to(tensor.device)

    handle = point.add_hook(call)
    try:
        yield
    finally:
        # TransformerLens's own clean-up removes hooks by level, which can take the user's with it.
        handle.hook.remove()
        point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]


def _is_users(hook: object) -> bool:
    """The libraries install hooks of their own, as the bridge does in every BERT block."""
    hook = hook.func if isinstance(hook, partial) else hook
    return not str(getattr(hook, "__module__", "")).startswith(("transformer_lens.", "transformers.", "interp."))


def _is_users_handle(handle: Any) -> bool:
    """`with bridge.hooks(...)` wraps the user's function in one of TransformerLens's own, and gives it a level."""
    return handle.context_level is not None or _is_users(handle.user_hook)


def user_hook_names(bridge: TransformerBridge) -> list[str]:
    """Where the user has a forward hook, of TransformerLens's kind or of PyTorch's."""
    points = bridge.hook_dict.values()
    names = {point.name for point in points if any(_is_users_handle(handle) for handle in point.fwd_hooks)}
    for name, module in bridge.named_modules():
        if any(_is_users(hook) for kind in _TORCH_HOOKS for hook in vars(module)[kind].values()):
            names.add(name.replace("._original_component", ""))
    return sorted(names)


@contextmanager
def without_user_hooks(bridge: TransformerBridge) -> Iterator[None]:
    """For a pass on tokens of normscope's own, which the user's hooks must neither change nor see."""
    with ExitStack() as restore:
        for module in {*bridge.modules(), *bridge.original_model.modules()}:
            state: dict[str, Any] = vars(module)
            wrapped = {handle.hook.id for handle in state.get("fwd_hooks", ()) if _is_users_handle(handle)}
            for kind in filter(state.get, _TORCH_HOOKS):
                restore.callback(state.__setitem__, kind, hooks := state[kind])
                state[kind] = OrderedDict((n, x) for n, x in hooks.items() if n not in wrapped and not _is_users(x))
        yield
