"""ff_maps as users meet it: its options, its refusals, its figures and its command."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import tiny
from literal_maps import grid
from questions import report_section

import analyses
import interp
from analyses.cli import main
from analyses.questions.ff_maps import kept_maps
from interp.results.figures import export

pytestmark = pytest.mark.slow

TEXTS = [tiny.P, "Mary met John. John waved at", "one two three four", "The river rose in the night."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "1"}, "layers must be a whole number"),
        ({"layers": []}, "layers is empty"),
        ({"layers": [-1]}, "at least 0"),
        ({"layers": [0, 3]}, "layers are 0 to 2"),
        ({"scopes": "ATB"}, "'all', 'before_ff'"),
        ({"keep_maps": 1.5}, "keep_maps must be a whole number"),
        ({"full_matrix": "yes"}, "full_matrix"),
        ({"categories": ["soap opera"]}, "a list of phrases or pairs"),
        ({"categories": {"mine": "soap opera"}}, "a list of phrases or pairs"),
        ({"categories": {"mine": [("a", "b", "c")]}}, "a list of phrases or pairs"),
        ({"categories": {"mine": [None]}}, "a list of phrases or pairs"),
        ({"categories": {"numbers": ["one two"]}}, "cannot be named 'numbers'"),
        ({"categories": {"mine": ["one two"]}, "scopes": "before_ff"}, 'needs scopes="all"'),
    ],
)
def test_a_bad_option_is_named(bridge, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.ff_maps(bridge(), TEXTS, **options)


def test_an_unknown_activation_stops_only_the_scopes_that_need_it(bridge):
    model = bridge(activation_function="tanh")
    with pytest.raises(interp.NormscopeError, match="not tanh"):
        analyses.ff_maps(model, TEXTS)
    assert tiny.value(analyses.ff_maps(model, TEXTS, scopes="before_ff"), "sum_residual") < 1e-12


@pytest.mark.parametrize(("keep", "documents"), [(None, [0, 1, 2]), (0, []), (1, [0]), (9, [0, 1, 2, 3])])
def test_maps_are_kept_for_the_first_documents_and_statistics_for_all(bridge, keep, documents):
    result = analyses.ff_maps(bridge(), TEXTS, layers=np.array([1]), keep_maps=keep)
    assert set(result.summary["n"]) == {len(TEXTS)}
    assert ("maps" in result.tables) == bool(documents)
    if documents:
        assert list(result.tables["maps"]) == ["checkpoint", "doc", "layer", "scope", "query", "key", "norm"]
        assert result.tables["maps"]["doc"].unique().tolist() == documents
        assert result.tables["tokens"].groupby("doc")["token"].sum().tolist() == TEXTS[: len(documents)]


def test_the_default_keeps_fewer_long_documents_and_says_so(bridge, monkeypatch):
    monkeypatch.setattr(kept_maps, "DEFAULT_ROWS", 8 * tiny.ids(tiny.P).numel() ** 2)
    result = analyses.ff_maps(bridge(), TEXTS, layers=[1])
    assert set(result.tables["maps"]["doc"]) == {0}
    assert any("kept for 1 of the first 3 documents" in note for note in result.notes)


def test_a_request_too_large_for_memory_is_refused_with_its_size_before_any_pass(folder, monkeypatch):
    model, calls, texts = interp.load(folder()), [], [tiny.P * 9] * 400
    model.add_hook("blocks.0.hook_resid_pre", lambda tensor, hook: calls.append(1))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e9))
    with pytest.raises(
        interp.NormscopeError, match=r"400 documents are 39,321,600 rows .* GB, but 1\.0 GB .* keep_maps"
    ):
        analyses.ff_maps(model, texts, keep_maps=400)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e5))
    with pytest.raises(interp.NormscopeError, match="a document of 64 tokens needs"):
        analyses.ff_maps(model, texts, keep_maps=0)
    assert not calls


def test_results_with_other_categories_are_not_compared(bridge):
    a, b = (analyses.ff_maps(bridge(), TEXTS, layers=[0], categories={"x": [x]}) for x in ("one two", "two three"))
    with pytest.raises(interp.NormscopeError, match="categories"):
        interp.compare(a, b)


def test_the_picker_shows_each_layers_own_numbers(bridge):
    result = analyses.ff_maps(bridge(), TEXTS)
    maps, top = result.plot("scopes"), result.plot("top_pairs")
    assert "layer 1<br><b>FF output</b>" in maps.layout.annotations[2].text
    assert list(maps.layout.xaxis.ticktext).count("John") == 2
    for layer in range(tiny.LAYERS):
        for figure in (maps, top):
            button = figure.layout.updatemenus[0].buttons[layer]
            assert button.label == f"Layer {layer}"
            figure.plotly_update(*button.args)
        norms = grid(result, "ATBLNFF", layer)
        shown = np.nan_to_num(10 ** np.array(maps.data[2].z, float))
        np.testing.assert_allclose(shown, (norms / norms.sum(1, keepdims=True))[:24, :24], rtol=0.02)
        rows = result.tables["top_pairs"].query(f"layer == {layer} and rank <= 20")
        assert (list(top.data[0].x), list(top.layout.yaxis.ticktext)) == (list(rows.amplification), list(rows.pair))


def test_the_menus_of_layer_and_scope_choose_a_map_and_its_change_in_either_order(bridge):
    result = analyses.ff_maps({"gpt2": bridge(), "neox": bridge("neox")}, TEXTS[:1])
    before, after = (grid(analyses.ff_maps(bridge(), TEXTS[:1], layers=[2]), scope, 2) for scope in ("ATB", "ATBLNFF"))
    before, after = (100 * x / x.sum(1, keepdims=True) for x in (before, after))
    for order in (1, -1):
        figure = result.plot()
        for menu, label in list(zip(figure.layout.updatemenus, ["Layer 2", "FF output"], strict=True))[::order]:
            figure.plotly_update(*next(button.args for button in menu.buttons if button.label == label))
        shares, change = (trace for trace in figure.data if trace.visible)
        np.testing.assert_allclose(100 * 10 ** np.array(shares.z, float), np.where(after, after, np.nan), rtol=0.02)
        np.testing.assert_allclose(np.array(shares.customdata, float), after, rtol=0.01)
        np.testing.assert_allclose(np.nan_to_num(np.array(change.z, float)), after - before, rtol=0.01)
        assert ("Share" in shares.hovertemplate, "Change" in change.hovertemplate) == (True, True)
        headings = " ".join(note.text for note in figure.layout.annotations)
        assert all(text in headings for text in ("gpt2, layer 2", "Change from “Before the FF", "No such scope"))
    assert "ATB" not in headings
    axes = [*figure.select_xaxes(), *figure.select_yaxes()]
    assert all("John" in axis.ticktext and axis.showticklabels is not False for axis in axes)


def test_the_picker_is_in_html_and_not_on_paper(bridge, tmp_path):
    result = analyses.ff_maps(bridge(), TEXTS[:1])
    assert b'"label":"Layer 2"' in result.export(tmp_path / "maps.html").read_bytes()
    assert "updatemenus" not in export.for_paper(result.plot(), "svg")["layout"]
    chosen, menu = result.plot(size="two-columns", layer=2), result.plot().layout.updatemenus[0]
    assert "layer 2" in chosen.layout.annotations[0].text
    assert np.array_equal(*(np.array(z, float) for z in (chosen.data[0].z, menu.buttons[2].args[0]["z"][-2])), True)
    with pytest.raises(interp.NormscopeError, match="Unknown layer 7"):
        result.plot(layer=7)


def test_unlike_checkpoints_share_figures_in_which_text_stays_text(bridge, tmp_path):
    models = {"<b>$x$": bridge(), "shallow": bridge("bert", num_hidden_layers=2), "parallel": bridge("neox")}
    result = analyses.ff_maps(models, ["<b>$x$\n\0 <b>$x$ 😀", "$ < $ <"], categories={"<i>": ["$x"]})
    result = interp.load_result(result.save(tmp_path / "saved"))
    assert result.tables["changes"].groupby("checkpoint")["layer"].max().to_dict()["<b>$x$"] == 2
    for view in ("maps", "top_pairs"):
        figure = result.plot(view)
        texts = [*figure.layout.yaxis.ticktext, *(trace.name or "" for trace in figure.data)]
        assert not set("".join(texts)) & set("<$\n\0")
        assert figure.layout.annotations[0].text.startswith("&lt;b&gt;&#36;x")
        assert "shallow, no layer 2" in str(figure.layout.updatemenus[0].buttons[2].args)


def test_the_command_reads_categories_from_files(folder, tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    (tmp_path / "mine.txt").write_bytes(b"the store\r\nMary\tJohn\r\n")
    files = ["--text", tmp_path / "texts.txt", "--category", tmp_path / "mine.txt", "--out", tmp_path / "out"]
    assert main(["ff-maps", str(folder()), "--layers", "0", "2", "--keep-maps", "1", *map(str, files)]) == 0
    assert "change_ff" in capsys.readouterr().out
    same = analyses.ff_maps(folder(), TEXTS, layers=[0, 2], categories={"mine": ["the store", ("Mary", "John")]})
    saved = interp.load_result(tmp_path / "out")
    assert saved.options == same.options
    assert saved.tables["amplification"].equals(same.tables["amplification"])
    assert main(["ff-maps", str(folder()), "--layers", "7"]) == 1
    assert "layers are 0 to 2" in capsys.readouterr().err


def test_the_reports_section_keeps_to_its_budget_and_skips_what_it_cannot_split(folder):
    (result,), skipped = report_section("ff_maps", [folder(), folder(activation_function="tanh")], pack=True)
    assert not skipped
    assert result.tables["inputs"]["tokens"].tolist() == [24] * 6
    assert any("is left out" in note for note in result.notes)


@pytest.mark.parametrize(
    ("name", "tables"), [("ff_maps", ["top_pairs", "dimensions", "pmi", "changes"]), ("first_token_norms", ["sites"])]
)
def test_a_level_of_by_has_the_tables_of_its_own_documents(bridge, name, tables):
    texts = [tiny.P * 2, TEXTS[1] * 2, TEXTS[3] * 2]
    documents = [{"text": text, "genre": kind} for text, kind in zip(texts, "aab", strict=True)]
    split, alone = (
        getattr(analyses, name)(bridge(), documents, by="genre"),
        getattr(analyses, name)(bridge(), texts[:2]),
    )
    for table in tables:
        expected = alone.tables[table]
        found = split.tables[table].query("genre == 'a'")[expected.columns].reset_index(drop=True)
        pd.testing.assert_frame_equal(found, expected)
    assert all(split.plot(view).data for view in split.views[:2])


def test_plot_takes_a_scope_by_its_code_or_its_words(bridge):
    result = analyses.ff_maps(bridge(), TEXTS[:1], layers=[1])
    a, b = (result.plot(scope=scope, size="two-columns") for scope in ("ATBLNFF", "FF output"))
    assert a == b
    assert "<b>FF output</b>" in [note.text for note in a.layout.annotations]
    for view, message in (("maps", "Unknown scope"), ("scopes", "side by side"), ("changes", "no menu of scopes")):
        with pytest.raises(interp.NormscopeError, match=message):
            result.plot(view, scope="FF")
