"""The flags that say where a command's results go, and writing them there."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cyclopts import Parameter

from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.results.result import Result

PAGE = "report.html"
#: A preset's name, or inches.
FigureSize = float | str


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    out: Path | None = None
    """A folder for the saved result and an HTML page."""
    figures: Literal["pdf", "svg", "png"] | None = None
    """Also write every figure to the folder, in this format."""
    size: FigureSize = "screen"
    """Those figures' size: screen, column, two-columns, slide, or a paper's width in inches."""

    def check(self, *subfolders: str) -> None:
        """Before any work, so that a long run does not end in a refusal."""
        from interp.results.figures.sizes import size_of
        from interp.results.storage import check_destination

        if not size_of(self.size).on_screen and not self.figures:
            raise NormscopeError("--size is for the files that --figures writes. Add --figures pdf.")
        if self.out is None:
            if self.figures:
                raise NormscopeError("--figures needs a folder to write them to. Add --out.")
            return
        for name in subfolders or [""]:
            check_destination(self.out / name)
        self.out.parent.mkdir(parents=True, exist_ok=True)
        if self.out.is_file():
            raise NormscopeError(f"{self.out} is a file. --out takes a folder.")

    def write(self, results: Mapping[str, "Result"], source: str, skipped: Mapping[str, str], leading: int = 1) -> None:
        """`results` is keyed by subfolder, and the first `leading` of them open the page.

        Figures come last, so a missing browser loses nothing else.
        """
        from interp import processes
        from interp.results.figures.export import write_figures
        from interp.results.page import write_page

        if self.out is None or not processes.is_main():
            return
        for name, result in results.items():
            result.save(self.out / name)
        ordered = list(results.values())
        write_page(self.out / PAGE, ordered[:leading], source, skipped, ordered[leading:])
        print(f"Wrote {self.out / PAGE} and the saved results.", file=sys.stderr)
        if self.figures:
            figures = {
                self.out / name / f"{view}.{self.figures}": result.plot(view, size=self.size)
                for name, result in results.items()
                for view in result.views
            }
            write_figures(figures, self.size)
