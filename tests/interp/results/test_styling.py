"""A user's own titles, limits and names; difference panels; named points; lettered figures; any figure or table."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
import pytest
from browser import faults, needs_browser
from paths import FORMATS

import interp
from interp.results.figures import export, style
from interp.results.figures.drawing import draw
from interp.results.figures.narrowing import respelled
from interp.results.views import Bars, Heatmap, Lines, NormCloud, Points, Scatter

HEADS = pd.DataFrame({"layer": np.repeat([0, 1, 2], 4), "head": np.tile(range(4), 3), "value": np.arange(12.0)})
TWO = pd.concat([HEADS.assign(checkpoint="a"), HEADS.assign(checkpoint="b", value=HEADS["value"] ** 2)])
MAP = Heatmap(name="v", title="T", x="head", y="layer", value="value")
LIVE = {"a": {"norm_state": "live"}, "b": {"norm_state": "live"}}


@pytest.fixture(scope="module")
def saved():
    return interp.load_result(FORMATS / "result-1")


def maps(figure):
    return [trace for trace in figure.data if trace.type == "heatmap"]


def printed(figure):
    return [text.replace("<br>", " ") for trace in figure.data if trace.text for text in trace.text]


def test_a_figure_takes_the_users_words_limits_and_names(saved):
    first, second = saved.provenance
    own = {"title": "<b>Mine", "x_title": "Block", "y_title": "Error", "y_limits": (0, 7), "footnote": "Note"}
    figure = saved.plot("layers", size="column", names={first: "GPT-2"}, **own)
    layout = figure.layout
    assert (layout.title.text, layout.xaxis.title.text, layout.yaxis.title.text) == ("&lt;b&gt;Mine", "Block", "Error")
    assert (layout.yaxis.range, layout.yaxis2.range, layout.annotations[-1].text) == ((0, 7), (0, 7), "Note")
    assert [trace.name for trace in figure.data if trace.showlegend] == ["GPT-2", second]
    assert saved.plot("agreement", names={first: "GPT-2"}).layout.xaxis.title.text.endswith("GPT-2")
    assert list(saved.provenance) == [first, second]

    layout = saved.plot("nmae", colour_limits=(0, 9), colour_title="E", y_limits=(-0.5, 1.5)).layout
    assert (layout.coloraxis.cmax, layout.coloraxis.colorbar.title.text, layout.yaxis.range) == (9, "E", (1.5, -0.5))


def test_limits_on_a_logarithmic_axis_are_in_the_datas_units():
    view, table = Lines(name="v", title="", x="head", y="value", log=["value"]), TWO[TWO["value"] > 0]
    assert draw(view, table, LIVE, styling={"y_limits": (1, 100)}).layout.yaxis.range == (0, 2)
    with pytest.raises(interp.NormscopeError, match="logarithmic"):
        draw(view, table, LIVE, styling={"y_limits": (0, 100)})


@pytest.mark.parametrize(
    ("view", "keywords", "message"),
    [
        ("layers", {"xlabel": "x"}, "Unknown keyword 'xlabel'. Choose from: 'title', 'x_title'"),
        ("layers", {"y_limits": (5, 1)}, "the lower first"),
        ("layers", {"y_title": ["a", "b"]}, "2 titles, and the figure has 1"),
        ("layers", {"colour_limits": (0, 1)}, "no colour bar"),
        ("layers", {"names": {"nobody": "x"}}, "Unknown checkpoint in names 'nobody'"),
        ("layers", {"head_labels": {}}, "is for heat maps"),
        ("nmae", {"head_labels": ["induction"]}, "head_labels takes a result"),
    ],
)
def test_a_mistaken_keyword_is_named(saved, view, keywords, message):
    with pytest.raises(interp.NormscopeError, match=message):
        saved.plot(view, **keywords)


def test_two_checkpoints_cannot_be_given_one_name(saved):
    with pytest.raises(interp.NormscopeError, match="the same name"):
        saved.plot(names=dict.fromkeys(saved.provenance, "x"))


def test_two_maps_have_their_difference_on_a_scale_with_a_sign():
    figure = draw(MAP, TWO, LIVE)
    a, b, difference = maps(figure)
    assert np.array_equal(difference.z, np.subtract(b.z, a.z))
    assert (figure.layout.annotations[2].text, difference.coloraxis) == ("b − a", "coloraxis2")
    assert (figure.layout.coloraxis2.cmin, figure.layout.coloraxis2.cmax) == (-110, 110)
    assert len(maps(draw(MAP, TWO, LIVE, styling={"difference": False}))) == 2


def test_a_layer_that_was_left_out_stays_empty():
    figure = draw(MAP, TWO[TWO["layer"] != 1], LIVE)
    assert np.isnan(maps(figure)[0].z).all(axis=1).tolist() == [False, True, False]
    assert figure.layout.yaxis.range == (2.5, -0.5)


def test_a_column_can_label_its_own_ticks():
    assert draw(replace(MAP, ticks={"head": "head"}), TWO, LIVE).layout.xaxis.ticktext == tuple("0123")


def test_maps_of_other_cells_or_families_have_no_difference():
    assert len(maps(draw(MAP, TWO[:-4], LIVE))) == 2
    assert len(maps(draw(MAP, TWO, {"a": {"family": "GPT-2"}, "b": {"family": "Llama"}}))) == 2
    named = TWO.assign(token=TWO["checkpoint"] + TWO["head"].astype(str))
    assert len(maps(draw(replace(MAP, ticks={"head": "token"}), named, LIVE))) == 2
    with pytest.raises(interp.NormscopeError, match="same rows and columns"):
        draw(MAP, TWO[:-4], LIVE, styling={"difference": True})


def test_a_panel_is_called_zero_by_algebra_only_if_it_is_zero_and_the_norms_are_not_live():
    view, frozen = replace(MAP, zero_by_algebra="so", rounding=1e-3), LIVE | {"b": {"norm_state": "frozen"}}
    tiny = TWO.assign(value=TWO["value"].where(TWO["checkpoint"] == "a", 1e-9))
    assert printed(draw(view, tiny, frozen)) == ["Zero by algebra: so"]
    assert printed(draw(view, tiny, LIVE)) == printed(draw(view, TWO, frozen)) == []
    lines = Lines(name="v", title="", x="head", y="value", zero_by_algebra="so", rounding=1e-3)
    assert draw(lines, tiny, frozen).layout.annotations[-1].text == "b is zero by algebra: so."


def test_a_head_map_prints_labels_with_their_key():
    figure = draw(MAP, TWO, LIVE, styling={"head_labels": {(2, 1): "name mover", (0, 3): "negative mover"}})
    labels = next(trace for trace in figure.data if trace.text)
    assert (labels.x, labels.y, labels.text) == ((3, 1), (0, 2), ("NM", "N"))
    assert figure.layout.annotations[-1].text == "Heads: N name mover, NM negative mover."


def test_the_largest_heads_are_named():
    table = HEADS.assign(checkpoint="a", other=HEADS["value"])
    view = Scatter(name="v", title="", x="other", y="value", diagonal=True, hover=["layer", "head"], most_named=2)
    assert printed(draw(view, table, LIVE)) == ["a2.h3", "a2.h2"]
    cells = table.assign(cell=table["layer"].astype(str) + "." + table["head"].astype(str))
    view = replace(view, point_names="cell")
    assert printed(draw(view, respelled(view, cells), LIVE)) == ["a2.h3", "a2.h2"]


def test_an_outlier_is_printed_at_the_edge_and_controls_stand_apart():
    table = pd.DataFrame({"checkpoint": "a", "x": range(5), "y": [90.0, 2, 1, 0.1, 0.2], "role": list("cccrr")})
    view = Points(name="v", title="", x="x", y="y", clip=True, controls={"role": ["r"]})
    figure = draw(view, table, LIVE)
    assert 2 < figure.layout.yaxis.range[1] < 3
    assert ">90<" in printed(figure)[0]
    assert [(band.x0, band.x1) for band in figure.layout.shapes] == [(2.5, 4.5)]
    assert draw(view, table.assign(y=[3.0, 2, 1, 0.1, 0.2]), LIVE).layout.yaxis.range is None
    wide = table.assign(y=[3.0, 2, 1, 0.1, 0.2], y_low=0.0, y_high=50.0)
    assert 3 < draw(view, wide, LIVE).layout.yaxis.range[1] < 7


def test_no_hover_is_raw_and_no_category_takes_a_checkpoints_colour(saved):
    bars = draw(Bars(name="v", title="", x="head", y="value", colour="layer"), TWO, LIVE)
    for figure in [bars, *map(saved.plot, saved.views)]:
        for trace in figure.data:
            assert trace.showlegend or trace.hoverinfo == "skip" or trace.hovertemplate.endswith("<extra></extra>")
    assert not {trace.marker.color for trace in bars.data} & set(style.COLOURS)


def test_a_lettered_figure_has_one_legend_and_one_colour_for_each_checkpoint(saved):
    first, second = saved.provenance
    swapped = interp.Result(saved._presentation, saved.options, dict(reversed(saved._parts.items())))
    parts = [(saved, "layers"), (swapped, "layers", {"y_limits": (0, 5)}), saved]
    figure = interp.compose(parts, size="two-columns", names={second: "Free"})
    assert [trace.name for trace in figure.data if trace.showlegend] == [first, "Free"]
    colours = {(trace.name, trace.line.color) for trace in figure.data if trace.name and trace.line.color}
    assert colours == {(first, style.COLOURS[0]), ("Free", style.COLOURS[1])}
    assert [note.text for note in figure.layout.annotations if "<b>" in note.text] == [f"<b>{x}</b>" for x in "abc"]
    assert (figure.layout.yaxis.range, figure.layout.yaxis3.range, figure.layout.yaxis4.matches) == (None, (0, 5), "y3")
    assert [(trace.z, trace.xaxis) for trace in maps(figure)][:2] == [
        (trace.z, axis) for trace, axis in zip(maps(saved.plot()), ["x5", "x6"], strict=False)
    ]
    with pytest.raises(interp.NormscopeError, match="too narrow"):
        interp.compose(parts, size="column", columns=3)
    with pytest.raises(interp.NormscopeError, match="Each part is a result"):
        interp.compose([saved.summary])


@pytest.mark.slow
@needs_browser
def test_no_text_collides_in_lettered_figures_or_beside_a_difference(saved, tmp_path):
    parts = [(saved, view) for view in saved.views[:5]]
    figures = {size: interp.compose(parts, size=size, title="Title") for size in ("two-columns", "screen")}
    figures |= {f"map {size}": saved.plot("nmae", size=size, difference=True) for size in ("column", "slide")}
    assert faults(figures, tmp_path) == {}


def test_a_restyled_figure_keeps_its_true_size(saved):
    figure = saved.plot(size="column").update_layout(font_family="Times")
    assert export.sized(figure, None)[1].inches == 3.25
    assert export.sized(figure.update_layout(width=2 * figure.layout.width), "column")[1].inches == 6.5
    with pytest.raises(interp.NormscopeError, match="Draw it with size='column'"):
        export.sized(saved.plot(), "column")


def test_any_heat_map_becomes_bars_in_its_own_cells():
    still = export.for_paper(go.Figure(go.Heatmap(z=np.eye(2), x=["to", "be"], y=[0, 1, 3], zmax=5)), "svg")
    (bars,) = still["data"]
    assert (bars["x"], bars["base"], bars["y"]) == ([0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 2, 2])
    assert (bars["marker"]["color"], bars["marker"]["cmax"]) == ([1, 0, 0, 1], 5)
    assert still["layout"]["xaxis"]["ticktext"] == ["to", "be"]


@pytest.mark.slow
@needs_browser
def test_a_figure_from_plotly_itself_is_exported_at_true_size_and_vector(tmp_path):
    figure = px.imshow(np.arange(6).reshape(2, 3) + 70, text_auto=True)
    svg = ElementTree.parse(interp.export(figure, tmp_path / "f.svg", size="column")).getroot()
    assert (svg.get("width"), svg.find(".//{*}image")) == ("3.2500in", None)
    assert [text.text for text in svg.iterfind(".//{*}text") if "bartext" in text.get("class", "")][-1] == "75"


def rows_of(path):
    return [re.split(r" & ", line[:-3]) for line in path.read_text("utf-8").splitlines() if line.endswith(r"\\")]


def test_any_dataframe_is_latex_with_readable_headers_in_numeric_order(tmp_path):
    table = pd.DataFrame({"cell": ["L10H0", "L2H10", "L2H9"], "by_mlps": [0.5, -3.21, 1.5], "a&b": [1, None, 3]})
    header, *rows = rows_of(interp.export(table.set_index("cell"), tmp_path / "t.tex"))
    assert header == ["Cell", "By MLPs", r"a\&b"]
    assert rows == [["L2H9", "$1.50$", "$3$"], ["L2H10", "$-3.21$", "--"], ["L10H0", "$0.500$", "$1$"]]
    ranked = table.iloc[[1, 0, 2]]
    assert [row[0] for row in rows_of(interp.export(ranked, tmp_path / "t.tex"))[1:]] == ranked["cell"].tolist()


def test_the_top_rows_are_each_checkpoints_largest_in_size(saved, tmp_path):
    first, second = saved.provenance
    columns = {"layer": "L", "head": "H", "dla": "Mine"}
    path = saved.export(tmp_path / "t.tex", "heads", top=2, by="dla", columns=columns, names={second: "Free"})
    header, *rows = rows_of(path)
    heads = saved.tables["heads"].assign(size=lambda rows: rows["dla"].abs())
    largest = pd.concat([own.nlargest(2, "size") for _, own in heads.groupby("checkpoint", sort=False)])
    assert header == ["Checkpoint", "L", "H", "Mine"]
    assert [row[0] for row in rows] == [first, first, "Free", "Free"]
    assert [row[1:3] for row in rows] == [[f"${row.layer}$", f"${row.head}$"] for row in largest.itertuples()]
    assert all("scriptsize" in row[3] for row in rows)
    assert "Mean DLA (logits)" in rows_of(saved.export(path, "heads"))[0]
    with pytest.raises(interp.NormscopeError, match="Unknown column of numbers 'DLA'"):
        saved.export(path, "heads", top=2, by="DLA")


def test_a_few_large_heads_do_not_squeeze_the_rest_into_a_blob():
    values = np.r_[np.linspace(-0.01, 0.01, 40), 1.0]
    table = pd.DataFrame({"checkpoint": "a", "layer": 0, "head": range(41), "x": values, "y": values})
    view = Scatter(name="v", title="", x="x", y="y", diagonal=True, symmetric_log=True, hover=["layer", "head"])
    figure = draw(view, table, LIVE)
    places, axis = figure.data[0].x, figure.layout.xaxis
    assert places[-2] - places[0] > 0.3 * np.ptp(axis.range)
    ticks = dict(zip(axis.ticktext, axis.tickvals, strict=True))
    assert (places[0], places[-1]) == pytest.approx((ticks["−0.01"], ticks["1"]))
    assert "logarithmic beyond ±0.01" in figure.layout.annotations[-1].text
    assert draw(view, table[:-1], LIVE).data[0].x == tuple(values[:-1])


def test_bands_become_error_bars_beside_a_diagonal_and_among_many_lines():
    table = HEADS.assign(checkpoint="a", value_low=0.0, value_high=20.0)
    few = Lines(name="v", title="", x="head", y="value", colour="layer")
    many = table.assign(layer=table.index // 2)
    for view, rows, bands in [(few, table, 3), (replace(few, diagonal=True), table, 0), (few, many, 0)]:
        data = draw(view, rows, LIVE).data
        assert sum(trace.fill == "toself" for trace in data) == bands
        assert any(trace.error_y.array for trace in data) == (not bands)


def test_a_norms_curve_is_drawn_over_the_later_positions_and_the_first_is_at_the_edge():
    table = pd.DataFrame({"position": range(21), "x": np.r_[3000, np.linspace(-10, 10, 20)], "y": 1.0, "group": ""})
    view = NormCloud(name="v", title="", x="x", y="y", value=["height", "alpha"], series="group", panel="norm")
    figure = draw(view, table.assign(checkpoint="a", norm="ln1", height=1.0, alpha=0.1), LIVE)
    assert 10 < figure.layout.xaxis.range[1] < 15
    assert printed(figure) == ["3,000"]
