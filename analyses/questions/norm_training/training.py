"""Train every run of an experiment, and build its preset's result from them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from analyses.questions.norm_training import alpha, presets, replacements, warmup
from analyses.questions.norm_training.planning import TrainingOptions, experiment_for
from analyses.questions.norm_training.runs import Runs
from interp import processes
from interp.data.texts import FITTING, load_texts
from interp.data.training_text import TrainingText
from interp.errors import NormscopeError
from interp.files import check_writable
from interp.loading.checkpoints import pick_device
from interp.progress import progress_bar
from interp.results.result import Result
from interp.training.pool import side_by_side


def train_all(options: TrainingOptions) -> Result:
    preset, out, experiment = options.preset, options.out, experiment_for(options)
    device = processes.own_device(pick_device(options.device))
    folder = None if out is None else Path(out).expanduser().resolve() / "runs"
    if folder and any(path.exists() and not path.is_dir() for path in (folder, folder.parent)):
        raise NormscopeError(f"out={out} must be a folder, with room in it for a folder named runs.")
    if folder:
        check_writable(folder)
    documents = list(load_texts(FITTING if options.texts is None else options.texts).values())
    text = TrainingText.of(documents, experiment.architecture.vocab_size, experiment.architecture.context, options.bos)
    runs = Runs(preset, experiment, text, device, folder)
    jobs = [partial(replace(runs, found=[]).do, job) for job in presets.jobs(preset, experiment)]
    unit, each = (" arms", len(experiment.seeds)) if preset == "replacements" else (" runs", 1)
    done = side_by_side(jobs, device, len(jobs) * each * experiment.steps)
    for found in progress_bar(preset, done, total=len(jobs), unit=unit, leave=True):
        runs.found += found
    return {"warmup": warmup, "replacements": replacements, "alpha": alpha}[preset].result(runs)
