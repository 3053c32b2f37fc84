"""arXiv 2604.14722, on the causes of GPT-2's attention sink. Its protocol and figures come from a secondary account."""

from collections.abc import Mapping
from dataclasses import replace

from analyses.reproduce.claims import Claim, Column, Measured, Paper, PaperSection, Reader, metric
from analyses.reproduce.experiments import OpenCheckpoint
from interp.results.renaming import FROZEN
from interp.results.result import Result


def _causes(subject: OpenCheckpoint) -> Mapping[str, Result]:
    reading = {"texts": subject.workspace.texts, **subject.workspace.size.sinks}
    return subject.ask("causes", "sink_causes", norms="both", **reading)


def _left(intervention: str) -> Reader:
    def read(found: Column) -> Measured:
        left = next(x for x in found.result("causes")._presentation.metrics if x.name == "writers_sink_left")
        return found.metric("causes", replace(left, where={"intervention": [intervention]}))

    return read


def _largest_channels(found: Column) -> str:
    rows = found.table("causes", "channels", checkpoint=found.label, chosen=True)
    return ", ".join(map(str, sorted(rows["channel"])))


_CLAIMS = [
    Claim("Attention to position 0", "0.563", metric("causes", "attention")),
    Claim("The first token's three largest channels", "138, 378, 447", _largest_channels, "", True),
    Claim("Sink left (%): the stored query bias is zero", "44.7", _left("query bias")),
    Claim("The norm's β does not reach the queries (%)", "", _left("norm bias")),
    Claim("Neither bias reaches them (%)", "", _left("both biases")),
    Claim("Position 0 gets position 1's embedding (%)", "3.0", _left("position")),
    Claim("W_K ignores those three channels (%)", "65.2", _left("channels")),
    Claim("The eight largest writers are zero at position 0 (%)", "", _left("writers")),
    Claim(
        "The same, with frozen norms (%)", "",
        lambda found: found.metric("causes", "writers_sink_left", found.label + FROZEN),
    ),
    Claim("The first token's norm halfway through the layers", "", metric("causes", "first_norm")),
    Claim("That norm without those writers", "", metric("causes", "writers_first_norm")),
]  # fmt: skip

PAPER = Paper(
    "sinks",
    "The causes of GPT-2's attention sink (arXiv 2604.14722)",
    [
        PaperSection(
            "What the sink needs",
            "GPT-2 small on texts of 40 tokens: the mean attention from the second half of the queries to position 0, "
            "in layers 3 to 10. These figures are quoted from a secondary account.",
            _CLAIMS,
            {"causes": ["interventions", "channels", "writers"]},
            each=_causes,
        )
    ],
    {"Any other experiment of that paper": "only these figures are known to us."},
)
