"""The graph, the searches, `Circuit` and its file and drawing. No model runs here."""

import itertools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp import Circuit
from interp.circuits import search
from interp.circuits.graph import Graph, node_of, split_edge
from interp.results.figures.circuit_layout import lay_out

SMALL = Graph(3, 2, False, 8)
some_edges = st.lists(st.integers(0, len(SMALL) - 1), unique=True, max_size=25).map(lambda x: np.array(x, int))


def test_the_graphs_of_published_models_have_their_known_sizes():
    gpt2 = Graph(12, 12, False, 768)
    assert (len(gpt2.senders), len(gpt2.receivers), len(gpt2)) == (157, 445, 32_491)
    assert (len(Graph(6, 8, True, 512)), len(Graph(30, 9, False, 576))) == (3_580, 123_211)
    assert SMALL.numbers(SMALL.names()).tolist() == list(range(len(SMALL)))
    with pytest.raises(interp.NormscopeError, match=r"no edge a0.h0->m0 in a model with 3 parallel layers"):
        Graph(3, 2, True, 8).numbers(["a0.h0->m0"])


@given(some_edges)
def test_pruning_keeps_the_edges_on_a_path_from_the_input_to_the_logits(edges):
    links = [(sender, node_of(receiver)) for sender, receiver in map(split_edge, SMALL.names(edges))]
    graph = nx.DiGraph(links)
    graph.add_nodes_from(["input", "logits"])
    on_path = [nx.has_path(graph, "input", a) and nx.has_path(graph, b, "logits") for a, b in links]
    assert search.pruned(SMALL, edges).tolist() == edges[np.array(on_path, bool)].tolist()


def test_greedy_search_takes_only_edges_into_nodes_that_it_has_reached():
    scores = np.zeros(len(SMALL))
    best = {"m0->a1.h0<q>": 9, "input->m1": 8, "m1->logits": 3, "m2->logits": 2, "a1.h0->m2": 1}
    scores[SMALL.numbers(best)] = list(best.values())
    grown = SMALL.names(search.greedy(SMALL, scores, 5))
    assert grown == ["m1->logits", "input->m1", "m2->logits", "a1.h0->m2", "m0->a1.h0<q>"]
    assert len(set(search.greedy(SMALL, scores, 10 * len(SMALL)))) == len(SMALL)


@pytest.mark.parametrize("n", [0, 1, 2, 30, 200, 3000, 32_491])
def test_a_random_circuit_has_its_size_and_survives_pruning(n):
    graph = Graph(12, 12, False, 768)
    edges = search.random_circuit(graph, n, np.random.default_rng(0))
    assert len(set(edges)) == len(edges) == n
    assert len(search.pruned(graph, edges)) >= 0.95 * n


def test_stability_is_the_mean_overlap_of_two_circuits():
    assert search.stability(SMALL, [np.array(x) for x in ([0, 1], [0, 1], [1, 2])]) == pytest.approx(5 / 9)
    assert np.isnan(search.stability(SMALL, []))


@given(some_edges, st.booleans(), st.booleans())
def test_a_circuit_reads_back_as_it_was_written(tmp_path_factory, edges, sized, scored):
    names = SMALL.names(edges)
    circuit = Circuit(dict(zip(names, edges - 7.0, strict=True)) if scored else names, SMALL if sized else None)
    loaded = Circuit.load(circuit.save(tmp_path_factory.mktemp("circuit") / "c.json"))
    assert (loaded, loaded.effects, loaded._graph) == (circuit, circuit.effects, circuit._graph)


def test_a_circuit_of_heads_keeps_its_positions_and_lists_its_edges(tmp_path, bridge):
    circuit = Circuit.of_heads({(1, 0): ["S2", -1], (0, 1): None}, bridge())
    assert Circuit.load(circuit.save(tmp_path / "c.json")).heads == {(0, 1): None, (1, 0): ["S2", -1]}
    assert circuit.nodes == ["input", "a0.h1", "m0", "a1.h0", "m1", "m2", "logits"]
    assert len(circuit) == 3 * 1 + 2 + 3 * 3 + 4 + 5 + 6
    assert "a1.h0 at S2, -1" in [note.text for note in circuit.plot().layout.annotations]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("PK\x03\x04", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('{"cfg": {}, "nodes": {}}', "At edges"),
        ('{"cfg": {}, "nodes": {}, "edges": {"m0->m1": {"score": 0}}}', "no circuit and no ranking"),
        ('{"cfg": {}, "nodes": {}, "edges": {"m0->m1": {"in_graph": true}}, "neurons": [[1, 0]]}', "mask of neurons"),
        ('{"cfg": {}, "nodes": {}, "edges": {"m1->m0": {"in_graph": true}}}', "must come before"),
        ('{"cfg": {"n_layers": 2}, "nodes": {}, "edges": {}}', "cfg needs whole numbers"),
        ('{"cfg": {"n_layers": 9999, "n_heads": 9999, "d_model": 1}, "nodes": {}, "edges": {}}', "more edges than"),
        ('{"cfg": {}, "nodes": {"m0": {"in_graph": true, "neurons": [1, 0]}}, "edges": {}}', "only some neurons"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "c.json").write_text(content)
    with pytest.raises(interp.NormscopeError, match=message):
        Circuit.load(tmp_path / "c.json")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Circuit("circuit.json"), "use Circuit.load"),
        (lambda: Circuit(["m0->a1.h0"]), "is not an edge"),
        (lambda: Circuit(["a1.h0->a1.h1<q>"]), "must come before"),
        (lambda: Circuit({"input->m0": float("nan")}), "finite numbers"),
        (lambda: Circuit([], "gpt2"), "a loaded model"),
        (lambda: Circuit.of_heads([9, 6]), "9 is not a head"),
        (lambda: Circuit.of_heads({(0, 0): [0.5]}), "roles' names"),
        (lambda: Circuit.top("missing", 5), "no result of analyses.edge_patching and no circuit file"),
        (lambda: Circuit.top([], 5), "a result of analyses.edge_patching"),
        (lambda: Circuit.load("missing.json"), "no circuit file"),
    ],
)
def test_a_bad_circuit_is_refused(make, message):
    with pytest.raises(interp.NormscopeError, match=message):
        make()


@given(some_edges)
def test_the_layout_routes_every_edge_upwards_and_no_boxes_overlap(edges):
    links = [(sender, node_of(receiver)) for sender, receiver in map(split_edge, SMALL.names(edges))]
    layout = lay_out(links, dict.fromkeys({"input", "logits", *itertools.chain(*links)}, 40.0), 400)
    for sender, node in links:
        route = layout.routes[sender, node]
        assert (route[0], route[-1]) == (layout.nodes[sender], layout.nodes[node])
        assert (np.diff([row for _, row in route]) == 1).all()
    for (x, row), (other, other_row) in itertools.combinations(layout.nodes.values(), 2):
        assert row != other_row or abs(x - other) >= 40
    assert all(20 <= x <= 380 for x, _ in layout.nodes.values())


def test_a_difference_colours_each_edge_by_the_circuits_that_have_it():
    a, b = Circuit(["input->m0", "m0->logits"]), Circuit(["input->m0", "m0->a1.h0<q>", "a1.h0->logits"])
    figure = a.plot(b, names=("<b>old", "new"))
    groups = {trace.hovertext.replace("&gt;", ">"): trace.legendgroup for trace in figure.data if trace.hovertext}
    assert groups["input->m0"] == "In both"
    assert (groups["m0->logits"], groups["a1.h0->logits"]) == ("Only in <b>old", "Only in new")
    assert "<b>" not in str([[trace.name for trace in figure.data], [note.text for note in figure.layout.annotations]])
    assert Circuit([]).plot().layout.annotations[0].text == "0 edges"
