"""At which depth does the model's prediction take shape?

The residual at each depth, from the embeddings (0) to the last block's output, goes through the final norm and the
unembedding as if the model ended there (nostalgebraist's logit lens).
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import analysis, ask
from analyses.options import By, Device, DType, Models, Pairs, Result, Texts
from interp.validation import Count, Whole


@analysis("LogitLens")
def logit_lens(
    models: Models,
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
    """The loss that the model would have if it ended at each depth, and how early its prediction settles.

    Args:
        pairs: In place of `texts`, prompts with `clean` and `answer`, and perhaps `wrong`. Each is one token or a set
            of single tokens, and is scored at the prompt's last token.

    Returns:
        The metrics `loss`, `mean_kl` and `settling_depth`, and the table `depths`, with `loss`, `accuracy`,
        `agreement` and `kl` at each depth. With `wrong`, both also have `logit_difference`, which between sets is
        the difference of their mean logits, as in `score`.

    Example:
        >>> depths = analyses.logit_lens("gpt2", max_docs=4).tables["depths"]
        >>> float(depths["agreement"].iloc[-1])
        100.0
    """
    return ask(logit_lens, locals())
