"""The finished groups of inputs within one long part, so that an interrupted run goes on from the middle of it."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa

from interp.files import staged

_UNITS = "units"


@dataclass(frozen=True)
class Journal:
    """One process's groups. The folder's name is a key of everything that made them."""

    folder: Path

    def write(self, stage: str, units: Sequence[int], rows: Mapping[str, pd.DataFrame]) -> None:
        place = 1 + max((int(group.name) for group in self._groups(stage)), default=0)
        with staged(self.folder / stage / f"{place:08}") as scratch:
            scratch.mkdir()
            pd.DataFrame({_UNITS: units}).to_parquet(scratch / _UNITS)
            pd.DataFrame({"name": list(rows)}, dtype=str).to_parquet(scratch / "tables")
            for number, table in enumerate(rows.values()):
                table.to_parquet(scratch / str(number))

    def read(self, stage: str) -> Iterator[tuple[list[int], dict[str, pd.DataFrame]]]:
        """Each group's units and tables, in the order of their writing. A damaged one is removed, to be made again."""
        for group in self._groups(stage):
            try:
                units, names = pd.read_parquet(group / _UNITS)[_UNITS], pd.read_parquet(group / "tables")["name"]
                rows = {name: pd.read_parquet(group / str(number)) for number, name in enumerate(names)}
            except (OSError, pa.ArrowException):
                shutil.rmtree(group)
            else:
                yield units.tolist(), rows

    def _groups(self, stage: str) -> list[Path]:
        return sorted((self.folder / stage).glob("[0-9]*"))

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
