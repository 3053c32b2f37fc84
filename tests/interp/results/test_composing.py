"""Lettered figures of results, circuits and users' own figures; narrowed views; and a circuit's layout."""

from itertools import combinations

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
import pytest
import tiny
from browser import faults, needs_browser
from hypothesis import given, settings
from hypothesis import strategies as st
from saved import relabelled

import analyses
import interp
from interp.results.figures import style
from interp.results.figures.circuit_layout import lay_out, layer_of

CIRCUIT = interp.Circuit({"input->a8.h11<v>": -1.0, "a8.h11->logits": -0.5, "input->a11.h1<q>": 0.2})


@pytest.fixture(scope="module")
def saved():
    return relabelled(["a", "b"])


def texts(figure):
    return [note.text.replace("<br>", " ") for note in figure.layout.annotations]


def own_line():
    table = pd.DataFrame({"step": [0, 1, 0, 1], "loss": [3, 2, 4, 3], "model": ["b", "b", "mine", "mine"]})
    return px.line(table, x="step", y="loss", color="model", title="My own")


def test_a_part_draws_only_its_own_results_checkpoints(bridge):
    model = {"m": bridge()}
    both = analyses.ablate(model, pairs=tiny.PAIRS[:1], heads=["a0.h0"], norms="both")
    edges = analyses.edge_patching(model, pairs=tiny.PAIRS[:1], drawn=100)
    found = texts(interp.compose([both, (edges, "circuit")]))
    assert f"{len(edges.tables['circuit'])} edges" in found
    assert not any("share" in text for text in found)


def test_circuits_and_own_figures_take_our_style_and_even_heights(saved):
    figure = interp.compose([(saved, "layers"), own_line(), px.imshow(np.eye(3)), (saved, "layers"), CIRCUIT])
    colours = {trace.name: trace.line.color for trace in figure.data if trace.type == "scatter" and trace.showlegend}
    assert (colours["b"], colours["mine (b)"]) == (style.COLOURS[1], style.CATEGORY_COLOURS[1])
    assert figure.layout.template == style.PLOTLY_TEMPLATE
    assert {"My own", "a8.h11", "<b>e</b>"} <= set(texts(figure))
    heights = [np.ptp(axis.domain) for axis in figure.select_yaxes() if axis.visible is not False]
    assert heights == pytest.approx([heights[0]] * 6)


def test_our_own_figure_is_refitted_to_its_part_and_names_reach_a_users_figure(saved):
    figure = interp.compose([saved.plot("scatter").update_xaxes(title="Changed"), own_line(), saved], names={"b": "B"})
    assert figure.layout.xaxis.title.text == "Changed"
    assert figure.layout.xaxis.domain == pytest.approx((0.08, 0.48), abs=0.03)
    assert [trace.name for trace in figure.data if trace.showlegend].count("B") == 1


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (go.Figure(go.Pie(values=[1])), "x and y axes, and this one is pie"),
        ((CIRCUIT, {"y_title": "y"}), "takes only title and footnote"),
        ((CIRCUIT, "view"), "cannot use a Circuit in that form"),
    ],
)
def test_a_part_that_cannot_be_drawn_is_named(part, message):
    with pytest.raises(interp.NormscopeError, match=message):
        interp.compose([part])


@needs_browser
def test_no_text_collides_around_users_own_figures(saved, tmp_path):
    bars = px.bar(x=["name movers", "S-inhibition", "induction"], y=[12000, -3, 5])
    parts = [(saved, "layers"), own_line(), px.imshow(np.eye(3), labels={"color": "Cosine"}), bars]
    assert faults({size: interp.compose(parts, size=size) for size in ("two-columns", "column")}, tmp_path) == {}


def test_a_view_is_narrowed_to_checkpoints_that_keep_their_colours(saved):
    for figure in (saved.plot("layers", checkpoints=["b"]), interp.compose([(saved, "layers", {"checkpoints": "b"})])):
        lines = {(trace.name, trace.line.color) for trace in figure.data if trace.name and trace.line.color}
        assert lines == {("b", style.COLOURS[1])}
    with pytest.raises(interp.NormscopeError, match="Unknown checkpoint 'c'"):
        saved.plot(checkpoints=["c"])


def test_a_view_is_narrowed_to_the_exact_effects(bridge):
    result = analyses.patching(bridge(), pairs=tiny.PAIRS[:1], site="z")
    exact, *others = (trace.z for trace in result.plot().data if trace.type == "heatmap")
    assert others
    assert [trace.z for trace in result.plot(quantities=["exact"]).data if trace.type == "heatmap"] == [exact]
    with pytest.raises(interp.NormscopeError, match=r"no quantity 'true'\. Choose from: 'exact'"):
        result.plot(quantities=["true"])


def test_compare_takes_labels(saved):
    one, other = relabelled(["gpt2"]), interp.Result(saved._presentation, saved.options, {"gpt2": saved._parts["b"]})
    assert list(interp.compare(one, other, labels=["before", "after"]).provenance) == ["before", "after"]
    assert list(interp.compare(saved, labels=["run"]).provenance) == ["run: a", "run: b"]
    with pytest.raises(interp.NormscopeError, match="a different label for each of the 2"):
        interp.compare(one, other, labels=["same", "same"])


HEADS = st.builds("a{}.h{}".format, st.integers(0, 3), st.integers(0, 24)) | st.builds("m{}".format, st.integers(0, 3))


@settings(max_examples=10)
@given(st.sets(HEADS, min_size=8, max_size=40), st.integers(250, 700))
def test_a_circuits_rows_follow_its_layers_and_no_nodes_overlap(names, room):
    links = [link for name in sorted(names) for link in (("input", name), (name, "logits"))]
    widths = {name: 7.0 * len(name) + 7 for name in ["input", *sorted(names), "logits"]}
    nodes = lay_out(links, widths, room).nodes
    for a, b in combinations(sorted(nodes, key=layer_of), 2):
        (x, row), (other_x, other_row) = nodes[a], nodes[b]
        assert row < other_row or layer_of(a) == layer_of(b)
        assert row != other_row or abs(x - other_x) >= (widths[a] + widths[b]) / 2
    assert all(widths[name] / 2 <= x <= room - widths[name] / 2 for name, (x, _) in nodes.items())


def test_every_edge_has_an_arrowhead():
    arrows = [trace for trace in CIRCUIT.plot().data if trace.marker.symbol == "triangle-up"]
    assert sum(len(trace.x) for trace in arrows) == 3
