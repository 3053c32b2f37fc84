"""A user's own function, as an analysis."""

import numpy as np
import pytest
import tiny
import torch

import analyses
import interp


def shapes(model, tokens):
    """The length, and multiples of it."""
    grid = torch.arange(tiny.LAYERS * tiny.HEADS).view(tiny.LAYERS, tiny.HEADS) * tokens.shape[1]
    return {"length": tokens.shape[1], "by_layer": grid[:, 0].numpy(), "by_head": grid}


def test_each_value_is_a_mean_over_unpadded_documents(bridge):
    result = analyses.custom([bridge(), bridge(seed=1)], shapes, tiny.TEXTS)
    mean = np.mean([tiny.ids(text).shape[1] for text in tiny.TEXTS])
    first = next(iter(result.provenance))
    assert tiny.value(result, "length", first) == pytest.approx(mean)
    heads = result.tables["by_head"].query("checkpoint == @first")
    np.testing.assert_allclose(heads["by_head"], mean * (tiny.HEADS * heads["layer"] + heads["head"]))
    assert (result.differences[["value", "low", "high"]] == 0).all(axis=None)
    assert result.views[:3] == ["by_layer", "by_head", "length"]
    assert all(result.plot(view).data for view in result.views)


def test_results_of_different_functions_do_not_compare(bridge):
    one = analyses.custom(bridge(), lambda model, tokens: {"x": 1}, tiny.TEXTS)
    two = analyses.custom(bridge(), lambda model, tokens: {"x": 2}, tiny.TEXTS)
    with pytest.raises(interp.NormscopeError, match="conflict"):
        interp.compare(one, two)


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (tiny.TEXTS, "is a function"),
        (lambda model, tokens: 1.0, "must return a dict"),
        (lambda model, tokens: {"../x": 1}, "cannot be named"),
        (lambda model, tokens: {"layer": 1}, "cannot be named"),
        (lambda model, tokens: {"x": "text"}, "is a str"),
        (lambda model, tokens: {"x": torch.ones(1, 1, 1)}, "Reduce it"),
        (lambda model, tokens: {"x": tokens[0]}, "an entry for each position"),
        (lambda model, tokens: {"x": torch.ones(3, 5)}, r"\[layer, head\], which is \[3, 4\]"),
        (lambda model, tokens: {"index": torch.ones(5)}, "cannot be named"),
        (lambda model, tokens: {f"x{tokens.shape[1]}": 1}, "changed between calls"),
    ],
)
def test_a_mistake_is_named(bridge, measure, message):
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.custom(bridge(), measure, tiny.TEXTS)


def test_pairs_come_with_their_bos_and_their_answers(bridge):
    def margin(model, tokens, answer, wrong, corrupt, roles, columns):
        clean, corrupted = (model(row)[0, roles["END"]] for row in (tokens, corrupt))
        return {"clean": clean[answer] - clean[wrong], "corrupt": corrupted[answer] - corrupted[wrong], **columns}

    pair = tiny.PAIRS[0] | {"roles": {"END": -1}, "size": 3}
    result = analyses.custom(bridge(), margin, pairs=[pair])
    for name in ("clean", "corrupt"):
        logits = tiny.plain()(tiny.ids(tiny.END + pair[name])).logits[0, -1]
        expected = (logits[tiny.ids(" Mary")] - logits[tiny.ids(" John")]).item()
        assert tiny.value(result, name) == pytest.approx(expected, rel=1e-4)
    assert tiny.value(result, "size") == 3


def test_a_pair_needs_only_what_the_function_names(bridge):
    pairs = [{"clean": tiny.P, "answer": [" Mary", " Anastasia"]}]
    result = analyses.custom(bridge(), lambda model, tokens, answers: {"x": len(answers[1])}, pairs=pairs)
    assert tiny.value(result, "x") == tiny.ids(" Anastasia").shape[1]
    with pytest.raises(interp.NormscopeError, match=r"(?s)no 'wrong' answer.*is a set of 2"):
        analyses.custom(bridge(), lambda model, tokens, answer, wrong: {"x": 1}, pairs=pairs)
    with pytest.raises(interp.NormscopeError, match="Pass pairs="):
        analyses.custom(bridge(), lambda model, tokens, answer: {"x": 1}, tiny.TEXTS)


def test_a_function_cannot_run_a_sentence_pair_as_one_segment(bridge):
    with pytest.raises(interp.NormscopeError, match="the parameter token_type_ids"):
        analyses.custom(bridge("bert"), shapes, [("a", "a")])
    result = analyses.custom(bridge("bert"), lambda m, t, token_type_ids: {"x": token_type_ids.sum()}, [("a", "a")])
    assert tiny.value(result, "x") == 2
