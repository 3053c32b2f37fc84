"""Kobayashi et al. (arXiv 2302.00456). Its findings come from secondary accounts, and its mixing ratios from 2021."""

from collections.abc import Callable, Mapping

import numpy as np

from analyses.reproduce.claims import Claim, Column, Measured, Paper, PaperSection, Reader, metric
from analyses.reproduce.experiments import OpenCheckpoint
from interp.data.texts import SAMPLE, read_texts
from interp.results.presentation import Metric
from interp.results.result import Result

_PARAGRAPH = 40  # words
#: Model-written.
_EXPRESSIONS = [
    *("according to", "as well as", "at least", "based on", "because of", "consists of", "due to", "known as"),
    *("more than", "one of", "out of", "part of", "referred to", "served as", "such as", "took place", "up to"),
]
_FOLDED = "A twin's gains are folded into the FF's weights."


def _opening(document: str) -> str:
    """The first paragraph, so that a short excerpt is not mostly a title."""
    return next((line for line in document.split("\n") if len(line.split()) >= _PARAGRAPH), document)


def _maps(subject: OpenCheckpoint) -> Mapping[str, Result]:
    documents, reading = subject.workspace.texts or read_texts(SAMPLE), subject.workspace.size.maps
    spread = np.linspace(0, len(documents) - 1, min(len(documents), reading["max_docs"])).astype(int)
    texts = [_opening(documents[index]) for index in spread]
    return subject.ask("maps", "ff_maps", texts=texts, categories={"expression": _EXPRESSIONS}, keep_maps=1, **reading)


def _three_steps(found: Column) -> Measured:
    ff, residual, norm = (found.metric("maps", f"change_ff{step}") for step in ("", "_residual", "_norm"))
    return ff + residual + norm


def _mean(table: str, column: str, scale: float = 1, **where: str) -> Reader:
    return lambda found: scale * float(found.table("maps", table, **where)[column].mean(skipna=False))


def _gain(category: str, layers: Callable[[int], range] = range) -> Reader:
    def read(found: Column) -> Measured:
        depth = found.table("maps", "changes")["layer"].nunique()
        where: dict[str, list[object]] = {"category": [category], "layer": [*layers(depth)]}
        return found.metric(
            "maps",
            Metric("", "", stats="amplification", top="gain", bottom="count", by=["layer"], across="mean", where=where),
        )

    return read


def _most_changed(found: Column) -> str:
    return ", ".join(map(str, found.table("maps", "changes", step="FF").nlargest(2, "change")["layer"]))


def _after_norm(found: Column) -> Measured:
    """The scope that the 2021 paper calls AttnResLn-N is ATB only where the norm comes after the sum."""
    found.table("maps", "mixing", scope="ATBFF")
    return found.metric("maps", "mixing_ATB")


_CLAIMS = [
    Claim("Change in the map from the FF, 1 − ρ", "It changes them", metric("maps", "change_ff"), _FOLDED, True),
    Claim(
        "From the norm and the FF network together", "", metric("maps", "change_ff_with_norm"),
        "Folding the gains leaves this alone.",
    ),
    Claim("From the whole FF block", "The residual and the norm undo much", metric("maps", "change_ff_block")),
    Claim("The sum of its three steps", "", _three_steps, "", True),
    Claim("FF output ÷ skip, in length", "The residual swamps it", metric("maps", "ff_to_skip")),
    Claim("r of the FF output's size and the norm's gain", "Negative", _mean("cancellation", "gain_correlation")),
    Claim(
        "The FF's change without the dimensions of least gain", "It falls",
        _mean("cancellation", "change_without_outliers"),
    ),
    Claim("Points of share gained by pieces of one word", "Amplified", _gain("same word"), _FOLDED, True),
    Claim("In the first half of the layers", "", _gain("same word", lambda depth: range(depth // 2)), "", True),
    Claim("In the last quarter", "Less", _gain("same word", lambda depth: range(3 * depth // 4, depth)), "", True),
    Claim("By multi-word expressions", "Amplified", _gain("expression"), "17 model-written expressions.", True),
    Claim("By adjacent pairs", "", _gain("adjacent"), "", True),
    Claim("By random pairs", "", _gain("random"), "", True),
    Claim(
        "Pieces of one word among the top 50 pairs (%)", "Enriched",
        _mean("top_categories", "fraction", 100, group="top", category="same word"), "They label the pairs.", True,
    ),
    Claim(
        "Among adjacent pairs (%)", "", _mean("top_categories", "fraction", 100, group="adjacent", category="same word")
    ),
    Claim("Amplification's ρ with PMI", "Weak (unconfirmed)", _mean("pmi", "rank_correlation"), "", True),
    Claim("The two layers of greatest FF change", "BERT and GPT-2 differ", _most_changed, "", True),
    Claim("Mixing ratio (%) at the FF's output", "", metric("maps", "mixing_ATBLNFF"), "In a pre-norm model."),
    Claim("At the layer's output (%)", "", metric("maps", "mixing_ATBLNFFRES")),
    Claim(
        "Mixing ratio (%): Attn-W", "BERT 96.41; RoBERTa 95.81", metric("maps", "mixing_Attn-W"),
        "It depends on length and masking. benchmarks/ff_maps_mixing.py follows their protocol.",
    ),
    Claim("Attn-N (%)", "85.28; 84.42", metric("maps", "mixing_Attn-N")),
    Claim("AttnRes-W (%)", "48.21; 47.91", metric("maps", "mixing_AttnRes-W")),
    Claim("AttnRes-N (%)", "22.25; 19.55", metric("maps", "mixing_AttnRes-N")),
    Claim("AttnResLn-N (%)", "18.75; 16.24", _after_norm),
]  # fmt: skip

PAPER = Paper(
    "ff-maps",
    "Kobayashi et al., on feed-forward blocks in attention maps (arXiv 2302.00456)",
    [
        PaperSection(
            "Maps through the feed-forward block",
            "eleven masked models and GPT-2, on Wikipedia and SST-2. The mixing ratios are from 2021, on 992 pairs of "
            "segments of up to 128 tokens with 12% masked. Figures are means over layers.",
            _CLAIMS,
            {"maps": ["maps", "changes", "amplification", "cancellation", "outliers", "mixing"]},
            each=_maps,
        )
    ],
    {
        "Any number from the 2024 paper": "none is confirmed, so its findings are quoted in words.",
        "Compound nouns and semantic connections among the top pairs": "the authors labelled them, and a tokenizer "
        "cannot.",
        "BERT and RoBERTa": "only if you give them as checkpoints. OPT is outside the four families.",
    },
)
