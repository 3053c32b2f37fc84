"""What an analysis implements: a `Question`, and the `Probe` that it sends into each checkpoint."""

import ctypes
import json
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd

from interp import processes
from interp.data.batches import Batch, Source, Unit
from interp.data.encoder import Encoder
from interp.files import public_name
from interp.keys import key_of
from interp.models.architecture.changed_norms import NormMode
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Activations, Model, Tap
from interp.models.memory import token_budget
from interp.progress import progress_bar, say
from interp.results.intervals import UnitStatistics
from interp.results.presentation import Presentation
from interp.runner.function_keys import function_key
from interp.runner.options import Options
from interp.runner.spill import Spill
from interp.runner.store import Store

#: Statistics by table name. Each table has a `unit` column, and numbers that add up over units.
Rows = Mapping[str, pd.DataFrame]


def _release_freed_memory() -> None:
    """glibc keeps freed tensors that lie under a batch's small statistics, so the process would keep growing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@dataclass
class Context:
    """One question's run on one checkpoint."""

    label: str
    model: Model
    units: Sequence[Unit]
    seed: int
    batch_size: int | None
    identity: list[Any]
    is_baseline: bool
    has_others: bool
    memo: dict[str, Any]  # Lasts over all the checkpoints, to carry JSON values from the baseline.
    spill: Spill  # Lasts as long, for tensors that grow with the data.
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)
    sharded: bool = False
    #: What the norms do in a changed run.
    norms: NormMode = "live"
    #: Every checkpoint's twin manifest or None, by label, if the question `reads_manifests`.
    manifests: Mapping[str, dict[str, Any] | None] = field(default_factory=dict)
    #: In a run that can be resumed, where a slow probe may keep each group of inputs that it has finished.
    journal: Store | None = None

    def choose(self, name: str, pick: Callable[[], Any], shape: Sequence[Any] | None = None) -> Any:
        """Choose heads, neurons or cells once, on the baseline, so that a paired difference compares like with like.

        `pick` is called only on the first checkpoint of each `shape`, which is by default its layers, heads and width.
        The choice is returned as JSON would give it back, so tuples become lists. Checkpoints that chose differently
        get no difference in the metrics whose `choice` is `name`, or in any metric if none names it.
        """
        model = self.model
        shape = list((model.n_layers, model.n_heads, model.d_model) if shape is None else shape)
        made, key = self.memo.setdefault("choices", {}), f"{name} {shape}"
        if key not in made:
            made[key] = json.loads(json.dumps({"shape": shape, "chosen": pick(), "on": self.label}))
        self.provenance.setdefault("choices", {})[name] = made[key]
        return made[key]["chosen"]

    @cached_property
    def token_budget(self) -> int:
        """The tokens in a batch, if the user has set no `batch_size`. It is the same in each of a probe's passes."""
        return token_budget(self.model.architecture, self.model.device, max(len(unit.tokens) for unit in self.units))

    def batches(self, stage: str = "") -> Iterator[Batch]:
        """A pass over this process's share of the input, with a progress bar.

        Units are dealt out by their place in the input, so each meets its baseline's spill in the same process.
        """
        units = self.units[processes.index() :: processes.count()] if self.sharded else self.units
        title, total = f"{self.label}{stage and ', '}{stage}", sum(len(unit.tokens) for unit in units)
        with progress_bar(title, total=total, unit=" tokens") as bar:
            for batch in self.model.batches(units, self.batch_size, 0 if self.batch_size else self.token_budget):
                yield batch
                bar.update(int(batch.lengths.sum()))
                _release_freed_memory()

    def resumed(
        self, measure: Callable[[Collection[int]], Iterable[tuple[list[int], Rows]]], *stage: object
    ) -> Iterator[tuple[list[int], Rows]]:
        """Groups of units' numbers with their statistics: first those that an interrupted run finished, then the rest.

        `measure` is given the finished units. `stage` names the work, with whatever an earlier stage decided for it.
        """
        journal, finished = self.journal and self.journal.at(*stage), set[int]()
        kept = journal.size if journal else 0
        for place in range(kept):
            group = journal and journal.at(place).read()
            if group and finished.isdisjoint(group["units"]):  # Two runs at once may both have kept a unit.
                finished.update(group["units"])
                yield group["units"], group["rows"]
        if finished:
            say(f"Resuming {self.label}. Finished inputs reused: {len(finished)}.")
        for place, (units, rows) in enumerate(measure(finished), kept):
            if journal:
                journal.at(place).write({"units": units, "rows": dict(rows)})
            yield units, rows


class Probe(ABC):
    """Runs with gradients and dropout off. It may keep state, and is dropped with its checkpoint."""

    #: The activations to read, in one forward pass that is shared with other questions.
    taps: Mapping[str, Tap] = {}

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        """Statistics from the shared pass."""
        return {}

    def revisit(self) -> Iterable[Rows]:
        """Statistics from passes of the probe's own, made after the shared one."""
        return ()

    @abstractmethod
    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        """The tables that users see.

        Under `by=` this is called again with each level's inputs, so rows that the probe kept for itself must go
        through `sample.restrict`. Notes and provenance are kept from the first call only.
        """


class Question(ABC):
    """One call to an analysis: what it reads, how its result is presented, and the probe that measures it."""

    #: A subclass that has options of its own annotates this with their class.
    options: Options
    #: Whether several processes may each read a share of the input. The runner joins their rows, and the probe must
    #: join any other state that it keeps. Otherwise every process reads everything.
    sharded: ClassVar[bool] = False
    #: Whether later checkpoints read tensors that the baseline left in `memo` or `spill`. A resumed run then runs the
    #: baseline again.
    reads_baseline: ClassVar[bool] = False
    #: Whether probes read `Context.manifests`. A twin that a report leaves for later has an empty one.
    reads_manifests: ClassVar[bool] = False
    #: Whether the runner makes a short pass of its own, to state a twin's loss gap on this input.
    needs_twin_gap: ClassVar[bool] = True
    #: The options that change no number. Results that differ in them can be compared.
    unsaved: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: Options, defaults: Mapping[str, Any]) -> None:
        """`defaults` has the analysis's own options: those that are neither its input nor shared by every analysis."""
        self.options, self.defaults, self._own_names = options, self._as_json(defaults), list(defaults)

    @property
    def own(self) -> dict[str, Any]:
        """The analysis's own options. One that has no effect should be None, so that it cannot stop a comparison."""
        return {name: getattr(self.options, name) for name in self._own_names}

    def _as_json(self, values: Mapping[str, Any]) -> dict[str, Any]:
        saved = {name: value for name, value in values.items() if name not in self.unsaved}
        return json.loads(json.dumps(saved, default=lambda value: public_name(str(value))))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.own | self.runner_options})"

    @cached_property
    def key(self) -> str:
        """All that the call brings to the key of a finished part. `__repr__` must show every option in full."""
        functions = [value for name in self._own_names if callable(value := getattr(self.options, name, None))]
        return key_of(repr(self), [function_key(function) for function in functions])

    @property
    def saved_options(self) -> dict[str, Any]:
        """What the result records. `interp.compare` refuses two results in which these differ."""
        return self._as_json(self.own)

    @property
    def runner_options(self) -> dict[str, Any]:
        return ({"norms": self.options.norms} if self.options.norms else {}) | {"by": self.options.by}

    def source(self) -> Source:
        """Read the input."""
        return self.options.corpus()

    @property
    @abstractmethod
    def presentation(self) -> Presentation: ...

    def check(self, architecture: Architecture) -> None:  # noqa: B027
        """Raise `UnsupportedError` if the method has no meaning for a model. Called before any weights are read."""

    def check_input(self, units: Sequence[Unit], encoder: Encoder) -> None:  # noqa: B027
        """See each checkpoint's tokens before any weights are read, and refuse those that the options do not fit."""

    @abstractmethod
    def probe(self, context: Context) -> Probe: ...
