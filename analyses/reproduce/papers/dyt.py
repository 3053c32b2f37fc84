"""Zhu et al. (arXiv 2503.10622). Its values come from secondary accounts, and are for images unless they say so."""

from collections.abc import Mapping

from analyses.reproduce.claims import Claim, Column, Paper, PaperSection, Reader, metric
from analyses.reproduce.experiments import OpenCheckpoint
from analyses.reproduce.papers.training import preset
from interp.results.result import Result


def _curves(subject: OpenCheckpoint) -> Mapping[str, Result]:
    return subject.ask("curves", "norm_curves", texts=subject.workspace.texts, **subject.workspace.size.curves)


def _behind(arm: str, other: str) -> Reader:
    return lambda found: found.metric("replacements", "loss", arm) - found.metric("replacements", "loss", other)


def _at_first_size(name: str) -> Reader:
    return lambda found: found.metric("alpha", name, next(iter(found.result("alpha").provenance)))


def _best_alphas(found: Column) -> str:
    rows = found.result("alpha").summary.query("metric == 'best_alpha'")
    return "; ".join(f"{row.value:g} at {row.checkpoint}" for row in rows.itertuples())


_LINEAR = "A frozen norm is a straight line."
_CURVES = [
    Claim("Mean R² of a tanh", "Deep norms look like one", metric("curves", "tanh_r2"), "They give no figure.", True),
    Claim("Of a straight line", "Early norms look like one", metric("curves", "line_r2"), _LINEAR, True),
    Claim("Of a tanh, without position 0", "", metric("curves", "tanh_r2_later"), "", True),
    Claim("Of a line, without position 0", "", metric("curves", "line_r2_later"), "", True),
]
_REPLACEMENTS = [
    Claim("Loss (nats): DyT − LayerNorm", "Level: 82.5 against 82.3", _behind("DyT", "LayerNorm")),
    Claim("DyT − RMSNorm", "0.00 to +0.01, in LLaMA", _behind("DyT", "RMSNorm")),
    Claim("Hardtanh − tanh", "A little worse: 82.2", _behind("DyT, hardtanh", "DyT")),
    Claim("Sigmoid − tanh", "Worse: 81.6", _behind("DyT, sigmoid", "DyT")),
    Claim("Identity − tanh", "Diverges", _behind("DyT, identity", "DyT"), "nan means that a run diverged."),
    Claim("Fixed α − learned α", "Worse: 81.1", _behind("DyT, fixed α", "DyT")),
    Claim("σReparam − DyT", "Close: 82.5 against 82.8", _behind("σReparam", "DyT")),
    Claim("Fixup − DyT", "Far behind: 77.2", _behind("Fixup", "DyT")),
    Claim("SkipInit − DyT", "Far behind: 74.1", _behind("SkipInit", "DyT")),
]
_ALPHA = [
    Claim("Correlation of α with 1/std during training", "α follows it", _at_first_size("path_correlation")),
    Claim("Across sites, at the end", "Positive", _at_first_size("final_correlation"), "They give no coefficient."),
    Claim("Best initial α", "Falls with width, and not with depth", _best_alphas, "Their widths start at 1,024."),
]

PAPER = Paper(
    "dyt",
    "Zhu et al., Transformers without Normalization (arXiv 2503.10622)",
    [
        PaperSection(
            "What a norm computes",
            "plots for vision, speech and diffusion models, and no text model.",
            _CURVES,
            {"curves": ["tokens", "fit"]},
            each=_curves,
        ),
        PaperSection(
            "What can replace a norm",
            "ImageNet accuracy of ViT-B, where higher is better. Ours is the loss of a small language model.",
            _REPLACEMENTS,
            {"replacements": ["loss", "curves"]},
            once=preset("replacements"),
        ),
        PaperSection(
            "DyT's α",
            "ViT-B and ConvNeXt-B for its path, and LLaMA on 30 billion tokens for its initial value.",
            _ALPHA,
            {"alpha": ["paths", "final_pairs", "initial"]},
            once=preset("alpha"),
        ),
    ],
    {
        "Vision, speech and diffusion models, and BatchNorm": "normscope is for language models.",
        "LLaMA from 7B to 70B": "each is trained on 200 billion tokens.",
        "The speed of DyT": "it needs their GPU. benchmarks/norm_layers.py times the layers on your device.",
    },
)
