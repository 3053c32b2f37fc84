"""The flags that the analysis commands share, and what they all do with a result."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

if TYPE_CHECKING:
    from interp.results.result import Result
    from interp.runner import Question
    from interp.runner.resume import Store

PAGE = "report.html"

Checkpoints = Annotated[
    list[str],
    Parameter(name="MODEL", help="Hub names or folders, as in gpt2 gpt2:ln-free. The first is the baseline."),
]
#: A preset's name, or inches.
FigureSize = float | str


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class Flags:
    text: Path | None = None
    """A .txt, .jsonl, .csv, .tsv or .parquet file. By default, a model-written sample."""
    column: str = "text"
    """The column of the file that holds the text."""
    out: Path | None = None
    """A folder for the saved result and an HTML page."""
    figures: Literal["pdf", "svg", "png"] | None = None
    """Also write every figure to the folder, in this format."""
    size: FigureSize = "screen"
    """Those figures' size: screen, column, two-columns, slide, or a paper's width in inches."""
    max_tokens: int = 512
    """Cut each document here."""
    max_docs: int | None = None
    """Read only the first documents or pairs."""
    pack: Annotated[bool, Parameter(negative=())] = False
    """Join documents into full rows."""
    bos: bool | None = None
    """Put a BOS token first. By default off for text, and on for pairs."""
    batch_size: int | None = None
    """Rows in each pass. By default, as many as make about 1,024 tokens."""
    seed: int = 0
    """For the bootstrap, and any other random choice."""
    device: str | None = None
    """cpu, cuda or mps. By default CUDA if there is one."""
    dtype: str | None = None
    """float32 (the default), float64, bfloat16 or float16."""
    tokenizer: str | None = None
    """For checkpoints that have no tokenizer files."""

    @property
    def options(self) -> Any:
        """The keyword options of an analysis."""
        own = ("text", "column", "out", "figures", "size")
        return {name: value for name, value in asdict(self).items() if name not in own}

    @property
    def source(self) -> str:
        return self.text.name if self.text else "the model-written sample text that ships with it"

    def texts(self) -> list[str] | None:
        from interp.data.texts import read_texts

        return read_texts(self.text, column=self.column) if self.text else None

    def ask_of_openings(
        self, questions: Sequence["Question"], models: list[str], documents: int, tokens: int, store: "Store | None"
    ) -> tuple[list["Result"], dict[str, str]]:
        """For the report's costlier sections: read only the first `tokens` of the first `documents`."""
        from interp.runner import Settings, answer_all

        given = Settings.of(self.options)
        limits = min(given.max_docs or documents, documents), min(given.max_tokens, tokens)
        settings = replace(given, max_docs=limits[0], max_tokens=limits[1], pack=False)
        return answer_all(questions, models, settings.text(self.texts()), settings, store=store)

    def check_output(self, *subfolders: str) -> None:
        """Before any work, so that a long run does not end in a refusal."""
        from interp.errors import NormscopeError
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

    def run(self, analysis: str, models: list[str], source: str | None = None, **own: Any) -> None:
        """Run one of `analyses`' functions, print its summary, and write its files."""
        import analyses
        from interp import processes

        self.check_output()
        if self.text:
            own["texts"] = self.texts()
        function: Callable[..., Result] = getattr(analyses, analysis)
        result = function(models, **own, **self.options)
        if processes.is_main():
            print(result)
        self.write({"": result}, source or self.source, {})


DEFAULTS = Flags()
