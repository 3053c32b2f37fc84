"""Known answers for circuits in the real GPT-2 small, from a literal float64 computation in plain transformers."""

import pytest
from tiny import value

import analyses

pytestmark = pytest.mark.slow

CLEAN = "Then, Mary and John went to the store. John gave a drink to"
PAIR = {"clean": CLEAN, "corrupt": CLEAN.replace("John gave", "Mary gave"), "answer": " Mary", "wrong": " John"}
#: Exact, exact with frozen norms, by the gradient, and by integrated gradients.
EDGES = {
    "input->m0": (-4.23873, -3.6098, 0.197799, -3.81914),
    "input->a0.h1<k>": (0.00122793, -0.0244614, -0.0861315, 0.105829),
    "a3.h0->m3": (-0.0318298, -0.0182404, 0.0020029, -0.00627917),
    "a8.h6->a9.h9<q>": (-0.247672, -0.227537, -0.0845516, -0.279149),
    "a10.h7->a11.h10<q>": (-1.10596, -1.09836, -1.58841, -1.25384),
    "a9.h9->logits": (-2.66139, -2.65935, -2.65716, -2.67185),
}


def near(expected):
    return pytest.approx(expected, abs=2e-4)


def test_edges_and_the_circuit_that_they_choose(gpt2):
    result = analyses.edge_patching(gpt2, PAIR, estimator=["integrated", "gradient"], exact=list(EDGES), norms="both")
    series = result.tables["edges"].set_index("edge").groupby(["checkpoint", "estimator"], sort=False)
    integrated, gradient, frozen, _ = (rows for _, rows in series)
    assert len(integrated) == 32_491
    for edge, expected in EDGES.items():
        found = integrated["exact"], frozen["exact"], gradient["attribution"], integrated["attribution"]
        assert [column[edge] for column in found] == near(expected), edge
    scored = analyses.faithfulness(gpt2, PAIR, circuit=integrated["attribution"].abs().nlargest(200).index, random=0)
    metrics = ["model_score", "empty_score", "circuit_score", "faithfulness"]
    assert [value(scored, name) for name in metrics] == near([3.05712, -1.63642, 1.38784, 0.644346])


def test_a_tolerance_gives_the_large_effects_exactly_from_few_patches(gpt2):
    result = analyses.edge_patching(gpt2, PAIR, tolerance=0.02)
    effects = result.tables["edges"].set_index("edge")["effect"]
    large = {edge: exact for edge, (exact, *_) in EDGES.items() if abs(exact) > 1}
    assert effects[list(large)].tolist() == near(list(large.values()))
    assert value(result, "remaining_nmae") < 2 < value(result, "attribution_nmae")
    assert value(result, "patched_edges") < 1000


def test_paths_to_the_name_movers_queries(gpt2):
    paths = analyses.path_patching(gpt2, PAIR, receivers=["a9.h6<q>", "a9.h9<q>", "a10.h0<q>"]).tables["paths"]
    expected = {"a7.h3": -0.133263, "a7.h9": -0.254858, "a8.h6": -0.177792, "a8.h10": -0.488507, "a5.h5": -0.000253784}
    assert paths.set_index("sender")["effect"][list(expected)].to_dict() == near(expected)


def test_a_name_movers_self_repair(gpt2):
    row = analyses.self_repair(gpt2, pairs=PAIR, heads=[(9, 9)]).tables["heads"].iloc[0]
    columns = ["total_effect", "direct_effect", "self_repair", "by_heads", "by_mlps", "by_norm"]
    assert row[columns].tolist() == near([-0.783645, -2.65935, 1.87571, 2.11208, -0.220394, -0.0159841])
