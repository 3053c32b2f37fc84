"""The circuits that one checkpoint scores, and the masks that they give each pair."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from analyses.questions.faithfulness.options import FaithfulnessOptions
from interp.circuits import search
from interp.circuits.circuit import Circuit, Positions
from interp.circuits.graph import Graph
from interp.circuits.runs import GraphRuns
from interp.circuits.scores import EdgeScores
from interp.components import Head
from interp.data.batches import Unit
from interp.errors import NormscopeError

#: MIB's sizes, as shares of the graph's edges.
SHARES = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0])
CIRCUIT, BY_SIZE, BY_SIGN, AT_RANDOM = "circuit", "by size", "by signed effect", "random"
Folds = frozenset[int]
NO_FOLDS: Folds = frozenset()


@dataclass(frozen=True)
class Candidate:
    """One circuit on the curve. Random circuits of one `share` are averaged."""

    method: str
    share: float  # Of the graph's edges, in percent, before pruning.
    size: int
    #: The edges that are chosen without some folds of the ranking's pairs.
    edges: Callable[[Folds], search.Edges]
    weight: float = 0.0  # In the area under the curve.
    stability: float = np.nan
    heads: Mapping[Head, Positions] | None = None


def _fixed(edges: search.Edges) -> Callable[[Folds], search.Edges]:
    return lambda _: edges


def of_circuit(circuit: Circuit, graph: Graph, options: FaithfulnessOptions) -> list[Candidate]:
    edges, random = circuit._numbers(graph), np.random.default_rng(options.seed)
    same = partial(Candidate, share=100 * len(edges) / len(graph), size=len(edges))
    found = [same(CIRCUIT, edges=_fixed(edges), stability=circuit.stability, heads=circuit.heads)]
    for _ in range(options.random):
        if circuit.heads is None:
            found.append(same(AT_RANDOM, edges=_fixed(search.random_circuit(graph, len(edges), random))))
        else:  # As many heads, at the same positions.
            drawn = np.sort(random.permutation(graph.n_layers * graph.n_heads)[: len(circuit.heads)]).tolist()
            heads = {divmod(n, graph.n_heads): at for n, at in zip(drawn, circuit.heads.values(), strict=True)}
            found.append(same(AT_RANDOM, edges=_fixed(graph.between(heads)), heads=heads))
    return found


def of_ranking(scores: EdgeScores, options: FaithfulnessOptions) -> list[Candidate]:
    graph, random = scores.graph, np.random.default_rng(options.seed)
    if options.sizes:
        points = [(100 * size / len(graph), size, 0.0) for size in options.sizes]
    else:  # Trapezoids on a linear axis, as in MIB.
        weights = np.convolve(np.diff(SHARES), [0.5, 0.5])
        points = [(100 * share, int(share * len(graph)), weight) for share, weight in zip(SHARES, weights, strict=True)]
    most = max((size for _, size, _ in points if size < len(graph)), default=0)

    def order(effects: np.ndarray, signed: bool) -> search.Edges:
        return search.first_edges(graph, scores.priority(effects, signed), most, options.search)

    def first(size: int, ordered: search.Edges) -> search.Edges:
        return search.pruned(graph, ordered[:size]) if size < len(graph) else np.arange(len(graph))

    without = cache(lambda signed, folds: order(scores.means(folds), signed))

    def edges(size: int, signed: bool, folds: Folds) -> search.Edges:
        return first(size, without(signed, folds))

    found = []
    for method in [BY_SIZE, BY_SIGN] if options.ranks_by_sign else [BY_SIZE]:
        resampled = [order(effects, method == BY_SIGN) for effects in scores.resampled(options.seed)]
        for share, size, weight in points:
            stability = search.stability(graph, [first(size, ordered) for ordered in resampled])
            found.append(Candidate(method, share, size, partial(edges, size, method == BY_SIGN), weight, stability))
    for like in found[: len(points)] * options.random:
        drawn = search.random_circuit(graph, len(like.edges(NO_FOLDS)), random)
        found.append(Candidate(AT_RANDOM, like.share, like.size, _fixed(drawn)))
    return found


def _position(unit: Unit, place: str | int) -> int:
    """A token's position, from its number or from a role such as "S2" or "S1+1"."""
    if isinstance(place, str):
        roles = {name: position for position, name in getattr(unit, "roles", {}).items()}
        shifted = re.fullmatch(r"(.+)([+-][0-9]{1,6})", place)
        name, shift = (shifted[1], int(shifted[2])) if shifted and place not in roles else (place, 0)
        if name not in roles:
            have = f"Its roles are {', '.join(roles)}." if roles else "Give the pairs roles, or the circuit numbers."
            raise NormscopeError(
                f"The circuit keeps a head at {place!r:.80}, a role that input {unit.number} lacks. {have}"
            )
        position = roles[name] + shift
    else:
        position = place + len(unit.tokens) * (place < 0)
    if not 0 <= position < len(unit.tokens):
        raise NormscopeError(
            f"The circuit keeps a head at {place!r}, and input {unit.number} has {len(unit.tokens)} tokens."
        )
    return position


def columns_kept(heads: Mapping[Head, Positions], runs: GraphRuns) -> Bool[Tensor, "sender pair column"]:
    """Where each sender is kept. The tokens of an answer that is a phrase go with the prompt's last token."""
    positions = runs.passes.layout.positions[:, -runs.passes.width :].cpu().numpy()
    positions = np.minimum(positions, [[len(pair.tokens) - 1] for pair in runs.pairs])
    kept = np.ones((len(runs.graph.senders), *positions.shape), bool)
    for (layer, head), places in heads.items():
        for row, pair in enumerate(runs.pairs if places else ()):
            own = [_position(pair, place) for place in places or ()]
            kept[runs.graph.heads_at(layer).start + head, row] = np.isin(positions[row], own)
    return torch.as_tensor(kept, device=runs.device)


def edges_kept(candidate: Candidate, runs: GraphRuns, folds: Sequence[Folds]) -> Bool[Tensor, "#pair receiver sender"]:
    """`folds` has, for each pair, the folds of the ranking that it is not independent of."""
    masks = {fold: runs.graph.mask(candidate.edges(fold)) for fold in set(folds)}
    stacked = np.stack([masks[fold] for fold in (folds if len(masks) > 1 else masks)])
    return torch.as_tensor(stacked, device=runs.device)
