"""How many heads park their attention on the first token?

With A[t] a head's attention from query t to position 0, and query 0 included:

    sink_rate           = mean over documents and heads of 1[mean over t of A[t] > threshold]
    sink_rate_per_query = mean over documents and heads of mean over t of 1[A[t] > threshold]

The first is Gu et al.'s definition. The second is what the code of Baroni et al. (arXiv 2507.02559) computes.
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Device, DType, Models, Result, Texts
from interp.validation import Count, Fraction, Whole


@analysis("AttentionSinks", report=Section(4))
def attention_sinks(
    models: Models,
    texts: Texts | None = None,
    *,
    threshold: Fraction = 0.3,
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
    """The share of heads that rest on the first token.

    The rate falls as documents grow, so compare at one length. `sink_rate` leaves out documents of fewer than
    1 / threshold tokens, in which every head would count.

    Args:
        threshold: The attention to position 0 above which a head counts as a sink.

    Returns:
        The metrics `sink_rate` and `sink_rate_per_query`, and the tables `heads`, `layers` and `thresholds`.

    Example:
        >>> result = analyses.attention_sinks(["gpt2", "gpt2:ln-free"], max_docs=4)
        >>> result.views
        ['heads', 'layers', 'thresholds', 'agreement']
    """
    return ask(attention_sinks, locals())
