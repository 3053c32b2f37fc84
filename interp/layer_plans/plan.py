"""A layer order as a value, and the variants of Sun et al., "Transformer Layers as Painters" (arXiv 2407.09298).

For T layers and a start layer N, the indexing is that of the authors' code, which their prose contradicts:

    head = 0..N        middle = N+1..T−N−1, which is M = T−2N−1 layers        tail = T−N..T−1
"""

import json
import random
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from interp.errors import NormscopeError, check_choice, check_count

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from plotly.graph_objects import Figure
    from torch import Tensor

    from interp.models.lens.bridge import TransformerBridge

#: The layers that read one residual. Their outputs are averaged.
Step = tuple[int, ...]

SPANS = ("skip", "repeat", "reverse", "random", "parallel", "looped_parallel", "full_repeat")
SINGLES = ("single_skip", "adjacent_switch")
VARIANTS = SPANS + SINGLES
LOOPED = ("looped_parallel", "full_repeat")
_FORM = "A plan lists layers, counted from 0, and groups that run in parallel, as in [0, 1, [2, 3], 4]."


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _step(entry: Any) -> Step:
    layers = list(entry) if _is_list(entry) else [entry]
    if not layers:
        raise NormscopeError(f"A parallel group is empty. {_FORM}")
    for layer in layers:
        if isinstance(layer, bool) or not isinstance(layer, Integral) or int(layer) < 0:
            raise NormscopeError(f"{layer!r} is not a layer. {_FORM}")
    return tuple(sorted(map(int, layers)))


def valid_starts(variant: str, n_layers: int) -> range:
    if variant in SPANS:
        return range(n_layers // 2)
    return range(n_layers if variant == "single_skip" and n_layers > 1 else n_layers - 1)


def layers_affected(variant: str, n_layers: int, start: int) -> int:
    return n_layers - 2 * start - 1 if variant in SPANS else 1 if variant == "single_skip" else 2


@dataclass(frozen=True, init=False, repr=False)
class Plan:
    """The order in which a model's layers run. `Plan([0, 1, [2, 3], 4])` runs 2 and 3 in parallel.

    A layer may be left out or come many times. The layers of a group read the same residual, and their outputs are
    averaged. The embeddings and the head run as usual, and the model is never changed. `str(plan)` is JSON, which
    `Plan` reads back.
    """

    _steps: tuple[Step, ...]

    def __init__(self, steps: "Plan | str | Iterable[int | Iterable[int]]") -> None:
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

    @classmethod
    def variant(cls, name: str, n_layers: int, start: int, *, loops: int = 3, seed: int = 0) -> "Plan":
        """One of the paper's plans. Layers 0 to `start` and the last `start` layers run as usual, and the middle is:

            skip: left out.                          repeat: the centre layer, as many times.
            reverse: run backwards.                  random: shuffled by `seed`.
            parallel: one group.                     looped_parallel: that group, `loops` times.
            full_repeat: run in order `loops` times.

        `single_skip` leaves out layer `start` alone, and `adjacent_switch` swaps it with the next.
        """
        check_choice("variant", name, VARIANTS)
        for option, value, least in (("n_layers", n_layers, 2), ("start", start, 0), ("loops", loops, 1)):
            check_count(option, value, least)
        check_count("seed", seed, 0)
        if start not in (valid := valid_starts(name, n_layers)):
            raise NormscopeError(
                f"start={start} is out of range for {name} on {n_layers} layers. Choose from 0 to {valid[-1]}."
            )
        layers = list(range(n_layers))
        if name == "single_skip":
            return cls(layers[:start] + layers[start + 1 :])
        if name == "adjacent_switch":
            return cls([*layers[:start], start + 1, start, *layers[start + 2 :]])
        middle = layers[start + 1 : n_layers - start]
        changed: dict[str, list[Any]] = {
            "skip": [],
            "repeat": [n_layers // 2] * len(middle),
            "reverse": middle[::-1],
            "random": random.Random(int(seed)).sample(middle, len(middle)),
            "parallel": [middle],
            "looped_parallel": [middle] * loops,
            "full_repeat": middle * loops,
        }
        return cls(layers[: start + 1] + changed[name] + layers[n_layers - start :])

    def __iter__(self) -> Iterator[int | list[int]]:
        return (step[0] if len(step) == 1 else list(step) for step in self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __str__(self) -> str:
        return json.dumps(list(self))

    def __repr__(self) -> str:
        return f"Plan({self})"

    def plot(self) -> "Figure":
        """Draw the path through the layers, as a plotly Figure."""
        from interp.results.figures.plan_diagram import draw_plan

        return draw_plan(self._steps)

    def logits(
        self, model: "TransformerBridge", prompt: "str | Int[Tensor, '*row position']", *, bos: bool = False
    ) -> "Float[Tensor, 'row position vocab']":
        """The logits for a text, or for token ids without padding. `bos` puts a BOS token before a text."""
        from interp.layer_plans.prompting import logits

        return logits(self, model, prompt, bos)

    def generate(
        self,
        model: "TransformerBridge",
        prompt: str,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        seed: int = 0,
        bos: bool = False,
        use_cache: bool = True,
    ) -> str:
        """The text that follows `prompt`, up to the end-of-text token. A temperature of 0 takes the likeliest token."""
        from interp.layer_plans.prompting import generate

        return generate(self, model, prompt, bos, max_new_tokens, temperature, seed, use_cache)


def steps_of(plan: Plan, n_layers: int) -> tuple[Step, ...]:
    """A plan's steps, once they are known to fit the model."""
    if (largest := max(map(max, plan._steps))) >= n_layers:
        raise NormscopeError(f"The plan {plan} has layer {largest}, but this model's layers are 0 to {n_layers - 1}.")
    return plan._steps
