"""What is left of a task's score, or of the loss on text, without some heads, MLPs or neurons, or with only some?

Their outputs are replaced at every position, all in one pass. Everything else runs as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from analyses.declaration import analysis, ask
from analyses.options import (
    Ablation,
    By,
    Components,
    Device,
    DType,
    MetricName,
    Models,
    Norms,
    Pairs,
    Result,
    Resume,
    Texts,
)
from interp.validation import Count, Whole


@analysis("Ablate")
def ablate(
    models: Models,
    texts: Texts | None = None,
    *,
    pairs: Pairs | None = None,
    heads: Components | None = None,
    keep: Components | None = None,
    ablation: Ablation = "mean",
    metric: MetricName | Callable[..., Any] | None = None,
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
    """Ablate some heads, MLPs or neurons together, or all but some, and measure the task's score or the loss.

    Args:
        pairs: In place of `texts`, a task's prompts. See `interp.read_pairs`.
        heads: What to ablate: heads as a9.h6, L9H6, 9.6 or (9, 6), MLPs as m0, and neurons as m0.n1457.
        keep: In place of `heads`, what to keep. Every other component of the kinds that it names is ablated: with
            heads alone, the MLPs all run.
        ablation: What replaces an output: its mean over the input, its mean at that position or role, its value on the
            pair's corrupt prompt or on another prompt of the input, or zero.
        metric: By default `loss` on text and `logit_difference` on pairs. `kl` is measured from the clean run. In
            Python it may be a function of the last token, (logits [row, vocab], answer [row], wrong [row]) -> [row].

    Returns:
        The metrics `clean`, `ablated` and `effect`, which is `ablated` minus `clean`. With `keep`, also `no_heads`, the
        score when nothing is kept, and `faithfulness`: 0 at that score and 1 at the clean one. The table `pairs`, or
        `documents`, has these for each input. Where a twin's MLP is ablated, `added_neurons_effect` is the effect of
        ablating only the neurons that its recipe added.

    Example:
        >>> result = analyses.ablate("gpt2", heads=[(1, 0), (2, 3)], max_docs=4)
        >>> result.summary["metric"].tolist()
        ['clean', 'ablated', 'effect']
    """
    return ask(ablate, locals())
