"""When a head is knocked out, what makes up for it?

After Rushing and Nanda (arXiv 2402.15390). One head's output is replaced, and

    self_repair = total_effect − direct_effect = by_heads + by_mlps + by_norm

`direct_effect` is the change in that head's own direct effect, read at the final norm's clean σ. `by_heads` and
`by_mlps` are the changes in the later components' direct effects, and `by_norm` comes from the change in that σ.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from analyses.declaration import analysis, ask
from analyses.options import Ablation, By, Device, DType, Heads, MetricName, Models, Norms, Pairs, Result, Resume, Texts
from interp.validation import Count, Fraction, Whole


@analysis("SelfRepair")
def self_repair(
    models: Models,
    texts: Texts | None = None,
    *,
    pairs: Pairs | None = None,
    heads: Heads | None = None,
    top_share: Annotated[Fraction, Field(gt=0), "a share above 0 and at most 1"] = 0.02,
    ablation: Ablation | None = None,
    metric: MetricName | Callable[..., Any] | None = None,
    norms: Norms = "live",
    by: By = None,
    resume: Resume = None,
    max_tokens: Count = 128,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """Replace each head's output in turn, and split what is made up for among later heads, MLPs and the final norm.

    Each head costs about half a forward pass over the input, so on text start with a few documents or heads.

    Args:
        pairs: In place of `texts`, a task's prompts. See `interp.read_pairs`.
        heads: The heads to replace, such as a9.h6 or (9, 6). By default all.
        top_share: On text, each head is measured at this share of the tokens: those where its direct effect on the
            true next token's logit is largest.
        ablation: What replaces a head's output: by default its value on the corrupt prompt, or on text its value on
            another document (`resample`). Or its mean over the input, or zero.
        metric: What to measure, as in `patching`. By default `logit_difference` on pairs, and on text the true next
            token's logit, centred over the vocabulary.

    Returns:
        The metric `repaired`, the share of a lost direct effect that is made up for: minus the slope of `self_repair`
        on `direct_effect`, over heads and inputs. `repaired_by_heads`, `repaired_by_mlps` and `repaired_by_norm` add up
        to it. The table `heads` has each head's means.

    Example:
        >>> result = analyses.self_repair("gpt2", pairs=interp.ioi(4, names=["Mary", "John"]), heads=[(1, 2)])
        >>> parts = result.tables["heads"][["direct_effect", "by_heads", "by_mlps", "by_norm"]]
    """
    return ask(self_repair, locals())
