"""Your own measurement, as an analysis: a function of one input becomes a result with intervals and figures."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from analyses.declaration import analysis, ask
from analyses.options import By, Device, DType, Models, Pairs, Result, Texts
from interp.validation import Count, Whole


@analysis("Custom", command=False)
def custom(
    models: Models,
    measure: Callable[..., Mapping[str, Any]],
    texts: Texts | None = None,
    *,
    pairs: Pairs | None = None,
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
    """Your own measurement, as a mean over documents or pairs, with intervals, paired differences and figures.

    Results compare only if their functions have the same source. What a function reads from outside itself is not
    recorded.

    Args:
        measure: A function (model, tokens [1, position]) -> {name: value}, called once for each document or pair
            with the TransformerLens bridge. A value is a number, a vector of any one length, or has the shape
            [layer, head] or [layer, neuron]. A vector with an entry for each layer is taken to be by layer. Gradients
            are off unless it turns them on. Every input counts equally, whatever its length. It is also given those
            of these parameters that it has: `answer` and `wrong` (a token id each); `answers` and `wrongs` (a list
            of phrases, each a list of ids); `corrupt` (tokens); `roles` ({name: position}); `columns` (the row's
            extra columns); `scored` ([1, position], true at the assistant's tokens if only those count); and
            `token_type_ids` ([1, position], for BERT's sentence pairs).
        pairs: In place of `texts`, a task: see `interp.read_pairs`. `tokens` is then the clean prompt, after a BOS.

    Returns:
        For each name: a metric, which is its mean over all its entries, a view, and a table with intervals.

    Example:
        >>> def largest_logit(model, tokens):
        ...     return {"largest": model(tokens).max()}
        >>> analyses.custom("gpt2", largest_logit, max_docs=4).summary["metric"].tolist()
        ['largest']
        >>> def margin(model, tokens, answer, wrong):
        ...     logits = model(tokens)[0, -1]
        ...     return {"margin": logits[answer] - logits[wrong]}
        >>> len(analyses.custom("gpt2", margin, pairs=interp.ioi(8, names=["Mary", "John"])).tables["margin"])
        8
    """
    return ask(custom, locals())
