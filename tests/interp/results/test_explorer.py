"""The explorer's page: what it holds, and what it shows in Chromium."""

import json
import re

import pytest
import tiny
from browser import evaluated, needs_browser
from literal_heads import as_twin
from markupsafe import Markup
from same import assert_same

import analyses
import interp
from interp.results import explorer

ANSWERS = {"answer": " Mary", "wrong": " John"}


@pytest.fixture(scope="module")
def twin(folder):
    return as_twin(interp.load(folder("gpt2-ln-free"), dtype="float64"), added_neurons={"first": 100, "count": 28})


def test_footnotes_follow_each_checkpoints_basis(bridge, twin):
    page = explorer.page(analyses.explore({"original": bridge(), "twin": twin}, tiny.P))
    original, other = json.loads(re.search('id="data">(.*?)</script>', page)[1])
    assert (original["about"], other["about"]) == ("GPT-2, live norms", "GPT-2, constant norms")
    assert list(original["footnotes"]) == ["terms"]
    marks = {panel: "".join(note[0] for note in notes) for panel, notes in other["footnotes"].items()}
    assert (marks["attention"], marks["shares"], marks["terms"]) == ("†", "≡†", "≡†")
    assert "rebuilds the sink" in other["footnotes"]["attention"][0]
    assert "early rows are flat" in other["footnotes"]["lens"][0]
    assert "m1.added" in other["components"]


def test_the_page_gives_a_call_that_makes_it_again_and_no_path(folder, monkeypatch):
    result = analyses.explore(str(folder()), "Mary met <b>", answer=" John", at=None)
    page = explorer.page(result)
    assert str(folder().parent) not in page
    monkeypatch.chdir(folder().parent)
    names = {"analyses": analyses}
    prompt, call = Markup(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1]).unescape().splitlines()
    exec(f"{prompt}\nagain = {call}", names)
    assert_same(names["again"], result)


_CLICKS = """
const inner = document.querySelector("iframe").contentDocument, all = (query) => [...inner.querySelectorAll(query)];
const texts = (query) => all(query).map((e) => e.textContent);
const read = () => ({
  logits: texts(".sum .total td:last-child"),
  explained: texts("#shares p > .chosen"),
  head: texts("#attention h2 .head")[0],
  key: all("#attention .token").at(-1).title,
  lens: texts("#lens tr:first-child .column"),
  rows: texts("#lens .row > :first-child tr > :first-child"),
  labels: texts("#attention .row > :first-child .map text"),
  written: texts("#writes .signed span[title]"),
  scores: texts("#terms .total > :last-child"),
  left: texts("#terms .quiet"),
});
const pick = (id, value) => {
  inner.getElementById(id).value = value;
  inner.getElementById(id).dispatchEvent(new Event("change"));
};
const seen = [read()];
pick("head", "a1.h2");
pick("key", "1");
seen.push(read());
all("#tokens .token")[4].click();
inner.body.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowLeft", bubbles: true }));
seen.push(read());
all("#predictions .candidate")[0].focus();
inner.activeElement.click();
const keptFocus = inner.activeElement === all("#predictions .candidate")[0];
pick("weighting", "weighted_norm");
seen.push(read());
document.querySelector("iframe").style.width = "360px";
const overflow = inner.documentElement.scrollWidth - 360;
return { seen, keptFocus, overflow, text: texts("#tokens .row > div"), bold: all("b").length };
"""


def numbers(texts):
    return pytest.approx([float(text.replace("−", "-")) for text in texts], abs=0.006)


@pytest.mark.slow
@needs_browser
def test_the_explorer_works_offline_in_a_frame_and_keeps_text_as_text(bridge, twin, tmp_path):
    label, prompt = '</script><b>"$x$', "<b>a</b> <!--<script> Mary met"
    result = analyses.explore({label: bridge(), "b": twin}, prompt, **ANSWERS)
    saved, tables = interp.load_result(result.save(tmp_path / "saved")), result.tables
    assert saved.export(tmp_path / "own.html").read_text("utf-8") == explorer.page(result)
    found = evaluated(tmp_path, explorer.frame(saved), _CLICKS)
    opening, inside, moved, weighted = found["seen"]

    assert (found["bold"], found["keptFocus"]) == (0, True)
    assert found["overflow"] <= 0
    assert found["text"][0].startswith(label)
    assert prompt in found["text"][0].replace("␣", " ")
    assert [tiny.value(result, "logit_difference", name) for name in (label, "b")] == numbers(opening["logits"])
    heads = tables["contributions"].query("kind == 'head' and checkpoint != 'b'")
    assert opening["head"] == heads.nlargest(1, "value")["component"].item()
    assert opening["rows"][:2] == ["after L2", "after L1"]
    assert opening["labels"].count(" Mary") == 2

    terms = tables["terms"].query("layer == 1 and head == 2 and key == 1")
    assert terms.groupby("checkpoint", sort=False)["value"].sum().tolist() == numbers(inside["scores"])
    raised = tables["writes"].query("component == 'a1.h2'")["token"][:5]
    assert inside["written"][:5] == [f"“{explorer.visible(token)}”" for token in raised]

    candidates = tables["predictions"].query("position == 3")
    assert moved["head"] == "a1.h2"
    assert "call explore with at=3" in moved["left"][0]
    assert candidates.query("role == 'next'")["centred_logit"].tolist() == numbers(moved["logits"])
    assert moved["lens"] == [*map(explorer.visible, candidates.query("rank == 1")["token"])]
    top = candidates[candidates["token_id"] == candidates["token_id"].iloc[0]]
    assert top["centred_logit"].tolist() == numbers(weighted["logits"])
    assert weighted["explained"][0] == weighted["explained"][1]
    cell = tables["attention"].query("layer == 1 and head == 2 and query == 3 and key == 3").iloc[-1]
    assert [cell["weight"], cell["weighted_norm"]] == numbers(state["key"].split()[-1] for state in (moved, weighted))
