"""Progress bars and remarks. They go to stderr, except in a notebook, which would paint that red."""

import io
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from interp import processes


class _NotebookLine(io.TextIOBase):
    """One line of a cell's output, which each write replaces. Once blank it shows nothing, unlike a closed widget."""

    encoding = "utf-8"
    _handle: Any = None

    def write(self, text: str) -> int:
        from IPython.display import display

        if text.strip("\r\n"):
            data = {"text/plain": text.strip()} if text.strip() else {}
            options: dict[str, Any] = {"raw": True, "metadata": {"progress": True}}
            if self._handle:
                self._handle.update(data, **options)
            elif data:
                self._handle = display(data, display_id=True, **options)
        return len(text)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def bar_options() -> dict[str, Any]:
    """What makes a `tqdm` one of ours: it shows only in a stage that is slow, and only in the main process."""
    options = {"delay": 2, "mininterval": 1, "leave": False, "disable": not processes.is_main()}
    return options | ({"file": _NotebookLine(), "position": 0, "ncols": 100} if _in_notebook() else {})


def progress_bar(title: str | None, steps: Iterable[Any] | None = None, **options: Any) -> tqdm:
    return tqdm(steps, title, **bar_options() | options)


def say(remark: str) -> None:
    if processes.is_main():
        print(remark, file=_NotebookLine() if _in_notebook() else sys.stderr, flush=True)
