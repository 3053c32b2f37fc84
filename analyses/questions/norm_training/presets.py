"""The settings of the three training experiments, and the runs that each one makes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from interp.models.toy.transformer import ToyConfig
from interp.training.scratch import Trial

#: Trains one run, under an arm's name, and returns its record.
Trainer = Callable[[str, Trial], dict[str, Any]]
#: Some runs that depend on no others.
Job = Callable[[Trainer], None]

PLACEMENTS = {"pre-LN": {"placement": "pre"}, "post-LN": {"placement": "post"}}
REPLACEMENTS: dict[str, dict[str, Any]] = {
    "LayerNorm": {"norm": "layernorm"},
    "RMSNorm": {"norm": "rmsnorm"},
    "DyT": {"norm": "dyt"},
    "DyT, hardtanh": {"norm": "dyt", "squash": "hardtanh"},
    "DyT, sigmoid": {"norm": "dyt", "squash": "sigmoid"},
    "DyT, identity": {"norm": "dyt", "squash": "identity"},
    "DyT, fixed α": {"norm": "dyt", "learn_alpha": False},
    "DyT, no embedding scale": {"norm": "dyt", "embedding_scale": False},
    "Fixup": {"norm": "fixup"},
    "SkipInit": {"norm": "skipinit"},
    "σReparam": {"norm": "sigma_reparam"},
}


_DYT_RECIPE = {"batch_size": 16, "clip": 1.0, "weight_decay": 0.1}
#: Warm-up lengths are shares of the steps.
EXPERIMENTS: dict[str, dict[str, Any]] = {
    "warmup": {
        "architecture": {"width": 48, "depth": 6},
        "steps": 400,
        "learning_rates": [0.001, 0.002, 0.004, 0.008],
        "sgd_rates": [0.1, 0.3],
        "warmups": [0, 0.1, 0.4],
    },
    "replacements": _DYT_RECIPE
    | {"steps": 500, "learning_rates": [0.00125, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08], "warmups": [0.1]},
    "alpha": _DYT_RECIPE
    | {
        "architecture": {"norm": "dyt", "width": 48},
        "steps": 500,
        "batch_size": 8,
        "learning_rates": [0.003],
        "warmups": [0.1],
        "alphas": [0.1, 0.3, 1.0, 3.0, (1.0, 0.3), (0.3, 1.0)],
    },
}


@dataclass(frozen=True)
class Experiment:
    """An experiment's settings, once its preset's defaults are filled in."""

    architecture: ToyConfig
    arms: dict[str, dict[str, Any]]
    steps: int
    learning_rates: list[float]
    warmups: list[int]
    seeds: list[int]
    batch_size: int = 8
    clip: float | None = None
    weight_decay: float = 0.0
    accumulate: int = 1
    held_out_tokens: int = 16_384
    sgd_rates: list[float] = field(default_factory=list)
    alphas: list[tuple[float, float]] = field(default_factory=list)  # At attention, and elsewhere.

    def trial(self, arm: str, rate: float, seed: int, **changes: Any) -> Trial:
        architecture = replace(self.architecture, **self.arms[arm])
        shared = ("steps", "batch_size", "clip", "weight_decay", "accumulate", "held_out_tokens")
        own: dict[str, Any] = {"architecture": architecture, "rate": rate, "seed": seed, "warmup": self.warmups[0]}
        return Trial(**{name: getattr(self, name) for name in shared} | own | changes)


def warm_up_trials(experiment: Experiment) -> Iterator[tuple[str, Trial]]:
    """Adam at every warm-up length, and SGD at the shortest and the longest."""
    ends = sorted({experiment.warmups[0], experiment.warmups[-1]})
    grid = [
        *product(["adam"], experiment.warmups, experiment.learning_rates),
        *product(["sgd"], ends, experiment.sgd_rates),
    ]
    moments = tuple(sorted({0, *experiment.warmups}))
    for seed, arm, (optimizer, warmup, rate) in product(experiment.seeds, experiment.arms, grid):
        yield arm, experiment.trial(arm, rate, seed, optimizer=optimizer, warmup=warmup, gradients_at=moments)


def alpha_trials(experiment: Experiment) -> Iterator[tuple[str, Trial]]:
    """Each α₀ at every size. Pairs whose two values differ run at the first size only."""
    for seed, arm, (attention, other) in product(experiment.seeds, experiment.arms, experiment.alphas):
        if attention == other or arm == next(iter(experiment.arms)):
            trial = experiment.trial(arm, experiment.learning_rates[0], seed)
            own = None if attention == other else attention
            yield arm, replace(trial, architecture=replace(trial.architecture, alpha=other, attention_alpha=own))


def best_rate(rates: list[float], loss: Callable[[float], float]) -> float:
    """Find the best learning rate: from the middle one, move to a better neighbour until both are worse."""
    known: dict[int, float] = {}
    here = (len(rates) - 1) // 2
    while True:
        near = [index for index in (here, here - 1, here + 1) if 0 <= index < len(rates)]
        for index in near:
            if index not in known:
                known[index] = value if math.isfinite(value := loss(rates[index])) else math.inf
                if known[index] < known[here]:
                    break
        best = min((index for index in near if index in known), key=lambda index: (known[index], index))
        if best == here:
            return rates[here]
        here = best


def _once(arm: str, trial: Trial, run: Trainer) -> None:
    run(arm, trial)


def _tuned(arm: str, experiment: Experiment, run: Trainer) -> None:
    """The first seed chooses the arm's rate, on the validation text. The other seeds run at that rate."""
    first, *others = experiment.seeds
    rate = best_rate(experiment.learning_rates, lambda rate: run(arm, experiment.trial(arm, rate, first))["validation"])
    for seed in others:
        run(arm, experiment.trial(arm, rate, seed))


def jobs(preset: str, experiment: Experiment) -> list[Job]:
    if preset == "replacements":
        return [partial(_tuned, arm, experiment) for arm in experiment.arms]
    return [partial(_once, *named) for named in (warm_up_trials if preset == "warmup" else alpha_trials)(experiment)]
