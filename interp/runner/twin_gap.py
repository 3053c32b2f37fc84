"""Each checkpoint's loss on the user's own input, from which a result states a twin's gap there."""

from collections.abc import Sequence
from typing import Any

import torch

from interp.data.batches import Unit, text_digest
from interp.data.pairs import Pair
from interp.errors import NormscopeError
from interp.models.lens.model import Model, Tap
from interp.patching.groups import Grouping
from interp.patching.metrics import Score
from interp.patching.replacement import Replacement

#: Inputs are read, in the order of their hashes, until they have this many tokens.
ENOUGH = 2048


def loss_record(
    units: Sequence[Unit], total: float, predictions: int, whole: bool, of: str = "tokens"
) -> dict[str, Any]:
    """The loss `of` "tokens" or "answers". Two checkpoints' losses can be subtracted if their `read` is equal."""
    read = text_digest(" ".join(sorted(unit.digest for unit in units)))
    return {"loss": total / predictions, "predictions": predictions, "read": read, "whole": whole, "of": of}


def _answer_loss(model: Model, pairs: Sequence[Unit], batch_size: int | None, whole: bool) -> dict[str, Any]:
    """The mean of −log p(any answer) after the clean prompts. A twin can match a prompt well and its answer badly."""
    total, grouping = 0.0, Grouping(model, pairs, "log_probability", Replacement("zero"), "live")
    for passes in grouping.over(model.batches(pairs, batch_size, 512)):
        final, rows = passes.run(passes.embedded["clean"], ()).final, torch.arange(len(passes.pairs))
        total -= Score("log_probability", model.unembed, passes.pairs, final)(final, rows.to(model.device)).sum().item()
    return loss_record(pairs, total, len(pairs), whole, of="answers")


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
    if all(isinstance(unit, Pair) and unit.answers for unit in units):
        try:
            return _answer_loss(model, chosen, batch_size, whole=len(chosen) == len(units))
        except NormscopeError:  # The user's hooks cannot be run in this way.
            return None
    total, predictions, taps = 0.0, 0, {"final": Tap("resid_post", [model.n_layers - 1])}
    for batch in model.batches(chosen, batch_size, 512):
        if (where := batch.predicting).any():
            residual, targets = model.capture(batch, [taps])[0]["final"][0][where], batch.next_tokens[where]
            for logits, wanted in zip(readout.logits_in_pieces(residual, 64), targets.split(64), strict=True):
                total -= logits.log_softmax(-1).gather(1, wanted[:, None]).sum().item()
            predictions += len(targets)
    return loss_record(chosen, total, predictions, len(chosen) == len(units)) if predictions else None
