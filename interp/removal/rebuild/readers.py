"""Correct each reader for the σ that its norm no longer divides by.

With δ = σ/σ̄ − 1, a frozen norm makes a reader's output a too large by δ·a. δ is nearly linear in the residual, so the
reader can subtract δ̂·m for one fixed vector m. Plain least squares would take m to be the mean of a, and that is worse
than no correction: the mean key is far from any key that is attended to, and the mean neuron is off. So each token is
weighted by what its error costs in KL, head by head and neuron by neuron:

    m = argmin Σ_tokens (g · (error − δ·m))²,    g the gradient of a random, Fisher-distributed projection of the logits
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.models.architecture.linear import matrix
from interp.models.module_hooks import watching
from interp.removal.divergence import fisher_noise
from interp.removal.editable_model import EditableModel
from interp.removal.fold import Unembedding
from interp.removal.precision import fast_matmuls
from interp.removal.rebuild.ridge import Moments
from interp.removal.rebuild.survey import Survey, Tokens
from interp.removal.recipes import Rebuild
from interp.removal.settings import ReaderSettings


@dataclass
class Calibration:
    """What the later stages need to know of the original, on the calibration batches."""

    batches: Sequence[Tokens]
    sinks: list[Bool[Tensor, "row position"]] = field(default_factory=list)
    ordinary: list[Bool[Tensor, "row position"]] = field(default_factory=list)  # The rest, but for each row's last.
    finals: list[Float[Tensor, "token d_model"]] = field(default_factory=list)  # The final norm's output, for those.
    inputs: dict[int, Moments] = field(default_factory=lambda: defaultdict(Moments))  # By branch, what readers read.
    curvature: Moments = field(default_factory=Moments)  # Its covariance is the KL's mean Hessian in the final state.


class _Shift:
    """The normal equations for one reader's m, in blocks of outputs."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.gram: Any = 0
        self.cross: Any = 0

    def add(
        self, gradient: Float[Tensor, "token out"], error: Float[Tensor, "token out"], delta: Float[Tensor, "token 1"]
    ) -> None:
        gradient, error = (x.unflatten(1, (-1, self.block)).transpose(0, 1) for x in (gradient, error))
        weighted = gradient * delta
        self.gram += weighted.mT @ weighted if self.block > 1 else weighted.square().sum(1, keepdim=True)
        self.cross += (weighted * (gradient * error).sum(-1, keepdim=True)).sum(1)

    def solve(self, penalty: float) -> Float[Tensor, " out"]:
        gram, cross = self.gram.cpu().double(), self.cross.cpu().double()
        sizes = gram.diagonal(dim1=1, dim2=2)
        sizes += penalty * (sizes.mean(1, keepdim=True) if self.block > 1 else sizes.median()) + 1e-30
        return torch.linalg.solve(gram, cross).flatten().to(self.cross)


def _rescale_tokens(student: EditableModel, seen: Survey, settings: ReaderSettings) -> int:
    """Give every token's embedding the usual σ. Returns how many branches read the embedding alone, and so are right.

    No linear estimate of σ holds over the whole vocabulary, and rare tokens would lose induction. The stream changes
    too, so this is done only where the first block's output drowns the embedding.
    """
    if seen.scales[0] > settings.small_embedding * seen.scales[2]:
        return 0
    tokens, *positions = (student.scale(embedding.weight).square() for embedding in student.embeddings)
    sizes = (tokens + sum(variances.median() for variances in positions)).sqrt()
    student.embeddings[0].weight *= (seen.scales[0] / sizes).clamp(1 / settings.most_rescaled, settings.most_rescaled)[
        :, None
    ]
    return 1 + student.architecture.parallel


@torch.no_grad()
def correct_readers(
    teacher: EditableModel,
    student: EditableModel,
    head: Unembedding,
    seen: Survey,
    batches: Sequence[Tokens],
    recipe: Rebuild,
    on_batch: Callable[[], object],
) -> Calibration:
    """`student` is a copy of the folded `teacher`, with its norms frozen or replaced."""
    found = Calibration(batches)
    shifts = {
        reader: _Shift(1 if sublayer.activation else teacher.d_head)
        for sublayer in teacher.branches
        for reader in sublayer.readers
    }
    for tokens in batches:
        with torch.enable_grad(), fast_matmuls(tokens.device), watching(teacher.norms, shifts) as (residuals, outputs):
            embedded = teacher.embeddings[0](tokens).requires_grad_()
            final = teacher.module.base_model(inputs_embeds=embedded, use_cache=False).last_hidden_state
        sinks, ordinary = seen.kinds(teacher, residuals)
        found.sinks.append(sinks)
        ordinary[:, -1] = False  # It predicts nothing, and GPT-2 never trained its last position's embedding.
        noise = torch.zeros_like(final)
        noise[ordinary] = fisher_noise(final[ordinary], head, recipe.samples)
        gradients = dict(zip(outputs, torch.autograd.grad(final, list(outputs.values()), noise), strict=True))
        for branch, (old, new) in enumerate(zip(teacher.branches, student.branches, strict=True)):
            x = residuals[old.norm][ordinary]
            delta, read = teacher.scale(x)[:, None] / seen.scales[branch] - 1, new.norm(x)
            found.inputs[branch].add(read, delta)
            for reader in old.readers:
                with fast_matmuls(tokens.device):
                    error = (read - old.norm(x)) @ matrix(reader)
                shifts[reader].add(gradients[reader][ordinary].float(), error.float(), delta)
        found.ordinary.append(ordinary)
        found.finals.append(final[ordinary])
        found.curvature.add(noise[ordinary])
        on_batch()

    for branch in range(_rescale_tokens(student, seen, recipe.readers), len(student.branches)):
        old, new = teacher.branches[branch], student.branches[branch]
        probe, offset = found.inputs[branch].solve(recipe.readers.probe_penalty)
        for theirs, ours in zip(old.readers, new.readers, strict=True):
            shift = shifts[theirs].solve(recipe.readers.shift_penalty)
            matrix(ours).sub_(probe * shift)
            ours.bias -= offset * shift
    return found
