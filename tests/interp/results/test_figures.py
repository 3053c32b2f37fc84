"""Figures, exports and pages. Users' text stays text in all of them."""

import csv
import json
from xml.etree import ElementTree

import pandas as pd
import pytest
import tiny
from browser import evaluated, needs_browser
from hypothesis import given, settings
from hypothesis import strategies as st

import analyses
import interp
from analyses.cli import main
from interp.results.figures import style
from interp.results.figures.drawing import draw
from interp.results.views import Heatmap

HOSTILE = [
    "</script><b>bold</b>",
    "$x$ and $y$",
    "line\nbreak",
    "nul\0here",
    "=1+1",
    "a😀 half an emoji",
    "<!--<script>",
]
LABELS = ["</script><b>", "$x$", "=1+1"]


_DRAW_ALL = """
dispatchEvent(new Event("beforeprint"));
return {
  marks: [...document.querySelectorAll("figure")].map((e) => !!e.querySelector(".point, .js-line, .hm")),
  texts: [...document.querySelectorAll("figure text")].map((e) => e.textContent),
};
"""


@pytest.fixture(scope="module")
def hostile(bridge):
    return analyses.confidence({label: bridge(seed=seed) for seed, label in enumerate(LABELS)}, HOSTILE)


def test_a_checkpoint_has_one_colour_and_its_intervals_are_drawn(bridge):
    result = analyses.first_token_norms({"a": bridge(), "b": bridge(seed=1)}, tiny.TEXTS)
    figure = result.plot()
    assert {(t.name, t.line.color) for t in figure.data if t.line.color} == set(zip("ab", style.COLOURS, strict=False))
    assert sum(trace.fill == "toself" for trace in figure.data) == 4
    assert (figure.layout.yaxis2.matches, figure.layout.yaxis.title.text) == ("y", "Mean residual norm (L2)")
    with pytest.raises(interp.NormscopeError, match="Choose from: 'norm', 'growth'"):
        result.plot("other")


def test_a_heat_map_keeps_repeated_tokens():
    tokens = ["When", " John", " to", " John", " to"]
    table = pd.DataFrame({"checkpoint": "a", "layer": 0, "position": range(5), "token": tokens, "effect": range(5)})
    view = Heatmap(name="v", table="t", title="T", x="position", y="layer", value="effect", ticks={"position": "token"})
    figure = draw(view, table, {"a": {}})
    assert (list(figure.layout.xaxis.ticktext), list(figure.data[0].z[0])) == (tokens, [0, 1, 2, 3, 4])


@settings(max_examples=5)
@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=20).map("an {}".format), max_size=3))
def test_any_text_is_saved_and_reloaded_intact(bridge, tmp_path_factory, texts):
    saved = analyses.confidence(bridge(), HOSTILE + texts).save(tmp_path_factory.mktemp("saved"))
    assert interp.load_result(saved).tables["inputs"]["text"].tolist() == HOSTILE + texts


def test_an_exported_csv_holds_no_formula(hostile, tmp_path):
    with hostile.export(tmp_path / "documents.csv", "documents").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows[:7]] == [f"'{text}" if text == "=1+1" else text for text in HOSTILE]
    assert rows[-1]["checkpoint"] == "'=1+1"
    differences = pd.read_csv(hostile.export(tmp_path / "differences.csv", "differences"))
    assert differences["low"].tolist() == pytest.approx(hostile.differences["low"].tolist())


def test_the_notebook_display_escapes_text(hostile):
    assert "&lt;/script&gt;&lt;b&gt;" in hostile._repr_html_()
    assert "</script>" not in hostile._repr_html_()


@needs_browser
def test_exports_are_real_files_with_labels_as_typed(hostile, tmp_path):
    assert hostile.export(tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert hostile.export(tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    svg = ElementTree.parse(hostile.export(tmp_path / "figure.svg"))
    assert [element.text for element in svg.iterfind(".//*[@class='legendtext']")] == LABELS


@needs_browser
def test_the_report_draws_every_figure_offline(folder, tmp_path, monkeypatch):
    """The tokenizer has the hostile strings as tokens, so they reach the ticks of the token maps and the rankings."""
    tokenizer, tokens = tiny.tokenizer(), ["</script>", "<b>", "<!--", "$x$"]
    tokenizer.add_tokens(tokens)
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["<b>a", "$x$ & $y$"]):
        tokenizer.save_pretrained(tiny.save(tiny.plain(seed=seed, vocab_size=len(tokenizer)), name, False))
    texts = ["".join(tokens) * 3, *HOSTILE]
    (tmp_path / "<i>docs.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    assert main(["report", "<b>a", "$x$ & $y$", "--text", "<i>docs.jsonl", "--out", "out"]) == 0

    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    found = evaluated(tmp_path, page, _DRAW_ALL)
    results = [interp.load_result(path.parent) for path in (tmp_path / "out").glob("*/result.json")]
    assert found["marks"] == [True] * sum(len(result.views) for result in results)
    assert len(found["marks"]) > 30
    assert {*tokens, "<b>a", "$x$ & $y$"} <= set(found["texts"])
    assert "<th>&lt;b&gt;a</th>" in page
    assert "&lt;i&gt;docs.jsonl" in page
