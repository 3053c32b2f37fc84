"""The names of heads, MLPs and neurons. Every argument takes each spelling that a result prints."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from interp.errors import NormscopeError, UnsupportedError

if TYPE_CHECKING:
    from interp.models.architecture.description import Architecture

Head = tuple[int, int]  # A layer, and a head in it.
ADDED = ".added"
_HEAD = re.compile(r"L([0-9]{1,6})H([0-9]{1,6})|a([0-9]{1,6})\.h([0-9]{1,6})|([0-9]{1,6})\.([0-9]{1,6})", re.IGNORECASE)
_MLP_OR_NEURON = re.compile(r"m([0-9]{1,6})(?:\.n([0-9]{1,9}))?", re.IGNORECASE)


def head_name(layer: int, head: int) -> str:
    return f"a{layer}.h{head}"


def mlp_name(layer: int) -> str:
    return f"m{layer}"


def added_name(layer: int) -> str:
    """The neurons that a twin's recipe added to an MLP, as one component."""
    return mlp_name(layer) + ADDED


def neuron_name(layer: int, neuron: int) -> str:
    return f"m{layer}.n{neuron}"


class Component(NamedTuple):
    """A head, an MLP or a neuron. Components sort in the order of the computation."""

    layer: int
    kind: Literal["head", "mlp", "neuron"]
    number: int = 0  # Of a head or a neuron, within its layer.

    @property
    def name(self) -> str:
        if self.kind == "mlp":
            return mlp_name(self.layer)
        return (head_name if self.kind == "head" else neuron_name)(self.layer, self.number)


def _numbers(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [int(x) for x in match.groups() if x] if (match := _HEAD.fullmatch(given.strip())) else []
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(given) if isinstance(given, tuple | list) else []


def parse_head(given: Any) -> Head:
    """From "a9.h6", "L9H6", "9.6" or (9, 6). The number 9.6 is refused, since 9.1 and 9.10 are one number."""
    numbers = _numbers(given)
    if len(numbers) != 2 or not all(
        isinstance(n, Integral) and not isinstance(n, bool) and int(n) >= 0 for n in numbers
    ):
        raise NormscopeError(f"{given!r:.80} is not a head. Write one as 'a9.h6', 'L9H6', '9.6' or (layer, head).")
    return int(numbers[0]), int(numbers[1])


def _entries(given: Any) -> Iterable[Any]:
    one = isinstance(given, str | Component) or not isinstance(given, Iterable)
    one |= isinstance(given, tuple) and len(given) == 2 and all(isinstance(n, Integral) for n in given)
    return [given] if one else given


def parse_heads(given: Any) -> list[Head]:
    """From one head or several."""
    return [parse_head(entry) for entry in _entries(given)]


def parse_component(given: Any) -> Component:
    """From any spelling of a head, from "m0" for an MLP, or from "m0.n1457" for a neuron."""
    if isinstance(given, Component):
        return given
    if isinstance(given, str) and (match := _MLP_OR_NEURON.fullmatch(given.strip())):
        return Component(int(match[1]), "neuron", int(match[2])) if match[2] else Component(int(match[1]), "mlp")
    try:
        layer, head = parse_head(given)
    except NormscopeError:
        raise NormscopeError(
            f"{given!r:.80} is not a head, an MLP or a neuron. Write a head as 'a9.h6', 'L9H6', '9.6' or "
            "(layer, head), an MLP as 'm0', and a neuron as 'm0.n1457'."
        ) from None
    return Component(layer, "head", head)


def parse_components(given: Any) -> list[Component]:
    """From one component or several."""
    return [parse_component(entry) for entry in _entries(given)]


def require_heads(heads: Iterable[Head], layers: int, count: int, owner: str = "the model") -> None:
    for layer, head in heads:
        if layer >= layers or head >= count:
            raise UnsupportedError(
                f"There is no head {head_name(layer, head)}: {owner} has {layers} layers of {count} heads, "
                "counted from 0."
            )


def require_components(components: Iterable[Component], architecture: "Architecture") -> None:
    layers = architecture.n_layers
    counts = {"head": architecture.n_heads, "mlp": 1, "neuron": architecture.d_mlp}
    for component in components:
        kind, count = component.kind, counts[component.kind]
        if component.layer >= layers or component.number >= count:
            noun, each = ("MLP", "") if kind == "mlp" else (kind, f" of {count} {kind}s")
            raise UnsupportedError(
                f"There is no {noun} {component.name}: the model has {layers} layers{each}, counted from 0."
            )
