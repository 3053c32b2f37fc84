"""What do the norm's place and its kind do to training? Small transformers, trained from scratch on the user's text.

- warmup (Xiong et al., arXiv 2002.04745): pre-LN and post-LN, across learning rates and warm-up lengths.
- replacements (Zhu et al., arXiv 2503.10622): LayerNorm, RMSNorm, DyT, its ablations and three methods with no norm.
- alpha (the same paper): DyT's α against 1/std of its input, and its initial value across widths and depths.

A seed fixes the initial matrices and the order of the text, so every arm sees the same batches.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from analyses.declaration import analysis, declared
from analyses.options import ASCENDING, Device, Flag, Indices, Result, Texts
from interp.errors import NormscopeError
from interp.validation import AnyNumberOf, Count, Positive, Several, Whole


def _split(separator: str) -> Callable[[list[str]], list[Any]]:
    """Numbers are left to the option's own validation, so anything else stays text for it to refuse."""
    return lambda items: [
        tuple(map(_json, item.split(separator))) if separator in item else _json(item) for item in items
    ]


def _json(text: str) -> Any:
    try:
        return json.loads(re.sub(r"^\.", "0.", text.lower()))
    except ValueError:
        return text


def _changes(items: list[str]) -> dict[str, Any]:
    if bare := [item for item in items if "=" not in item]:
        raise NormscopeError(f"--architecture takes values such as width=128, not {bare[0]}.")
    return {name.replace("-", "_"): _json(value) for name, _, value in (item.partition("=") for item in items)}


ArchitectureChanges = Annotated[
    Mapping[str, Any],
    Flag(list[str], "Changes to the model, as in width=512 depth=12 context=256 vocab_size=4096.", _changes),
    "a dict, such as {'width': 128}",
]
Alphas = Annotated[
    Several[Positive | tuple[Positive, Positive]],
    Flag(list[str], "For alpha, initial values. 0.8/0.2 is 0.8 at attention and 0.2 elsewhere.", _split("/")),
    "positive numbers, or pairs (at attention, elsewhere) such as 0.8/0.2 on the command line",
]
Sizes = Annotated[
    Several[tuple[Count, Count]],
    Flag(list[str], "For alpha, widths and depths, as in 64x4 128x4.", _split("x")),
    "pairs (width, depth), such as 64x4 on the command line",
]


@analysis()
def norm_training(
    preset: Literal["warmup", "replacements", "alpha"],
    texts: Texts | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    arms: Annotated[Several[str], "names"] | None = None,
    architecture: ArchitectureChanges | None = None,
    steps: Count | None = None,
    batch_size: Count | None = None,
    learning_rates: Annotated[Several[Positive], ASCENDING] | None = None,
    warmups: Indices | None = None,
    sgd_rates: Annotated[AnyNumberOf[Positive], ASCENDING] | None = None,
    alphas: Alphas | None = None,
    sizes: Sizes | None = None,
    accumulate: Count = 1,
    held_out_tokens: Count = 16_384,
    bos: bool = False,
    seeds: Count = 3,
    seed: Whole = 0,
    device: Device = None,
) -> Result:
    """Train small transformers on your text: warm-up, replacements for the norm, or DyT's α.

    Each experiment takes about ten minutes on two cores. Its arms, the models that it compares, are the result's
    checkpoints.

    Args:
        preset: Which experiment. Options that are left out take its values.
        texts: Strings, a file or a Dataset. The first 90% is trained on, the next 5% chooses learning rates, and the
            last 5% gives the reported loss. By default, the model-written text that ships with normscope.
        out: A folder in which each run leaves a checkpoint for `interp.load`. Repeating a call resumes it.
        arms: Some of the preset's arms, by name, such as LayerNorm and DyT.
        architecture: Changes to the model, as in {"width": 512, "depth": 12}. The sizes are width, depth, heads (4),
            context (32), mlp_ratio (2) and vocab_size (257, the bytes; any more are merges learned from the text).
            placement is pre or post. norm is layernorm, rmsnorm, dyt, fixup, skipinit, sigma_reparam or none. init is
            xavier or gpt2. embedding_scale (true) learns a factor that starts at √width. DyT has alpha (1),
            attention_alpha, learn_alpha (true) and squash: tanh, hardtanh, sigmoid or identity. A preset refuses those
            that it varies itself.
        steps: Each run's updates.
        batch_size: Rows in each update.
        learning_rates: Adam's peak rates. `replacements` walks along them to each arm's best, and `alpha` takes one.
        warmups: Warm-up lengths in steps. Only `warmup` takes several.
        sgd_rates: For `warmup`, SGD's peak rates. An empty list leaves SGD out.
        alphas: For `alpha`, initial values. A pair is (at attention, elsewhere), and runs at the first size only.
        sizes: For `alpha`, (width, depth) pairs. By default the model's own, then half and twice each.
        accumulate: Split each batch into this many passes, to save memory.
        held_out_tokens: How much of each held-out part to score.
        bos: Start every row with the end-of-text token. Analyse such a model with bos=True.
        seeds: How many seeds.
        seed: The first seed.
        device: cpu, cuda or mps. By default CUDA if there is one.

    Returns:
        The tables `runs` (each run's status, losses and folder), `losses` and `curves`. `warmup` adds `gradients`,
        `replacements` adds `rates`, and `alpha` adds `paths` and `final`.

    Example:
        >>> result = analyses.norm_training("replacements", arms=["LayerNorm", "DyT"], steps=4, seeds=1)
        >>> result.differences["checkpoint"].tolist()
        ['DyT']
    """
    given = declared(norm_training).validated(locals())
    from analyses.questions.norm_training.planning import TrainingOptions
    from analyses.questions.norm_training.training import train_all

    return train_all(TrainingOptions.of(given))
