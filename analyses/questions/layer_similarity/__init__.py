"""Do the middle layers share one representation space?

The states are the embedding and the residual after each step of a plan. Between two states x and y:

    flattened = mean over documents of cos(x, y), with positions × width as one vector (Sun et al., arXiv 2407.09298)
    per token = mean over tokens after position 0 of cos(x_t, y_t)

The first token's residual can be so large that it alone decides the first measure. The second shows whether it did.
"""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Device, DType, Flag, Models, Result, Texts
from interp.layer_plans.plan import Plan
from interp.validation import SCALAR, Count, Whole

OnePlan = Annotated[Plan | str | list[Any], PlainValidator(lambda plan: Plan(plan)), Flag(str)]
Cosine = Annotated[float, Field(strict=True, gt=0, lt=1), SCALAR, "a cosine between 0 and 1"]


@analysis("LayerSimilarity", report=Section(9, at_most={"max_docs": 6, "max_tokens": 24}))
def layer_similarity(
    models: Models,
    texts: Texts | None = None,
    *,
    plan: OnePlan | None = None,
    threshold: Cosine = 0.8,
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
    """The cosine between the residuals at every two depths, flattened and per token, and the variance at each.

    Args:
        plan: An `interp.Plan`, or its list or JSON, such as [0, 1, [2, 3], 4]. By default, the layers in their own
            order.
        threshold: A block is the longest run of three or more states whose cosines all reach this.

    Returns:
        The tables `cosines`, `variance`, and `blocks`, which says whether the flattened block survives per token.

    Example:
        >>> result = analyses.layer_similarity("gpt2", plan=[0, 0, 1], max_docs=2)
        >>> result.tables["variance"]["layers"].tolist()
        ['embedding', '0', '0', '1']
    """
    return ask(layer_similarity, locals())
