"""What makes heads rest on the first token, and does that need the first token's huge residual?

The sink is the mean attention from the second half of a document's queries to position 0, as in arXiv 2604.14722.
With r the first token's mean residual halfway through the layers, a channel's `value` is its entry in r, and

    a neuron's value = its mean activation at position 0 × (its output weights · r / ‖r‖)

`passes.py` lists the interventions.
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import analysis, ask
from analyses.options import By, Device, DType, Indices, Models, Norms, Result, Resume, Texts
from interp.validation import Count, Whole


@analysis("SinkCauses")
def sink_causes(
    models: Models,
    texts: Texts | None = None,
    *,
    channels: Count = 3,
    writers: Count = 8,
    layers: Indices | None = None,
    norms: Norms = "live",
    by: By = None,
    resume: Resume = None,
    max_tokens: Count = 40,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """Find the first token's huge channels and the neurons that write them, and test what the attention sink needs.

    Each checkpoint finds its own channels and neurons, and gets the interventions that its weights allow.

    Args:
        channels: How many of the largest channels the keys ignore in the intervention "channels".
        writers: How many of the largest writers are zero at position 0 in the intervention "writers".
        layers: The layers whose heads are averaged. By default all but the first quarter and the last.

    Returns:
        The metrics `loss`, `attention`, `first_norm`, `later_huge`, `writers_first_norm`, `writers_sink_left` and
        `channels_sink_left`, and the tables `interventions`, `channels`, `writers` and `tokens`.

    Example:
        >>> result = analyses.sink_causes("gpt2", max_docs=2, norms="both")
        >>> left = result.tables["interventions"][["checkpoint", "intervention", "sink_left"]]
    """
    return ask(sink_causes, locals())
