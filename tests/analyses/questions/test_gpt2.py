"""Known answers on the real GPT-2 small.

`gpt2-expected.json` comes from a literal float64 computation in plain transformers. The other figures are
from Baroni et al. (arXiv 2507.02559).
"""

import numpy as np
import pytest
from expected import EXPECTED, TEXTS, assert_matches
from tiny import P, value

import analyses


def test_loss(gpt2):
    assert_matches(value(analyses.confidence(gpt2, TEXTS), "loss"), EXPECTED["loss"])


@pytest.mark.parametrize("target", ["next", "current"])
def test_direct_effect(gpt2, target):
    result = analyses.direct_effect(gpt2, TEXTS, target=target)
    for metric, expected in EXPECTED["direct_effect"][target].items():
        assert_matches(value(result, metric), expected)


@pytest.mark.parametrize("name", ["attention_sinks", "first_token_norms"])
def test_first_token(gpt2, name):
    result = getattr(analyses, name)(gpt2, TEXTS)
    for metric, expected in EXPECTED[name].items():
        assert_matches(value(result, metric), expected)


def test_entropy_neurons(gpt2):
    expected, tables = EXPECTED["entropy_neurons"], analyses.entropy_neurons(gpt2, TEXTS).tables
    assert tables["neurons"]["neuron"].tolist() == expected["ranking"]
    top = tables["neurons"].set_index("neuron").loc[expected["neuron"]]
    assert_matches(top["total_effect"], expected["total_effect"])
    assert_matches(top["frozen_effect"], expected["frozen_effect"])
    assert top["weight_norm"] == pytest.approx(10.9, rel=0.05)
    assert top["null_share"] > 3 * tables["scores"]["null_share"].median()

    spectrum = tables["spectrum"]
    assert spectrum["direction"][spectrum["null"]].tolist() == list(range(756, 768))
    assert spectrum["singular_value"][[755, 756]].tolist() == pytest.approx([0.055, 0.016], rel=0.1)


def test_the_authors_sink_rate_on_one_sentence(gpt2):
    result = analyses.attention_sinks(gpt2, ["The quick brown fox jumps over the lazy dog"])
    assert value(result, "sink_rate_per_query") == pytest.approx(1123 / 1296)


def test_first_token_norms_follow_the_paper_and_barely_depend_on_the_token(gpt2):
    sites = analyses.first_token_norms(gpt2, TEXTS).tables["sites"]
    first = sites[sites["positions"] == "position 0"].set_index("site").loc[["mlp 1", "mlp 2", "mlp 5", "mlp 10"]]
    np.testing.assert_allclose(first["norm"], [630, 2570, 2990, 3110], rtol=0.05)
    assert (first["norm_sd"] < 0.05 * first["norm"]).all()


def test_prompts_give_the_known_logit_difference_and_the_name_movers(gpt2):
    result = analyses.direct_effect(gpt2, pairs=[{"clean": P, "answer": " Mary", "wrong": " John"}])
    assert_matches(value(result, "logit_difference"), 3.3616)
    top = result.tables["heads"].nlargest(2, "dla")
    assert set(zip(top["layer"], top["head"], strict=True)) == {(9, 6), (9, 9)}


def test_an_answer_of_several_tokens_is_refused_with_its_pieces(gpt2):
    with pytest.raises(
        ValueError, match=r"Pair 0: answer ' Anastasia' must be one token, but is \[' An', 'ast', 'asia'\]"
    ):
        analyses.direct_effect(gpt2, pairs=[{"clean": P, "answer": " Anastasia", "wrong": " John"}])
