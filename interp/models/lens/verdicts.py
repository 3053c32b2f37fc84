"""Remember which of `Model`'s checks a bridge has passed, until its modules, settings or weights change."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from interp.models.architecture.description import Architecture
from interp.models.lens.bridge import TransformerBridge

_KNOWN_CODE = ("torch.", "transformers.", "transformer_lens.", "interp.")
_SIMPLE = (bool, int, float, str, type(None))
_VERDICTS: WeakKeyDictionary[Any, tuple[list[Any], dict[str, bool]]] = WeakKeyDictionary()


def _settings(owner: Any) -> Iterator[Any]:
    """An object's public settings, such as a norm's epsilon, and any function that has been put on it."""
    for name, value in vars(owner).items():
        if name[0] != "_" and name != "training":
            if isinstance(value, _SIMPLE):
                yield name, value
            elif callable(value):
                yield name, id(value), getattr(value, "__code__", None)


def _edits(tensor: Tensor | None) -> Any:
    if tensor is None or tensor.is_meta:
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.device, None if tensor.is_inference() else tensor._version


def _state(modules: list[nn.Module], bridge: TransformerBridge, architecture: Architecture) -> list[Any]:
    """All that decides a check. It holds no module or tensor, so it keeps no bridge alive."""
    layers = [(architecture.score_scale(layer), architecture.window(layer)) for layer in range(architecture.n_layers)]
    state: list[Any] = [repr(architecture.family), layers, repr(vars(architecture.config)), *_settings(bridge.cfg)]
    for module in modules:
        own = vars(module)
        state += [id(module), type(module).forward, *own["_modules"], *_settings(module)]
        state += map(_edits, (*own["_parameters"].values(), *own["_buffers"].values()))
    return state


def verdicts_on(bridge: TransformerBridge, architecture: Architecture) -> dict[str, bool]:
    """The outcome of each check so far, to read and to add to. It is empty again once the bridge has been changed.

    A module of the user's own class can depend on anything, so nothing is remembered of a bridge that holds one.
    """
    modules = list(nn.ModuleList([bridge, bridge.original_model]).modules())
    if not all(type(module).__module__.startswith(_KNOWN_CODE) and "forward" not in vars(module) for module in modules):
        return {}
    state = _state(modules[1:], bridge, architecture)
    if bridge not in _VERDICTS or _VERDICTS[bridge][0] != state:
        _VERDICTS[bridge] = state, {}
    return _VERDICTS[bridge][1]
