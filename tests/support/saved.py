"""Results for tests of figures and tables, made from saved ones without running a model."""

from dataclasses import replace

from paths import FORMATS

import interp

SAVED = FORMATS / "result-1"  # direct_effect, on a model with live norms and on an LN-free one.
LONG = [
    "EleutherAI/pythia-70m-deduped@step143000",
    "gpt2:ln-free",
    "/home/someone/experiments/first/finetune-lr3e-4-warmup-100-cosine/checkpoint-12000",
    "/home/someone/experiments/other/finetune-lr3e-4-warmup-100-cosine/checkpoint-12000",
    "gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
HOSTILE = [r"a_b & 100% \input{x} #1", "[x]|<b>*y*$z$--\n`"]


def relabelled(labels):
    """The saved result's two checkpoints in turn, under other names."""
    saved = interp.load_result(SAVED)
    parts = list(saved._parts.values())
    layout = replace(saved._presentation, components=[])
    return interp.Result(layout, saved.options, {label: parts[i % 2] for i, label in enumerate(labels)})


def with_provenance(result, **entries):
    """The result with more in the provenance of the checkpoints that the keywords name."""
    parts = {
        label: replace(part, provenance=part.provenance | entries.get(label, {}))
        for label, part in result._parts.items()
    }
    return interp.Result(result._presentation, result.options, parts, result._derived)
