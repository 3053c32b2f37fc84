"""Xiong et al. (arXiv 2002.04745)."""

from collections.abc import Mapping
from dataclasses import replace

from analyses.reproduce.claims import AbsentError, Claim, Column, Measured, Paper, PaperSection, Reader, metric
from analyses.reproduce.experiments import Workspace
from analyses.reproduce.papers.training import preset
from interp.results.result import Result

_PRE, _POST = "pre-LN", "post-LN"


def _theory(workspace: Workspace) -> Mapping[str, Result]:
    return workspace.ask("theory", "norm_placement", **workspace.size.theory)


def _growth(found: Column) -> Measured:
    depth = found.result("theory").options["depths"][-1]
    last = found.metric("theory", "last_squared_norm", _PRE)
    return replace(last, draws=last.draws.derived((last.draws.values - 1) / depth))


def _warmed(stem: str, arm: str, longest: bool) -> Reader:
    """A metric of the runs with no warm-up, or with the longest."""

    def read(found: Column) -> Measured:
        names = [name for name in found.result("warmup").summary["metric"] if name.startswith(f"{stem}_")]
        if not names:
            raise AbsentError
        steps = max(int(name.rpartition("_")[2]) for name in names) if longest else 0
        return found.metric("warmup", f"{stem}_{steps}", arm)

    return read


_THEORY = [
    Claim("Lemma 1: ‖ReLU output‖² ÷ its width", "0.5", metric("theory", "relu_squared_norm", _POST)),
    Claim("Lemma 2, post-LN: ‖x‖² ÷ d before the second norm", "1.5", metric("theory", "mean_squared_norm", _POST)),
    Claim("Lemma 2, pre-LN: growth of ‖x‖² ÷ d in each block", "0.5 to 1.5", _growth, "In the deepest model."),
    Claim("Lemma 3: the Jacobian's norm ÷ (√d ÷ ‖x‖)", "Of order 1", metric("theory", "jacobian_ratio", _POST)),
    Claim(
        "Theorem 1, post-LN: log-log slope of the last gradient against depth", "0",
        metric("theory", "gradient_slope", _POST), "The theorem gives upper bounds.",
    ),
    Claim("Theorem 1, pre-LN", "−0.5", metric("theory", "gradient_slope", _PRE)),
    Claim("Last layer's gradient ÷ the first's, post-LN", "It rises", metric("theory", "last_to_first", _POST)),
    Claim("The same, pre-LN", "About level", metric("theory", "last_to_first", _PRE)),
    Claim("Tokens over 1.1 times the mean ‖x‖², post-LN", "At most 0.125", metric("theory", "above_mean", _POST)),
]  # fmt: skip
_WARMUP = [
    Claim(
        "Loss (nats): post-LN, no warm-up", "BLEU 8.45", _warmed("loss_adam", _POST, False), "Adam, at its best rate."
    ),
    Claim("Post-LN, the longest warm-up", "BLEU about 34", _warmed("loss_adam", _POST, True)),
    Claim("Pre-LN, no warm-up", "BLEU about 34", _warmed("loss_adam", _PRE, False)),
    Claim("Post-LN under SGD, no warm-up", "BLEU near 0", _warmed("loss_sgd", _POST, False)),
    Claim("Runs that fail (%): post-LN, no warm-up", "", _warmed("failed_adam", _POST, False), "Over all the rates."),
    Claim("Post-LN, the longest warm-up (%)", "", _warmed("failed_adam", _POST, True)),
    Claim("Pre-LN, no warm-up (%)", "", _warmed("failed_adam", _PRE, False)),
]

PAPER = Paper(
    "norm-placement",
    "Xiong et al., On Layer Normalization in the Transformer Architecture (arXiv 2002.04745)",
    [
        PaperSection(
            "At initialisation",
            "theory for one head with uniform attention and an MLP of width d. Our models are built to match.",
            _THEORY,
            {"theory": ["depths", "hidden_norms", "gradients"]},
            once=_theory,
        ),
        PaperSection(
            "Warm-up",
            "translation on IWSLT14 with 6+6 layers, where higher is better. Ours is a small language model's loss.",
            _WARMUP,
            {"warmup": ["loss", "gradients"]},
            once=preset("warmup"),
        ),
    ],
    {
        "Translation on IWSLT14 and WMT14": "normscope has no encoder-decoder models.",
        "Pre-training BERT 40% faster with pre-LN": "it takes 500,000 updates of BERT-base.",
    },
)
