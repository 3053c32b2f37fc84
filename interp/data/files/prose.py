"""Cut a text or Markdown file into documents: lines, paragraphs or the whole file."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal

from interp.data.files.opening import Located

Split = Literal["line", "paragraph", "file"]

#: The start of a line that does not continue the one above it: a list item, a heading, a table, a quotation or code.
_STARTS_AFRESH = re.compile(r"\s*([-*+•]\s|\d+[.)]\s|[#|>]|```)|\t| {4}")


def _unwrapped(lines: list[str]) -> str:
    """A paragraph as one line, but for the line breaks that mean something."""
    if any(line.lstrip().startswith("```") for line in lines):
        return "\n".join(lines)
    parts = [lines[0]]
    for above, line in pairwise(lines):
        if above.startswith("#") or _STARTS_AFRESH.match(line):
            parts += ["\n", line]
        else:
            parts[-1:] = [parts[-1].rstrip(), " ", line.lstrip()]
    return "".join(parts)


def read_prose(path: Path, lines: Iterable[str], split: Split) -> Iterator[Located]:
    if split == "file":
        yield str(path), "\n".join(lines).strip("\n")
    elif split == "line":
        yield from ((f"{path}, line {number}", line) for number, line in enumerate(lines, 1))
    else:
        for filled, block in groupby(enumerate(lines, 1), lambda numbered: bool(numbered[1].strip())):
            if filled:
                numbers, texts = zip(*block, strict=True)
                yield f"{path}, line {numbers[0]}", _unwrapped(list(texts))
