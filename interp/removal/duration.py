"""Say how long a twin will take on this machine, from the time of one forward pass."""

import time

import torch
from jaxtyping import Int
from torch import Tensor

from interp import processes
from interp.removal.editable_model import EditableModel
from interp.removal.precision import fast_matmuls
from interp.removal.recipes import Recipe

#: Work in passes of one batch, through the blocks and through the unembedding.
_DISTILLING, _FINE_TUNING = (4.2, 1.4), (3.2, 3.2)  # For each batch of a step.
_REFITTING = (130.0, 0.0)  # With the classifier of sinks, in a rotary model.
_REBUILDING, _MEASURING = (75.0, 10.0), (22.0, 16.0)
_GATED = 1.8  # How much longer all of that takes in a gated model, which needs clamps. Measured on SmolLM2-135M.


@torch.no_grad()
def expected_seconds(model: EditableModel, tokens: Int[Tensor, "row position"], recipe: Recipe, steps: int) -> float:
    """For the closed-form stage, `steps` steps and the fidelity card. `tokens` is one batch."""

    def now(x: Tensor) -> float:
        x.flatten()[0].item()  # Waits for the device.
        return time.monotonic()

    with fast_matmuls(tokens.device):
        start = now(model.final(tokens[:1, :8]))  # A device's first call is slow.
        middle = now(final := model.final(tokens))
        end = now(model.module.get_output_embeddings()(final[:1]))
    work = [(_MEASURING, 1.0), (_REBUILDING, recipe.distils)]
    work += [(_REFITTING, recipe.distils and model.architecture.rotary)]
    work += [(_DISTILLING if recipe.distils else _FINE_TUNING, steps * recipe.accumulate / processes.count())]
    blocks, head = middle - start, (end - middle) * len(tokens)
    seconds = sum(times * (passes[0] * blocks + passes[1] * head) for passes, times in work)
    return seconds * (_GATED if recipe.distils and model.architecture.gated else 1.0)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return "a minute or less" if seconds < 60 else "about a minute"
    return f"about {seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"about {seconds / 3600:.0f} hours"
