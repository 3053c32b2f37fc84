"""Do some last-layer neurons set the model's confidence through the final norm?

An entropy neuron writes a long vector w that the unembedding barely reads, so it mostly moves the norm's scale.
Its score is |w| / (variance over tokens of cos(w, u_token)). Whether it works is tested by mean ablation:

    r' = r + (mean activation − activation) · w
    total effect: logits from r' / σ(r')        frozen effect: logits from r' / σ(r)

The score and the cumulative ablation follow Baroni et al. (arXiv 2507.02559). The frozen scale, the null space and
the random controls follow Stolfo et al., "Confidence Regulation Neurons in Language Models" (2024).
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Device, DType, Models, Norms, Result, Resume, Texts
from interp.validation import Count, Several, Whole


@analysis("EntropyNeurons", report=Section(5))
def entropy_neurons(
    models: Models,
    texts: Texts | None = None,
    *,
    neurons: Several[Whole] | None = None,
    controls: Whole = 5,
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
    """Find the last MLP's neurons that set confidence through the final norm, and ablate them.

    Each is set to its mean, once with the final norm's scale recomputed and once with it frozen. Neurons that the
    recipe of any twin in the call rewired are left out of the ranking and the controls, for every checkpoint.

    Args:
        neurons: Which to ablate, in the order of the cumulative ablation. By default the baseline's seven top scorers;
            a checkpoint of another shape uses its own.
        controls: How many random neurons to ablate for comparison.

    Returns:
        The metrics `total_effect`, `frozen_effect`, `control_effect`, `norm_share` and `entropy_change`. The tables are
        `neurons`, `controls`, `cumulative`, `scores` (every neuron) and `spectrum` (the unembedding).

    Example:
        >>> result = analyses.entropy_neurons("gpt2", neurons=[5, 3], max_docs=4)
        >>> result.tables["neurons"]["neuron"].tolist()
        [5, 3]
    """
    return ask(entropy_neurons, locals())
