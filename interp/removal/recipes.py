"""Recipes for making a twin. A released recipe never changes: an improvement gets a new name."""

import math
from dataclasses import dataclass, replace

from interp.errors import NormscopeError, check_choice


@dataclass(frozen=True)
class Refit:
    """Refit each sublayer to a rescaled stream, then distil.

    In every recipe, a batch holds one context's worth of tokens, up to `max_length`, as a number of equal rows.
    Row lengths are mixed because position 0 is one token in each row, and late positions need full rows.
    """

    name: str
    max_length: int
    refit_rows: tuple[int, ...]  # Rows in each batch of the refit, beside one batch of single tokens.
    ridge: float  # Relative to the median of the Gram matrix's diagonal.
    steps: int
    step_rows: tuple[int, ...]  # Rows in each step's batch, in a cycle.
    learning_rate: float  # Relative to each tensor's median absolute value.
    betas: tuple[float, float]
    warmup: int
    held_out: int  # Batches of text kept back, to measure the loss gap.


@dataclass(frozen=True)
class Rebuild:
    """Rebuild in closed form what the norms did, then distil."""

    name: str
    steps: int
    learning_rate: float  # Relative to each matrix's median absolute value.
    held_out: int
    tanh: bool = False  # Put a fitted Dynamic Tanh in each norm's place, and not a constant.
    max_length: int = 1024
    fit_rows: tuple[int, ...] = (4, 8, 1, 16, 2, 8)  # Rows in each batch of the closed-form stage.
    step_rows: tuple[int, ...] = (16, 4, 1, 8, 2, 8)
    accumulate: int = 1  # Batches in a step.
    betas: tuple[float, float] = (0.8, 0.98)
    warmup: int = 3
    samples: int = 16  # See `logits.divergence`.
    prompts: int = 8  # IOI pairs on the fidelity card.


@dataclass(frozen=True)
class FineTune:
    """Baroni et al. (arXiv 2507.02559): fine-tune on the text's own labels, and freeze the norms one by one."""

    name: str
    layers: int  # Of the model that the schedule was published for.
    starts: tuple[float, float, float, float]  # The first step of each phase: MLP, QK, V and the final norm.
    gaps: tuple[float, float, float]  # Steps between two layers of a phase.
    steps: int
    horizon: int  # Of the cosine.
    warmup: int
    learning_rate: float
    floor: float
    auxiliary: float  # λ
    accumulate: int
    momentum: float  # Of σ̄, over one step. The authors' code applies its own at each micro-batch.
    max_length: int = 1024
    weight_decay: float = 0.01
    held_out: int = 4
    prompts: int = 8


Recipe = Refit | Rebuild | FineTune

_ALL: list[Recipe] = [
    Refit("quick-1", 1024, (8, 1) * 6, 0.1, 90, (16, 1, 1, 4, 1, 1), 1e-3, (0.8, 0.98), 4, 3),
    Rebuild("quick-2", steps=72, learning_rate=8e-4, held_out=2),
    Rebuild("careful-1", steps=400, learning_rate=6e-4, held_out=4, betas=(0.9, 0.99), warmup=8, prompts=16),
    Rebuild("dyt-1", steps=72, learning_rate=8e-4, held_out=2, tanh=True),
    FineTune("paper-small", 12, (20, 44, 68, 104), (2, 2, 3), 300, 300, 25, 6e-4, 3e-4, 0.1, 512, 0.9**16),
    FineTune("paper-medium", 24, (20, 68, 116, 188), (2, 2, 3), 500, 500, 10, 6e-4, 3e-4, 0.1, 506, 0.9**23),
    FineTune("paper-large", 36, (30, 174, 318, 534), (4, 4, 6), 600, 1200, 15, 3e-4, 4e-5, 0.03, 504, 0.912**18),
    FineTune("paper-xl", 48, (50, 242, 434, 722), (4, 4, 6), 800, 1200, 20, 1e-4, 2e-5, 0.01, 504, 0.942**28),
]
RECIPES = {recipe.name: recipe for recipe in _ALL}
ALIASES = {"ln-free": "quick-2", "careful": "careful-1", "dyt": "dyt-1"}
_LEAST_STEPS = 8  # The paper's four phases need room.


def recipe_named(name: str) -> Recipe:
    check_choice("recipe", name, [*ALIASES, *RECIPES])
    return RECIPES[ALIASES.get(name, name)]


def batches_read(recipe: Recipe) -> int:
    if isinstance(recipe, Refit):
        return len(recipe.refit_rows) + recipe.steps
    return recipe.steps * recipe.accumulate + (len(recipe.fit_rows) if isinstance(recipe, Rebuild) else 0)


def scaled(recipe: Recipe, length: int, tokens: int | None, accumulate: int | None) -> Recipe:
    """The recipe for another budget, or another number of batches in a step. A batch has `length` tokens.

    Distillation takes more or fewer steps. The paper's schedule keeps its steps and shrinks its batch, as long as that
    leaves a row in each. The learning rate follows the square root of the batch.
    """
    if tokens is None and accumulate is None:
        return recipe
    if isinstance(recipe, Refit):
        raise NormscopeError(f"{recipe.name} takes neither tokens nor accumulate. Use the recipe 'ln-free'.")
    fixed = batches_read(replace(recipe, steps=0))
    batches = (batches_read(recipe) if tokens is None else tokens // length) - fixed
    size = accumulate or (max(1, batches // recipe.steps) if isinstance(recipe, FineTune) else recipe.accumulate)
    steps, least = batches // size, _LEAST_STEPS if isinstance(recipe, FineTune) else 0
    if steps < least:
        raise NormscopeError(f"{recipe.name} needs a budget of at least {(fixed + least * size) * length:,} tokens.")
    factor = math.sqrt(size / recipe.accumulate)
    changed = replace(recipe, steps=steps, accumulate=size, learning_rate=recipe.learning_rate * factor)
    if isinstance(changed, Rebuild):
        return changed
    share = steps / recipe.steps
    return replace(
        changed,
        starts=tuple(start * share for start in changed.starts),  # type: ignore[arg-type]
        gaps=tuple(gap * share for gap in changed.gaps),  # type: ignore[arg-type]
        horizon=round(changed.horizon * share),
        warmup=max(1, round(changed.warmup * share)),
        floor=changed.floor * factor,
    )
