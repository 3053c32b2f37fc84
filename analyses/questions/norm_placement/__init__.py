"""Why does the norm's place decide whether training needs warm-up? (Xiong et al., arXiv 2002.04745)

At initialisation, in a model of width d and depth L:

    Lemma 2     post-LN: E‖x‖² = 3d/2 before each block's second norm
                pre-LN: (1 + l/2)·d ≤ E‖x‖² ≤ (1 + 3l/2)·d after l blocks
    Lemma 3     a norm's Jacobian has spectral norm about √d/‖x‖
    Theorem 1   the last MLP's gradient is at most of order 1 in L for post-LN, and L^(−1/2) for pre-LN
"""

from __future__ import annotations

from typing import Any, Literal

from analyses.declaration import analysis, ask, declared
from analyses.options import Counts, Device, DType, Models, Result, Texts
from interp.validation import Count, Whole


@analysis("LayerGradients")
def norm_placement(
    models: Models | None = None,
    texts: Texts | None = None,
    *,
    init: Literal["paper", "xavier", "gpt2"] | None = None,
    width: Count | None = None,
    depths: Counts | None = None,
    seeds: Count | None = None,
    max_tokens: Count | None = None,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """Pre-LN and post-LN at initialisation, beside the theory. Given checkpoints, their gradients by layer.

    `init`, `width`, `depths` and `seeds` describe the untrained models, which read the text's bytes.

    Args:
        models: Checkpoints, for their gradients alone.
        init: `paper`, the default, is what the theory assumes: uniform attention, an MLP as wide as the stream, and
            Xavier weights. `xavier` has four causal heads and an MLP twice as wide, as the paper's experiments do.
            `gpt2` has GPT-2's initialisation, and an MLP four times as wide.
        width: By default 256.
        depths: By default 6, 10, 14, 20 and 32.
        seeds: How many models of each kind, by default 10. The intervals are over these.
        max_tokens: Each document is cut here, by default at 512. With no checkpoints, a row's length, by default 32.
        batch_size: Rows in each pass. With no checkpoints, the rows that each model reads, by default 8.

    Returns:
        The tables `layers`, `gradients`, `jacobians` and `depths`. For checkpoints, only `gradients`.

    Example:
        >>> list(analyses.norm_placement(width=16, depths=[2, 4], seeds=2).provenance)
        ['pre-LN', 'post-LN']
    """
    if models is not None:
        return ask(norm_placement, locals())
    given = declared(norm_placement).validated(locals())
    from analyses.questions.norm_placement.theory import PlacementOptions, at_initialisation

    return at_initialisation(PlacementOptions.of(given))
