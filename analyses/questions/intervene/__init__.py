"""What does a task's score, or the loss on text, do when you add a vector or replace a direction or some components?

At strength s, with v a vector, u its direction and r the replacement that `ablation` gives, an activation x becomes

    Add(v)                 x + s · v
    Replace(v)             x + s · ((r − x) · u) u
    Replace(components)    x + s · (r − x), in those heads, MLPs and neurons

An edit changes a token's σ, so every later norm rescales all that the token holds. `norms="both"` shows by how much.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, PlainValidator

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
from analyses.questions.intervene.arguments import EDITS_HELP, checked_edits, typed_edits
from interp.validation import SCALAR, Count, Several, Whole

Edits = Annotated[Any, PlainValidator(checked_edits), Flag(list[str], EDITS_HELP, typed_edits)]
Strength = Annotated[float, Field(strict=True, allow_inf_nan=False), SCALAR, "a finite number, or a list of them"]


@analysis("Intervene")
def intervene(
    models: Models,
    texts: Texts | None = None,
    *,
    pairs: Pairs | None = None,
    edits: Edits = None,
    strengths: Annotated[Several[Strength], DISTINCT] = 1.0,
    random: Whole = 5,
    ablation: Ablation = "mean",
    metric: MetricName | Callable[..., Any] | None = None,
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
    """Steer with a vector, or replace a direction, heads, MLPs or neurons, over a sweep of strengths.

    Args:
        pairs: In place of `texts`, a task's prompts. See `interp.read_pairs`.
        edits: An `interp.Add` or an `interp.Replace`, or a list of them, which are applied together in one pass.
        strengths: One strength or several. Each scales all the edits, and the summary gives the last.
        random: How many times to repeat the sweep with a random direction of the same length in each vector's place.
        ablation: What a `Replace` puts in: the mean over the input, each position's or role's own mean, the value on
            the pair's corrupt prompt or on another prompt of the input, or zero.
        metric: By default `loss` on text and `logit_difference` on pairs. `kl` is measured from the untouched run. In
            Python it may be a function of the last token, (logits [row, vocab], answer [row], wrong [row]) -> [row].

    Returns:
        The metrics `clean` and, at the last strength, `edited`, `effect` (`edited` minus `clean`) and `random_effect`.
        The table `strengths` has the sweep, `random` each random direction's, `pairs` or `documents` each input's, and
        `vectors` the vectors. With two checkpoints, `component_differences` compares them at each strength.

    Example:
        >>> pairs = interp.ioi(8, names=["Mary", "John"])
        >>> edit = interp.Add(interp.MeanDifference(pairs, at="S2"), layer=1, at="S2")
        >>> result = analyses.intervene("gpt2", pairs=pairs, edits=edit, strengths=[0, 1, 2], random=1)
        >>> result.tables["strengths"]["strength"].tolist()
        [0.0, 1.0, 2.0]
    """
    return ask(intervene, locals())
