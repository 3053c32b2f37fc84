"""Circuits in GPT-2 small: Wang et al. (arXiv 2211.00593), Hanna et al. (2403.17806) and MIB (2504.13151)."""

from collections.abc import Mapping
from typing import Any

from analyses.reproduce.claims import Claim, Column, Paper, PaperSection, Reader, metric
from analyses.reproduce.experiments import OpenCheckpoint
from interp.data.tasks.greater_than import greater_than
from interp.data.tasks.ioi import ioi
from interp.errors import NormscopeError, UnsupportedError
from interp.results.presentation import Metric
from interp.results.result import Result

_EDGES = 200
_FIGURES = {
    "greater-than-edges": ["circuit"],
    "greater-than": [],
    "ioi-edges": ["circuit"],
    "ioi": ["curve", "stability"],
}


def _ioi(subject: OpenCheckpoint, n: int, seed: int, **options: Any) -> list[dict[str, Any]]:
    """One pair in five, so that each has its own names and all four orders of them occur."""
    return ioi(5 * n, seed, tokenizer=subject.model.encoder.tokenizer, **options)[::5]


def _circuits(subject: OpenCheckpoint) -> Mapping[str, Result]:
    subject.model.architecture.require_summed_stream("A circuit")
    n, tokenizer = subject.workspace.size.pairs, subject.model.encoder.tokenizer
    years = greater_than(2 * n, tokenizer=tokenizer)
    found = subject.ask("greater-than-edges", "edge_patching", pairs=years[:n], metric="probability_difference")
    found |= subject.ask("ioi-edges", "edge_patching", pairs=_ioi(subject, n, 0))
    ranking = found["greater-than-edges"]
    found |= subject.ask("greater-than", "faithfulness", pairs=years[n:], ranking=ranking, sizes=[_EDGES], random=1)
    return found | subject.ask("ioi", "faithfulness", pairs=_ioi(subject, n, 1), ranking=found["ioi-edges"], random=0)


def _strongest(result: Result, count: int, sign: int = -1) -> list[str]:
    """The heads whose paths do most for the task, or with a sign of 1 against it."""
    heads = result.tables["paths"].query("kind == 'head'")
    return heads["sender"][(sign * heads["effect"]).nlargest(count).index].tolist()


def _paths(subject: OpenCheckpoint) -> Mapping[str, Result]:
    subject.model.architecture.require_summed_stream("Path patching")
    size = subject.workspace.size
    try:
        pairs = _ioi(subject, size.pairs, 0, corruption="abc")
    except NormscopeError as error:
        raise UnsupportedError(str(error)) from None
    found = subject.ask("to-logits", "path_patching", pairs=pairs)
    queries = [f"{head}<q>" for head in _strongest(found["to-logits"], 3)]
    fewer = pairs[: 2 * size.head_pairs]  # Paths into heads cost some twenty times as much as those into the logits.
    return found | subject.ask("to-queries", "path_patching", pairs=fewer, receivers=queries)


def _heads(part: str, count: int, sign: int = -1) -> Reader:
    def read(found: Column) -> str:
        return ", ".join(head[1:].replace(".h", ".") for head in _strongest(found.result(part), count, sign))

    return read


def _of_circuit(column: str) -> Reader:
    return lambda found: float(found.table("greater-than", "curve", method="by size")[column].item())


_CURVE: dict[str, Any] = {"stats": "curve", "top": "score", "where": {"method": ["by size"]}}
_SHARE = Metric("", "", bottom="model_score", scale=100, **_CURVE)
_CIRCUITS = [
    Claim("Greater-than: the model's probability difference", "0.814", metric("greater-than", "model_score")),
    Claim(f"With the top {_EDGES} edges", "0.745", metric("greater-than", Metric("", "", **_CURVE))),
    Claim(
        "As a share of the model's (%)", "91", metric("greater-than", _SHARE),
        "Theirs is on the pairs that chose the edges, and ours on others.",
    ),
    Claim("Edges left after pruning", "150", lambda found: f"{_of_circuit('edges')(found):.0f}"),
    Claim("Overlap of the circuits of resampled pairs", "", _of_circuit("stability")),
    Claim("IOI: CMD", "0.03", metric("ioi", "cmd"), "MIB's figures are read second-hand, and it has many templates."),
    Claim("IOI: CPR", "1.85", metric("ioi", "cpr")),
]  # fmt: skip
_PATHS = [
    Claim("Name movers: the top three heads into the logits", "9.9, 9.6, 10.0", _heads("to-logits", 3)),
    Claim("Negative name movers: the bottom two", "10.7, 11.10", _heads("to-logits", 2, 1)),
    Claim("S-inhibition: the top four into the name movers' queries", "7.3, 7.9, 8.6, 8.10", _heads("to-queries", 4)),
]

PAPER = Paper(
    "circuits",
    "Wang et al., Hanna et al. and MIB, on circuits in GPT-2 small (arXiv 2211.00593, 2403.17806, 2504.13151)",
    [
        PaperSection(
            "Circuits of edges, by integrated gradients",
            "1,000 greater-than pairs in EAP-IG's notebook, and MIB's IOI pairs. Their gradients are at the left ends "
            "of five steps, and ours at the midpoints.",
            _CIRCUITS,
            _FIGURES,
            each=_circuits,
        ),
        PaperSection(
            "The heads of the IOI circuit, by path patching",
            "several templates, with three unrelated names in the corrupt prompt. Heads are listed by size in our "
            "columns.",
            _PATHS,
            {"to-logits": ["heads"], "to-queries": ["heads"]},
            each=_paths,
        ),
    ],
    {
        "Wang et al.'s 87% for 26 heads": "it replaces the other heads by their means over each template.",
        "MIB's CMD and CPR for exact edges": "each pair takes minutes. Pass exact=True to edge_patching.",
    },
)
