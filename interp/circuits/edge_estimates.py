"""A number for every edge from a few backward passes.

With Δ a sender's replacement minus its clean output, x a receiver's input and f the metric:

    local        the receiver's exact response to Δ, times ∂f/∂(its output); see `local_estimate`
    gradient     Δ · ∂f/∂x in the clean run (EAP, arXiv 2310.10348)
    integrated   Δ · the mean of ∂f/∂x at midpoints between the two prompts' embeddings (EAP-IG, arXiv 2403.17806)

The first two estimate the edge's effect. The last is a score for ranking edges into circuits.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.circuits.by_head import ByHead
from interp.circuits.graph import Graph
from interp.circuits.local_estimate import local_estimates
from interp.circuits.runs import GraphRuns, SplitReceivers
from interp.patching.metrics import Score

_Gradients = Float[Tensor, "receiver pair column d_model"]


class EdgeEstimates(NamedTuple):
    values: Float[Tensor, "pair edge"]
    risk: Callable[[], Float[Tensor, "pair edge"]]  # Gives a guess at the size of each one's error; see `audit`.


def estimates(runs: GraphRuns, score: Score, estimator: str, steps: int) -> EdgeEstimates:
    if estimator == "local":
        values, risk = local_estimates(runs, score)
        return EdgeEstimates(values, lambda: risk)
    points = [0.0] if estimator == "gradient" else [(step + 0.5) / steps for step in range(steps)]
    gradients = _mean_gradients(runs, score, points)
    values = _products(runs.graph, runs.changes, gradients)

    def size() -> Float[Tensor, "pair edge"]:
        """An estimate can be near zero only because its terms cancel, so their root sum of squares counts too."""
        return values.abs() + _products(runs.graph, runs.changes.square(), gradients.square()).sqrt()

    return EdgeEstimates(values, size)


def _mean_gradients(runs: GraphRuns, score: Score, points: list[float]) -> _Gradients:
    """At each receiver's input, over some points between the clean embeddings (0) and their replacement (1)."""
    graph, start, changes = runs.graph, runs.passes.embedded["clean"], runs.changes
    gradients = start.new_zeros(len(graph.receivers), *start.shape)

    def read(receivers: slice, x: ByHead) -> ByHead:
        def add(gradient: ByHead) -> None:
            gradients[receivers, :, -gradient.shape[2] :] += gradient

        x.register_hook(add)
        return x

    for along in points:
        with torch.enable_grad():
            x = (start + along * changes[0]).requires_grad_()
            visitor = SplitReceivers(runs.clean.record, slice(None), runs, range(graph.n_layers), read)
            residual = runs.through(runs.blocks, x, visitor)
            final = runs.final(residual, visitor)
            gradients[-1, :, -runs.reads :] += torch.autograd.grad(final, [residual, x], score.slope(final))[0]
    return gradients.div_(len(points))


def _products(
    graph: Graph, changes: Float[Tensor, "sender pair column d_model"], gradients: _Gradients
) -> Float[Tensor, "pair edge"]:
    """Each edge's change · gradient. Neighbouring receivers that read the same senders share one product."""
    upstream, counts = torch.tensor(graph.upstream).unique_consecutive(return_counts=True)
    by_pair = changes.flatten(2).permute(1, 2, 0)
    products = [
        (own.flatten(2).transpose(0, 1) @ by_pair[:, :, :senders]).flatten(1)
        for senders, own in zip(upstream.tolist(), gradients.split(counts.tolist()), strict=True)
    ]
    return torch.cat(products, 1)
