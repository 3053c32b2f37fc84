"""Finished parts on disk, so that an interrupted run goes on from them. A part is one question on one checkpoint.

A part is reused only under the key that it was saved with. The key covers everything that made it: the question, the
tokens, the weights, the settings, the code, and the keys of the checkpoints before it.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from interp import processes
from interp.files import UNFINISHED, staged
from interp.results.comparison import Measurements
from interp.runner.journal import Journal
from interp.runner.provenance import versions

_INDEX = "part.json"


@cache
def _code() -> str:
    """A digest of the source and of the libraries' versions. A version alone stays the same in an edited clone."""
    digest = hashlib.sha256(repr(versions()).encode())
    for spec in filter(None, map(find_spec, ("interp", "analyses"))):
        for path in sorted(Path(str(spec.origin)).parent.rglob("*")):
            if path.suffix in (".py", ".jsonl"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def key_of(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([_code(), *inputs], default=repr).encode()).hexdigest()


def folder_for_this_code(folder: Path) -> Path:
    """Where a run keeps parts that it names itself. After a change to the code it is another, and empty, folder."""
    return folder / key_of()[:12]


@dataclass(frozen=True)
class Finished:
    key: str
    parts: dict[str, Measurements]  # By label. A checkpoint that is run with live and with frozen norms has two.
    memo: dict[str, Any]  # As the question left it for the next checkpoint.


@dataclass(frozen=True)
class Store:
    """One folder for each question and each place in the list of checkpoints."""

    folder: Path

    @classmethod
    def under(cls, out: Path) -> "Store":
        return cls(out / UNFINISHED)

    def journal(self, key: str, label: str) -> Journal:
        """For the part that will have this key. Each process has its own."""
        return Journal(self.folder / f"groups-{key_of(key, label, processes.index(), processes.count())[:24]}")

    def _place(self, analysis: str, index: int) -> Path:
        return self.folder / f"{analysis}-{index}"

    def put(self, analysis: str, index: int, finished: Finished) -> None:
        if not processes.is_main():
            return
        about: dict[str, Any] = {"key": finished.key, "memo": finished.memo, "parts": {}}
        frames = []
        for label, part in finished.parts.items():
            about["parts"][label] = {"provenance": part.provenance, "stats": [*part.stats], "tables": [*part.tables]}
            frames += [part.units, *part.stats.values(), *part.tables.values()]
        with staged(self._place(analysis, index)) as scratch:
            scratch.mkdir()
            for number, table in enumerate(frames):
                table.to_parquet(scratch / f"{number}.parquet")
            (scratch / _INDEX).write_text(json.dumps(about), encoding="utf-8")

    def get(self, analysis: str, index: int) -> Finished | None:
        """None if the part is missing or damaged: it is then computed again."""
        place = self._place(analysis, index)
        try:
            about = json.loads((place / _INDEX).read_bytes())
            files, parts = (place / f"{number}.parquet" for number in count()), {}
            for label, entry in about["parts"].items():
                units = pd.read_parquet(next(files))
                stats, tables = ({x: pd.read_parquet(next(files)) for x in entry[kind]} for kind in ("stats", "tables"))
                parts[label] = Measurements(entry["provenance"], units, stats, tables)
            return Finished(about["key"], parts, about["memo"])
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
            return None

    def clear(self) -> None:
        if processes.is_main():
            shutil.rmtree(self.folder, ignore_errors=True)
