"""LaTeX tables: they compile, fit their width, and can be wide or long."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pypdfium2
import pytest
from paths import FORMATS
from saved import HOSTILE, LONG, relabelled, with_provenance

import interp
from interp.results.text import prose, tables

INCHES = {"screen": 6.5, "column": 3.25, "two-columns": 6.75, 2.5: 2.5}
_HAS_TEX = shutil.which("pdflatex") and subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).stdout
needs_tex = pytest.mark.skipif(not _HAS_TEX, reason="needs pdflatex and booktabs: run `make tex`")


def overfull(folder, files, packages="booktabs", points=10):
    """Compile each file at its width in inches. Returns the names of those with a box that is too wide or too high."""
    body = [
        rf"\clearpage\typeout{{FILE {name}}}{{\hsize={inches}in\linewidth=\hsize\input{{{name}}}\par}}"
        for name, inches in files.items()
    ]
    preamble = rf"\documentclass[{points}pt]{{article}}\usepackage{{{packages}}}\textwidth=6.5in\textheight=9in"
    (folder / "paper.tex").write_text("\n".join([preamble, r"\begin{document}", *body, r"\end{document}"]), "utf-8")
    run = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=folder, capture_output=True)
    log = run.stdout.decode(errors="replace")
    assert run.returncode == 0, log[-2000:]
    return [section.split()[0] for section in log.split("FILE ")[1:] if "Overfull" in section]


def rows_of(path):
    return [line[:-3].split(" & ") for line in path.read_text("utf-8").splitlines() if line.endswith(r" \\")]


@pytest.mark.slow
@needs_tex
def test_every_table_compiles_with_booktabs_alone_and_fits_its_width(tmp_path):
    results = [relabelled(LONG), relabelled(HOSTILE), *(interp.load_result(FORMATS / f"result-{n}") for n in (2, 3))]
    files = {}
    for size in ("screen", "column"):
        for result in results:
            for name in ["summary", "differences", *result.tables]:
                top = None if name in ("summary", "differences") and not result._by else 1
                files[result.export(tmp_path / f"{len(files)}.tex", name, size=size, top=top).name] = INCHES[size]
    odd = pd.DataFrame({"W" * 60: ["m" * 90, "σ² ≈ ‖x‖ → �", "– “a” …"], "x": [-1.2e-9, np.inf, np.nan]})
    for size, inches in INCHES.items():
        files[results[0].export(tmp_path / f"wide{size}.tex", "heads", size=size, wide=True, top=1).name] = inches
        files[interp.export(odd, tmp_path / f"odd{size}.tex", size=size).name] = inches
    (tmp_path / "report.tex").write_bytes(tables.render_comparison(prose.comparison_table(results[1:2]), ".tex", []))
    results[0].export(tmp_path / "too-wide.tex")
    assert overfull(tmp_path, files | {"report.tex": 6.5, "too-wide.tex": 3.25}, points=12) == ["too-wide.tex"]


@pytest.mark.slow
@needs_tex
def test_a_long_table_breaks_over_pages_on_request_and_repeats_its_header(tmp_path):
    table = pd.DataFrame({"neuron": range(100), "effect": np.linspace(-1, 1, 100)})
    interp.export(table, tmp_path / "long.tex", longtable=True)
    assert overfull(tmp_path, {"long.tex": 6.5}, "booktabs,longtable") == []
    pages = [page.get_textpage().get_text_bounded() for page in pypdfium2.PdfDocument(tmp_path / "paper.pdf")]
    assert ["Neuron" in page for page in pages] == [True, True]


def test_a_table_runs_none_of_the_users_text(tmp_path):
    for name in ("summary", "differences", "heads"):
        text = relabelled(HOSTILE).export(tmp_path / "t.tex", name, size=20).read_text("utf-8")
        rows, columns = rows_of(tmp_path / "t.tex"), re.search(r"\\begin\{tabular\}\{(\w+)\}", text)[1]
        assert r"a\_b \& 100\% \textbackslash{}input\{x\} \#1" in text
        assert r"{[}x{]}\textbar{}\textless{}b\textgreater{}{*}y{*}\$z\$-{}-\textbackslash{}n" in text
        assert {len(row) for row in rows} == {len(columns)}
        assert r"{\scriptsize [$" in rows[1][-1]


def test_intervals_go_under_their_values_only_where_room_is_short(tmp_path):
    result = relabelled(["a", "b"])
    assert r"\stacked" not in result.export(tmp_path / "t.tex").read_text("utf-8")
    assert r"\stacked" in result.export(tmp_path / "t.tex", size="column").read_text("utf-8")


def test_a_wide_table_has_a_row_for_each_head_and_a_column_for_each_checkpoint(tmp_path):
    result = relabelled(["a", "b"])
    expected = result.tables["heads"].pivot(index=["layer", "head"], columns="checkpoint", values="dla")
    expected = expected.loc[expected.abs().max(axis=1).nlargest(3).index]
    wide = pd.read_csv(result.export(tmp_path / "t.csv", "heads", wide=True, columns=["dla"], top=3))
    assert list(zip(wide["layer"], wide["head"], strict=True)) == list(expected.index)
    assert wide[["dla, a", "dla, b"]].to_numpy() == pytest.approx(expected.to_numpy())
    header, *rows = rows_of(result.export(tmp_path / "t.tex", "heads", wide=True, columns=["dla"], top=3))
    assert (header, len(rows)) == (["Layer", "Head", "a", "b"], 3)
    with pytest.raises(interp.NormscopeError, match="no such column"):
        interp.export(expected, tmp_path / "t.tex", wide=True)


def test_settings_that_name_the_rows_are_printed_as_they_were_given(tmp_path):
    table = pd.DataFrame({"strength": [-2, -0.5, 0], "effect": [0.5, 1.23456, 2.5]})
    _, *rows = rows_of(interp.export(table, tmp_path / "t.tex"))
    assert rows == [["$-2$", "$0.500$"], ["$-0.5$", "$1.23$"], ["$0$", "$2.50$"]]


def test_no_note_that_could_quote_the_input_reaches_the_comments(tmp_path):
    noted = with_provenance(relabelled(["a", "b"]), a={"notes": ["Pair 3 ends in 'my diagnosis is'."]})
    assert "diagnosis" in noted.export(tmp_path / "t.md").read_text("utf-8")
    for name in ("summary", "heads"):
        text = noted.export(tmp_path / "t.tex", name).read_text("utf-8")
        assert "diagnosis" not in text
        assert "% Read the rest of result.notes" in text
