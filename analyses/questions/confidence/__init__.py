"""How well does each checkpoint predict, how sure is it, and how far is it from the baseline?

Each is computed for every next-token prediction and then pooled (Baroni et al., arXiv 2507.02559):

    ECE = Σ over 10 equal bins of the top probability of (share of tokens) · |mean confidence − accuracy|
    KL  = KL(baseline ‖ checkpoint)
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Device, DType, Models, Result, Texts
from interp.validation import Count, Whole


@analysis("Confidence", report=Section(1))
def confidence(
    models: Models,
    texts: Texts | None = None,
    *,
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
    """Loss, entropy and calibration, and each checkpoint's divergence from the first.

    Returns:
        The metrics `loss`, `median_loss`, `entropy`, `ece`, `kl` and `jsd`. The tables are `calibration`, and
        `documents`, which gives each document's loss and its worst token.

    Example:
        >>> result = analyses.confidence(["gpt2", "gpt2:ln-free"], max_docs=4)
        >>> result.differences["metric"].tolist()
        ['loss', 'median_loss', 'entropy', 'ece', 'kl', 'jsd']
    """
    return ask(confidence, locals())
