"""Does a trained norm look like tanh?

Each element of a norm's input is set against the same element of its output, before the gain and the bias
(Zhu et al., arXiv 2503.10622). One token's points lie on a line of slope 1/σ. A token with an extreme channel has a
large σ and a shallow line, so the lines together can look like an S. The paper shows the likeness; here it is measured:

    y ≈ A·tanh(αx)    against    y ≈ bx + c        R² = 1 − Σ (y − fit)² / Σ (y − mean y)²

The tails are the 1% of the points with the largest |x|. They are scored under the curves fitted to all the points.
"""

from __future__ import annotations

from typing import Annotated, Any

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Device, DType, Models, Result, Texts
from interp.validation import Count, Several, Whole

NormNames = Annotated[Several[str], "'all', or norms' names such as 'blocks.0.ln1'"]


@analysis("NormCurves", report=Section(10, at_most={"max_docs": 6, "max_tokens": 64}))
def norm_curves(
    models: Models,
    texts: Texts | None = None,
    *,
    show: NormNames | None = None,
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
    """Every norm's input against its output, and how well A·tanh(αx) fits it beside a straight line.

    Args:
        show: The norms to draw, by the names that `interp.describe` gives, or "all". By default four, from the first to
            the last. The tables hold every norm.

    Returns:
        The R² of both curves. The tables are `fits` (A, α, the slope and 1/σ), `scores` (R²), `channels` (the outliers)
        and `points` (a sample). `by` splits the scores, under curves that are fitted to all of the text.

    Example:
        >>> result = analyses.norm_curves(["gpt2", "gpt2:ln-free"], show="ln_final", max_docs=2)
        >>> figure = result.plot("fit")
    """
    return ask(norm_curves, locals())
