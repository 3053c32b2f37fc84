"""Which edges does a task depend on?

An edge joins a sender (the input, a head or an MLP) to a later receiver (a head's q, k or v, an MLP or the logits).
Its effect is the change in the metric when that receiver alone reads the sender's output from the corrupt prompt.
Every effect can be patched exactly, or estimated and then patched until the error is below a tolerance. EAP-IG (arXiv
2403.17806) gives a score that ranks edges into circuits, and is no estimate of their effects.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from analyses.declaration import analysis, ask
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
from interp.validation import SCALAR, Count, Several, Whole

EdgeEstimators = Annotated[
    Several[Literal["auto", "local", "gradient", "integrated"]],
    DISTINCT,
    Flag(list[str], "Any of local, gradient and integrated; or none.", lambda x: None if x == ["none"] else x),
]
Tolerance = Annotated[float, Field(strict=True, gt=0, lt=1), SCALAR, "a share between 0 and 1, such as 0.02 for 2%"]
Exact = Annotated[
    StrictBool | Annotated[Several[str], DISTINCT],
    Flag(list[str], "Alone, patch every edge. Or name some, as in 'a9.h9->logits'.", lambda edges: edges or True),
    "True, False or a list of edges",
]


@analysis("EdgePatching")
def edge_patching(
    models: Models,
    pairs: Pairs | None = None,
    *,
    texts: Texts | None = None,
    estimator: EdgeEstimators | None = "auto",
    tolerance: Tolerance | None = None,
    steps: Count = 5,
    exact: Exact = False,
    screen: Count | None = None,
    audit: Count = 32,
    ablation: Ablation | None = None,
    metric: MetricName | Callable[..., Any] | None = None,
    drawn: Count = 50,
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
    """The effect of replacing each edge of the model's graph, estimated or exact. `interp.Circuit` reads the result.

    Args:
        pairs: Dicts, a DataFrame or a file; see `interp.read_pairs`. Left out, they come from `interp.ioi`: `max_docs`
            of them, or 32.
        texts: In place of `pairs`, plain text. Each document counts once, whatever its length.
        estimator: One or several of `local` (the receiver exactly, and the gradient from there), `gradient` (EAP, arXiv
            2310.10348) and `integrated` (EAP-IG, a ranking score). None gives exact effects alone. `auto` is `local`
            with a `tolerance`, and otherwise `integrated`.
        tolerance: Patch edges, in rounds, until Σ |effect − exact| / Σ |exact| over all pairs and edges is below this
            share, such as 0.02. Each checkpoint chooses its own edges.
        steps: How many gradients `integrated` averages.
        exact: True patches every edge, at about 8 TFLOP a pair on GPT-2. A list of edges, or a Circuit, patches those.
        screen: Patch exactly this many edges: those with the largest mean estimate in the first checkpoint.
        audit: With `screen` or `tolerance`, how many other edges to patch in each pair, at random, to estimate the
            whole error. A `tolerance` draws at least 96 over all the pairs.
        ablation: What replaces a sender's output: by default its value on the corrupt prompt, or on text its value on
            another document (`resample`). Or its mean over the input, or zero.
        metric: What to measure, as in `patching`: by default `logit_difference` on pairs and `loss` on text.
        drawn: How many of the largest edges the figure takes, before pruning.

    Returns:
        The metrics `gap` and, where edges were patched, `attribution_nmae`. A `tolerance` adds `patched_edges` and
        `remaining_nmae`, the error that is left, in percent. The table `edges` has a row for each edge and estimator,
        in the metric's own unit: the estimator's mean `attribution`, the mean `exact` effect if the edge was patched,
        and `effect`, which is the second if there is one and else the first. The other tables are `circuit` (what is
        drawn), `largest`, `pairs`, `folds` and `errors`.

    Example:
        >>> result = analyses.edge_patching("gpt2", max_docs=4, tolerance=0.02)
        >>> largest = result.tables["edges"].nsmallest(5, "effect")[["edge", "effect", "exact"]]
    """
    return ask(edge_patching, locals())
