"""FF amplification: the categories of token pair, and the ranking of pairs of types."""

import numpy as np
import pandas as pd
import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st
from literal_maps import grid
from scipy.stats import spearmanr
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import analyses
from analyses.questions.ff_maps import amplification
from interp.data.encoder import Encoder
from interp.data.words import Categories, Speller

TEXTS = [tiny.P, "Mary met John in 1991. John went to the store in 1919.", "Mary and John went to the river."]
OWN = {"place": ["the store"], "people": [("Mary", "John")]}
BYTES = Encoder(tiny.tokenizer(), tiny.CONTEXT, tiny.VOCAB, causal=True)


def word_pieces():
    vocabulary = ["[UNK]", "[SEP]", "a", "soap", "opera", "##s", "zur", "##ich", ",", ".", "19", "##99"]
    vocabulary += ["night", "week"]
    core = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(vocabulary)}))
    core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", sep_token="[SEP]")
    return Encoder(tokenizer, 64, len(vocabulary), causal=False)


def members(mask):
    assert (mask == mask.T).all()
    return [tuple(pair) for pair in np.argwhere(np.triu(mask, 1)).tolist()]


def test_categories_of_word_pieces():
    encoder = word_pieces()
    own = {"phrase": ["SOAP opera", "Zürich, 1999", "unknown words"], "related": [("week", "night")]}
    # 0 soap, 1 opera, 2 soap, 3 opera, 4 ##s, 5 night, 6 zur, 7 ##ich, 8 ",", 9 19, 10 ##99, 11 ".", 12 week
    masks = Categories(encoder, own)(encoder.encode("Soap opera soap operas night Zurich, 1999. week"))
    assert members(masks["same word"]) == [(3, 4), (6, 7), (9, 10)]
    assert members(masks["same token"]) == [(0, 2), (1, 3)]
    assert members(masks["numbers"]) == [(9, 10)]
    assert members(masks["related"]) == [(5, 12)]
    assert members(masks["phrase"]) == [(0, 1), (6, 8), (6, 9), (6, 10), (7, 8), (7, 9), (7, 10), (8, 9), (8, 10)]


def test_the_bytes_of_a_letter_join_its_word_and_those_of_a_quote_do_not():
    pieces = [BYTES.encode(piece) for piece in ("“", "é", "é", "”")]
    assert [len(piece) for piece in pieces] == [3, 2, 2, 3]
    same = Categories(BYTES, {})([token for piece in pieces for token in piece])["same word"]
    assert np.flatnonzero(same.any(0)).tolist() == [3, 4, 5, 6]


@given(st.lists(st.text("abcdeé語Z09", min_size=1, max_size=8), min_size=1, max_size=6))
def test_words_are_read_back_from_their_tokens(words):
    ids = BYTES.encode(" ".join(words))
    found = Speller(BYTES).words(ids)
    assert [word.text for word in found] == [word.casefold() for word in words]
    assert [BYTES.tokenizer.decode([ids[at] for at in word.positions]).strip() for word in found] == words


def occurrences(result, family, layer):
    """One row for each pair of positions, from the kept maps."""
    masked = family in tiny.MASKED
    encoder, rows = Encoder(tiny.tokenizer(masked), tiny.CONTEXT, tiny.VOCAB, not masked), []
    for doc, text in enumerate(TEXTS):
        ids = tiny.ids(text, masked)[0].tolist()
        before, after = (grid(result, s, layer, doc) for s in (("ATB", "ATBFF") if masked else ("ATBLN", "ATBLNFF")))
        gain = 100 * (after / after.sum(1, keepdims=True) - before / before.sum(1, keepdims=True))
        masks, positions = Categories(encoder, OWN)(ids), range(masked, len(ids) - masked)
        rows += [
            {"doc": doc, "target": ids[i], "source": ids[j], "gain": gain[i, j], "adjacent": abs(i - j) == 1}
            | {name: mask[i, j] for name, mask in masks.items()}
            for i in positions
            for j in positions
            if j < i or (masked and j > i)
        ]
    return pd.DataFrame(rows).assign(random=True), encoder


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@pytest.mark.parametrize("at_once", [amplification.AT_ONCE, 50])
def test_amplification_equals_a_plain_group_by(bridge, monkeypatch, family, at_once):
    monkeypatch.setattr(amplification, "AT_ONCE", at_once)
    result = analyses.ff_maps(bridge(family), TEXTS, layers=[0, 2], categories=OWN)
    tables = {name: table.query("layer == 2") for name, table in result.tables.items() if "layer" in table}
    every, encoder = occurrences(result, family, 2)
    names = ["same word", *OWN, "same token", "numbers"]
    assert tables["amplification"]["category"].tolist() == [*names, "adjacent", "random"]
    for row in tables["amplification"].itertuples():
        chosen = every["gain"][every[row.category]]
        assert (row.amplification, row.pairs) == (pytest.approx(chosen.mean()), len(chosen))

    groups = every.groupby(["target", "source"])
    types = groups.mean().assign(count=groups.size(), documents=groups["doc"].nunique()).reset_index()
    targets, sources = (types[role].map(every[role].value_counts()) for role in ("target", "source"))
    types["pmi"] = np.log2(types["count"] * len(every) / (targets * sources))
    types["category"] = (types[names] >= 0.5).assign(other=True).idxmax(axis=1)
    types = types[types["count"] > 1].sort_values("gain", ascending=False)
    top, found = types.head(50), tables["top_pairs"]
    assert len(types) > len(found) == 50
    assert found["query_token"].tolist() == encoder.pieces(top["target"].tolist())
    assert found["key_token"].tolist() == encoder.pieces(top["source"].tolist())
    assert found["category"].tolist() == top["category"].tolist()
    columns = ["count", "documents", "pmi"]
    np.testing.assert_allclose(found[["amplification", *columns]], top[["gain", *columns]])
    assert tables["pmi"]["rank_correlation"].item() == pytest.approx(spearmanr(types["gain"], types["pmi"]).statistic)
    for group, rows in {"top": top, "random": types, "adjacent": types[types["adjacent"] > 0]}.items():
        fractions = tables["top_categories"].query(f"group == '{group}' and fraction > 0").set_index("category")
        assert fractions["fraction"].to_dict() == pytest.approx(rows["category"].value_counts(normalize=True).to_dict())


def test_the_sample_for_pmi_is_bounded_and_does_not_depend_on_the_slices(bridge, monkeypatch):
    monkeypatch.setattr(amplification, "PMI_SAMPLE", 30)
    whole = analyses.ff_maps(bridge(), TEXTS, layers=[0]).tables["pmi"]
    monkeypatch.setattr(amplification, "AT_ONCE", 50)
    pd.testing.assert_frame_equal(analyses.ff_maps(bridge(), TEXTS, layers=[0]).tables["pmi"], whole)
    assert whole["types"].item() == 30


def test_too_little_text_and_a_category_with_no_pair_are_noted(bridge):
    result = analyses.ff_maps(bridge(), ["Mary John"], layers=[0], categories={"soap": ["soap opera"]})
    assert any("No pair in the text belongs to 'soap'" in note for note in result.notes)
    assert any("No pair of tokens occurs twice" in note for note in result.notes)
    assert "top_pairs" not in result.views
