"""The flags that name an analysis's input: a file of text, or prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cyclopts import Parameter

import interp
from interp.errors import NormscopeError

SAMPLE = "the model-written sample text that ships with it"


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class TextFlags:
    text: Path | None = None
    """A .txt, .jsonl, .csv, .tsv or .parquet file. By default, a model-written sample."""
    column: str = "text"
    """The column of the file that holds the text."""

    @property
    def source(self) -> str | None:
        return self.text.name if self.text else None

    def read(self, seed: int) -> Any:
        return interp.read_texts(self.text, column=self.column) if self.text else None


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class PairFlags:
    pairs: Path | None = None
    """A file of prompts, with the columns clean, corrupt, answer and wrong, and perhaps roles."""
    ioi: int | None = None
    """In place of a file, this many IOI pairs. The paper has 480."""

    @property
    def source(self) -> str | None:
        return self.pairs.name if self.pairs else "IOI prompts" if self.ioi else None

    def read(self, seed: int) -> Any:
        if self.pairs and self.ioi is not None:
            raise NormscopeError("Give --pairs or --ioi, not both.")
        return self.pairs if self.ioi is None else interp.ioi(self.ioi, seed)


#: For each parameter that holds an analysis's input, the flags that stand for it.
INPUT_FLAGS: dict[str, Any] = {"texts": TextFlags, "pairs": PairFlags}
