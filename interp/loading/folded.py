"""`interp.weights`: a checkpoint's matrices with its norms folded in."""

import os

from transformers import PreTrainedModel

from interp.loading.checkpoints import load
from interp.models.lens.bridge import TransformerBridge
from interp.models.lens.folded_weights import FoldedWeights
from interp.models.lens.model import Model


def weights(model: str | os.PathLike[str] | PreTrainedModel | TransformerBridge) -> FoldedWeights:
    """The matrices with each norm's gain, bias and centring folded in. The model is left as it is.

    With constant norms, `resid @ W_Q + b_Q` is the query, exactly. With live norms it is `(resid / σ) @ W_Q + b_Q`,
    where σ is the norm's denominator at that token. A norm on q or k, or after a branch, also gives its gain and keeps
    its σ. Matrices that write to the stream are centred if every norm centres. Hooks have no effect on weights.
    A model with a clamp or a Dynamic Tanh is refused, since no matrix describes those.

    Args:
        model: A name, a folder or a loaded model.

    Returns:
        An object with TransformerLens's names and shapes, in float32 at least. `W_Q`, `W_K`, `W_V`, `W_O`, `W_in`,
        `W_gate`, `W_out` and their biases `b_Q` to `b_out` have the layer as their first axis. Indexing, as in
        `W_Q[9, 6]`, folds that layer alone, and `W_Q.tensor()` folds all. `W_E`, `W_pos`, `W_U` and `b_U` are plain
        tensors. The last two give the logits minus their mean, or under a soft cap the logits before it. `QK` and
        `OV` are each a `FactoredMatrix`. With rotary positions, `QK_at(n)` is QK for a key n tokens back, and `QK`
        is `QK_at(0)`. A layer's scores are multiplied by its entry of `score_scale`.

    Example:
        >>> weights = interp.weights("gpt2:ln-free")
        >>> weights.exact, weights.W_Q[1, 2].shape == weights.OV[1, 2].A.shape
        (True, True)
    """
    return FoldedWeights(Model(model if isinstance(model, TransformerBridge) else load(model)))
