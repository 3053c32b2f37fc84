"""Which tokens does a head, an MLP or a neuron raise and lower?

A component's output c, at a token whose final residual is r, adds u · c / σ(r) to the logit whose direction is u. That
is its direct logit attribution, here for the whole vocabulary. Logits are centred, since their mean changes nothing.
"""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator

from analyses.declaration import analysis, ask
from analyses.options import At, By, Components, Device, DType, Models, Pairs, Result, Texts
from interp.components import ADDED
from interp.validation import Count, Whole, as_list


def _whole_mlps(given: Any) -> Any:
    """A twin's "m5.added" is shown with m5, so it stands for that MLP."""
    if given is None or isinstance(given, tuple):
        return given
    return [entry.removesuffix(ADDED) if isinstance(entry, str) else entry for entry in as_list(given)]


@analysis("Writes")
def writes(
    models: Models,
    texts: Texts | None = None,
    *,
    pairs: Pairs | None = None,
    components: Annotated[Components, BeforeValidator(_whole_mlps)] = None,
    at: At = -1,
    top: Count = 10,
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
    """The tokens whose logits a head, an MLP or a neuron raises and lowers most, directly, on your prompts.

    The neurons that a twin's recipe added to an MLP are shown apart, as in `m5.added`, and marked as built in.

    Args:
        pairs: In place of `texts`, prompts with `clean` and perhaps `roles`.
        components: One or a list, such as "a10.h9", "m0" or "m0.n1457". By default every head and MLP.
        at: A role, a position or a list of them. The BOS counts, and -1 is the last token. None is every position.
        top: How many tokens to keep at each end.

    Returns:
        The table `tokens`, with each `component`'s mean `logit` for each `token`, from the most raised to the most
        lowered. The metric `length`, and the table `components`, give an output's length as a share of the final
        residual's.

    Example:
        >>> result = analyses.writes("gpt2", pairs=[{"clean": "Mary went home early because"}], components="a2.h1")
        >>> list(result.tables["tokens"].columns[:5])
        ['checkpoint', 'component', 'token', 'token_id', 'logit']
    """
    return ask(writes, locals())
