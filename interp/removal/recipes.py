"""Recipes for making a twin. A released recipe never changes: an improvement gets a new name."""

import math
from dataclasses import dataclass, field, replace

from interp.errors import NormscopeError, check_choice
from interp.removal import basis
from interp.removal.settings import ReaderSettings, RowSettings, SinkSettings, TemperatureSettings, WriterSettings

_LEAST_STEPS = 8  # The paper's four phases need room.


@dataclass(frozen=True)
class Rebuild:
    """Rebuild in closed form what the norms did, then distil.

    In every recipe, a batch holds one context's worth of tokens, up to `max_length`, as a number of equal rows.
    Row lengths are mixed because position 0 is one token in each row, and late positions need full rows.
    """

    name: str
    steps: int
    learning_rate: float  # Relative to each matrix's median absolute value.
    held_out: int  # Batches of text kept back for the fidelity card.
    tanh: bool = False  # Put a fitted Dynamic Tanh in each norm's place, and not a constant.
    max_length: int = 1024
    fit_rows: tuple[int, ...] = (4, 8, 1, 32, 2, 16)  # Rows in each batch of the closed-form stage.
    step_rows: tuple[int, ...] = (16, 4, 1, 32, 8, 2, 64, 8)
    accumulate: int = 1  # Batches in a step.
    betas: tuple[float, float] = (0.7, 0.98)
    warmup: int = 3
    samples: int = 16  # See `divergence`.
    prompts: int = 8  # IOI pairs on the fidelity card.
    added_share: float = 1 / 3  # Neurons added to each MLP, as a share of its own. A narrow MLP gets more.
    damped: int = 64  # The loudest directions of each matrix's input. See `damping.py`.
    damping_batches: int = 2  # In which those are found.
    matrix_rate: float = 0.72  # A factor on the learning rate of the blocks' matrices.
    rows: RowSettings = field(default_factory=RowSettings)
    sink: SinkSettings = field(default_factory=SinkSettings)
    readers: ReaderSettings = field(default_factory=ReaderSettings)
    writers: WriterSettings = field(default_factory=WriterSettings)
    temperature: TemperatureSettings = field(default_factory=TemperatureSettings)
    method: int = 4  # The version of the code in `rebuild`. Raise it with any change that alters a twin.
    distils = True  # It copies the original's predictions, for which the text that ships with normscope is enough.

    def marks(self, linear: bool) -> tuple[basis.Mark, ...]:
        """`linear` is false for a twin with clamps."""
        algebra = () if self.tanh else basis.ALGEBRA + basis.ALGEBRA_THROUGHOUT * linear
        return (*algebra, *basis.REBUILT, *basis.MEASURED)

    @property
    def batches_read(self) -> int:
        return self.steps * self.accumulate + len(self.fit_rows)

    def scaled(self, length: int, tokens: int | None, accumulate: int | None) -> "Rebuild":
        """For another budget, or other batches in a step. The learning rate follows the square root of the batch."""
        size = accumulate or self.accumulate
        steps = _steps_within(self, tokens // length if tokens else self.batches_read, size, 0, length)
        rate = self.learning_rate * math.sqrt(size / self.accumulate)
        return replace(self, steps=steps, accumulate=size, learning_rate=rate)


@dataclass(frozen=True)
class FineTune:
    """Baroni et al. (arXiv 2507.02559): fine-tune on the text's own labels, and freeze the norms one by one."""

    name: str
    layers: int  # Of the model that the schedule was published for.
    starts: tuple[float, ...]  # The first step of each phase: MLP, QK, V and the final norm.
    gaps: tuple[float, ...]  # Steps between two layers of a phase.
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
    distils = False

    def marks(self, linear: bool) -> tuple[basis.Mark, ...]:
        return (*basis.ALGEBRA, *basis.ALGEBRA_THROUGHOUT, *basis.MEASURED)

    @property
    def batches_read(self) -> int:
        return self.steps * self.accumulate

    def scaled(self, length: int, tokens: int | None, accumulate: int | None) -> "FineTune":
        """As in `Rebuild`, but the schedule keeps its steps and shrinks its batch, while that leaves a row in each."""
        batches = tokens // length if tokens else self.batches_read
        size = accumulate or max(1, batches // self.steps)
        steps = _steps_within(self, batches, size, _LEAST_STEPS, length)
        if (steps, size) == (self.steps, self.accumulate):
            return self
        factor, share = math.sqrt(size / self.accumulate), steps / self.steps
        rates = replace(self, learning_rate=self.learning_rate * factor, floor=self.floor * factor, accumulate=size)
        starts, gaps = (tuple(step * share for step in schedule) for schedule in (self.starts, self.gaps))
        warmup, horizon = max(1, round(self.warmup * share)), round(self.horizon * share)
        return replace(rates, steps=steps, starts=starts, gaps=gaps, horizon=horizon, warmup=warmup)


@dataclass(frozen=True)
class Control:
    """The original with its norms, and as much noise on its weights as puts it as far away as the twin of `twin`."""

    name: str
    twin: Rebuild
    distils = True  # Its twin does.

    def marks(self) -> tuple[basis.Mark, ...]:
        return (*basis.NOISED, *basis.MEASURED)


Recipe = Rebuild | FineTune

_QUICK = Rebuild("quick-4", steps=56, learning_rate=2e-3, held_out=2)
CONTROL = Control("control-2", _QUICK)
_ALL: list[Recipe] = [
    _QUICK,
    Rebuild("careful-3", steps=283, learning_rate=1.5e-3, held_out=4, betas=(0.9, 0.99), warmup=8, prompts=16),
    Rebuild("dyt-3", steps=56, learning_rate=2e-3, held_out=2, tanh=True),
    FineTune("paper-small", 12, (20, 44, 68, 104), (2, 2, 3), 300, 300, 25, 6e-4, 3e-4, 0.1, 512, 0.9**16),
    FineTune("paper-medium", 24, (20, 68, 116, 188), (2, 2, 3), 500, 500, 10, 6e-4, 3e-4, 0.1, 506, 0.9**23),
    FineTune("paper-large", 36, (30, 174, 318, 534), (4, 4, 6), 600, 1200, 15, 3e-4, 4e-5, 0.03, 504, 0.912**18),
    FineTune("paper-xl", 48, (50, 242, 434, 722), (4, 4, 6), 800, 1200, 20, 1e-4, 2e-5, 0.01, 504, 0.942**28),
]
RECIPES = {recipe.name: recipe for recipe in _ALL}
ALIASES = {"ln-free": "quick-4", "careful": "careful-3", "dyt": "dyt-3"}
#: Recipes that make no new twins. Those that they made still open.
RETIRED = ("quick-1", "quick-2", "quick-3", "careful-1", "careful-2", "dyt-1", "dyt-2", "control-1")


def is_control(name: str) -> bool:
    return name in ("control", CONTROL.name)


def cached_recipe(name: str) -> Recipe | Control:
    """What `source:name` makes."""
    check_choice("recipe", name, [*ALIASES, "control", *RECIPES, CONTROL.name, *RETIRED])
    return CONTROL if is_control(name) else recipe_named(name)


def recipe_named(name: str) -> Recipe:
    if name in RETIRED:
        raise NormscopeError(f"The recipe {name} makes no new twins. Use 'ln-free', whose twins are closer.")
    if is_control(name):
        raise NormscopeError("A control is matched to a twin. Give remove_norm a folder for it, as control=.")
    check_choice("recipe", name, [*ALIASES, *RECIPES])
    return RECIPES[ALIASES.get(name, name)]


def _steps_within(recipe: Recipe, batches: int, size: int, least: int, length: int) -> int:
    """How many steps of `size` batches a budget allows, beside the batches that the recipe reads before its steps."""
    fixed = replace(recipe, steps=0).batches_read
    if (steps := (batches - fixed) // size) < least:
        raise NormscopeError(f"{recipe.name} needs a budget of at least {(fixed + least * size) * length:,} tokens.")
    return steps
