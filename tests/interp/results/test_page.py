"""The report as a page: what it offers for download, when it draws, how it prints, and how it fits a phone."""

import base64
import io
import re

import pandas as pd
import pypdfium2
import pytest
import tiny
from browser import evaluated, needs_browser, opened

import analyses
from interp.results.page import write_page

SECRET = "A sentence that nobody else should read"


@pytest.fixture(scope="module")
def report(bridge, tmp_path_factory):
    """The page's path, and the results on it. The FF maps have menus, and read another input than the first."""
    models = {"live": bridge(), "free": bridge("gpt2-ln-free")}
    results = [analyses.direct_effect(models, [SECRET, *tiny.TEXTS]), analyses.ff_maps(models, tiny.TEXTS[:2])]
    maps = results[1]._presentation
    results[1]._presentation = type(maps)(**vars(maps) | {"views": maps.views[:2]})
    path = tmp_path_factory.mktemp("page") / "report.html"
    write_page(path, results[:1], "some text", {}, results[1:])
    return path, results


def downloads(page):
    links = re.findall(r'<a download="([^"]+)" href="data:[^,]+,([^"]*)"', page)
    return {name: base64.b64decode(content).decode("utf-8-sig") for name, content in links}


def test_every_table_downloads_as_csv_and_latex(report):
    path, (dla, maps) = report
    page = path.read_text("utf-8")
    files = downloads(page)
    assert len(re.findall(r"<table", page[: page.index("</main>")])) == 4
    for stem in ("summary", "direct_effect", "ff_maps", "checkpoints", "direct_effect-heads"):
        assert r"\begin{tabular}" in files[f"{stem}.tex"]
        assert len(pd.read_csv(io.StringIO(files[f"{stem}.csv"])))

    opening = pd.read_csv(io.StringIO(files["summary.csv"])).set_index(["metric", "checkpoint"])
    assert set(opening.index.get_level_values(0)) == {*dla._presentation.headline, *maps._presentation.headline}
    assert opening["value"]["nmae", "live"] == pytest.approx(tiny.value(dla, "nmae", "live"))
    assert opening["basis"]["nmae"].tolist() == ["measured", "algebra"]
    assert r"$0.00$\textsuperscript{$\equiv$}" in files["summary.tex"]
    assert not any(SECRET in text for text in [page, *files.values()])


_ON_SCREEN = """
const drawn = () => [...document.querySelectorAll("figure")].filter((e) => e.querySelector(".main-svg")).length;
const until = async (done) => { for (let i = 99; i && !done(); i--) await new Promise((go) => setTimeout(go, 50)); };
const atFirst = drawn(), figure = document.querySelector("#ff_maps figure");
figure.scrollIntoView();
draw(figure);
figure.querySelector("select").selectedIndex = 0;
figure.querySelector("select").dispatchEvent(new Event("change"));
let saved;
// plotly.js warns of any bar that is coloured by a number, and then colours it rightly, as `fills` shows.
const { trace } = console;
console.trace = console.warn = (...words) => /Invalid color specifier/.test(words.join()) || trace(...words);
Plotly.downloadImage = async (still, options) => (saved = decodeURIComponent(await Plotly.toImage(still, options)));
figure.querySelector("button").click();
await until(() => saved);
return {
  atFirst,
  navigationTop: document.querySelector("nav").getBoundingClientRect().top,
  scrolled: scrollY,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  width: figure.querySelector(".main-svg").getBoundingClientRect().width,
  menus: [...figure.querySelectorAll("select")].map((menu) => menu.ariaLabel),
  chosen: saved.includes("layer 0"),
  fills: [...new DOMParser().parseFromString(saved.slice(saved.indexOf("<svg")), "image/svg+xml")
    .querySelectorAll(".barlayer .point path")].map((cell) => cell.style.fill),
  leftOut: ["updatemenu-header", "<image"].filter((tag) => !saved.includes(tag)),
};
"""


@pytest.mark.slow
@needs_browser
@pytest.mark.parametrize(("window", "figure"), [(1300, 760), (500, 356)])
def test_on_a_screen_it_draws_late_has_native_menus_and_saves_vector_maps(report, tmp_path, window, figure):
    found = evaluated(tmp_path, report[0].read_text("utf-8"), _ON_SCREEN, f"--window-size={window},600")
    assert found["atFirst"] <= 2
    assert found["scrolled"] > 1000
    assert (found["navigationTop"], found["overflow"], found["width"]) == (0, 0, figure)
    assert (found["menus"], found["chosen"]) == (["Layer", "Scope"], True)
    assert found["leftOut"] == ["updatemenu-header", "<image"]
    assert len(set(found["fills"])) > 10
    assert "rgb(0, 0, 0)" not in found["fills"]


@pytest.mark.slow
@needs_browser
def test_printing_gives_every_figure_whole(report, tmp_path):
    """The title is at a figure's top left, and a colour bar's title is the last thing on its right."""
    path, results = report
    opened(path, f"--print-to-pdf={tmp_path / 'report.pdf'}", "--no-pdf-header-footer")
    pages = list(pypdfium2.PdfDocument(tmp_path / "report.pdf"))
    texts = ["".join(page.get_textpage().get_text_bounded().split()) for page in pages]
    figures = [result.plot(view) for result in results for view in result.views]
    for figure in figures:
        layout = figure.layout
        titles = [layout.title, layout.coloraxis.colorbar.title, *(axis.title for axis in figure.select_xaxes())]
        words = [word for title in titles for word in re.split(r"<br>|\s", title.text or "")]
        assert any(all(word in text for word in words) for text in texts), layout.title.text
    for page in pages:
        text = page.get_textpage()
        assert max(text.get_charbox(at)[2] for at in range(text.count_chars())) < page.get_width() - 30
    images = [thing for page in pages for thing in page.get_objects() if thing.type == pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]
    maps = [trace for figure in figures for trace in figure.data if trace.type == "heatmap"]
    assert len(images) == sum(trace.visible is not False for trace in maps)
    assert "▼" not in "".join(texts)


def test_downloads_hold_no_prompt_and_no_extra_column_that_the_page_does_not_show(bridge, tmp_path):
    extra = {"email": "ada@example.org", "salary": 987654321}
    texts = [{"text": f"{text} {'and so on, ' * 6}{SECRET}", **extra} for text in tiny.TEXTS[:2]]
    pairs = [pair | extra for pair in tiny.PAIRS[:2]]
    model = bridge()
    results = [analyses.confidence(model, texts), analyses.score(model, pairs), analyses.patching(model, pairs)]
    assert "email" in results[0].tables["documents"]
    write_page(tmp_path / "report.html", results[:1], "some text", {}, results[1:])
    page = (tmp_path / "report.html").read_text("utf-8")
    files = downloads(page)
    assert {"confidence-documents.csv", "patching-effects.csv"} <= set(files)
    for private in (SECRET, *map(str, extra.values())):
        assert [name for name, text in {"page": page, **files}.items() if private in text] == []
    assert [name for name, text in files.items() if any(pair["clean"] in text for pair in pairs)] == []


def test_the_first_screen_says_what_each_checkpoint_is(bridge, tmp_path):
    result = analyses.patching({"live": bridge(), "free": bridge("gpt2-ln-free")}, tiny.PAIRS[:1], norms="both")
    write_page(tmp_path / "report.html", [result], "a pair", {})
    page = (tmp_path / "report.html").read_text("utf-8")
    described = dict(re.findall(r"<dt>(.*?)</dt><dd>(.*?)</dd>", page[: page.index("</section>")]))
    assert described["free"].endswith("with constant norms.")
    assert described["live (frozen norms)"].startswith("The weights of live.")
    norms = pd.read_csv(io.StringIO(downloads(page)["checkpoints.csv"])).set_index("Checkpoint")["Norms"]
    assert norms.to_dict() == {"live": "live", "live (frozen norms)": "frozen", "free": "constant"}
    assert result.provenance["free"]["norm_state"] == "frozen"
    assert " John → Mary" in page[page.index('class="prompt"') :]
    hover = result.plot().data[0].hovertemplate
    assert ("%{z" in hover, "%{customdata[0]}" in hover) == (True, True)
