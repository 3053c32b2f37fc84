"""Tell a rotary model's sinks from its other tokens, by a linear classifier on an early MLP's input.

A mistake can ruin a row: a missed first token leaves it with no sink, and a false sink loses its content.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from interp.removal.rebuild.neurons import WeightAndBias
from interp.removal.rebuild.survey import Mask, Tokens


@dataclass(frozen=True)
class SinkExamples:
    rows: Sequence[Tokens]
    sinks_in: Callable[[Tokens], Mask]  # Runs the original.
    vocabulary: int

    @cached_property
    def marked(self) -> list[tuple[Tokens, Mask]]:
        return [(tokens, self.sinks_in(tokens)) for tokens in self.rows]


def _logistic(x: Float[Tensor, "token d_model"], labels: Bool[Tensor, " token"]) -> WeightAndBias:
    """Logistic regression by Newton's method."""
    inputs, targets = nn.functional.pad(x.cpu().double(), (0, 1), value=1), labels.cpu().double()
    weight, penalty = inputs.new_zeros(inputs.shape[1]), torch.eye(inputs.shape[1]).double()
    penalty[-1, -1] = 1e-6
    for _ in range(14):
        p = (inputs @ weight).sigmoid()
        unsure = (curvature := p * (1 - p)) > 1e-5  # The other tokens add next to nothing to the Hessian.
        hessian = inputs[unsure].T @ (inputs[unsure] * curvature[unsure, None]) + penalty
        weight -= torch.linalg.solve(hessian, inputs.T @ (p - targets) + penalty @ weight)
    return weight[:-1, None].to(x), weight[-1:].to(x)


def sink_classifier(
    read: Callable[[Tokens], Float[Tensor, "row position d_model"]], examples: SinkExamples
) -> WeightAndBias:
    """`read` runs only the first layers, so it is cheap enough for every token that could come first.

    A row's second token is the likeliest false sink. So each two neighbours in the examples are tried as a row, and the
    classifier is fitted again with a batch of those that look most like a sink.
    """
    size, device = examples.rows[0].numel(), examples.rows[0].device
    first = torch.arange(examples.vocabulary, device=device)[:, None].split(size)
    marked = [*examples.marked, *((tokens, torch.ones_like(tokens, dtype=torch.bool)) for tokens in first)]
    x = torch.cat([read(tokens).flatten(0, 1) for tokens, _ in marked])
    labels = torch.cat([sinks.flatten() for _, sinks in marked])
    weight, _ = _logistic(x, labels)

    neighbours = [tokens.unfold(1, 2, 1).flatten(0, 1) for tokens in examples.rows if tokens.shape[1] > 1]
    twos = torch.cat(neighbours).cpu().unique(dim=0).to(device)
    second = torch.cat([read(tokens)[:, 1] for tokens in twos.split(size)])
    hardest = (second @ weight)[:, 0].topk(min(size, len(twos))).indices
    return _logistic(torch.cat([x, second[hardest]]), torch.cat([labels, examples.sinks_in(twos[hardest])[:, 1]]))
