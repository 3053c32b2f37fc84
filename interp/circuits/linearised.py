"""A metric as a function of a few quantities that are nearly linear in the stream, for an estimate to take slopes of.

probability_difference   log p(any answer) and log p(any wrong one), which are exponentiated afterwards
kl from the clean run    random sums of log-probabilities. Its gradient is zero, and it is half their mean square
any other                the metric itself. Every other named metric is linear in log-probabilities
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.patching.metrics import Final, Index, RowLogits, Score

#: Given each quantity's change, the metric's.
Effect = Callable[[Float[Tensor, "quantity pair edge"]], Float[Tensor, "pair edge"]]
#: The mean of this many squares has a relative standard deviation of √(2/16), or 35%.
KL_PROBES = 16


@dataclass(frozen=True)
class Linearised:
    slopes: Float[Tensor, "quantity pair read d_model"]  # At the final norm's output.
    effect: Effect
    #: The same for changes whose signs are unknown, so that they cannot cancel. It is proportional to them.
    size: Effect


def _slope(quantity: Callable[[Final], Float[Tensor, " pair"]], final: Final) -> Final:
    with torch.enable_grad():
        leaf = final.detach().clone().requires_grad_()
        return torch.autograd.grad(quantity(leaf).sum(), leaf)[0]


def _probability_difference(score: Score, final: Final, everyone: Index) -> Linearised:
    def side(index: int, final: Final) -> Float[Tensor, " pair"]:
        return score.by_side(final, everyone)[:, index]

    right, wrong = score.by_side(final, everyone).exp().T[..., None]
    slopes = torch.stack([_slope(partial(side, index), final) for index in range(2)])
    return Linearised(
        slopes,
        lambda change: right * change[0].expm1() - wrong * change[1].expm1(),
        lambda change: right * change[0] + wrong * change[1],
    )


def _kl_from_itself(score: Score, final: Final, everyone: Index) -> Linearised:
    """To second order KL is ½ Σ p (Δ log p)², which is ½ the mean of (Σ ±√p Δ log p)² over random signs."""

    def signs(count: int, seed: int) -> Tensor:
        return torch.randint(2, (count,), generator=torch.Generator().manual_seed(seed)).to(final) * 2 - 1

    def probe(seed: int, final: Final) -> Float[Tensor, " pair"]:
        of_tokens = signs(len(score.unembed.bias), seed)
        # Rows end in one column, so a sign that is counted from the end does not depend on the batch.
        of_columns = signs(final.shape[1], KL_PROBES + seed).flip(0)

        def measure(logits: RowLogits, pair: Index, read: Index) -> Float[Tensor, "row 1"]:
            log_p = logits.log_softmax(-1)
            return ((log_p.detach() / 2).exp() * log_p * of_tokens).sum(-1, keepdim=True) * of_columns[read, None]

        return score.over_vocabulary(measure, final, everyone).sum((1, 2))

    slopes = torch.stack([_slope(partial(probe, seed), final) for seed in range(KL_PROBES)])

    def effect(change: Tensor) -> Tensor:
        return change.square().mean(0) / (2 * score.counts.clamp(min=1)[:, None])

    return Linearised(slopes, effect, lambda change: effect(change).sqrt())


def linearised(score: Score, final: Final) -> Linearised:
    """The metric about `final`, which has a row for each of its pairs."""
    everyone = torch.arange(len(final), device=final.device)
    if score.metric == "probability_difference":
        return _probability_difference(score, final, everyone)
    if score.metric == "kl" and torch.equal(score.reference, final):
        return _kl_from_itself(score, final, everyone)
    return Linearised(score.slope(final)[None], lambda change: change[0], lambda change: change[0])
