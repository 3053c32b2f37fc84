"""Your own measurement, as an analysis: a function of one document becomes a result with intervals and figures."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from analyses.declaration import analysis, ask
from analyses.options import Device, DType, Models, Result, Texts
from interp.validation import Count, Whole


@analysis("Custom", command=False)
def custom(
    models: Models,
    measure: Callable[..., Mapping[str, Any]],
    texts: Texts | None = None,
    *,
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
    """Your own measurement, as a mean over documents with intervals, paired differences and figures.

    Results compare only if their functions have the same source. What a function reads from outside itself is not
    recorded.

    Args:
        measure: A function (model, tokens [1, position]) -> {name: value}, called once for each document with the
            TransformerLens bridge. A value is a number, or has the shape [layer] or [layer, head]. Gradients are off
            unless it turns them on. Every document counts equally, whatever its length.

    Returns:
        For each name: a metric, which is its mean over layers and heads, a table and a view.

    Example:
        >>> def largest_logit(model, tokens):
        ...     return {"largest": model(tokens).max()}
        >>> analyses.custom("gpt2", largest_logit, max_docs=4).summary["metric"].tolist()
        ['largest']
    """
    return ask(custom, locals())
