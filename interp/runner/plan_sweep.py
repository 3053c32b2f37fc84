"""Which layer plans an analysis runs, and the tables and figures that every sweep over plans has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.errors import NormscopeError, UnsupportedError
from interp.layer_plans.plan import LOOPED, SINGLES, SPANS, VARIANTS, Plan, Variant, layers_affected, valid_starts
from interp.layer_plans.steps import steps_of
from interp.results.views import Heatmap, Lines, Points, View
from interp.runner.options import Options
from interp.runner.provenance import some
from interp.runner.question import Context

UNMODIFIED, USER_PLAN = "unmodified", "custom"
_PAPER_LOOPS = 3
_LABELS = {"layers": "Layers affected", "start": "Layer skipped, or swapped with the next", "loops": "Loops"}


class SweepOptions(Options):
    plans: list[Plan] | None
    variants: list[Variant] | None
    starts: list[int] | None
    loops: list[int]
    permutations: int


@dataclass(frozen=True)
class PlanGroup:
    """The cases behind one line of a summary: a variant over all its start layers, or one plan of the user's."""

    name: str
    label: str

    @property
    def where(self) -> dict[str, list[Any]]:
        return {"group": [self.name]}


@dataclass(frozen=True)
class Sweep:
    variants: tuple[Variant, ...]
    starts: list[int] | None
    loops: list[int]
    seeds: tuple[int, ...]
    plans: Sequence[Plan]

    @classmethod
    def of(cls, options: SweepOptions, *, by_default: bool) -> "Sweep":
        """With no `variants`, all are run if `starts` is given, or if `by_default` and there are no `plans`."""
        names, starts, plans = options.variants, options.starts, options.plans
        if names is None:
            names = list(VARIANTS) if starts or (by_default and not plans) else []
        elif by_default and not (names or plans):
            raise NormscopeError(f"There is nothing to run. Give plans, or variants from: {', '.join(VARIANTS)}.")
        seeds = tuple(range(options.seed, options.seed + options.permutations))
        return cls(tuple(name for name in VARIANTS if name in names), starts, options.loops, seeds, plans or ())

    @property
    def saved_options(self) -> dict[str, Any]:
        return {"variants": list(self.variants), "plans": list(map(str, self.plans))}

    @property
    def main_loops(self) -> int:
        """The loop count in the summary and the main figure."""
        return _PAPER_LOOPS if _PAPER_LOOPS in self.loops else self.loops[-1]

    def _label(self, variant: str, loops: int | None) -> str:
        return variant.replace("_", " ") + (f" ×{loops}" if variant in LOOPED else "")

    @property
    def groups(self) -> list[PlanGroup]:
        own = [PlanGroup(f"plan_{number}", str(plan)) for number, plan in enumerate(self.plans, 1)]
        return [*(PlanGroup(name, self._label(name, self.main_loops)) for name in self.variants), *own]

    def check(self, n_layers: int) -> None:
        try:
            self.cases(n_layers)
        except NormscopeError as error:  # The same sweep may fit a deeper checkpoint.
            raise UnsupportedError(str(error)) from None

    def _cases(self, n_layers: int) -> Iterator[tuple[Any, ...]]:
        yield UNMODIFIED, None, Plan(range(n_layers)), None, None, 0, UNMODIFIED, UNMODIFIED
        if self.variants and n_layers < 2:
            raise NormscopeError("The variants need a model with at least two layers.")
        for name in self.variants:
            for start in self.starts or valid_starts(name, n_layers):
                for loops in self.loops if name in LOOPED else [None]:
                    group = name if loops in (None, self.main_loops) else ""
                    change = f"{self._label(name, loops)}, start {start}"
                    for seed in self.seeds if name == "random" else [None]:
                        plan = Plan.variant(name, n_layers, start, loops=loops or 1, seed=seed or 0)
                        yield name, start, plan, loops, seed, layers_affected(name, n_layers, start), group, change
        for number, plan in enumerate(self.plans, 1):
            steps_of(plan, n_layers)
            yield USER_PLAN, None, plan, None, None, None, f"plan_{number}", str(plan)

    def cases(self, n_layers: int) -> pd.DataFrame:
        """A row for each run, the unmodified model first. `change` is shared by the seeds of one random order."""
        columns = ["variant", "start", "plan", "loops", "seed", "layers", "group", "change"]
        cases = pd.DataFrame(self._cases(n_layers), columns=columns)
        cases = cases.astype(dict.fromkeys(["start", "loops", "seed", "layers"], "Int64"))
        return cases.rename_axis("case").reset_index()

    def figure_tables(self, cases: pd.DataFrame, changes: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """From scores by `change`, the tables that `sweep_views` draws."""
        described = cases.drop_duplicates("change")[["variant", "start", "layers", "loops", "group", "change"]]
        table = described.merge(changes, on="change")
        table["line"] = table["change"].str.partition(", start")[0] if len(table) else ""
        chosen = {
            "curves": table["group"].isin(SPANS),
            "single_layers": table["variant"].isin(SINGLES),
            "loops": (table["variant"] == "looped_parallel") & (len(self.loops) > 1),
            "custom": table["variant"] == USER_PLAN,
        }
        table["number"] = table.groupby("variant").cumcount() + 1
        tables = {}
        for name, rows in chosen.items():
            unused = ["start", "layers", "loops", "line"] if name == "custom" else ["number"]
            if rows.any():
                tables[name] = table[rows].drop(columns=["group", *unused]).reset_index(drop=True)
        return tables


def sweep_views(scores: Mapping[str, str], log: Sequence[str] = ()) -> list[View]:
    """The figures of a sweep. `scores` gives the axis title of each column to draw, the main one first."""
    main, labels = next(iter(scores)), {**_LABELS, **scores, "number": "Your plans, in order"}
    shared: dict[str, Any] = {"labels": labels, "hover": ["change"], "log": list(log)}
    title, ticks = "Changing the middle layers", {"layers": "layers", "loops": "loops"}
    return [
        *(
            Lines(
                name="curves" if y == main else y,
                table="curves",
                title=title,
                x="layers",
                y=y,
                colour="line",
                panel="checkpoint",
                **shared,
            )
            for y in scores
        ),
        Lines(name="by_variant", table="curves", title=title, x="layers", y=main, panel="line", **shared),
        Lines(name="single_layers", title="Changing one layer", x="start", y=main, panel="line", **shared),
        Heatmap(
            name="loops",
            title="Looping the parallel layers",
            x="layers",
            y="loops",
            value=main,
            ticks=ticks,
            labels=labels,
        ),
        Points(name="custom", title="Your plans", x="number", y=main, **shared),
    ]


def with_plans(cases: pd.DataFrame, scores: pd.DataFrame, column: str) -> pd.DataFrame:
    """Scores by `case`, with each one's plan. A case whose `column` is NaN is marked as an overflow."""
    table = cases.merge(scores, on="case")
    table["status"] = table[column].isna().map({True: "overflow", False: "ok"})
    return table.assign(plan=table["plan"].map(str)).drop(columns=["case", "group", "change"])


def case_table(context: Context, cases: pd.DataFrame, scores: pd.DataFrame, column: str) -> pd.DataFrame:
    """`with_plans`, with a note that names the cases which overflowed."""
    if lost := list(cases.merge(scores[scores[column].isna()], on="case")["change"].unique()):
        named = some([f"({change})" for change in lost])
        context.notes.append(f"These plans overflowed, so they have no score, nor has any mean over them: {named}.")
    return with_plans(cases, scores, column)
