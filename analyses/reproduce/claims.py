"""A paper's sections and claims, and how a claim reads its figure from one checkpoint's results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from analyses.reproduce.experiments import CheckpointTraits, OpenCheckpoint, Workspace
from interp.results.intervals import Draws
from interp.results.marks import basis_of
from interp.results.presentation import Metric
from interp.results.result import Result
from interp.results.text.tables import Number


class AbsentError(LookupError):
    """A claim has no meaning for this column. Its cell is left empty."""


@dataclass(frozen=True)
class Measured:
    """A number with its leave-one-out values. Two with one `basis` read the same inputs, and so can be paired."""

    draws: Draws
    basis: tuple[Any, ...]
    mark: str = "measured"  # Or "algebra" or "built in", as the checkpoint's own marks say of this metric.

    def __sub__(self, other: "Measured") -> "Measured":
        if self.basis != other.basis or self.draws.n != other.draws.n:
            raise AbsentError
        return replace(self, draws=self.draws.minus(other.draws))

    def __add__(self, other: "Measured") -> "Measured":
        return self - other * -1

    def __mul__(self, factor: float) -> "Measured":
        return replace(self, draws=self.draws.scaled(factor))

    @property
    def value(self) -> float:
        return float(self.draws.values[0, 0])


@dataclass
class Column:
    """One column's results, by the name of their part. With no checkpoint, the experiments made their own models."""

    label: str
    checkpoint: CheckpointTraits | None = None
    results: dict[str, Result] = field(default_factory=dict)
    control: "Column | None" = None  # The nearest earlier column whose norms are live.

    def result(self, part: str) -> Result:
        if part not in self.results:
            raise AbsentError
        return self.results[part]

    def metric(self, part: str, metric: str | Metric, arm: str | None = None) -> Measured:
        """One of the summary's metrics by name, or another of the same statistics."""
        result = self.result(part)
        own = result._parts.get(arm or self.label)
        wanted = {m.name: m for m in result._presentation.metrics}.get(metric) if isinstance(metric, str) else metric
        draws = own and wanted and own.sample(result.options["seed"]).draw(wanted)
        if not own or not wanted or not draws or not draws.defined[0, 0]:
            raise AbsentError
        chosen = {name: (x["shape"], x["chosen"]) for name, x in own.provenance.get("choices", {}).items()}
        basis = (own.provenance["token_hash"], own.provenance.get("pairs_with"), chosen.get(wanted.depends.choice))
        return Measured(draws, basis, basis_of(own.provenance, result.analysis, wanted.name)[0])

    def table(self, part: str, name: str, **where: Any) -> pd.DataFrame:
        """The rows whose columns have these values."""
        rows = self.result(part).tables.get(name, pd.DataFrame(columns=list(where)))
        for column, value in where.items():
            rows = rows[rows[column] == value]
        if rows.empty:
            raise AbsentError
        return rows


Reader = Callable[[Column], Measured | Number | float | str]


def metric(part: str, wanted: str | Metric, arm: str | None = None) -> Reader:
    return lambda found: found.metric(part, wanted, arm)


@dataclass(frozen=True)
class Claim:
    what: str
    published: str
    read: Reader
    note: str = ""  # How the protocol differs, for this claim alone.
    built_in: bool = False  # For a claim that no metric's mark covers: a twin's recipe decides it, wholly or in part.


@dataclass(frozen=True)
class PaperSection:
    """Claims that share their experiments. One of `each` and `once` runs them: on each checkpoint, or on none."""

    title: str
    theirs: str  # The paper's protocol.
    claims: Sequence[Claim]
    figures: Mapping[str, Sequence[str]]  # The views to write, by part. These parts' sizes are stated.
    each: Callable[[OpenCheckpoint], Mapping[str, Result]] | None = None
    once: Callable[[Workspace], Mapping[str, Result]] | None = None


@dataclass(frozen=True)
class Paper:
    name: str
    citation: str
    sections: Sequence[PaperSection]
    not_run: Mapping[str, str]  # Each experiment, and the reason.
