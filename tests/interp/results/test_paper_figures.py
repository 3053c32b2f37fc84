"""Figures and tables for a paper: sizes, layouts, vector files, digits, and a series of checkpoints."""

import re
import struct
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from browser import faults, needs_browser
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from saved import HOSTILE, LONG, SAVED, relabelled

import interp
from analyses.cli import main
from interp.results.figures import export, text_fitting
from interp.results.figures.drawing import draw
from interp.results.figures.sizes import size_of
from interp.results.text import tables
from interp.results.views import KINDS, Heatmap

TWIN = {"source": {"name": "gpt2"}, "recipe": {"name": "quick-1"}}


def drawn(kind, checkpoints, layers, size):
    cells = product(LONG[:checkpoints], range(layers), range(6))
    table = pd.DataFrame(cells, columns=["checkpoint", "layer", "x"])
    table = table.assign(value=np.random.default_rng(0).lognormal(size=len(table)) / 50, rank=table["x"] + 1)
    table = table.assign(token=table["x"].map(lambda x: " antidisestablishment"[: 3 + 3 * x]), scope="ATB", y=0)
    labels = {"value": "Mean |change in loss| with the scale frozen (nats)"}
    own = {
        "line": {"x": "layer", "y": "value", "panel": "token", "where": {"x": [0, 3, 5]}},
        "scatter": {"x": "value", "y": "value", "diagonal": True},
        "heatmap": {"x": "x", "y": "layer", "value": "value", "ticks": {"x": "token"}},
        "ranking": {"x": "value", "y": "rank", "series": "scope", "ticks": {"rank": "token"}},
        "token_maps": {"x": "x", "y": "y", "value": "value", "ticks": {"x": "token", "y": "scope"}, "panel": "scope"}
        | {"hover": ["value"]},
    }[kind]
    view = KINDS[kind](
        name="v", table="t", title="A title that is longer than one line of a narrow figure", labels=labels, **own
    )
    return draw(view, table, {label: {"twin": ":" in label and TWIN} for label in LONG[:checkpoints]}, size_of(size))


@needs_browser
def test_no_text_collides_or_is_cut_off(tmp_path):
    kinds = ["line", "scatter", "heatmap", "ranking", "token_maps"]
    cases = [(6, 48, "column"), (1, 6, "column"), (6, 6, "two-columns"), (3, 48, "slide")]
    figures = {f"{kind} {case}": drawn(kind, *case) for kind in kinds for case in cases}
    for ends, log in (((-130.0, 190.0), []), ((0.0647, 5.6), ["x"])):  # plotly alone gives them one tick, and none.
        table = pd.DataFrame(product("a", "abcd", ends), columns=["checkpoint", "panel", "x"])
        view = KINDS["line"](name="v", title="", x="x", y="x", panel="panel", log=log)
        figures[f"ticks {ends}"] = draw(view, table, {"a": {}}, size_of("column"))
    figures["a wide font"] = drawn("line", 6, 48, "column").update_layout(font_family="DejaVu Sans")
    spoilt = drawn("line", 6, 6, "column").update_layout(margin={"t": 0, "l": 0})
    assert list(faults(figures | {"spoilt": spoilt}, tmp_path)) == ["spoilt"]


def test_long_names_stay_distinct_and_many_checkpoints_share_no_colour():
    headings = [note.text for note in drawn("heatmap", 6, 6, "column").layout.annotations[:6]]
    assert len(set(headings)) == 6
    figure = relabelled([f"step{n}" for n in range(12)]).plot("layers")
    assert len({trace.line.color for trace in figure.data if trace.showlegend}) == 12


@given(st.text(max_size=60), st.integers(20, 300))
def test_wrapping_loses_only_spaces_and_keeps_to_the_room(text, room):
    lines = text_fitting.wrap(text, room)
    assert "".join(lines).replace(" ", "") == text_fitting.visible(text).replace(" ", "")
    assert all(text_fitting.width(line) <= room + 1e-9 for line in lines)


@needs_browser
def test_files_have_their_true_size_and_a_heat_map_stays_vector(tmp_path):
    """Also kaleido: its scale sets a PDF's page, and it writes an SVG's size in pixels."""
    figure = interp.load_result(SAVED).plot("nmae", size="column")
    export.write_figures({tmp_path / f"f.{kind}": figure for kind in ("pdf", "svg", "png")}, "column")
    pdf, png = (tmp_path / "f.pdf").read_bytes(), (tmp_path / "f.png").read_bytes()
    assert float(re.search(rb"/MediaBox \[0 0 ([\d.]+)", pdf)[1]) == pytest.approx(3.25 * 72, abs=1)
    assert b"/Subtype /Image" not in pdf
    assert b"/FontFile" in pdf
    svg = ElementTree.parse(tmp_path / "f.svg").getroot()
    assert (svg.get("width"), svg.find(".//{*}image")) == ("3.2500in", None)
    assert 12 * 3.25 * 72 / float(svg.get("viewBox").split()[2]) == pytest.approx(8)  # points
    assert len(svg.findall(".//*[@class='point']")) == sum(
        np.size(trace.z) for trace in figure.data if trace.type == "heatmap"
    )
    assert struct.unpack(">I", png[16:20])[0] == pytest.approx(3.25 * 300, abs=1)
    assert b"pHYs" + struct.pack(">I", 11811) in png  # 300 to the inch, by the metre.


def test_each_rectangle_covers_its_cell():
    table = pd.DataFrame({"checkpoint": "a", "x": [1, 3, 1], "y": [0, 0, 1], "v": [5.0, 6.0, 7.0]})
    (bars,) = export.for_paper(draw(Heatmap(name="v", table="t", title="", x="x", y="y", value="v"), table, {}), "pdf")[
        "data"
    ]
    found = zip(bars["x"], bars["width"], bars["base"], bars["y"], bars["marker"]["color"], strict=True)
    assert list(found) == [(1, 2, -0.5, 1, 5), (3, 2, -0.5, 1, 6), (1, 2, 0.5, 1, 7)]


def test_a_figure_that_is_taller_than_its_page_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_render", lambda *_: export.asyncio.sleep(0))
    assert drawn("heatmap", 3, 48, "slide").layout.height <= size_of("slide").most_height + 1
    with pytest.warns(UserWarning, match="where 7 fit"):
        export.write_figures({tmp_path / "f.pdf": drawn("ranking", 6, 6, "slide").update_layout(height=900)}, "slide")


@pytest.mark.parametrize(
    ("numbers", "percent", "expected"),
    [
        ((3.26184, 3.1207, 3.4012), False, ("3.26", ["3.12", "3.40"])),
        ((0.019312, 0.01711, 0.02187), False, ("0.0193", ["0.0171", "0.0219"])),
        ((3110.42, 3110.41, 3110.43), False, ("3110", ["3110", "3110"])),
        ((70.61, 65.2, 76.33), True, ("70.6", ["65.2", "76.3"])),
        ((3e-7, 2e-7, 4e-7), True, ("0.00", ["0.00", "0.00"])),
        ((3.1e-7, 2e-7, 4.4e-7), False, ("3.1e-07", ["2.0e-07", "4.4e-07"])),
        ((-0.0001, -0.5, 0.5), False, ("0.00", ["-0.50", "0.50"])),
        ((1.23456, np.nan, np.nan), False, ("1.23", [])),
        ((np.inf, np.nan, np.nan), False, ("inf", ())),
    ],
)
def test_digits_follow_the_interval(numbers, percent, expected):
    assert tables.rounded(*numbers, percent=percent) == tables.Number(*expected)


def test_a_markdown_table_reads_back_as_the_summary(tmp_path):
    result = relabelled(HOSTILE)
    tokens = MarkdownIt("commonmark").enable("table").parse(result.export(tmp_path / "t.md").read_text("utf-8"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text"}
    cells = ["".join(child.content for child in children) for children in cells]
    assert cells[:3] == ["Metric", *map(text_fitting.visible, HOSTILE)]
    row = result.summary.query("metric == 'nmae'").iloc[0]
    printed = re.findall(r"[\d.]+", cells[cells.index("DLA error over all heads, NMAE (%)") + 1])
    rounding = 0.51 * 10 ** -len(printed[0].partition(".")[2])
    assert [*map(float, printed)] == pytest.approx([row["value"], row["low"], row["high"]], abs=rounding)


def test_many_checkpoints_become_rows(tmp_path):
    lines = relabelled(LONG).export(tmp_path / "t.md").read_text("utf-8").splitlines()
    assert [line.split("|")[1].strip() for line in lines[:8] if "---" not in line] == ["Checkpoint", *LONG]


@pytest.mark.parametrize(
    ("labels", "places", "axis"),
    [
        (["m@step3000", "m@step1000", "m@step2000"], {"m": [1000, 2000, 3000]}, (None, None)),
        (["m@step1", "m@step512", "m@step143000"], {"m": [1, 512, 143000]}, ("log", None)),
        (["m@step0", "m@step143000", "m@step8"], {"m": [1, 2, 3]}, (None, ("0", "8", "143,000"))),
        (["70m@step1", "70m@step2", "1b@step1", "1b@step2"], {"70m": [1, 2], "1b": [1, 2]}, (None, None)),
        (["10", "30", "20"], {"": [10, 20, 30]}, (None, None)),
        (["p-70m", "p-1.4b", "p-160m"], {"": [0, 1, 2]}, (None, ("p-70m", "p-1.4b", "p-160m"))),
    ],
)
def test_a_series_is_placed_by_its_steps_or_else_in_the_order_given(labels, places, axis):
    result = relabelled(labels)
    figure = result.plot("series:nmae")
    lines = [trace for trace in figure.data if trace.hovertext]
    assert {trace.name: list(trace.x) for trace in lines} == places
    assert (figure.layout.xaxis.type, figure.layout.xaxis.ticktext) == axis
    shown = {text.split()[1]: y for trace in lines for text, y in zip(trace.hovertext, trace.y, strict=True)}
    assert shown == result.summary.query("metric == 'nmae'").set_index("checkpoint")["value"].to_dict()
    assert sum(trace.fill == "toself" for trace in figure.data) == len(places)
    assert ("series" in result.views) == (labels[0] != "p-70m")


def test_the_command_joins_saved_results_and_writes_tables_and_series(tmp_path):
    folders = [str(relabelled([f"m@step{n}"]).save(tmp_path / str(n))) for n in (1, 2, 3)]
    assert main(["plot", *folders, "--to", str(tmp_path / "t.tex")]) == 0
    assert "m@step1 & m@step2 & m@step3" in (tmp_path / "t.tex").read_text("utf-8")
    assert main(["plot", *folders, "--view", "series:nmae,logit", "--size", "5.5", "--to", f"{tmp_path}/f.html"]) == 0
    assert '"width":594' in (tmp_path / "f.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("file", "name", "options", "message"),
    [
        ("f.pdf", None, {"size": "poster"}, "Unknown size 'poster'. Choose from: 'screen', 'column'"),
        ("f.pdf", None, {"size": 300}, "2.5 to 20 inches"),
        ("f.pdf", None, {"layer": 1}, "has no menu of layers"),
        ("f.pdf", "series:loss", {}, "Unknown metric 'loss'. Choose from: 'logit'"),
        ("t.tex", None, {"y_title": "Error"}, "are for figures"),
        ("t.md", None, {"size": "column"}, "are for LaTeX tables"),
        ("f.pdf", None, {"wide": True}, "are for tables"),
        ("t.tex", "nmae", {}, "Unknown table 'nmae'"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, file, name, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        interp.load_result(SAVED).export(tmp_path / file, name, **options)
    assert not list(tmp_path.iterdir())
