"""How wrong is attribution patching, and why?

Activation patching puts one activation of a source run into a base run, and measures the change in a metric f.
Attribution patching estimates every such change from one gradient:

    exact = f(base with a ← a_source) − f(base)        attribution = (a_source − a_base) · ∂f/∂a
    NMAE = 100 · Σ |attribution − exact| / Σ |exact|

Baroni et al. (arXiv 2507.02559) found that removing LayerNorm does not shrink the error. To find what does, the exact
patch is rerun with one kind of nonlinear step replaced by its first-order expansion about the base run.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from analyses.declaration import Section, analysis, ask
from analyses.options import (
    DISTINCT,
    Ablation,
    By,
    Device,
    DType,
    Flag,
    MetricName,
    Models,
    Norms,
    Pairs,
    Result,
    Resume,
    Texts,
)
from interp.components import parse_heads
from interp.patching.site_names import SiteName
from interp.validation import Count, Several, Whole, checked


def _together(given: Any) -> Any:
    return checked("together", Count, given) if isinstance(given, Integral) else parse_heads(given)


def _number_or_heads(given: list[str]) -> Any:
    return int(given[0]) if len(given) == 1 and given[0].isdecimal() else given


Estimators = Annotated[
    Several[Literal["gradient", "integrated", "relp", "atp_star"]],
    DISTINCT,
    Flag(list[str], "Any of gradient, integrated, relp and atp_star; or none.", lambda x: None if x == ["none"] else x),
]
Together = Annotated[
    Any,
    PlainValidator(lambda given: given if given is None else _together(given)),
    Flag(list[str], "Patch heads together: a number for the top few, or heads such as 9.6 9.9 10.0.", _number_or_heads),
]


@analysis("PatchingQuestion", report=Section(6, options={"max_docs": 12, "max_tokens": 512, "bos": None}))
def patching(
    models: Models,
    pairs: Pairs | None = None,
    *,
    texts: Texts | None = None,
    site: Annotated[Several[SiteName], DISTINCT] = "resid_pre",
    by_position: bool = False,
    direction: Literal["clean_to_corrupt", "corrupt_to_clean", "both"] = "clean_to_corrupt",
    ablation: Ablation | None = None,
    metric: MetricName | Callable[..., Any] | None = None,
    estimator: Estimators | None = "gradient",
    steps: Count = 5,
    exact: bool = True,
    screen: Count | None = None,
    audit: Count = 8,
    causes: bool = False,
    together: Together | None = None,
    top_k: Count = 10,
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
    """Activation patching, its estimates by attribution patching, and the error between them.

    Args:
        pairs: Dicts, a DataFrame or a file with `clean`, `corrupt`, `answer`, `wrong` and perhaps `roles`; see
            `interp.read_pairs`. Left out, they come from `interp.ioi`: `max_docs` of them, or 32.
        texts: In place of `pairs`, plain text.
        site: Where to patch. z, q, k and v are patched by head. The others are patched by position, or on text whole.
            neurons patches each MLP neuron at every position at once, and takes no other site beside it.
        by_position: Patch every site by position, and z, q, k and v by head and position.
        direction: Whose activations go into which run, with `ablation="corrupt"`.
        ablation: What replaces an activation: by default its value on the pair's other prompt, or on text its value on
            another document (`resample`). Or its mean over the input, its mean at that position or role
            (`position_mean`), or zero. All but `corrupt` change the clean run.
        metric: What to measure: by default `logit_difference` on pairs and `loss` on text. `kl` is measured from the
            source run, or from the clean run if there is no corrupt one. In Python it may be a function of the last
            token, (logits [row, vocab], answer [row], wrong [row]) -> [row].
        estimator: How to estimate the effects, or None for exact effects alone.
        steps: How many gradients `integrated` averages.
        exact: Without it the effects are only estimated, for about two forward passes and one backward.
        screen: Patch exactly only this many cells of each site: those with the baseline's largest mean estimate.
            For neurons it is 100 by default.
        audit: With `screen`, how many other cells to patch in each pair, at random, to estimate the whole error.
        causes: Say how much of the gradient's error comes from the norms, the attention and the activation.
        together: Patch heads together, adding one at a time: a number for the baseline's top few, or a list of
            heads such as a9.h6.
        top_k: How many of the largest exact effects the estimate is asked to recall.

    Returns:
        The metrics `gap` (or `clean`, with no corrupt run) and `attribution_nmae`. The tables are `effects` (each
        pair and cell), `cells` (means over aligned pairs), `roles`, `pairs`, `errors` and `layers`; on request
        `screening`, `causes`, `causes_by_layer` and `recovery`; and with two checkpoints `improvement`. With
        `site="neurons"`, the table `neurons` has every neuron's `attribution`, and `exact` for the largest. At
        mlp_out in a twin, `added_neurons` has the part that its recipe built in.

    Example:
        >>> result = analyses.patching("gpt2", max_docs=4, site="z")
        >>> largest = result.tables["cells"].nlargest(3, "exact")[["layer", "head", "exact"]]
    """
    return ask(patching, locals())
