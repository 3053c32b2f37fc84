"""lm-eval's own definitions of five benchmarks, on data from the Hub, a file or memory."""

import io
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from interp.data import cells
from interp.data.batches import PREVIEW, Tokenised, Unit
from interp.data.encoder import Encoder
from interp.data.rows import read_records
from interp.errors import NormscopeError, check_choice

#: Names, which are read from the Hub, or {name: a file, rows, or None for the Hub}.
TaskSources = str | Iterable[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Definition:
    title: str
    file: str  # Under lm_eval/tasks.
    columns: tuple[str, ...]
    metric: str
    filter: str = "none"


DEFINITIONS = {
    "lambada": Definition("LAMBADA", "lambada/lambada_openai.yaml", ("text",), "acc"),
    "hellaswag": Definition(
        "HellaSwag", "hellaswag/hellaswag.yaml", ("activity_label", "ctx", "endings", "label"), "acc_norm"
    ),
    "arc_challenge": Definition(
        "ARC-Challenge", "arc/arc_challenge.yaml", ("question", "choices", "answerKey"), "acc_norm"
    ),
    "winogrande": Definition(
        "WinoGrande", "winogrande/default.yaml", ("sentence", "option1", "option2", "answer"), "acc"
    ),
    "gsm8k": Definition("GSM8K", "gsm8k/gsm8k.yaml", ("question", "answer"), "exact_match", "strict-match"),
}


def task_sources(tasks: TaskSources | None) -> dict[str, Any]:
    names = DEFINITIONS if tasks is None else [tasks] if isinstance(tasks, str) else tasks
    if not isinstance(names, Iterable) or not (names := list(names)):
        raise NormscopeError(f"tasks must name at least one of: {', '.join(DEFINITIONS)}.")
    for name in names:
        check_choice("task", name, DEFINITIONS)
    return {name: tasks[name] if isinstance(tasks, Mapping) else None for name in DEFINITIONS if name in names}


@contextmanager
def hushed() -> Iterator[None]:
    """Hide lm-eval's progress bars and advice, which it would print again for every layer plan."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _local_rows(name: str, source: Any) -> list[dict[str, Any]]:
    columns, rows = DEFINITIONS[name].columns, []
    for where, row in read_records(source, columns[:1], columns, f"{name} item"):
        if missing := [column for column in columns if _is_blank(row.get(column))]:
            raise NormscopeError(
                f"{where}: no value for {', '.join(missing)}. {name} needs {', '.join(columns)}. "
                f"Columns found: {', '.join(map(str, row))}."
            )
        if name == "lambada" and " " not in cells.text_in(where, "text", row["text"]).strip():
            raise NormscopeError(f"{where}: a LAMBADA passage needs a context and a last word.")
        if name == "hellaswag":  # The Hub's copy splits the context in two, and lm-eval joins the halves.
            row = {"ctx_a": row["ctx"], "ctx_b": "", **row}
        rows.append(dict(row))
    return rows


def _load(name: str, source: Any, shots: int | None) -> Any:
    try:
        import lm_eval.tasks
        from lm_eval.api.task import ConfigurableTask
        from lm_eval.tasks._yaml_loader import load_yaml
    except ImportError:
        raise NormscopeError(
            "Benchmarks need lm-eval. In normscope's folder, run: pip install '.[benchmarks]'"
        ) from None
    import datasets

    config = load_yaml(Path(lm_eval.tasks.__file__).parent / DEFINITIONS[name].file) | {"task": name}
    config["num_fewshot"] = config.get("num_fewshot", 0) if shots is None else shots
    if source is None:
        try:
            data = datasets.load_dataset(config["dataset_path"], config.get("dataset_name"))
        except Exception as error:  # The Hub's client and `datasets` share no base class for their failures.
            raise NormscopeError(
                f"Cannot read {config['dataset_path']} from the Hub ({type(error).__name__}). Pass a local copy: "
                f"tasks={{{name!r}: 'file.jsonl'}}, or --tasks {name}=file.jsonl."
            ) from error
    else:
        rows = _local_rows(name, source)
        if len(rows) <= config["num_fewshot"]:
            raise NormscopeError(
                f"{name} has {len(rows)} items, too few to draw {config['num_fewshot']} examples for each. Lower shots."
            )
        data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
        # With one split for both, lm-eval never shows an item as its own example.
        config |= {"training_split": None, "validation_split": None, "test_split": "test", "fewshot_split": "test"}
    return ConfigurableTask(config=config | {"custom_dataset": lambda **_: data})


@dataclass(frozen=True)
class Item:
    """One question. `index` is its place in its task, and `chance` is what a uniform guess scores."""

    task: str
    index: int
    chance: float
    prompts: list[str]


@dataclass(frozen=True)
class Suite:
    """The tasks as the runner's input: a unit for each item."""

    tasks: Mapping[str, Any]
    items: Sequence[Item]
    options: dict[str, Any]
    bos: bool | None
    notes: list[str] = field(default_factory=list)
    noun: str = "item"

    @classmethod
    def load(
        cls, sources: Mapping[str, Any], shots: int | None, seed: int, options: dict[str, Any], bos: bool | None
    ) -> "Suite":
        tasks, notes = {}, []
        items: list[Item] = []
        for name, source in sources.items():
            try:
                with hushed():
                    tasks[name] = task = _load(name, source, shots)
                    task.set_fewshot_seed(seed)
                    task.build_all_requests(limit=options["max_docs"])
                    items += _items(name, task)
            except NormscopeError:
                raise
            except Exception as error:  # lm-eval's templates and Arrow fail in their own ways on a misshapen row.
                where = source if isinstance(source, str | os.PathLike) else "The data"
                raise NormscopeError(f"{where} is not in the format of lm-eval's {name}: {error!r}.") from error
            if source is not None and task.config.num_fewshot:
                notes.append(f"The examples in {name}'s prompts come from the other items of your data.")
        return cls(tasks, items, options | {"bos": bool(bos)}, bos, notes)

    def tokenise(self, encoder: Encoder) -> Tokenised:
        units = []
        for number, item in enumerate(self.items):
            prompts = [encoder.encode(prompt) for prompt in item.prompts]
            tokens = [token for prompt in prompts for token in prompt]
            encoder.check(tokens, f"{item.task} item {item.index}")
            text = f"{item.task} {item.index}: {item.prompts[0]}"[:PREVIEW]
            units.append(Unit(number, f"{item.task}-{encoder.digest(*prompts)}", text, np.array(tokens, np.int32)))
        length = min(self.options["max_tokens"] or encoder.context, encoder.context)
        return Tokenised(units, {"max_tokens": length} | encoder.bos_record(self.bos), self.notes)


def _items(name: str, task: Any) -> Iterator[Item]:
    requests = defaultdict(list)
    for request in task.instances:
        requests[request.doc_id].append(request)
    for index, own in requests.items():
        prompts = ["".join(part for part in request.args if isinstance(part, str)) for request in own]
        if task.OUTPUT_TYPE != "multiple_choice":
            yield Item(name, index, 0.0, prompts)
            continue
        # lm-eval scores an item whose answer is not among its choices as wrong, and only logs it.
        gold = (task.doc_to_text if task.multiple_input else task.doc_to_target)(own[0].doc)
        if gold not in range(len(own)):
            raise NormscopeError(f"{name} item {index}: its answer {gold!r} is not one of its {len(own)} choices.")
        yield Item(name, index, 1 / len(own), prompts)
