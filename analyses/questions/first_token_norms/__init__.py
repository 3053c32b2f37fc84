"""Does the first token's residual grow far larger than the others'?

At each site k of the residual stream, for each token: the norm |x_k|, the growth |x_k| / |x_(k−1)| and the
cosine between x_k and x_(k−1). Position 0 is reported apart from all later positions, which are pooled.
Under a LayerNorm the residual's mean is removed first, since nothing reads it (Baroni et al., arXiv 2507.02559).
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Device, DType, Models, Result, Texts
from interp.validation import Count, Whole


@analysis("FirstTokenNorms", report=Section(3))
def first_token_norms(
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
    """The residual's norm, growth and turning at every site, for position 0 against the rest.

    Returns:
        The metrics `first_norm_peak` and `first_to_rest_peak`, and the table `sites`, with a row for each site and each
        of the two groups of positions. A model with norms on q and k, or after a branch, also has the table `branches`:
        the length of what each of those norms reads.

    Example:
        >>> result = analyses.first_token_norms(["gpt2", "gpt2:ln-free"], max_docs=4)
        >>> result.tables["sites"]["positions"].unique().tolist()
        ['position 0', 'later positions']
    """
    return ask(first_token_norms, locals())
