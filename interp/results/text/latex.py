"""A table as LaTeX that fits a given width, and needs no package but booktabs.

TeX is not run, so widths are upper bounds for Computer Modern, which is wider than Times. Until the table fits:
text wraps, intervals move under their values, the type shrinks by a point, and the columns are split into blocks.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from interp.results.text.cells import Cell, Number, numeric_columns
from interp.results.text.prose import visible

#: Characters that LaTeX reads as commands or prints as others, and the symbols in normscope's own labels.
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # After \\ or a rule, they would be its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"−": "$-$", "÷": r"$\div$", "×": r"$\times$", "→": r"$\to$", "←": r"$\gets$", "≤": r"$\le$", "≥": r"$\ge$"}
    | {"ρ": r"$\rho$", "σ": r"$\sigma$", "ε": r"$\epsilon$", "α": r"$\alpha$", "γ": r"$\gamma$", "β": r"$\beta$"}
    | {"≡": r"\textsuperscript{$\equiv$}", "†": r"\textsuperscript{$\dagger$}"}
    | {"²": r"$^2$", "Σ": r"$\Sigma$", "√": r"$\surd$", "‖": r"$\|$", "±": r"$\pm$", "≈": r"$\approx$"}
    | {"␣": r"\textvisiblespace{}", "Δ": r"$\Delta$", "μ": r"$\mu$", "·": r"$\cdot$"}
    | {"⟨": r"$\langle$", "⟩": r"$\rangle$", "�": r"\underline{?}"}  # The last is a token that is part of a character.
)
#: Widths in ems at 9 pt. Other lower-case letters and digits take 0.515, and anything else 0.82.
_EMS = {
    **dict.fromkeys("il.,:;'[]!", 0.29),
    **dict.fromkeys(" fj-", 0.345),
    **dict.fromkeys("rst()I", 0.41),
    **dict.fromkeys("bdhnpu", 0.575),
    **dict.fromkeys("kqvxy", 0.545),
    **dict.fromkeys("mM%", 0.95),
    **dict.fromkeys("W→←…", 1.2),
}
_INTERVAL = 7  # Points: the type size of an interval.
_LONGEST_WORD = 62  # Points. A longer one, such as a path, may be broken.
_POINTS_PER_INCH = 72.27
PAGE_INCHES = 6.5  # A letter page with margins of an inch.


@dataclass(frozen=True)
class PageLayout:
    """Where a table will stand."""

    inches: float = PAGE_INCHES
    longtable: bool = False  # Whether it may break over pages.


@dataclass(frozen=True)
class _Look:
    points: int
    padding: int  # On each side of a column.
    stacked: bool  # Whether intervals stand under their values.


_LOOKS = [_Look(9, 5, stacked=False), _Look(9, 5, stacked=True), _Look(8, 3, stacked=True)]


def _width(text: str, points: int) -> float:
    """Computer Modern's smaller sizes have wider letters."""
    ems = sum(_EMS.get(x, 0.515 if x.isascii() and (x.islower() or x.isdigit()) else 0.82) for x in text)
    return ems * {9: 9.1, 8: 8.4, 7: 7.9}[points]


def _number(text: str) -> str:
    text = re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", text)
    return "$" + text.replace("inf", r"\infty").replace("nan", r"\mathrm{NaN}") + "$"


def _number_width(cell: Number, look: _Look) -> float:
    def printed(text: str) -> str:
        return text.replace("nan", "NaN").replace("e", "×10").replace("-", "−")

    value = _width(printed(cell.value) + cell.mark, look.points)
    bounds = _width(f" [{', '.join(map(printed, cell.bounds))}]", _INTERVAL) if cell.bounds else 0
    return max(value, bounds) if look.stacked else value + bounds


def _pieces(word: str, look: _Look) -> list[str]:
    """The parts between which a word may be broken: after its punctuation if it is long, and anywhere if need be."""
    if _width(word, look.points) <= _LONGEST_WORD:
        return [word]
    parts = re.findall(r"[^-/_@:]+[-/_@:]*|[-/_@:]+", word)
    return [piece for part in parts for piece in ([part] if _width(part, look.points) <= _LONGEST_WORD else part)]


def _escaped(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", text.translate(_LATEX))


@dataclass(frozen=True)
class _Column:
    cells: Sequence[Cell]  # The header first.
    is_numeric: bool
    look: _Look

    def _spans(self, cell: Cell) -> tuple[float, float]:
        """The least width of a cell, and its width on one line."""
        if isinstance(cell, Number):
            return (_number_width(cell, self.look),) * 2
        text, points = "--" if cell is None else visible(cell), self.look.points
        pieces = [piece for word in text.split(" ") for piece in _pieces(word, self.look)]
        whole = _width(text, points)
        # Text is not squeezed into a sliver: a header gets about five lines at most, and any other cell three.
        sliver = min(whole / (4 if cell is self.cells[0] else 2.5), 100)
        return max(sliver, *(_width(piece, points) for piece in pieces)), whole

    def spans(self) -> tuple[float, float, float]:
        """Its least width, the width at which only its header wraps, and that at which nothing does."""
        spans = [self._spans(cell) for cell in self.cells]
        least = max(low for low, _ in spans)
        return least, max([least, *(whole for _, whole in spans[1:])]), max(whole for _, whole in spans)

    def printed(self, row: int, width: float) -> str:
        cell = self.cells[row]
        if isinstance(cell, Number):
            value, bounds = _number(cell.value) + _escaped(cell.mark), ", ".join(map(_number, cell.bounds))
            if bounds and self.look.stacked:
                return rf"\stacked{{{value}}}{{\scriptsize [{bounds}]}}"
            return value + (rf" {{\scriptsize [{bounds}]}}" if bounds else "")
        if cell is None:
            return "--"
        if self._spans(cell)[1] <= width + 1e-6:
            return _escaped(visible(cell))
        words = (r"\allowbreak{}".join(map(_escaped, _pieces(word, self.look))) for word in visible(cell).split(" "))
        ragged = r"\raggedleft" if self.is_numeric else r"\raggedright"
        return rf"\parbox[{'t' if row else 'b'}]{{{width:.1f}pt}}{{{ragged}\strut {' '.join(words)}\strut}}"


def _widths(spans: Sequence[tuple[float, float, float]], look: _Look, room: float) -> list[float] | None:
    """Each column's width, or None if they cannot fit. Spare room unwraps the body first, and then the headers."""
    widths, room = [least for least, _, _ in spans], room - 2 * look.padding * len(spans)
    if sum(widths) > room:
        return None
    for stage in (1, 2):
        wanted = [span[stage] - width for span, width in zip(spans, widths, strict=True)]
        share = min(1, (room - sum(widths)) / (sum(wanted) or 1))
        widths = [width + share * more for width, more in zip(widths, wanted, strict=True)]
    return widths


def _blocks(rows: Sequence[Sequence[Cell]], keys: int, room: float) -> list[list[tuple[_Column, float]]]:
    """The columns and their widths, in as few blocks as fit. Every block starts with the `keys` that name the rows."""
    for look in _LOOKS:
        columns = [_Column(*x, look) for x in zip(zip(*rows, strict=True), numeric_columns(rows), strict=True)]
        spans = [column.spans() for column in columns]
        widths = _widths(spans, look, room)
        # Intervals stay beside their values only if that wraps nothing but the headers.
        if widths and (look.stacked or all(x >= span[1] - 1e-6 for x, span in zip(widths, spans, strict=True))):
            return [list(zip(columns, widths, strict=True))]

    def fitted(chosen: Sequence[int]) -> list[float] | None:
        return _widths([spans[index] for index in chosen], look, room)

    keys = min(keys, len(columns) - 1)
    while keys and not all(fitted([*range(keys), index]) for index in range(keys, len(columns))):
        keys -= 1
    blocks: list[list[int]] = []
    for index in range(keys, len(columns)):
        if blocks and fitted([*blocks[-1], index]):
            blocks[-1].append(index)
        else:
            blocks.append([*range(keys), index])
    return [[(columns[i], width) for i, width in zip(x, fitted(x) or [room], strict=True)] for x in blocks]


def _tabular(block: Sequence[tuple[_Column, float]], longtable: bool) -> list[str]:
    count = len(block[0][0].cells)
    header, *body = (" & ".join(column.printed(row, width) for column, width in block) + r" \\" for row in range(count))
    sides, head = "".join("r" if column.is_numeric else "l" for column, _ in block), [r"\toprule", header, r"\midrule"]
    if longtable:
        start = rf"\begin{{longtable}}{{{sides}}}"
        return [start, *head, r"\endhead", r"\bottomrule", r"\endfoot", *body, r"\end{longtable}"]
    return [rf"\noindent\begin{{tabular}}{{{sides}}}", *head, *body, r"\bottomrule", r"\end{tabular}%"]


def latex(rows: Sequence[Sequence[Cell]], keys: int, notes: Sequence[str], paper: PageLayout) -> list[str]:
    """The lines of a file to `\\input`. The first row is the header, and the first `keys` columns name the rows."""
    blocks = _blocks(rows, keys, paper.inches * _POINTS_PER_INCH - 1)
    look = blocks[0][0][0].look
    needs = rf"Needs \usepackage{{booktabs{', longtable' * paper.longtable}}}. Fits a width of {paper.inches:g} inches."
    lines = [f"% {visible(note)}" for note in [needs, *notes]]
    lines.append(rf"\begingroup\fontsize{{{look.points}}}{{{look.points + 2}}}\selectfont")
    lines.append(rf"\def\scriptsize{{\fontsize{{{_INTERVAL}}}{{8}}\selectfont}}\tabcolsep={look.padding}pt\relax")
    lines += [r"\def\stacked#1#2{\begin{tabular}[t]{@{}r@{}}#1\\[-2pt]#2\end{tabular}}%"] * look.stacked
    for index, block in enumerate(blocks):
        lines += [r"\par\medskip"] * bool(index) + _tabular(block, paper.longtable)
    return [*lines, r"\endgroup"]
