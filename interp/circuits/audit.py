"""Which edges to patch so that the rest are within a tolerance, and the random audit that says how far off they are.

An edge's risk is a guess at the size of its estimate's error, up to a constant factor. The guess only decides what is
patched and what is likely to be drawn. A bad one costs time or precision, and biases nothing.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from interp.circuits import search
from interp.circuits.graph import EdgeValues, Graph

#: The share of an audit's draws that ignores the risk, so that it can find an error that nothing predicted.
_UNIFORM = 0.3
#: The largest estimates are what a reader looks at, so they are patched whatever their risk.
_LARGEST = 50
#: An audit costs as much as patching about this share of GPT-2's edges, so a smaller first round would save little.
_FIRST_SHARE = 0.005
#: An audit has at least this many draws over all the pairs, and at least `_LEAST_EACH` in each.
_LEAST_DRAWS, _LEAST_EACH = 96, 4
#: The rounds stop when the error is this many standard errors below the tolerance: a one-sided 95% bound.
_CONFIDENCE = 1.645


def draws_each(pairs: int) -> int:
    return max(_LEAST_EACH, math.ceil(_LEAST_DRAWS / pairs))


def draw_edges(
    risk: EdgeValues, rest: search.Edges, count: int, random: np.random.Generator
) -> tuple[Int[np.ndarray, " draw"], Float[np.ndarray, " draw"]]:
    """Some of the `rest`, and how many edges each stands for: the inverse of its chance, over the number of draws."""
    if not (len(rest) and count):
        return rest[:0], np.zeros(0)
    sizes = np.nan_to_num(risk[rest], posinf=0) + np.finfo(np.float32).tiny
    chances = _UNIFORM / len(rest) + (1 - _UNIFORM) * sizes / sizes.sum()
    drawn = random.choice(len(rest), count, p=chances)
    return rest[drawn], 1 / (chances[drawn] * count)


def upper_bound(errors: Float[np.ndarray, "pair draw"], total: float) -> float:
    """A bound on Σ |error| / `total`, from each draw's error times the number of edges that it stands for."""
    if not errors.any():
        return 0.0
    variance = (errors.var(1, ddof=1) * errors.shape[1]).sum()
    return float((errors.sum() + _CONFIDENCE * math.sqrt(variance)) / total) if total > 0 else math.inf


@dataclass(frozen=True)
class PatchOrder:
    """The order in which edges are patched, and how many by the end of each round."""

    order: search.Edges
    risk_left: Float[np.ndarray, " patched"]  # With 0, 1, 2… edges patched.
    first: int

    @classmethod
    def of(cls, graph: Graph, estimates: EdgeValues, risk: EdgeValues) -> "PatchOrder":
        """Edges into the logits cost next to nothing, and come first. The rest go by their risk for their cost."""
        free, risk = graph.depth_after == 0, np.nan_to_num(risk, posinf=0)
        worth = np.divide(risk, graph.depth_after, out=np.full(len(graph), np.inf), where=~free)
        worth[search.ranked(np.abs(estimates))[:_LARGEST]] = np.inf
        order, always = search.ranked(worth), int(np.isinf(worth).sum())
        return cls(order, risk[order][::-1].cumsum()[::-1], min(len(graph), always + int(_FIRST_SHARE * len(graph))))

    def after(self, patched: int, excess: float) -> int:
        """How many edges to have patched next, if the error is now `excess` times the tolerance.

        The error is taken to fall with the risk that is left. Each round aims at two thirds of the tolerance, so that
        its audit is likely to be the last, and patches half as many again at least, so that there are few rounds.
        """
        enough = int((self.risk_left > self.risk_left[patched] / (1.5 * excess)).sum())
        return min(len(self.order), max(enough, math.ceil(1.5 * patched)))
