"""Which heads act on the logits directly, or on another head's query, key or value?

Path patching (Wang et al., arXiv 2211.00593) replaces one sender's output and holds every other head at its clean
output, while MLPs and norms are computed again. What the receivers read in that run is then put into the clean run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from analyses.declaration import analysis, ask
from analyses.options import (
    DISTINCT,
    Ablation,
    By,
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
from interp.validation import Count, Several, Whole

Receivers = Annotated[Several[str], DISTINCT, "a list of receivers, such as ['a9.h6<q>', 'a9.h9<q>']"]


@analysis("PathPatching")
def path_patching(
    models: Models,
    pairs: Pairs | None = None,
    *,
    texts: Texts | None = None,
    receivers: Receivers = "logits",
    ablation: Ablation | None = None,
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
    """Each sender's effect on the metric through some receivers, along the paths that pass through no other head.

    Args:
        pairs: Dicts, a DataFrame or a file; see `interp.read_pairs`. Left out, they come from `interp.ioi`: `max_docs`
            of them, or 32.
        texts: In place of `pairs`, plain text. Each document counts once, whatever its length.
        receivers: `logits`; or any heads' q, k and v, and MLPs, as in a9.h6<q> and m8. They are patched together.
        ablation: What replaces a sender's output: by default its value on the corrupt prompt, or on text its value on
            another document (`resample`). Or its mean over the input, or zero.
        metric: What to measure, as in `patching`: by default `logit_difference` on pairs and `loss` on text.

    Returns:
        The metric `gap`. The table `paths` has the mean `effect` of each `sender`: the input, every head and every
        MLP. `pairs` has each pair's gap.

    Example:
        >>> result = analyses.path_patching("gpt2", max_docs=4, receivers=["a2.h0<q>", "a2.h1<q>"])
        >>> strongest = result.tables["paths"].nsmallest(3, "effect")["sender"]
    """
    return ask(path_patching, locals())
