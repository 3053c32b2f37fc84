"""Why does a head attend to a key, and how far can that explanation be trusted?

The stream at a query and at a key is a sum of senders: the embedding (`input`), and earlier heads and MLPs. With the
norms' σ held as they are, the score before the softmax is a sum of terms, one for each pair of senders. A sender's
attribution is the sum of its terms on one side. Its exact effect takes its output out of that side's stream, and
computes σ again:

    NMAE = 100 · Σ |attribution − exact| / Σ |exact|

The two agree exactly when σ is a constant.
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import Section, analysis, ask
from analyses.options import At, By, Device, DType, Heads, Models, Norms, Pairs, Result, Resume, Texts
from interp.validation import Count, Whole


@analysis("AttentionScores", report=Section(7, at_most={"max_docs": 6, "max_tokens": 24}, options={"norms": "live"}))
def attention_scores(
    models: Models,
    texts: Texts | None = None,
    *,
    pairs: Pairs | None = None,
    heads: Heads = None,
    query: At = -1,
    key: At = None,
    against: At = None,
    top: Count | None = None,
    norms: Norms = "live",
    by: By = None,
    resume: Resume = None,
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
    """Heads' attention scores, split over pairs of senders, and the error of that shortcut.

    Args:
        pairs: In place of `texts`, prompts with `clean` and perhaps `roles`.
        heads: One head or a list, each as "a9.h9", "L9H9" or (9, 9). By default all.
        query: A role, a position or a list of them. The BOS counts, and -1 is the last token. None is every position.
        key: As `query`. With several, each figure is a mean over the pairs of a query and a key that it can see.
        against: Another key, or several. Their mean score is subtracted, as the softmax sees only such differences.
        top: How many of each head's largest terms to keep, and of its largest senders on each side. The rest are summed
            in a row called `other`. By default 10, or for heads that you name all, up to 500,000 over all the inputs.

    Returns:
        The metrics `score`, `attention` (the key's weight) and `nmae`, in %, which the table `heads` has for each head.
        In `terms`, each head's `value` adds up to its score. `senders` has `attribution` and `exact` on each `side`.

    Example:
        >>> prompts = [{"clean": "When Mary met John, John waved at", "roles": {"IO": " Mary", "S": [" John", 0]}}]
        >>> result = analyses.attention_scores("gpt2", pairs=prompts, heads="a2.h1", key="IO", against="S")
        >>> bool(abs(result.tables["terms"]["value"].sum() - result.tables["heads"]["score"].item()) < 1e-3)
        True
    """
    return ask(attention_scores, locals())
