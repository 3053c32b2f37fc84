"""The subcommands that change the order of layers, and their section of the report."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from analyses.cli.shared import DEFAULTS, Checkpoints, Flags
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.results.result import Result
    from interp.runner.resume import Store

_SEVERAL = Parameter(consume_multiple=True)
_REPORT_DOCS, _REPORT_TOKENS = 6, 24  # Each of about 17 plans reads them all.


@Parameter(name="*", group="Layer plans")
@dataclass(frozen=True, kw_only=True)
class SweepFlags:
    variants: Annotated[list[str] | None, _SEVERAL] = None
    """Any of skip, repeat, reverse, random, parallel, looped_parallel, full_repeat, single_skip and adjacent_switch."""
    starts: Annotated[list[int] | None, _SEVERAL] = None
    """Start layers N, by default all. Layers 0 to N and the last N run as usual."""
    loops: Annotated[list[int] | None, _SEVERAL] = None
    """How often looped_parallel and full_repeat run the middle. By default 3."""
    permutations: int = 10
    """How many random orders to average."""
    plans: Annotated[list[str] | None, Parameter(consume_multiple=True, json_list=False)] = None
    """Your own plans, each as JSON: '[0, 1, [2, 3], 4]' runs 2 and 3 in parallel."""

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class TaskFlags(Flags):
    """For the commands whose input is a task, and not text."""

    text: Annotated[None, Parameter(parse=False)] = None
    column: Annotated[str, Parameter(parse=False)] = "text"
    pack: Annotated[bool, Parameter(parse=False)] = False
    max_tokens: int | None = None  # type: ignore[assignment]
    """Cut each prompt here. By default the model's context for benchmarks, and 128 for fine-tuning."""
    max_docs: int | None = None
    """Score only the first items of each task."""

    @property
    def options(self) -> Any:
        return {name: value for name, value in super().options.items() if value is not None}


_SWEEP, _TASK = SweepFlags(), TaskFlags()


def layer_order(models: Checkpoints, /, *, sweep: SweepFlags = _SWEEP, flags: Flags = DEFAULTS) -> None:
    """Skip, repeat, reorder and parallelise layers, and measure what breaks."""
    flags.run("layer_order", models, **sweep.options)


def layer_similarity(
    models: Checkpoints, /, *, plan: str | None = None, threshold: float = 0.8, flags: Flags = DEFAULTS
) -> None:
    """The cosine between the residuals at every two depths, and the variance at each.

    Args:
        plan: A layer order as JSON, such as '[0, 1, [2, 3], 4]'. By default, the model's own.
        threshold: A block is a run of states whose cosines all reach this.
    """
    flags.run("layer_similarity", models, plan=plan, threshold=threshold)


def benchmarks(
    models: Checkpoints,
    /,
    *,
    tasks: Annotated[list[str] | None, _SEVERAL] = None,
    shots: int | None = None,
    sweep: SweepFlags = _SWEEP,
    flags: TaskFlags = _TASK,
) -> None:
    """Score checkpoints with lm-eval, unmodified and under layer plans.

    Args:
        tasks: Any of lambada, hellaswag, arc_challenge, winogrande and gsm8k, from the Hub, or from a file as in
            lambada=test.jsonl. By default all five.
        shots: Examples before each item. By default five for gsm8k, and none for the rest.
    """
    sources = {name: file if given else None for name, given, file in (task.partition("=") for task in tasks or ())}
    if len(sources) < len(tasks or ()):
        raise NormscopeError("--tasks names one task twice. Each has one source.")
    flags.run("benchmarks", models, "lm-eval's tasks", tasks=sources or None, shots=shots, **sweep.options)


def layer_finetuning(
    models: Checkpoints,
    /,
    *,
    train: Path,
    validation: Path,
    head_only: Annotated[bool, Parameter(negative=())] = False,
    epochs: int = 3,
    learning_rate: float | None = None,
    train_batch_size: int = 32,
    sweep: SweepFlags = _SWEEP,
    flags: TaskFlags = _TASK,
) -> None:
    """Change the layer plan, then fine-tune on a GLUE-format task.

    Args:
        train: A .jsonl, .csv, .tsv or .parquet file, with GLUE's text columns and label.
        validation: The examples to score, in the same format.
        head_only: Freeze everything but the new head.
        epochs: Passes over the training set.
        learning_rate: By default 2e-5, or 3e-2 for the head alone.
        train_batch_size: Examples in each update.
    """
    schedule = {"epochs": epochs, "learning_rate": learning_rate, "train_batch_size": train_batch_size}
    own = {"train": train, "validation": validation, "head_only": head_only, **schedule, **sweep.options}
    flags.run("layer_finetuning", models, validation.name, **own)


def section(models: list[str], flags: Flags, store: "Store | None" = None) -> tuple[list["Result"], dict[str, str]]:
    """Three variants and the cosine matrix, on the starts of a few documents."""
    from analyses.questions.layer_order import LayerOrder
    from analyses.questions.layer_similarity import LayerSimilarity
    from interp.runner.plan_sweep import Sweep

    sweep = Sweep.of(["skip", "reverse", "parallel"], None, 3, 1, None, flags.seed, by_default=True)
    return flags.ask_of_openings([LayerOrder(sweep), LayerSimilarity()], models, _REPORT_DOCS, _REPORT_TOKENS, store)
