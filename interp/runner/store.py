"""Finished work on disk, so that an interrupted run goes on from it.

Work is found only by the key of all that it read, the code included. Nothing is ever stale, so nothing is invalidated.
"""

import hashlib
import json
import shutil
from contextlib import suppress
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
from interp.keys import key_of
from interp.results.result import Result, load_result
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


@dataclass(frozen=True)
class Store:
    """A folder that holds either one piece of finished work, or more stores."""

    folder: Path

    @classmethod
    def under(cls, out: Path) -> "Store":
        return cls(out / UNFINISHED)

    def at(self, *inputs: object) -> "Store":
        """The place of the work that reads these JSON values."""
        return Store(self.folder / key_of(_code(), *inputs)[:24])

    @property
    def size(self) -> int:
        return len(list(self.folder.glob("[0-9a-f]*")))

    def write(self, work: Any) -> None:
        """Keep JSON values, with tables or results anywhere among them."""
        # Another run into this folder may be writing the same work, or clearing up. Work that is not kept is only
        # computed again. A full disk is no OSError here, and still stops the run.
        with suppress(OSError), staged(self.folder) as scratch:
            scratch.mkdir()
            names = map(str, count())

            def beside(value: pd.DataFrame | Result) -> dict[str, str]:
                if isinstance(value, Result):
                    return {"$result": value.save(scratch / next(names)).name}
                value.to_parquet(scratch / (name := f"{next(names)}.parquet"), write_page_checksum=True)
                return {"$table": name}

            (scratch / _INDEX).write_text(json.dumps(work, default=beside), encoding="utf-8")

    def read(self) -> Any:
        """What was kept here. None if it is missing or damaged: it is then computed again."""

        def opened(value: dict[str, Any]) -> Any:
            if "$table" in value:
                return pd.read_parquet(self.folder / value["$table"], page_checksum_verification=True)
            return load_result(self.folder / value["$result"]) if "$result" in value else value

        try:
            return json.loads((self.folder / _INDEX).read_bytes(), object_hook=opened)
        except (OSError, ValueError, pa.ArrowException):
            return None

    def clear(self) -> None:
        if processes.is_main():
            shutil.rmtree(self.folder, ignore_errors=True)
