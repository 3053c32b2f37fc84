"""What a result holds. Storage, prose and tables read this, and `Result` adds the methods that call them."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from interp.results import splits
from interp.results.comparison import Comparison, Measurements, compare_checkpoints
from interp.results.intervals import filtered
from interp.results.marks import basis_table, mark_notes
from interp.results.notes import checkpoint_notes
from interp.results.presentation import Presentation
from interp.results.views import View


def stack(by_checkpoint: Mapping[str, Mapping[str, pd.DataFrame]]) -> dict[str, pd.DataFrame]:
    """Join the checkpoints' tables of each name, under a `checkpoint` column."""
    joined = {}
    for name in dict.fromkeys(name for tables in by_checkpoint.values() for name in tables):
        frames = {label: tables[name] for label, tables in by_checkpoint.items() if name in tables}
        joined[name] = table = pd.concat(frames.values(), ignore_index=True)
        table.insert(0, "checkpoint", pd.Index(frames).repeat([len(frame) for frame in frames.values()]))
    return joined


def _shown(parts: Mapping[str, Measurements], by: str | None) -> dict[str, dict[str, pd.DataFrame]]:
    """Each checkpoint's tables as users get them: split where they can be, and with the input's extra columns."""
    names = {name for part in parts.values() for name in part.tables}

    def shown(part: Measurements, name: str) -> pd.DataFrame:
        if by is None or splits.PREFIX + name not in names:
            return splits.with_extra_columns(part.tables[name], part.units, by)
        if splits.PREFIX + name in part.tables:
            return part.tables[splits.PREFIX + name]
        # It is the same at every level in this checkpoint, as a table of zeros is, but not in another.
        return splits.joined(dict.fromkeys(splits.subsets(part.units, by), part.tables[name]))

    return {
        label: {name: shown(part, name) for name in part.tables if not name.startswith(splits.PREFIX)}
        for label, part in parts.items()
    }


class ResultContents:
    def __init__(
        self,
        presentation: Presentation,
        options: Mapping[str, Any],
        parts: Mapping[str, Measurements],
        derived: Comparison | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` gives each option the value that it has in a result from before the option was added."""
        self._presentation, self._parts = presentation, dict(parts)
        by = options.get("by")
        self._derived = derived or compare_checkpoints(presentation, parts, options["seed"], by)
        self.analysis = presentation.name
        self.options, self._defaults = dict(options), dict(defaults or {})
        tables = stack(_shown(parts, by)) | self._derived.tables
        summary, differences = self._derived.summary, self._derived.differences
        #: The column by which the summary and the tables are split, if they are.
        self._by = by and splits.shown_name(by, [differences, *tables.values()])
        self.summary, self.differences = (splits.named(table, self._by) for table in (summary, differences))
        self.tables = {name: splits.named(table, self._by) for name, table in tables.items()}
        self.tables |= stack({label: {"inputs": part.units} for label, part in parts.items()})
        self.provenance = {label: part.provenance for label, part in parts.items()}
        self.basis = basis_table(self.summary, self.provenance, self.analysis)
        self.notes = checkpoint_notes(self.provenance) + self._derived.notes + self._mark_notes

    @property
    def _metric_labels(self) -> dict[str, str]:
        return {metric.name: metric.label for metric in self._presentation.metrics}

    @property
    def _mark_notes(self) -> list[str]:
        return mark_notes(self.basis, self._metric_labels)

    def _drawable(self, table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, dict[str, Any]]]:
        """A table and the provenance as figures take them. Under `by=`, each level is drawn as a checkpoint."""
        return splits.as_checkpoints(table, self.provenance, self._by)

    @property
    def _views(self) -> dict[str, View]:
        views = [*self._presentation.views, *self._derived.views]
        present = [view for view in views if view.table in self.tables]
        return {view.name: view for view in present if len(filtered(self.tables[view.table], view.where))}
