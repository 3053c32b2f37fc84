"""Can each checkpoint do this task at all, and on which prompts does it fail? Run this before any intervention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from analyses.declaration import analysis, ask
from analyses.options import AnswerMetric, By, Device, DType, Models, Pairs, Result
from interp.validation import Count, Whole


@analysis("TaskScore")
def score(
    models: Models,
    pairs: Pairs | None = None,
    *,
    metric: AnswerMetric | Callable[..., Any] | None = None,
    by: By = None,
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
    """Score each checkpoint on a task's clean prompts, and on its corrupt ones if it has them.

    A prompt counts as right if its answers together are likelier than its wrong ones. If it has no wrong one, it counts
    as right if greedy decoding gives an answer.

    Args:
        pairs: Dicts, a DataFrame or a file with `clean` and `answer`, and perhaps `wrong` and `corrupt`; see
            `interp.read_pairs`. Left out, they come from `interp.ioi`: `max_docs` of them, or 32.
        metric: By default `logit_difference`, or `log_probability` if no pair has a `wrong`. In Python it may be a
            function of the last token, (logits [row, vocab], answer [row], wrong [row]) -> [row].

    Returns:
        The metrics `clean` and `accuracy`, and with corrupt prompts `corrupt` and `gap`. The table `pairs` has each
        prompt's scores, whether it is `correct`, and the model's likeliest next token.

    Example:
        >>> result = analyses.score("gpt2", max_docs=4)
        >>> failures = result.tables["pairs"].query("not correct")[["prompt", "clean", "prediction"]]
    """
    return ask(score, locals())
