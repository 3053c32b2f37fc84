"""Baroni et al. (arXiv 2507.02559). A published cell gives the original; the vanilla control; the LN-free model."""

from collections.abc import Mapping

from analyses.reproduce.claims import AbsentError, Claim, Column, Measured, Paper, PaperSection, Reader, metric
from analyses.reproduce.experiments import OpenCheckpoint
from interp.errors import UnsupportedError
from interp.results.presentation import Metric
from interp.results.renaming import FROZEN
from interp.results.result import Result, compare
from interp.results.text.tables import Number, rounded

_TOP = 3
_ORDER = (
    "Published cells give the original; its vanilla control, fine-tuned with the norms kept; the LN-free model. They "
    "are for GPT-2 small unless they say Medium."
)


def _check(subject: OpenCheckpoint) -> None:
    if subject.checkpoint.shape != subject.original.shape:
        raise UnsupportedError(f"The paper compares versions of one model, and this is no {subject.original.label}.")


def _best(scores: Result) -> list[int]:
    return scores.tables["scores"].nsmallest(_TOP, "rank")["neuron"].tolist()


def _text(subject: OpenCheckpoint) -> Mapping[str, Result]:
    _check(subject)
    size, texts = subject.workspace.size, subject.workspace.texts
    # The scores need only the weights. Every checkpoint then has the original's top neurons ablated.
    results = subject.ask("scores", "entropy_neurons", max_docs=1, max_tokens=8, controls=0)
    questions: dict[str, tuple[str, dict[str, object]]] = {
        "confidence": ("confidence", {}),
        "dla": ("direct_effect", {}),
        "dla_last": ("direct_effect", {"target": "current", "positions": "last"}),
        "norms": ("first_token_norms", {}),
        "sinks": ("attention_sinks", {}),
        "neurons": ("entropy_neurons", {"neurons": _best((subject.of_original or results)["scores"])}),
    }
    results |= subject.ask_together("text", questions, **size.text)
    if subject.checkpoint is not subject.original:
        return results | subject.ask_beside_original("divergence", "confidence", texts=texts, **size.divergence)
    frozen = questions["neurons"][1] | {"norms": "frozen", "controls": 0}
    return results | subject.ask("frozen_neurons", "entropy_neurons", texts=texts, **frozen, **size.text)


def _patching(subject: OpenCheckpoint) -> Mapping[str, Result]:
    _check(subject)
    size, estimators = subject.workspace.size, ["gradient", "integrated", "relp"]
    heads = {"site": ["q", "k"], "estimator": ["gradient", "atp_star"]}
    frozen = {}
    if subject.checkpoint is subject.original:
        frozen = subject.ask("frozen_patching", "patching", max_docs=size.pairs, norms="frozen")
    return (
        frozen
        | subject.ask("patching", "patching", max_docs=size.pairs)
        | subject.ask("causes", "patching", max_docs=size.cause_pairs, estimator=estimators, causes=True)
        | subject.ask("softmax", "patching", max_docs=size.head_pairs, **heads)
    )


def _frozen(part: str, name: str, minus_live: bool = False) -> Reader:
    """The original's figure with its norms frozen: the same model, so that no imitation is involved."""

    def read(found: Column) -> Measured:
        frozen = found.metric(f"frozen_{part}", name, found.label + FROZEN)
        return frozen - found.metric(part, name) if minus_live else frozen

    return read


def _top_effect(found: Column) -> Measured:
    first = {"neuron": found.result("neurons").options["neurons"][:1]}
    return found.metric("neurons", Metric("", "", stats="ablations", top="total_effect", bottom="count", where=first))


def _improvement(averaging: str, spread: bool = False) -> Reader:
    """Against the nearest earlier checkpoint with live norms, which is the vanilla control if there is one."""

    def read(found: Column) -> Number | float:
        if found.control is None:
            raise AbsentError
        pair = Column("", results={"both": compare(found.control.result("patching"), found.result("patching"))})
        row = pair.table("both", "improvement_summary", averaging=averaging).iloc[0]
        return row["sd"] if spread else rounded(row["mean"], row["mean_low"], row["mean_high"], signed=True)

    return read


_LOSS_CHANGE = Metric(
    "", "", stats="cumulative", top="loss_change", bottom="loss", where={"ablated": [_TOP]}, scale=100
)
_ALGEBRA = "Zero by algebra in any LN-free model."

_TEXT = [
    Claim("Loss (nats)", "2.96; 2.98; 3.05. Medium: 2.71; 2.74; 2.80", metric("confidence", "loss")),
    Claim(
        "DLA's error, NMAE (%): current token, last position", "49.07; 57.85; 0.00", metric("dla_last", "nmae"),
        f"Their code's protocol. Their interval, 29.92 to 66.10, resamples heads too. {_ALGEBRA}", True,
    ),
    Claim("DLA's error as a mean of heads (%)", "About 28; 35; 0", metric("dla_last", "nmae_head_mean"), "", True),
    Claim("NMAE (%): next token, all positions", "", metric("dla", "nmae"), "The target that their text names.", True),
    Claim(
        "First token's peak norm", "About 3,110; 3,190; 290. Medium: 3,980; 4,140; 550",
        metric("norms", "first_norm_peak"), "Read off their plots.", True,
    ),
    Claim(
        "First token's norm ÷ the others', at its largest", "About 43; –; 1", metric("norms", "first_to_rest_peak"),
        "Worked out from their plots.", True,
    ),
    Claim(
        "Sink rate per query (%)", "Medium: –; 55.3; 45.3",
        lambda found: found.metric("sinks", "sink_rate_per_query") * 100,
        "Their text names no size and calls 55.3 the original. Their script compares these two.", True,
    ),
    Claim(
        "Sink rate per head (%)", "", lambda found: found.metric("sinks", "sink_rate") * 100,
        "The definition that their text gives.", True,
    ),
    Claim(
        "Top three entropy neurons", "584, 2123, 2870 in all. Medium: 1083, 1108, 3144",
        lambda found: ", ".join(map(str, _best(found.result("scores")))), "From the weights alone.", True,
    ),
    Claim(
        "Weak directions of the unembedding", "12; 9; 9",
        lambda found: Number(str(found.table("scores", "spectrum")["null"].sum())), "", True,
    ),
    Claim(
        "Ablating the original's top neuron: absolute change in loss",
        "0.0138; 0.0033; 0. Medium: 0.0057; 0.0008; 0", _top_effect,
        "Theirs is a median and ours a mean. Medium's is for neuron 1083.", True,
    ),
    Claim("Ablating a random neuron: absolute change in loss", "", metric("neurons", "control_effect"), "", True),
    Claim("Share of the top three's effect through the norm (%)", "", metric("neurons", "norm_share"), _ALGEBRA, True),
    Claim(
        "Ablating all three: change in entropy (%)", "−2.53; −0.15; within 0.03. Medium: −3.29; −0.67; within 0.03",
        metric("neurons", "entropy_change"), "", True,
    ),
    Claim("That change with the norms frozen (%)", "", _frozen("neurons", "entropy_change")),
    Claim(
        "Ablating all three: change in loss (%)", "−0.065; −0.095; about 0. Medium: −0.101; −0.005; about 0",
        metric("neurons", _LOSS_CHANGE), "", True,
    ),
    Claim(
        "Entropy (nats)", "3.05; 2.80; 2.79. Medium: 2.86; 2.59; 2.53", metric("confidence", "entropy"),
        "Theirs are fine-tuned on text. A twin copies its original's predictions.", True,
    ),
    Claim(
        "Calibration error, ECE", "0.019; 0.026; 0.035. Medium: 0.019; 0.022; 0.034", metric("confidence", "ece"),
        "Noise raises it on little text.", True,
    ),
    Claim("JSD from the original (nats)", "–; 0.020; 0.039. Medium: –; 0.023; 0.035", metric("divergence", "jsd")),
]  # fmt: skip

_PATCHING = [
    Claim("Clean minus corrupt logit difference", "", metric("patching", "gap")),
    Claim("The gradient's error, NMAE (%)", "", metric("patching", "attribution_nmae")),
    Claim("Its rank correlation with the exact effects", "", metric("patching", "rank_correlation")),
    Claim("The gradient's NMAE (%), frozen norms minus live", "", _frozen("patching", "attribution_nmae", True)),
    Claim("Its rank correlation, frozen norms minus live", "", _frozen("patching", "rank_correlation", True)),
    Claim(
        "Improvement in a layer's error, averaged last", "–; –; −0.026", _improvement("per_pair"),
        "As a share of the gap, against the nearest column to the left with live norms. Theirs is against the control.",
    ),
    Claim("Its SD over layers", "–; –; 0.082", _improvement("per_pair", spread=True)),
    Claim(
        "The improvement, averaged first", "–; –; −0.026", _improvement("mean_first"),
        "They do not say when they average over prompts.",
    ),
    Claim("That one's SD over layers", "–; –; 0.082", _improvement("mean_first", spread=True)),
    Claim("Share of the error from the norms (%)", "Not the cause", metric("causes", "share_norms"), _ALGEBRA, True),
    Claim("From attention (%)", "Suspected", metric("causes", "share_attention"), "They do not test the causes."),
    Claim("From the MLP's activation (%)", "Suspected", metric("causes", "share_activation")),
    Claim("From their interaction (%)", "", metric("causes", "share_interaction")),
    Claim("NMAE (%) on those pairs: gradient", "", metric("causes", "attribution_nmae")),
    Claim("RelP (%)", "", metric("causes", "attribution_nmae_relp"), "They try no other estimator."),
    Claim("Integrated gradients (%)", "", metric("causes", "attribution_nmae_integrated")),
    Claim("NMAE (%) at queries and keys: gradient", "", metric("softmax", "attribution_nmae")),
    Claim("AtP* (%)", "", metric("softmax", "attribution_nmae_atp_star")),
]  # fmt: skip

PAPER = Paper(
    "ln-free",
    "Baroni et al., on GPT-2 without LayerNorm (arXiv 2507.02559)",
    [
        PaperSection(
            "Analyses of text",
            f"1,000 rows of 512 tokens of the filtered Pile, or 250 for the ablations. {_ORDER}",
            _TEXT,
            {
                "confidence": ["calibration"],
                "dla": ["nmae", "layers"],
                "dla_last": ["nmae"],
                "norms": ["norm"],
                "sinks": ["heads", "layers"],
                "neurons": ["effects", "cumulative", "spectrum"],
                "divergence": [],
            },
            each=_text,
        ),
        PaperSection(
            "Attribution patching",
            f"480 IOI prompts from the same template, with other names, patched at resid_pre. {_ORDER}",
            _PATCHING,
            {"patching": ["effects", "layers"], "causes": ["causes"], "softmax": []},
            each=_patching,
        ),
    ],
    {
        "Training the LN-free model and its control": "it takes 157 million tokens each. --published uses theirs.",
        "GPT-2 Large and XL": "the paper gives only their losses. Name any size as the first checkpoint to run it.",
        "Losses on the Pile, and XL's overflow there": "the Pile is not downloaded. Pass any text with --text.",
    },
)
