"""What do the norm's place and its kind do to training? Small transformers, trained from scratch on the user's text.

- warmup (Xiong et al., arXiv 2002.04745): pre-LN and post-LN, across learning rates and warm-up lengths.
- replacements (Zhu et al., arXiv 2503.10622): LayerNorm, RMSNorm, DyT, its ablations and three methods with no norm.
- alpha (the same paper): DyT's α against 1/std of its input, and its initial value across widths and depths.

A seed fixes the initial matrices and the order of the text, so every arm sees the same batches.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tqdm.auto import tqdm

from analyses.questions.norm_training import alpha, presets, replacements, warmup
from analyses.questions.norm_training.planning import experiment_for
from analyses.questions.norm_training.runs import Runs
from interp import processes
from interp.data.texts import FITTING, Texts, load_texts
from interp.data.training_text import TrainingText
from interp.errors import NormscopeError, check_choice
from interp.loading.checkpoints import Device, pick_device
from interp.results.result import Result
from interp.training.pool import side_by_side


def norm_training(
    preset: Literal["warmup", "replacements", "alpha"],
    texts: Texts | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    arms: str | Iterable[str] | None = None,
    architecture: Mapping[str, Any] | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rates: float | Iterable[float] | None = None,
    warmups: int | Iterable[int] | None = None,
    sgd_rates: float | Iterable[float] | None = None,
    alphas: float | Iterable[float | tuple[float, float]] | None = None,
    sizes: Iterable[tuple[int, int]] | None = None,
    accumulate: int = 1,
    held_out_tokens: int = 16_384,
    bos: bool = False,
    seeds: int = 3,
    seed: int = 0,
    device: Device = None,
) -> Result:
    """Run one of three training experiments. Each takes about ten minutes on two cores. Its arms are checkpoints.

    Args:
        preset: Which experiment. Options that are left out take its values.
        texts: Strings, a file or a Dataset. The first 90% is trained on, the next 5% chooses learning rates, and the
            last 5% gives the reported loss. By default, the model-written text that ships with normscope.
        out: A folder in which each run leaves a checkpoint for `interp.load`. Repeating a call resumes it.
        arms: Some of the preset's arms, by name, as in ["LayerNorm", "DyT"].
        architecture: Changes to the model, as in {"width": 512, "depth": 12, "context": 256, "vocab_size": 4096}.
            The others are heads, mlp_ratio, placement, norm, squash, learn_alpha, alpha, attention_alpha,
            embedding_scale and init.
        steps, batch_size: Each run's updates, and the rows in each update.
        learning_rates: Adam's peak rates. `replacements` walks along them to each arm's best, and `alpha` takes one.
        warmups: Warm-up lengths in steps. Only `warmup` takes several.
        sgd_rates: For `warmup`, SGD's peak rates. An empty list leaves SGD out.
        alphas: For `alpha`, initial values. A pair is (at attention, elsewhere), and runs at the first size only.
        sizes: For `alpha`, (width, depth) pairs. By default the model's own, then half and twice each.
        accumulate: Split each batch into this many passes, to save memory.
        held_out_tokens: How much of each held-out part to score.
        bos: Start every row with the end-of-text token. Analyse such a model with bos=True.
        seeds, seed: How many seeds, and the first.
        device: By default CUDA if there is one, else the CPU.

    Tables: `runs` (each run's status, losses and folder), `losses` and `curves`; for `warmup` also `gradients`; for
    `replacements`, `rates`; for `alpha`, `paths` and `final`.
    """
    check_choice("bos", bos, (True, False))
    given: dict[str, Any] = {
        "steps": steps,
        "batch_size": batch_size,
        "learning_rates": learning_rates,
        "warmups": warmups,
    }
    given |= {"sgd_rates": sgd_rates, "alphas": alphas, "accumulate": accumulate, "held_out_tokens": held_out_tokens}
    experiment = experiment_for(preset, arms, architecture, sizes, seeds, seed, given)
    on = processes.own_device(pick_device(device))
    folder = None if out is None else Path(out).expanduser().resolve() / "runs"
    if folder and any(path.exists() and not path.is_dir() for path in (folder, folder.parent)):
        raise NormscopeError(f"out={out} must be a folder, with room in it for a folder named runs.")
    documents = list(load_texts(FITTING if texts is None else texts).values())
    streams = TrainingText.of(documents, experiment.architecture.vocab_size, experiment.architecture.context, bool(bos))
    runs = Runs(preset, experiment, streams, on, folder)

    jobs = [partial(replace(runs, found=[]).do, job) for job in presets.jobs(preset, experiment)]
    unit, each = (" arms", len(experiment.seeds)) if preset == "replacements" else (" runs", 1)
    done = side_by_side(jobs, on, len(jobs) * each * experiment.steps)
    for found in tqdm(done, preset, len(jobs), unit=unit, delay=2, disable=not processes.is_main()):
        runs.found += found
    return {"warmup": warmup, "replacements": replacements, "alpha": alpha}[preset].result(runs)
