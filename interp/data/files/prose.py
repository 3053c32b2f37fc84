"""Cut a text or Markdown file into documents: lines, paragraphs or the whole file."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal

from interp.data.files.opening import FileRow, format_of

Split = Literal["line", "paragraph", "file"]

#: The start of a line that does not continue the one above it: a list item, a heading, a table, a quotation or code.
_STARTS_AFRESH = re.compile(r"\s*([-*+•]\s|\d+[.)]\s|[#|>]|```)|\t| {4}")
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")


def _unwrapped(lines: list[str]) -> str:
    """A paragraph as one line, but for the line breaks that mean something."""
    if any(_FENCE.match(line) or not line.strip() for line in lines):
        return "\n".join(lines)
    parts = [lines[0]]
    for above, line in pairwise(lines):
        if above.startswith("#") or _STARTS_AFRESH.match(line):
            parts += ["\n", line]
        else:
            parts[-1:] = [parts[-1].rstrip(), " ", line.lstrip()]
    return "".join(parts)


def _paragraphs(lines: Iterable[str], markdown: bool) -> Iterator[tuple[int, list[str]]]:
    """Each run of filled lines, with its first line's number. In Markdown, a blank line does not end a code block."""
    start, block, fence, gap = 0, list[str](), "", list[str]()
    for number, line in enumerate(lines, 1):
        if not (fence or line.strip()):
            gap.append(line)
            continue
        if block and gap and not (markdown and all(x.startswith(("    ", "\t")) for x in (block[0], line))):
            yield start, block
            block = []
        start = start if block else number
        block += [*gap, line] if block else [line]
        gap = []
        if markdown and (mark := _FENCE.match(line)):
            closes = fence and mark[1].startswith(fence) and line.strip() == mark[1]
            fence = "" if closes else fence or mark[1]
    if block:
        yield start, block


def read_prose(path: Path, lines: Iterable[str], split: Split) -> Iterator[FileRow]:
    if split == "file":
        yield str(path), "\n".join(lines).strip("\n")
    elif split == "line":
        yield from ((f"{path}, line {number}", line) for number, line in enumerate(lines, 1))
    else:
        blocks = _paragraphs(lines, format_of(path) in (".md", ".markdown"))
        yield from ((f"{path}, line {number}", _unwrapped(block)) for number, block in blocks)
