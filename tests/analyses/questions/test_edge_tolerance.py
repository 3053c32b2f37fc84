"""The local estimate under each metric, and patching to a tolerance. `test_circuit_passes.py` has the literal check."""

import re

import numpy as np
import pytest
import tiny
import torch
from literal_circuits import LiteralGraph
from literal_patching import SHORT
from tiny import value

import analyses
from interp import Circuit, compose
from interp.circuits import audit, linearised

EDGES = ["input->a0.h1<k>", "m0->a1.h0<q>", "a0.h2->a1.h3<v>", "a0.h3->m1", "a2.h0->logits"]


def edges_of(result):
    return result.tables["edges"].set_index("edge")


def nmae(found, exact):
    return 100 * (found - exact).abs().sum() / exact.abs().sum()


@pytest.fixture(scope="module")
def sweep(bridge):
    return edges_of(analyses.edge_patching(bridge(), SHORT[1], estimator="local", exact=True))


@pytest.mark.parametrize("estimator", ["auto", "gradient"])
def test_a_tolerance_is_met_and_its_audit_says_what_is_left(bridge, sweep, estimator):
    result = analyses.edge_patching(bridge(), SHORT[1], estimator=estimator, tolerance=0.01, audit=1000)
    edges, exact = edges_of(result), sweep["exact"]
    patched, left = edges["exact"].notna(), nmae(edges["effect"], exact)
    assert edges.index.is_unique
    assert set(edges["estimator"]) == {"local" if estimator == "auto" else estimator}
    np.testing.assert_allclose(edges["effect"], exact.where(patched, edges["attribution"]), atol=1e-12)
    assert value(result, "patched_edges") == patched.sum() < len(edges)
    assert 0 < left < 1 < nmae(edges["attribution"], exact)
    low, claimed, high = (value(result, "remaining_nmae", column=column) for column in ("low", "value", "high"))
    assert abs(claimed - left) < high - low < 0.4 * left  # The interval's width is about four standard errors.
    assert value(result, "attribution_nmae") == pytest.approx(nmae(edges["attribution"], exact), rel=0.1)
    largest = edges["effect"][edges["effect"].abs().nlargest(30).index]
    assert Circuit.top(result, 30, prune=False).effects == pytest.approx(largest.to_dict())


def test_the_reported_audit_is_not_the_one_that_ended_the_rounds(bridge, monkeypatch):
    draws, draw = [], audit.draw_edges
    monkeypatch.setattr(audit, "draw_edges", lambda *given: draws.append(draw(*given)) or draws[-1])
    analyses.edge_patching(bridge(), SHORT[1], tolerance=0.05)
    assert len(draws[-1][0]) == len(draws[-2][0])
    assert not np.array_equal(draws[-1][0], draws[-2][0])


def test_rounds_that_stop_too_early_are_found_out(bridge, monkeypatch):
    monkeypatch.setattr(audit, "upper_bound", lambda *_: 0.0)
    result = analyses.edge_patching(bridge(), SHORT[1], tolerance=1e-6)
    assert f"an error of {value(result, 'remaining_nmae'):.1f}%, which is above the tolerance" in " ".join(result.notes)


def test_a_tolerance_that_no_estimate_meets_patches_every_edge(bridge, sweep):
    result = analyses.edge_patching(bridge(), SHORT[1], tolerance=1e-30)
    np.testing.assert_allclose(edges_of(result)["effect"], sweep["exact"], atol=1e-12)
    assert (value(result, "remaining_nmae"), value(result, "patched_edges")) == (0, len(sweep))


def test_a_sweep_that_rounding_spoils_says_by_how_much(tmp_path):
    model = tiny.plain()
    for block in model.transformer.h:  # A key's bias changes no attention, and a huge one takes the scores' digits.
        block.attn.c_attn.bias.data[tiny.WIDTH : 2 * tiny.WIDTH] += 1e3
    tiny.save(model, tmp_path)
    dtypes = ("float32", "float64")
    narrow, wide = (analyses.edge_patching(tmp_path, SHORT[1], tolerance=1e-9, dtype=dtype) for dtype in dtypes)
    (claimed,) = re.findall(r"Rounding alone .* roughly ([\d.]+)%", " ".join(narrow.notes))
    assert 1 / 3 < float(claimed) / nmae(edges_of(narrow)["effect"], edges_of(wide)["effect"]) < 3
    assert not any("Rounding" in note for note in wide.notes)


def test_the_order_and_batches_of_the_pairs_change_no_effect(bridge):
    results = [analyses.edge_patching(bridge(), SHORT[::n], tolerance=0.01, batch_size=2 + n) for n in (1, -1)]
    np.testing.assert_allclose(*(edges_of(result)["effect"] for result in results), atol=1e-12)
    assert value(results[0], "remaining_nmae") == pytest.approx(value(results[1], "remaining_nmae"))


def test_a_difference_of_probabilities_is_linearised_in_their_logarithms(bridge):
    pair, found = SHORT[1] | {"answer": [" Mary", " the"], "wrong": [" John", " to"]}, []
    for side in ("answer", "wrong"):
        ids = [tiny.ids(word).item() for word in pair[side]]
        literal = LiteralGraph("gpt2", SHORT[1], metric=lambda x, ids=ids: x[-1].log_softmax(0)[ids].logsumexp(0))
        found.append(np.exp(literal.clean_score) * np.expm1([literal.local(edge) for edge in EDGES]))
    result = analyses.edge_patching(bridge(), pair, estimator="local", metric="probability_difference")
    np.testing.assert_allclose(edges_of(result)["effect"][EDGES], found[0] - found[1], rtol=1e-7)


def margin(logits, answer, wrong):
    return torch.tanh(logits.gather(1, answer[:, None]) - logits.gather(1, wrong[:, None]))[:, 0]


PHRASES = [pair | {"answer": [" Mary and", " the"], "wrong": " John to a"} for pair in SHORT]


@pytest.mark.parametrize(
    "options",
    [
        {"pairs": PHRASES, "metric": "log_probability"},
        {"pairs": PHRASES, "metric": "logit_difference", "ablation": "mean"},
        {"pairs": SHORT, "metric": "kl", "norms": "frozen"},
        {"pairs": SHORT, "metric": margin},
        {"texts": tiny.TEXTS[:2], "max_tokens": 6},
    ],
)
def test_the_local_estimate_beats_the_gradient_under_every_metric(bridge, options):
    result = analyses.edge_patching(bridge(), estimator=["local", "gradient"], exact=True, **options)
    assert value(result, "attribution_nmae") < 0.8 * value(result, "attribution_nmae_gradient")


@pytest.mark.parametrize("given", [{"pairs": SHORT[:2]}, {"texts": tiny.TEXTS[:2], "max_tokens": 6}])
def test_kl_from_the_clean_run_has_no_gradient_and_is_estimated_to_second_order(bridge, monkeypatch, given):
    monkeypatch.setattr(linearised, "KL_PROBES", 64)
    result = analyses.edge_patching(bridge(), estimator="local", exact=True, metric="kl", ablation="zero", **given)
    edges = edges_of(result).query("receiver != 'logits'")
    assert (edges["attribution"] / edges["exact"]).median() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("estimator", "quantity"), [("integrated", "ranking score"), ("local", "effect")])
def test_the_largest_edges_come_first_under_their_right_name(bridge, estimator, quantity):
    result = analyses.edge_patching(bridge(), SHORT, estimator=estimator, drawn=100)
    text, largest = str(result), edges_of(result)["effect"].abs().idxmax()
    assert text.index(f"largest {quantity}. Below 0") < text.index(largest) < text.index("\ngap ")
    assert f"Mean {quantity}" in str(result.plot("largest").layout)
    circuit = Circuit.top(result, 100)
    for figure in (result.plot(), circuit.plot(), compose([circuit])):
        assert any(f": {quantity} " in (trace.hovertext or "") for trace in figure.data)
