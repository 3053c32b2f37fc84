"""Which heads look at the previous token, at duplicates, at what followed a duplicate, or at the first token?

Each input is n distinct random tokens, and then the same n again. A head's score is its mean attention from a query
at position t of the second copy to one key:

    previous token: t − 1        duplicate token: t − n        induction: t − n + 1        sink: 0

The test is that of Olsson et al. (arXiv 2209.11895) and Wang et al. (arXiv 2211.00593).
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import analysis, ask
from analyses.options import Device, DType, Models, Result
from interp.validation import Count, Fraction, Whole


@analysis("HeadBehaviour")
def head_behaviour(
    models: Models,
    *,
    threshold: Fraction = 0.3,
    max_tokens: Count = 101,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """Label each head as previous token, duplicate token, induction or sink, by its attention on repeated tokens.

    Any map of heads can show the labels, as in `result.plot(head_labels=analyses.head_behaviour(models))`.

    Args:
        threshold: The mean attention above which a head takes a label. Of the first three behaviours the strongest
            wins, and a head is a sink only if it has none of them.
        max_tokens: The length of each input, with both copies and the BOS.
        max_docs: How many random inputs. By default 16.
        bos: Put a BOS token first. On by default.

    Returns:
        The strongest head's score for each behaviour, and the table `heads`, with `behaviour`, its `score`, and all
        four scores.

    Example:
        >>> labels = analyses.head_behaviour("gpt2", max_docs=4)
        >>> figure = analyses.direct_effect("gpt2", max_docs=4).plot("effects", head_labels=labels)
    """
    return ask(head_behaviour, locals())
