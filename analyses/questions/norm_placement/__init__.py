"""Why does the norm's place decide whether training needs warm-up? (Xiong et al., arXiv 2002.04745)

At initialisation, in a model of width d and depth L:

    Lemma 2     post-LN: E‖x‖² = 3d/2 before each block's second norm
                pre-LN: (1 + l/2)·d ≤ E‖x‖² ≤ (1 + 3l/2)·d after l blocks
    Lemma 3     a norm's Jacobian has spectral norm about √d/‖x‖
    Theorem 1   the last MLP's gradient is at most of order 1 in L for post-LN, and L^(−1/2) for pre-LN
"""

from collections.abc import Iterable
from typing import Unpack

from analyses.questions.norm_placement.checkpoints import LayerGradients
from analyses.questions.norm_placement.theory import at_initialisation
from interp.data.texts import Texts
from interp.errors import NormscopeError
from interp.results.result import Result
from interp.runner import Models, Options, Settings, answer, documented


@documented
def norm_placement(
    models: Models | None = None,
    texts: Texts | None = None,
    *,
    init: str | None = None,
    width: int | None = None,
    depths: Iterable[int] | None = None,
    seeds: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """With no models: theory beside measurement, for untrained pre-LN and post-LN models. With models: their gradients.

    Args:
        init: "paper" (the default) is what the theory assumes. "xavier" has ordinary attention, as the paper's
            experiments do. "gpt2" is GPT-2's initialisation.
        width: By default 256.
        depths: By default 6, 10, 14, 20 and 32.
        seeds: How many models of each kind, by default 10. The intervals are over these.

    Those four are for the untrained models, which read the text's bytes: `batch_size` rows (8) of `max_tokens` (32).
    Tables: `layers`, `gradients`, `jacobians` and `depths`. For checkpoints, only `gradients`.
    """
    own = {"init": init, "width": width, "depths": depths, "seeds": seeds}
    given = {name: value for name, value in own.items() if value is not None}
    if models is None:
        if unused := [name for name in ("pack", "bos", "dtype", "tokenizer") if options.get(name)]:
            raise NormscopeError(f"{unused[0]}= applies to checkpoints, and none was given.")
        return at_initialisation(texts, Settings.of({"max_tokens": 32, **options}), **given)  # type: ignore[arg-type]
    if given:
        raise NormscopeError(f"{next(iter(given))}= describes the untrained models. Leave it out, or the checkpoints.")
    settings = Settings.of(options)
    return answer(LayerGradients(), models, settings.text(texts), settings)
