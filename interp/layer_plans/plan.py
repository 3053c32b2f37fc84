"""A layer order as a value, and the variants of Sun et al., "Transformer Layers as Painters" (arXiv 2407.09298).

For T layers and a start layer N, the indexing is that of the authors' code, which their prose contradicts:

    head = 0..N        middle = N+1..T−N−1, which is M = T−2N−1 layers        tail = T−N..T−1
"""

import random
from typing import TYPE_CHECKING, Any, Literal, get_args

from interp.errors import NormscopeError
from interp.layer_plans.steps import Steps
from interp.validation import AtLeastTwo, Count, NonNegative, Whole, validated

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from plotly.graph_objects import Figure
    from torch import Tensor

    from interp.models.lens.bridge import TransformerBridge

Span = Literal["skip", "repeat", "reverse", "random", "parallel", "looped_parallel", "full_repeat"]
Variant = Literal[Span, "single_skip", "adjacent_switch"]
SPANS, VARIANTS = get_args(Span), get_args(Variant)
SINGLES = VARIANTS[len(SPANS) :]
LOOPED = ("looped_parallel", "full_repeat")


def valid_starts(variant: str, n_layers: int) -> range:
    if variant in SPANS:
        return range(n_layers // 2)
    return range(n_layers if variant == "single_skip" and n_layers > 1 else n_layers - 1)


def layers_affected(variant: str, n_layers: int, start: int) -> int:
    return n_layers - 2 * start - 1 if variant in SPANS else 1 if variant == "single_skip" else 2


class Plan(Steps):
    """The order in which a model's layers run. `Plan([0, 1, [2, 3], 4])` runs 2 and 3 in parallel.

    A layer may be left out or come many times. The layers of a group read the same residual, and their outputs are
    averaged. The embeddings and the head run as usual, and the model is never changed. `str(plan)` is JSON, which
    `Plan` reads back.

    Args:
        steps: Layers and groups of layers, or the JSON of such a list.

    Example:
        >>> interp.Plan("[0, [2, 1], 2]")
        Plan([0, [1, 2], 2])
    """

    @classmethod
    @validated
    def variant(cls, name: Variant, n_layers: AtLeastTwo, start: Whole, *, loops: Count = 3, seed: Whole = 0) -> "Plan":
        """One of the paper's plans. Layers 0 to `start` and the last `start` layers run as usual, and the middle is:

            skip: left out.                          repeat: the centre layer, as many times.
            reverse: run backwards.                  random: shuffled by `seed`.
            parallel: one group.                     looped_parallel: that group, `loops` times.
            full_repeat: run in order `loops` times.

        `single_skip` leaves out layer `start` alone, and `adjacent_switch` swaps it with the next.

        Args:
            name: One of the nine above.
            n_layers: The model's depth.
            start: The last layer that runs as usual before the middle.
            loops: For looped_parallel and full_repeat.
            seed: For random.

        Returns:
            The plan.

        Example:
            >>> interp.Plan.variant("reverse", 6, 1)
            Plan([0, 1, 4, 3, 2, 5])
        """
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

    def __repr__(self) -> str:
        return f"Plan({self})"

    def plot(self) -> "Figure":
        """Draw the path through the layers.

        Returns:
            A plotly Figure.

        Example:
            >>> figure = interp.Plan([0, [1, 2]]).plot()
        """
        from interp.results.figures.plan_diagram import draw_plan

        return draw_plan(self._steps)

    def logits(
        self, model: "TransformerBridge", prompt: "str | Int[Tensor, '*row position']", *, bos: bool | None = None
    ) -> "Float[Tensor, 'row position vocab']":
        """Run one prompt under this plan, with no gradients.

        Args:
            model: A bridge from `interp.load`.
            prompt: A text, or token ids without padding.
            bos: Put a BOS token before a text. By default, if the tokenizer adds one.

        Returns:
            The logits at every position.

        Example:
            >>> interp.Plan([0, 2]).logits(interp.load("gpt2"), "The harbour was").ndim
            3
        """
        from interp.layer_plans.prompting import logits

        return logits(self, model, prompt, bos)

    @validated
    def generate(
        self,
        model: "TransformerBridge",
        prompt: str | list[str],
        *,
        max_new_tokens: Count = 32,
        temperature: NonNegative = 0.0,
        seed: Whole = 0,
        bos: bool | None = None,
        use_cache: bool = True,
    ) -> Any:
        """Continue a text, or a list of texts in batches, under this plan.

        Args:
            model: A bridge from `interp.load`.
            prompt: The text to continue, or a list of them.
            max_new_tokens: Stop here, or at the end-of-text token.
            temperature: 0 takes the likeliest token.
            seed: For sampling. The texts of a list take `seed`, `seed + 1` and so on.
            bos: Put a BOS token before the text. By default, if the tokenizer adds one.
            use_cache: Keep keys and values between tokens. It changes only the speed.

        Returns:
            The continuation, without the prompt. For a list of texts, a list of them.

        Example:
            >>> text = interp.Plan([0, 2]).generate(interp.load("gpt2"), "The harbour was", max_new_tokens=4)
        """
        from interp.layer_plans.prompting import generate

        texts = [prompt] if isinstance(prompt, str) else prompt
        found = generate(self, model, texts, bos, max_new_tokens, temperature, seed, use_cache)
        return found[0] if isinstance(prompt, str) else found
