"""What a command wrote into its folder, so that its next run there replaces that and nothing else."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp.errors import NormscopeError
from interp.files import staged

FILE = ".normscope-files.json"


def _digest(path: Path) -> str:
    """A figure's bytes, or a saved result's index. Empty if there is neither."""
    file = path / "result.json" if path.is_dir() else path
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


@dataclass(frozen=True)
class Ledger:
    """The figures and saved results under `folder` that a command wrote, and that nobody has changed since."""

    folder: Path

    def _entries(self) -> dict[Path, str]:
        try:
            saved = {
                self.folder / name: digest for name, digest in json.loads((self.folder / FILE).read_bytes()).items()
            }
        except (OSError, ValueError, AttributeError):
            return {}
        inside = self.folder.resolve()
        return {path: x for path, x in saved.items() if path.resolve().is_relative_to(inside) and _digest(path) == x}

    def record(self, paths: Iterable[Path]) -> None:
        entries = self._entries() | {path: digest for path in paths if (digest := _digest(path))}
        with staged(self.folder / FILE) as scratch:
            names = {path.relative_to(self.folder).as_posix(): digest for path, digest in entries.items()}
            scratch.write_text(json.dumps(names, indent=1), encoding="utf-8")

    def clear(self, under: Path, keep: Collection[Path]) -> None:
        """Remove what an earlier run wrote under a folder, except for the results that this run has just saved."""
        from interp.results.storage import remove

        for path in sorted(self._entries(), key=lambda path: -len(path.parts)):
            if path.is_relative_to(under) and path not in keep:
                (remove if path.is_dir() else Path.unlink)(path)

    def write_figures(self, figures: Mapping[Path, Any], size: float | str) -> None:
        """Call this after `clear`. A file that is then still in a figure's place is the user's."""
        from interp.results.figures.export import write_figures

        if taken := [path for path in figures if path.exists()]:
            raise NormscopeError(
                f"The results are saved, but no figures: {taken[0]} was not written by this command, or has been "
                "changed since. Move it, or draw the figures with `normscope plot`."
            )
        try:
            write_figures(figures, size)
        finally:
            self.record(figures)
