"""Train the refitted student on the KL divergence from the teacher's next-token distribution."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.errors import NormscopeError
from interp.models.plain import PlainModel
from interp.removal.fold import Head
from interp.removal.precision import fast_matmuls, has_fast_bfloat16
from interp.removal.recipes import Recipe
from interp.training.loop import train, warmup_then_decay

Tokens = Int[Tensor, "row position"]

_CHUNK = 128  # tokens whose logits are held at once
_LEAST_SIZE = 1e-3  # So that a tensor that starts at zero still learns.


def divergence(
    theirs: Float[Tensor, "token d_model"], ours: Float[Tensor, "token d_model"], head: Head
) -> Float[Tensor, ""]:
    """The mean KL(teacher ‖ student) under one frozen head, differentiable in `ours`.

    Its gradient is (q − p) · W, so it is found chunk by chunk and no logits are kept for the backward pass.
    """
    total, gradients = torch.zeros((), device=ours.device), []
    with torch.no_grad():
        for pair in zip(theirs.split(_CHUNK), ours.split(_CHUNK), strict=True):
            log_p, log_q = (
                (x.to(head.weight) @ head.weight.T).to(head.bias).add_(head.bias).log_softmax(-1) for x in pair
            )
            p = log_p.exp()
            total += log_p.sub_(log_q).mul_(p).sum()
            gradients.append(log_q.exp_().sub_(p).to(head.weight) @ head.weight)
    linear = (torch.cat(gradients).to(head.bias) * ours).sum()
    return (total + (linear - linear.detach())) / len(ours)


def distil(
    teacher: PlainModel,
    student: PlainModel,
    last: nn.Linear,
    head: Head,
    batches: Sequence[Tokens],
    recipe: Recipe,
    on_step: Callable[[Tokens], object],
) -> Head:
    """Train all but the token embedding and the head. Returns the head with `last`, the map into it, folded in."""
    device = head.weight.device
    fast = Head(head.weight.bfloat16(), head.bias) if has_fast_bfloat16(device) else head
    modules = [
        last,
        *student.embeddings[1:],
        *(part for layer in student.sublayers for part in (layer.norm, layer.module)),
    ]
    parameters = [parameter.requires_grad_() for module in modules for parameter in module.parameters()]
    groups = [
        {"params": [p], "lr": recipe.learning_rate * max(p.abs().median().item(), _LEAST_SIZE)} for p in parameters
    ]

    def loss(tokens: Tokens) -> Float[Tensor, ""]:
        with fast_matmuls(device):
            theirs, ours = teacher.final(tokens), last(student.final(tokens))
        return divergence(theirs.flatten(0, 1), ours.flatten(0, 1), fast)

    optimizer = torch.optim.Adam(groups, betas=recipe.betas, fused=True)
    task = nn.Module()
    task.forward = loss
    outcome = train(
        task,
        optimizer,
        lambda step: [batches[step]],
        len(batches),
        schedule=warmup_then_decay(recipe.warmup, len(batches)),
        on_step=lambda step, _: on_step(batches[step]) and None,
    )
    if outcome.diverged_at is not None:
        raise NormscopeError(f"Distillation diverged at step {outcome.diverged_at}, so no twin was written.")
    with torch.no_grad():
        return Head(head.weight @ last.weight, head.bias + head.weight @ last.bias)
