"""Loss, entropy and divergences, in nats, over the last axis.

Powers are taken in base 2, because on an AMD CPU PyTorch's `exp2` is about four times as fast as its `exp`.
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor

LogProbs = Float[Tensor, "*tokens vocab"]
PerToken = Float[Tensor, "*tokens"]

BITS_PER_NAT = 1 / math.log(2)


def _probabilities(log_p: LogProbs) -> Float[Tensor, "*tokens vocab"]:
    return (log_p * BITS_PER_NAT).exp2_()


def entropy(log_p: LogProbs) -> PerToken:
    return -(_probabilities(log_p) * log_p).sum(-1)


def kl(log_p: LogProbs, log_q: LogProbs) -> PerToken:
    """KL(p ‖ q): what is lost by using q where p is right."""
    return (_probabilities(log_p) * (log_p - log_q)).sum(-1)


def jsd(log_p: LogProbs, log_q: LogProbs) -> PerToken:
    """The Jensen–Shannon divergence, with no square root."""
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    return (kl(log_p, log_mean) + kl(log_q, log_mean)) / 2
