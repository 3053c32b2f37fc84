"""What does a layer plan cost on standard tasks?

lm-eval writes the prompts and scores each item. As in Sun et al. (arXiv 2407.09298), for each task

    normalised = (score − chance) / (unmodified score − chance)

and the headline is the median over tasks. A task on which the unmodified model is near chance would divide by
noise, so it is left out of the median, and named.
"""

from __future__ import annotations

from typing import Annotated, Any

from analyses.declaration import analysis, ask
from analyses.options import Counts, Device, DType, Flag, Indices, Models, Plans, Result, Variants
from interp.errors import NormscopeError
from interp.validation import Count, Whole


def _task_sources(tasks: list[str]) -> dict[str, str | None]:
    sources = {name: file if given else None for name, given, file in (task.partition("=") for task in tasks)}
    if len(sources) < len(tasks):
        raise NormscopeError("--tasks names one task twice. Each has one source.")
    return sources


_TASKS = "Any of lambada, hellaswag, arc_challenge, winogrande and gsm8k, from the Hub or as in lambada=test.jsonl."
TasksOption = Annotated[Any, Flag(list[str], _TASKS, _task_sources)]


@analysis("Benchmarks")
def benchmarks(
    models: Models,
    tasks: TasksOption | None = None,
    *,
    plans: Plans | None = None,
    variants: Variants | None = None,
    starts: Indices | None = None,
    loops: Counts = 3,
    permutations: Count = 10,
    shots: Whole | None = None,
    max_tokens: Count | None = None,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """Score checkpoints with lm-eval on five tasks, unmodified and under layer plans.

    With no `plans`, `variants` or `starts`, only the unmodified model is scored.

    Args:
        tasks: Any of "lambada", "hellaswag", "arc_challenge", "winogrande" and "gsm8k", which are read from the Hub, or
            {name: a file or rows}. By default, all five from the Hub.
        shots: Examples before each item. By default lm-eval's: five for GSM8K, and none for the rest.
        max_tokens: A longer prompt loses its start. By default, the model's context.
        max_docs: Score only the first items of each task.

    Returns:
        Each task's score. The tables are `tasks` (the unmodified model), `scores` (each plan on each task) and
        `variants` (each plan's median over the tasks).

    Example:
        >>> passages = [{"text": "We met Mary and gave a drink to Mary"}, {"text": "We met John and waved at John"}]
        >>> analyses.benchmarks("gpt2", {"lambada": passages}).summary["metric"].tolist()
        ['lambada', 'lambada_perplexity']
    """
    return ask(benchmarks, locals())
