"""The flags that say where a command's results go, and writing them there."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cyclopts import Parameter

from analyses.cli.ledger import Ledger
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.results.result import Result

PAGE = "report.html"
#: A preset's name, or inches.
SizeFlag = float | str


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as page:
        return b"<title>normscope: " in page.read(2048)


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    out: Path | None = None
    """A folder for the saved result and an HTML page."""
    figures: Literal["pdf", "svg", "png"] | None = None
    """Also write every figure to the folder, in this format."""
    size: SizeFlag = "screen"
    """Those figures' size: screen, column, two-columns, slide, or a paper's width in inches."""

    def check(self, analyses: Mapping[str, str]) -> None:
        """Before any work, so that a long run does not end in a refusal. `analyses` is keyed by subfolder."""
        from interp.files import check_writable
        from interp.results.figures.sizes import size_of
        from interp.results.storage import INDEX, check_destination

        if not size_of(self.size).on_screen and not self.figures:
            raise NormscopeError("--size is for the files that --figures writes. Add --figures pdf.")
        if self.out is None:
            if self.figures:
                raise NormscopeError("--figures needs a folder to write them to. Add --out.")
            return
        for name, analysis in analyses.items():
            check_destination(self.out / name, analysis)
        check_writable(self.out)
        if "" not in analyses and (self.out / INDEX).exists():
            raise NormscopeError(f"{self.out} holds one analysis's result. Choose another folder for the report.")
        if (self.out / PAGE).exists() and not _is_our_page(self.out / PAGE):
            raise NormscopeError(f"{self.out / PAGE} is not normscope's page. Move it, or choose another folder.")

    def write(
        self,
        results: Mapping[str, "Result"],
        source: str,
        skipped: Mapping[str, str],
        leading: int = 1,
        pending: Sequence[str] = (),
    ) -> None:
        """`results` is keyed by subfolder, and the first `leading` of them open the page.

        `pending` says what is still to come. Until nothing is, no figure is written and no earlier file is removed.
        Figures come last, so a missing browser loses nothing else.
        """
        from interp import processes
        from interp.results.page import write_page

        if self.out is None or not processes.is_main():
            return
        ledger = Ledger(self.out)
        saved = [result.save(self.out / name) for name, result in results.items()]
        ordered = list(results.values())
        write_page(self.out / PAGE, ordered[:leading], source, skipped, ordered[leading:], pending)
        ledger.record(saved)
        if pending:
            print(f"{self.out / PAGE} can be opened now. {pending[0]}", file=sys.stderr)
            return
        ledger.clear(self.out, keep=saved)
        print(f"Wrote {self.out / PAGE} and the saved results.", file=sys.stderr)
        if self.figures:
            figures = {
                self.out / name / f"{view}.{self.figures}": result.plot(view, size=self.size)
                for name, result in results.items()
                for view in result.views
            }
            ledger.write_figures(figures, self.size)
