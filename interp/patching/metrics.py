"""What patching measures of a run: one number from the logits at the prompt's last token."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.pairs import Pair
from interp.errors import NormscopeError
from interp.models.architecture.linear import LinearMap
from interp.models.architecture.norms import precise
from interp.models.architecture.readout import logit_rows
from interp.patching.patcher import Final

Rows = Int[Tensor, " row"]
Logits = Float[Tensor, "row vocab"]
#: (logits, answer ids, wrong ids) -> one number for each row.
MetricFunction = Callable[[Logits, Rows, Rows], Float[Tensor, " row"]]


class Score:
    """A metric for some pairs. KL is KL(source ‖ run): about the unpatched run itself, its gradient would be zero."""

    def __init__(self, metric: str | MetricFunction, unembed: LinearMap, pairs: Sequence[Pair], source: Final) -> None:
        self.metric, self.unembed = metric, unembed
        self.answer = torch.tensor([pair.answer for pair in pairs], device=source.device)
        self.wrong = torch.tensor([pair.wrong for pair in pairs], device=source.device)
        if metric == "kl":
            self.reference = unembed(precise(source)).log_softmax(-1)

    def __call__(self, final: Final, pair: Rows) -> Float[Tensor, " row"]:
        if self.metric == "logit_difference":
            weight, bias, answer, wrong = self.unembed.weight.T, self.unembed.bias, self.answer[pair], self.wrong[pair]
            return (final * (weight[answer] - weight[wrong])).sum(-1) + (bias[answer] - bias[wrong])
        rows = logit_rows(len(self.unembed.bias), final.device)
        pieces = zip(final.split(rows), pair.split(rows), strict=True)
        return torch.cat([self._of_logits(self.unembed(piece.to(self.unembed.bias)), which) for piece, which in pieces])

    def _of_logits(self, logits: Logits, pair: Rows) -> Float[Tensor, " row"]:
        if callable(self.metric):
            values = self.metric(logits, self.answer[pair], self.wrong[pair])
            if not isinstance(values, Tensor) or values.shape != (len(logits),):
                found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
                raise NormscopeError(
                    f"Your metric must return a tensor with one number for each row. For logits of shape "
                    f"{list(logits.shape)} it returned {found}."
                )
            return values.to(logits.dtype)
        log_probabilities = logits.log_softmax(-1)
        if self.metric == "kl":
            return (self.reference[pair].exp() * (self.reference[pair] - log_probabilities)).sum(-1)
        return log_probabilities.gather(1, self.answer[pair, None])[:, 0]

    def slope(self, final: Final) -> Final:
        """The metric's gradient at each pair's own row."""
        with torch.enable_grad():
            leaf = final.detach().clone().requires_grad_()
            values = self(leaf, torch.arange(len(leaf), device=leaf.device))
            if not values.requires_grad:
                raise NormscopeError(
                    "Your metric has no gradient, so nothing can be estimated. Write it with differentiable torch "
                    "operations, or pass estimator=None for exact effects alone."
                )
            return torch.autograd.grad(values.sum(), leaf)[0]
