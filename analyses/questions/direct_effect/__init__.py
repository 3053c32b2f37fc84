"""How wrong is direct logit attribution (DLA)?

DLA projects a component's output c onto a logit direction u and divides by the final norm's scale. The direct
effect takes c out of the final residual r and applies the final norm again, which changes that scale:

    DLA = u·c / σ(r)        direct effect = u·r / σ(r) − u·(r − c) / σ(r − c)
    NMAE = 100 · Σ |DLA − direct effect| / Σ |direct effect|

The two agree exactly when σ is a constant (Baroni et al., arXiv 2507.02559).
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Device, DType, Flag, Models, Norms, Pairs, Result, Resume, Texts
from interp.components import parse_component
from interp.errors import NormscopeError
from interp.validation import Count, Whole, as_list, checked


def _mlp_layer(given: Any) -> int:
    if not isinstance(given, str):
        return checked("neurons", Whole, given)
    component = parse_component(f"m{given}" if given.isdecimal() else given)
    if component.kind != "mlp":
        raise NormscopeError(f"neurons= takes whole MLPs, such as 10 or 'm10', and {given} is a {component.kind}.")
    return component.layer


def _mlp_layers(given: Any) -> list[int] | None:
    return None if given is None else sorted({_mlp_layer(entry) for entry in as_list(given)})


Mlps = Annotated[Any, PlainValidator(_mlp_layers), Flag(list[str])]


@analysis("DirectEffect", report=Section(2))
def direct_effect(
    models: Models,
    texts: Texts | None = None,
    *,
    target: Literal["next", "current"] = "next",
    positions: Literal["all", "last"] = "all",
    pairs: Pairs | None = None,
    neurons: Mlps = None,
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
    """Direct logit attribution (DLA) and the true direct effect of every head and MLP, and the error between them.

    Args:
        target: Whose logit to explain: the next token's, or the current token's, as the paper's code does.
        positions: Every position that has a target, or only the last that does.
        pairs: In place of `texts`, prompts with `clean`, `answer` and perhaps `wrong`. The logit is then answer minus
            wrong, at each prompt's last token. A set of answers stands for its mean logit. A phrase has no one logit.
        neurons: MLPs to split into their neurons, as layers or as names such as m10.

    Returns:
        The metric `nmae`, DLA's error in %, and the tables `heads`, `mlps`, `layers` and `parts`, whose rows add up to
        the logit. With `pairs`, the table `effects` has each prompt's heads and MLPs, and `pairs` has its logit.
        With `neurons`, the table `neurons` has each one's means. In a twin, `added_neurons` has the part of each MLP
        that its recipe built in.

    Example:
        >>> result = analyses.direct_effect(["gpt2", "gpt2:ln-free"], max_docs=4)
        >>> errors = result.summary.set_index(["metric", "checkpoint"])["value"]["nmae"]
        >>> float(errors["gpt2:ln-free"].round(2))
        0.0
    """
    return ask(direct_effect, locals())
