"""A control for "merely a worse model": the original with its norms, and noise on its weights.

The noise is scaled until the model is as far from the original, in KL, as the twin is. Both distances are taken on the
bundled sample, which no twin is fitted on.
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch
from interp.data.encoder import Encoder
from interp.errors import NormscopeError
from interp.removal.divergence import divergence
from interp.removal.editable_model import EditableModel
from interp.removal.fidelity.probes import probe_rows
from interp.removal.fold import Unembedding

_FIRST_TRY, _TOLERANCE, _TRIES = 0.1, 0.02, 12


@torch.no_grad()
def add_matched_noise(model: EditableModel, encoder: Encoder, target: float, seed: int) -> dict[str, float]:
    """Add Gaussian noise, in place, to the matrices that a twin trains. Returns its size and the KL that it gives.

    The size is the noise's standard deviation over each matrix's median absolute weight.
    """
    unembed = model.module.get_output_embeddings().weight
    batch = Batch.of(probe_rows(encoder, 0)["sample"], unembed.device)
    head = Unembedding(unembed, unembed.new_zeros(len(unembed)))
    weights = [linear.weight for branch in model.branches for linear in (*branch.readers, branch.writer)]
    clean = [weight.to("cpu", copy=True) for weight in weights]

    def final() -> Float[Tensor, "token d_model"]:
        return model.final(batch.tokens)[batch.predicting]

    theirs, noise, low, high = final(), _FIRST_TRY, 0.0, math.inf
    for _ in range(_TRIES):
        random = torch.Generator().manual_seed(seed)
        for weight, start in zip(weights, clean, strict=True):
            weight.copy_(start + noise * start.abs().median() * torch.randn(start.shape, generator=random))
        found = divergence(theirs, final(), head).item()
        if abs(found - target) <= _TOLERANCE * target:
            return {"noise": noise, "kl": found, "twin_kl": target}
        low, high = (noise, high) if found < target else (low, noise)
        guess = noise * math.sqrt(target / max(found, 1e-12))  # The KL is quadratic in small noise.
        noise = guess if low < guess < high else (low + high) / 2
    raise NormscopeError(f"No size of noise gave the twin's KL of {target:.3g} nats, so no control was written.")
