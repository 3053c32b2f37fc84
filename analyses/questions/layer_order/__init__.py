"""What breaks when trained layers are skipped, repeated, reordered or run in parallel?

The variants are those of Sun et al. (arXiv 2407.09298), with the indexing of their code: see `interp.Plan.variant`.
Each plan is scored on every next-token prediction, or in a masked model on 15% of the tokens, hidden at random:

    loss        KL(unmodified ‖ plan)        the share of predictions whose top token is the unmodified model's
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Counts, Device, DType, Indices, Models, Norms, Plans, Result, Resume, Texts, Variants
from interp.validation import Count, Whole


@analysis(
    "LayerOrder",
    report=Section(
        8,
        at_most={"max_docs": 6, "max_tokens": 24},
        options={"variants": ["skip", "reverse", "parallel"], "permutations": 1},
    ),
)
def layer_order(
    models: Models,
    texts: Texts | None = None,
    *,
    plans: Plans | None = None,
    variants: Variants | None = None,
    starts: Indices | None = None,
    loops: Counts = 3,
    permutations: Count = 10,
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
    """Skip, repeat, reorder and parallelise layers, and measure what breaks.

    Args:
        variants: The paper's changes to the layer order. See `interp.Plan.variant`. By default all, or none if you give
            only `plans`.
        norms: live, frozen, restored, both or crossed, as in `patching`. The untouched run is the unmodified model, so
            wherever a plan runs a layer, its norms are held to the σ that they saw in the layer's own place.

    Returns:
        Each plan's loss, its KL from the unmodified model and its top-1 agreement with it, in the table `variants`. A
        plan that overflows has the `status` "overflow", a count in `overflows`, and no loss or KL. In the summary, a
        document that overflows, or whose loss or KL passes 100 nats a token, counts as 100.

    Example:
        >>> result = analyses.layer_order(["gpt2", "gpt2:ln-free"], variants="skip", starts=0, max_docs=2)
        >>> result.tables["variants"]["plan"].tolist()
        ['[0]', '[0]']
    """
    return ask(layer_order, locals())
