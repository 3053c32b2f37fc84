"""The JSON in which EAP-IG and MIB keep a circuit. docs/circuits.md describes it, and what normscope adds to it."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, StrictBool, StrictInt, ValidationError

from interp.circuits.graph import Graph, split_edge
from interp.circuits.scores import EdgeScores, Meaning, Quantity
from interp.errors import NormscopeError
from interp.files import staged
from interp.results.result import load_result

#: A file lists every edge of the graph, at about 70 bytes each.
_MOST_BYTES = 2**31


class _Edge(BaseModel):
    in_graph: bool = False
    score: float | None = None


class _Node(BaseModel):
    in_graph: bool = False
    neurons: list[float] | None = None


class Additions(BaseModel):
    """What only normscope writes. Other readers ignore it. Each default is what a file without that key means."""

    chosen_on: list[str] = []
    stability: float | None = None
    scored: StrictBool = True
    heads: dict[str, Annotated[list[StrictInt | str], Field(min_length=1)] | None] | None = None
    quantity: Quantity = "effect"
    helping: Literal[-1, 1] | None = None

    @property
    def meaning(self) -> Meaning:
        return Meaning(self.quantity, self.helping)


class CircuitFile(BaseModel):
    cfg: dict[str, Any]
    nodes: dict[str, _Node | bool]  # Older files have only the flag.
    edges: dict[str, _Edge]
    neurons: Any = None
    normscope: Additions = Additions(quantity="score")

    @property
    def graph(self) -> Graph | None:
        return Graph.from_cfg(self.cfg) if self.cfg else None

    @property
    def kept(self) -> list[str]:
        return ["->".join(split_edge(name)) for name, edge in self.edges.items() if edge.in_graph]

    @property
    def values(self) -> dict[str, float]:
        """The effects that normscope wrote, or another tool's scores as they are."""
        scores = {name: edge.score for name, edge in self.edges.items() if self.normscope.scored}
        factor = self.normscope.meaning.to_score
        finite = {name: score for name, score in scores.items() if score is not None and math.isfinite(score)}
        return {"->".join(split_edge(name)): 0.0 + factor * score for name, score in finite.items()}


def _read(path: Path) -> CircuitFile:
    if not path.is_file():
        raise NormscopeError(f"There is no circuit file at {path}.")
    if path.stat().st_size > _MOST_BYTES:
        raise NormscopeError(f"{path} is larger than the limit of 2 GiB for a circuit file.")
    try:
        file = CircuitFile.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc'])) or 'the top level'}: {problem['msg']}"
        raise NormscopeError(f"{path} is not a circuit with cfg, nodes and edges. At {reason:.200}.") from None
    except (ValueError, RecursionError) as error:
        raise NormscopeError(f"{path} is not JSON ({error}). From EAP-IG, write it with to_json, not to_pt.") from None
    if file.neurons is not None:
        raise NormscopeError(f"{path} has a mask of neurons, and a Circuit keeps whole nodes.")
    for name, node in file.nodes.items():
        if isinstance(node, _Node) and node.in_graph and not all(node.neurons or ()):
            raise NormscopeError(f"{path} keeps only some neurons of {name:.80}, and a Circuit keeps whole nodes.")
    if graph := file.graph:
        graph.numbers(file.edges)
    return file


def read_circuit(path: Path) -> CircuitFile:
    """Only normscope writes a circuit that is empty. In another tool's file, no circuit has been chosen yet."""
    file = _read(path)
    if "normscope" in file.model_fields_set or file.kept:
        return file
    if not any(file.values.values()):
        raise NormscopeError(f"{path} marks no edge in_graph and scores none, so it is no circuit and no ranking.")
    raise NormscopeError(
        f"{path} has scores but marks no edge in_graph, so it is a ranking. Choose a circuit from it with "
        "interp.Circuit.top(path, n), or give it to faithfulness as ranking=."
    )


def read_ranking(given: Any) -> Any:
    """A saved result's folder as that result, and a circuit file as its `EdgeScores`. Anything else as it is."""
    if not isinstance(given, str | os.PathLike):
        return given
    if not (path := Path(given).expanduser()).exists():
        raise NormscopeError(f"There is no result of analyses.edge_patching and no circuit file at {path}.")
    if path.is_dir() or path.name == "result.json":
        return load_result(path if path.is_dir() else path.parent)
    file = _read(path)
    graph, values = file.graph, file.values
    if not any(values.values()):
        raise NormscopeError(f"{path} gives no edge a score, so it ranks nothing.")
    if graph is None:
        raise NormscopeError(f"{path} has an empty cfg. A ranking needs its model's n_layers and n_heads.")
    if unusable := [name for name, edge in file.edges.items() if not math.isfinite(edge.score or 0)]:
        raise NormscopeError(f"{path} gives {unusable[0]} a score that is not finite, so its edges cannot be ranked.")
    scores = np.zeros((1, len(graph)))
    scores[0, graph.numbers(values)] = list(values.values())
    folds = dict.fromkeys(file.normscope.chosen_on, frozenset([0]))
    return EdgeScores(graph, scores, np.ones(1, int), folds, file.normscope.meaning)


def write_circuit(
    path: Path,
    graph: Graph | None,
    nodes: Sequence[str],
    edges: Sequence[str],
    values: Mapping[str, float],
    added: Additions,
) -> None:
    """List the whole graph if it is known, and otherwise only the nodes and edges that are kept."""
    kept, factor = {*nodes, *edges}, added.meaning.to_score
    nodes, edges = ([*graph.senders, "logits"], graph.names()) if graph else (nodes, edges)
    content = {
        "cfg": graph.cfg if graph else {},
        "nodes": {node: {"in_graph": node in kept} for node in nodes},
        "edges": {edge: {"score": 0.0 + factor * values.get(edge, 0.0), "in_graph": edge in kept} for edge in edges},
        "normscope": added.model_dump(),
    }
    if path.is_dir():
        raise NormscopeError(f"{path} is a folder. Name a file, such as {path / 'circuit.json'}.")
    with staged(path) as scratch:
        scratch.write_text(json.dumps(content) + "\n", encoding="utf-8")
