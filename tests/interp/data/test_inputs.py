"""Awkward text, prompts, options and models, from the call to the result."""

import copy

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from tiny import END, PAIRS, TEXTS, P, value

import analyses
import interp


def tokens_read(result):
    return result.tables["inputs"]["tokens"].tolist()


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_row_in_a_ragged_batch_equals_that_row_alone(folder, side):
    model = interp.load(folder(), dtype="float64")
    model.tokenizer.padding_side = side
    together = analyses.confidence(model, TEXTS[:2], batch_size=2).tables["documents"]["loss"]
    assert together.tolist() == pytest.approx([value(analyses.confidence(model, [text]), "loss") for text in TEXTS[:2]])


@pytest.mark.parametrize("name", ["confidence", "direct_effect", "entropy_neurons"])
def test_a_one_token_document_adds_no_prediction(bridge, name):
    ask = getattr(analyses, name)
    pd.testing.assert_frame_equal(ask(bridge(), ["a", P], batch_size=1).summary, ask(bridge(), [P]).summary)
    with pytest.raises(interp.NormscopeError, match="one token long"):
        ask(bridge(), ["a"])


def test_a_one_token_document_has_a_first_token(bridge):
    assert np.isfinite(analyses.first_token_norms(bridge(), ["a", P, TEXTS[1]]).summary[["value", "low", "high"]]).all(
        axis=None
    )
    alone = analyses.first_token_norms(bridge(), ["a"])
    assert alone.summary["metric"].tolist() == ["first_norm_peak"]
    assert analyses.attention_sinks(bridge(), ["a"]).summary.empty


@pytest.mark.parametrize(
    ("text", "bos", "added"), [(P, False, 0), (P, True, 1), (END + P, True, 1), (END + P, False, 1)]
)
def test_there_is_never_more_than_one_bos(bridge, text, bos, added):
    result = analyses.attention_sinks(bridge(), [text], bos=bos)
    assert tokens_read(result) == [tiny.ids(P).shape[1] + added]
    assert result.options["bos"] is bos


def test_bert_keeps_its_special_tokens_when_cut(bridge):
    cut = analyses.attention_sinks(bridge("bert"), ["a a a a a a"], max_tokens=5).tables["inputs"]["hash"]
    assert cut.item() == analyses.attention_sinks(bridge("bert"), ["a a a"]).tables["inputs"]["hash"].item()


@pytest.mark.parametrize(("family", "context"), [("gpt2", tiny.CONTEXT), ("roberta", tiny.CONTEXT - 2)])
def test_a_50_mb_line_is_cut_at_the_context_and_recorded(bridge, family, context):
    result = analyses.attention_sinks({"m": bridge(family)}, ["word " * 10_000_000, "a"], max_tokens=5000)
    assert tokens_read(result)[0] == result.provenance["m"]["max_tokens"] == context
    assert result.provenance["m"]["documents_cut"] == 1
    assert result.notes[0] == f"1 of 2 documents were cut at {context} tokens, the model's context."


def test_packing_equals_the_rows_cut_by_hand(bridge):
    stream = torch.cat([tiny.ids(text + END)[0] for text in TEXTS])
    rows = stream[: len(stream) // 16 * 16].view(-1, 16)
    result = analyses.confidence({"m": bridge()}, TEXTS, pack=True, max_tokens=16)
    assert value(result, "loss") == pytest.approx(tiny.plain()(rows, labels=rows).loss.item(), rel=1e-5)
    assert result.provenance["m"]["tokens_left_over"] == len(stream) % 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "max_tokens must be a whole number"),
        ({"max_docs": 1.5}, "max_docs must be a whole number"),
        ({"pack": "rows"}, "pack must be True or False"),
        ({"target": "previous"}, "Choose from: 'next', 'current'"),
        ({"texts": []}, "holds no text"),
        ({"texts": [P, 3]}, "Document 1: 'text' must be text"),
        ({"texts": ["a b"], "pack": True}, "Lower max_tokens"),
        ({"texts": ["word " * 1_000_001], "pack": True}, "its limit is 5,000,000"),
        ({"texts": [P], "pairs": PAIRS}, "pairs or texts, not both"),
        ({"dtype": "float32"}, "applies to checkpoints given by name"),
        ({"pairs": [PAIRS[0] | {"answer": " John"}]}, r"same token, \[' John'\]"),
        ({"pairs": PAIRS, "max_tokens": 4}, "Pair 0 is over the limit of 4 tokens"),
    ],
)
def test_bad_options_and_input_are_refused(bridge, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.direct_effect(bridge(), **options)


def test_prompts_of_unlike_lengths_are_refused_where_positions_must_line_up(bridge):
    pairs = [PAIRS[0], PAIRS[0] | {"corrupt": P.replace("Mary", "Anastasia")}]
    with pytest.raises(interp.NormscopeError, match=r"(?s)Pair 1.*clean.*' Mary'.*corrupt"):
        analyses.edge_patching(bridge(), pairs)


def test_an_answer_with_no_leading_space_is_used_as_typed_with_a_warning(bridge):
    with pytest.warns(UserWarning, match="' Mary'"):
        result = analyses.direct_effect(bridge(), pairs=[PAIRS[0] | {"answer": "Mary"}])
    logits = tiny.plain()(tiny.ids(END + P)).logits[0, -1]
    assert value(result, "logit_difference") == pytest.approx(
        (logits[tiny.ids("Mary")] - logits[tiny.ids(" John")]).item(), rel=1e-4
    )


def test_every_name_is_checked_before_any_work(folder, tmp_path):
    model, calls = interp.load(folder()), []
    model.add_hook("blocks.0.hook_resid_pre", lambda tensor, hook: calls.append(1))
    with pytest.raises(interp.NormscopeError, match="no folder"):
        analyses.confidence([model, tmp_path / "misspelt"], TEXTS)
    assert not calls


@pytest.mark.parametrize(
    ("site", "message"), [("blocks.1.hook_resid_post", "do not add up"), ("ln_final.hook_out", "would be ignored")]
)
def test_a_hook_that_attribution_cannot_see_is_refused(folder, site, message):
    model = interp.load(folder())
    model.add_hook(site, lambda tensor, hook: tensor * 0.5)
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.direct_effect(model, TEXTS)


def test_a_pytorch_hook_on_the_head_is_refused_too(folder):
    model = interp.load(folder())
    model.unembed.register_forward_hook(lambda module, inputs, logits: logits / 2)
    with pytest.raises(interp.NormscopeError, match="hook on unembed would be ignored"):
        analyses.confidence(model, TEXTS)


def exploding(folder, size):
    """An LN-free model, in which nothing bounds the tab's embedding."""
    model = interp.load(folder("gpt2-ln-free", tie_word_embeddings=False))
    with torch.no_grad():
        model.embed.weight[tiny.ids("\t").item()] *= size
    return {"m": model}


def test_a_row_whose_loss_explodes_is_named_and_the_median_holds(folder):
    result = analyses.confidence(exploding(folder, 1e4), [*TEXTS, "one\ttwo"])
    assert value(result, "loss") > 5 * value(result, "median_loss")
    assert "in document 5 " in result.notes[0]


@pytest.mark.parametrize(
    "name", ["confidence", "direct_effect", "attention_sinks", "first_token_norms", "entropy_neurons"]
)
def test_a_value_that_is_not_finite_is_never_averaged_away(folder, tmp_path, name):
    result = getattr(analyses, name)(exploding(folder, torch.inf), [*TEXTS, "one\ttwo"])
    finite = result.summary["metric"][np.isfinite(result.summary["value"])].tolist()
    assert finite == (["median_loss"] if name == "confidence" else [])
    assert any("overflowed on document" in note and "5" in note for note in result.notes)
    assert "nan" in repr(interp.load_result(result.save(tmp_path / "saved")))
    assert all(result.plot(view).data for view in result.views)


def test_checkpoints_of_different_depths_keep_every_layer(bridge):
    result = analyses.direct_effect({"short": bridge(), "deep": bridge(num_hidden_layers=5)}, TEXTS)
    assert result.tables["heads"].groupby("checkpoint")["layer"].nunique().to_dict() == {"short": 3, "deep": 5}
    assert "nmae" in set(result.differences["metric"])
    assert "agreement" not in result.tables
    assert "have unlike components" in result.notes[0]


def test_checkpoints_with_different_tokenizers_are_not_paired(bridge, folder):
    other = copy.deepcopy(tiny.tokenizer())
    other.add_tokens(["e"], special_tokens=True)
    result = analyses.confidence({"a": bridge(), "b": interp.load(folder(seed=1), tokenizer=other)}, TEXTS[:2])
    assert result.differences.empty
    assert any("read different tokens" in note for note in result.notes)
    assert set(result.summary.query("checkpoint == 'b'")["metric"]) == {"loss", "median_loss", "entropy", "ece"}


def test_names_and_repeats_become_labels(folder):
    result = analyses.attention_sinks([folder(), interp.load(folder())], TEXTS)
    assert list(result.provenance) == [folder().name, f"{folder().name} (2)"]
