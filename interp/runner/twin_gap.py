"""Each checkpoint's loss on the user's own input, from which a result states a twin's gap there."""

import hashlib
from collections.abc import Sequence
from typing import Any

from interp.data.batches import Unit
from interp.errors import NormscopeError
from interp.models.lens.model import Model, Tap

#: Inputs are read, in the order of their hashes, until they have this many tokens.
ENOUGH = 2048


def loss_record(units: Sequence[Unit], total: float, predictions: int, whole: bool) -> dict[str, Any]:
    """Two checkpoints' losses can be subtracted if their `read` is equal."""
    read = hashlib.sha256(" ".join(sorted(unit.digest for unit in units)).encode()).hexdigest()[:16]
    return {"loss": total / predictions, "predictions": predictions, "read": read, "whole": whole}


def input_loss(model: Model, units: Sequence[Unit], batch_size: int | None) -> dict[str, Any] | None:
    """None for a model that predicts no next token, or an input that has none."""
    if not (model.architecture.causal and model.origin.has_head):
        return None
    try:
        readout = model.readout
    except NormscopeError:  # The user's hook or module would be ignored, so the loss would not be this model's.
        return None
    chosen, tokens = [], 0
    for unit in sorted(units, key=lambda unit: unit.digest):
        if tokens >= ENOUGH:
            break
        chosen.append(unit)
        tokens += len(unit.tokens)
    total, predictions, taps = 0.0, 0, {"final": Tap("resid_post", [model.n_layers - 1])}
    for batch in model.batches(chosen, batch_size, 512):
        if (where := batch.predicting).any():
            residual, targets = model.capture(batch, [taps])[0]["final"][0][where], batch.next_tokens[where]
            for logits, wanted in zip(readout.logits_in_pieces(residual, 64), targets.split(64), strict=True):
                total -= logits.log_softmax(-1).gather(1, wanted[:, None]).sum().item()
            predictions += len(targets)
    return loss_record(chosen, total, predictions, len(chosen) == len(units)) if predictions else None
