"""What does each checkpoint do with this one prompt?

One forward pass gives the loss at each token, the top predictions, the logit lens, every head's attention, the
residual's norm, and each component's share of a logit. The result displays itself as one interactive view.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from analyses.declaration import analysis, ask
from analyses.options import At, Device, DType, Flag, Models, Result
from interp.validation import Count, Whole

OnePrompt = Annotated[str | list[Any], PlainValidator(lambda prompt: prompt), Flag(str)]


@analysis("Explore")
def explore(
    models: Models,
    prompt: OnePrompt,
    *,
    answer: str | None = None,
    wrong: str | None = None,
    lens: Literal["auto", "all"] = "auto",
    at: At = -1,
    max_tokens: Count = 512,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """One prompt in one interactive view, with the checkpoints side by side.

    A notebook shows the view, and `result.export("prompt.html")` saves it. Neither needs a server or a network.

    Args:
        prompt: Text, a list of token ids, or chat messages.
        answer: One token that should follow the prompt, such as " Mary". By default the logit that is explained is
            that of the first checkpoint's top prediction.
        wrong: A token that should not follow. The logit that is explained is then answer minus wrong.
        lens: all reads the logit lens at every depth. auto reads evenly spaced depths if a large vocabulary would
            make all of them cost more than four forward passes.
        at: The position, or a list of them, at which to find what each head writes over the whole vocabulary, and the
            terms of its attention scores. -1 is the last token, and None is every one.
        max_tokens: The longest prompt. A longer one is refused, and never cut.
        bos: Put a BOS token first. On by default.

    Returns:
        The tables `tokens`, `predictions`, `lens`, `norms`, `attention`, `shares`, `writes` and `terms`, and
        `contributions`, whose `value` column adds up to the explained logit at the last token.

    Example:
        >>> result = analyses.explore("gpt2", "When Mary met John, John waved at", answer=" Mary", wrong=" John")
        >>> total = result.tables["contributions"]["value"].sum()
        >>> bool(abs(total - result.summary.set_index("metric")["value"]["logit_difference"]) < 1e-3)
        True
    """
    return ask(explore, locals())
