"""Choose a circuit's edges from their scores. Edges are given by their numbers in a `Graph`."""

import heapq
from collections.abc import Sequence, Set

import numpy as np
from jaxtyping import Int

from interp.circuits.graph import EdgeValues, Graph

Edges = Int[np.ndarray, " chosen"]


def ranked(scores: EdgeValues) -> Edges:
    """Every edge, from the highest score to the lowest. Ties keep the graph's order."""
    return np.argsort(-scores, kind="stable")


def pruned(graph: Graph, edges: Edges) -> Edges:
    """The edges that lie on a path from `input` to `logits`, in the order given."""
    nodes = len(graph.senders) + 1
    start, end = graph.ends[0][edges], graph.owners[graph.ends[1][edges]]
    joins = np.zeros((nodes, nodes), bool)
    joins[start, end] = True
    fed, heard = np.arange(nodes) == 0, np.arange(nodes) == nodes - 1
    for node in range(nodes):  # Edges only go forwards, so one sweep in each direction is enough.
        fed |= joins[node] & fed[node]
        heard |= joins[:, -1 - node] & heard[-1 - node]
    return edges[fed[start] & heard[end]]


def greedy(graph: Graph, scores: EdgeValues, n: int) -> Edges:
    """Grow back from the logits: each step adds the best edge into a node that is already there (arXiv 2403.17806)."""
    into = graph.owners[graph.ends[1]]
    candidates: list[tuple[float, int]] = []
    chosen: list[int] = []
    node, reached = len(graph.senders), set()
    while len(chosen) < n:
        if node not in reached:
            reached.add(node)
            for edge in np.flatnonzero(into == node).tolist():
                heapq.heappush(candidates, (-scores[edge], edge))
        if not candidates:
            break
        chosen.append(heapq.heappop(candidates)[1])
        node = graph.ends[0][chosen[-1]]
    return np.array(chosen, int)


def first_edges(graph: Graph, scores: EdgeValues, n: int, search: str) -> Edges:
    """The `top` n edges or the `greedy` ones, before pruning. A smaller circuit is the start of a larger one."""
    return greedy(graph, scores, n) if search == "greedy" else ranked(scores)[:n]


def stability(graph: Graph, circuits: Sequence[Edges]) -> float:
    """The mean Jaccard overlap between two of the circuits, as in Méloux et al. (arXiv 2510.00845)."""
    has = np.zeros((len(circuits), len(graph)), np.float32)
    for row, edges in zip(has, circuits, strict=True):
        row[edges] = 1
    shared, (a, b) = (has @ has.T).astype(float), np.triu_indices(len(circuits), 1)
    either = shared[a, a] + shared[b, b] - shared[a, b]
    return float((shared[a, b][either > 0] / either[either > 0]).mean()) if either.any() else np.nan


def jaccard(a: Set[object], b: Set[object]) -> float:
    """The size of the intersection over that of the union. NaN for two empty sets, which agree on nothing."""
    return len(a & b) / len(a | b) if a or b else np.nan


def random_circuit(graph: Graph, n: int, random: np.random.Generator) -> Edges:
    """`n` edges, drawn as random paths from `input` to `logits`, so that they survive pruning.

    Edges drawn uniformly would nearly all be pruned, and so would be a baseline that anything beats.
    """
    first = graph.upstream.cumsum() - graph.upstream
    readers = [np.flatnonzero(graph.owners == node) for node in range(len(graph.senders) + 1)]
    chosen: dict[int, None] = {}
    # Past a twentieth of the edges nearly every node is reached, and paths find new edges ever more slowly.
    while len(chosen) < min(n, max(200, len(graph) // 20), len(graph) // 2):
        node = len(graph.senders)
        path: list[int] = []
        while node:
            receiver = readers[node][random.integers(len(readers[node]))]
            # The path's last step goes straight to `input`, so that the circuit is never too large.
            node = 0 if len(chosen) + len(path) + 1 >= n else int(random.integers(graph.upstream[receiver]))
            path.append(int(first[receiver]) + node)
        before = len(chosen)
        chosen |= dict.fromkeys(path)
        if len(chosen) == before and before + 1 >= n:
            break
    walked = np.array(list(chosen), int)
    rest = random.permutation(np.setdiff1d(np.arange(len(graph)), walked))
    return np.concatenate([walked, rest[: n - len(walked)]])
