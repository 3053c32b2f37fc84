"""A layer order as a plain value. `Plan` adds the methods that run it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from interp.errors import NormscopeError

#: The layers that read one residual. Their outputs are averaged.
PlanStep = tuple[int, ...]

_FORM = "A plan lists layers, counted from 0, and groups that run in parallel, as in [0, 1, [2, 3], 4]."


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _step(entry: Any) -> PlanStep:
    layers = list(entry) if _is_list(entry) else [entry]
    if not layers:
        raise NormscopeError(f"A parallel group is empty. {_FORM}")
    for layer in layers:
        if isinstance(layer, bool) or not isinstance(layer, Integral) or int(layer) < 0:
            raise NormscopeError(f"{layer!r} is not a layer. {_FORM}")
    return tuple(sorted(map(int, layers)))


@dataclass(frozen=True, init=False, repr=False)
class Steps:
    _steps: tuple[PlanStep, ...]

    def __init__(self, steps: "Steps | str | Iterable[int | Iterable[int]]") -> None:
        if isinstance(steps, str):
            try:
                steps = json.loads(steps)
            except (ValueError, RecursionError):
                raise NormscopeError(f"The plan {str(steps)[:80]!r} is not JSON. {_FORM}") from None
        if not _is_list(steps):
            raise NormscopeError(f"{steps!r} is not a plan. {_FORM}")
        object.__setattr__(self, "_steps", tuple(map(_step, steps)))
        if not self._steps:
            raise NormscopeError(f"The plan is empty. {_FORM}")

    def __iter__(self) -> Iterator[int | list[int]]:
        return (step[0] if len(step) == 1 else list(step) for step in self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __str__(self) -> str:
        return json.dumps(list(self))


def steps_of(plan: Steps, n_layers: int) -> tuple[PlanStep, ...]:
    """A plan's steps, once they are known to fit the model."""
    if (largest := max(map(max, plan._steps))) >= n_layers:
        raise NormscopeError(f"The plan {plan} has layer {largest}, but this model's layers are 0 to {n_layers - 1}.")
    return plan._steps
