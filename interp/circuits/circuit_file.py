"""The JSON in which EAP-IG and MIB keep a circuit. docs/circuits.md describes it, and what normscope adds to it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictBool, StrictInt, ValidationError

from interp.circuits.graph import Graph
from interp.errors import NormscopeError
from interp.files import staged

#: A file lists every edge of the graph, at about 70 bytes each.
_MOST_BYTES = 2**31


class Edge(BaseModel):
    in_graph: bool
    score: float | None = None  # For a loss: the negative of normscope's effect.


class Node(BaseModel):
    in_graph: bool
    neurons: list[float] | None = None


class Additions(BaseModel):
    """What only normscope writes. Other readers ignore it."""

    chosen_on: list[str] = []
    stability: float | None = None
    scored: StrictBool = True
    heads: dict[str, Annotated[list[StrictInt | str], Field(min_length=1)] | None] | None = None


class CircuitFile(BaseModel):
    cfg: dict[str, Any]
    nodes: dict[str, Node | bool]  # Older files have only the flag.
    edges: dict[str, Edge]
    normscope: Additions = Additions()


def read(path: Path) -> CircuitFile:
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
    for name, node in file.nodes.items():
        if isinstance(node, Node) and node.in_graph and not all(node.neurons or ()):
            raise NormscopeError(f"{path} keeps only some neurons of {name:.80}, and a Circuit keeps whole nodes.")
    return file


def write(
    path: Path,
    graph: Graph | None,
    nodes: Sequence[str],
    edges: Sequence[str],
    effects: Mapping[str, float],
    added: Mapping[str, Any],
) -> None:
    """List the whole graph if it is known, and otherwise only the nodes and edges that are kept."""
    kept = {*nodes, *edges}
    nodes, edges = ([*graph.senders, "logits"], graph.names()) if graph else (nodes, edges)
    content = {
        "cfg": graph.cfg if graph else {},
        "nodes": {node: {"in_graph": node in kept} for node in nodes},
        "edges": {edge: {"score": 0.0 - effects.get(edge, 0.0), "in_graph": edge in kept} for edge in edges},
        "normscope": {"scored": bool(effects), **added},
    }
    if path.is_dir():
        raise NormscopeError(f"{path} is a folder. Name a file, such as {path / 'circuit.json'}.")
    with staged(path) as scratch:
        scratch.write_text(json.dumps(content) + "\n", encoding="utf-8")
