"""The KL divergence between two final states under one head, and its curvature."""

import torch
from jaxtyping import Float
from torch import Tensor

from interp.removal.fold import Unembedding

States = Float[Tensor, "token d_model"]

_CHUNK = 128  # tokens whose logits are held at once


def _logits(x: States, head: Unembedding) -> Float[Tensor, "token vocab"]:
    return (x.to(head.weight) @ head.weight.T).to(head.bias).add_(head.bias)


def _sampled(theirs: States, head: Unembedding, samples: int) -> Unembedding:
    """A head over some of the vocabulary: all that these tokens are likely to predict, and a sample of the rest.

    A word is kept with probability `samples` times its expected count, and its logit is raised to stand for the words
    that were dropped. The KL on such a head is close to the full one, and is zero wherever that is.
    """
    if not samples:
        return head
    chance = _logits(theirs, head).softmax(-1).sum(0).mul_(samples).clamp_(max=1)
    kept = torch.rand_like(chance) < chance
    return Unembedding(head.weight[kept], head.bias[kept] - chance[kept].log())


def divergence(
    theirs: States, ours: States, head: Unembedding, samples: int = 0, weights: Float[Tensor, " token"] | None = None
) -> Float[Tensor, ""]:
    """The mean KL(teacher ‖ student), differentiable in `ours`. Without `samples`, over the whole vocabulary.

    Its gradient is (q − p) · W, so it is found chunk by chunk and no logits are kept for the backward pass.
    """
    total, gradients = torch.zeros((), device=ours.device), []
    weights = torch.ones_like(ours[:, 0]) if weights is None else weights
    with torch.no_grad(), torch.autocast(ours.device.type, enabled=False):
        for *pair, weight in zip(theirs.split(_CHUNK), ours.split(_CHUNK), weights.split(_CHUNK), strict=True):
            some = _sampled(pair[0], head, samples)
            log_p, log_q = (_logits(x, some).log_softmax(-1) for x in pair)
            p = log_p.exp()
            total += log_p.sub_(log_q).mul_(p).sum(-1) @ weight.to(p)
            gradients.append(log_q.exp_().sub_(p).to(some.weight) @ some.weight)
    linear = (torch.cat(gradients).to(head.bias) * ours * weights[:, None]).sum()
    return (total + (linear - linear.detach())) / weights.sum()


@torch.no_grad()
def fisher_noise(states: States, head: Unembedding, samples: int) -> States:
    """A random vector for each token, whose covariance is the KL's Hessian at that token.

    Sent backwards through a model, it shows how much an error in any activation would cost.
    """
    found = []
    for chunk in states.split(_CHUNK):
        some = _sampled(chunk, head, samples)
        p = _logits(chunk, some).softmax(-1)
        noise = p.sqrt() * torch.randn_like(p).sign()
        found.append((noise - p * noise.sum(-1, keepdim=True)).to(some.weight) @ some.weight)
    return torch.cat(found).to(states)
