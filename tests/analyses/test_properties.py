"""Seeded properties of the analyses that read text, on documents of random lengths."""

import pandas as pd
import pytest
import tiny
from contract import OPTIONS, PARAMETERS, main_input
from hypothesis import given, settings
from hypothesis import strategies as st
from same import assert_same

import analyses
import interp

pytestmark = pytest.mark.slow

READ_TEXT = [name for name in PARAMETERS if main_input(name) == "texts"]
words = st.lists(st.sampled_from(" ".join(tiny.TEXTS).split()), min_size=2, max_size=9).map(" ".join)
documents = st.lists(words, min_size=2, max_size=4).map(lambda drawn: [*drawn, tiny.P])  # The last makes padding.


@pytest.mark.parametrize("name", READ_TEXT)
@settings(max_examples=3)
@given(texts=documents, batch_size=st.integers(1, 3), data=st.data())
def test_order_padding_and_batch_size_change_neither_values_nor_intervals(bridge, name, texts, batch_size, data):
    ask, own = getattr(analyses, name), OPTIONS.get(name, {})
    whole = ask(bridge(), **own | {"texts": texts})
    other = ask(bridge(), **own | {"texts": data.draw(st.permutations(texts[::-1]))}, batch_size=batch_size)
    pd.testing.assert_frame_equal(other.summary, whole.summary, rtol=1e-6, atol=1e-8)


@settings(max_examples=4)
@given(documents, st.lists(st.text(st.characters(codec="utf-8"), max_size=8), min_size=2, max_size=2, unique=True))
def test_a_result_survives_saving_under_any_labels(bridge, tmp_path_factory, texts, labels):
    result = analyses.confidence({label: bridge(seed=seed) for seed, label in enumerate(labels)}, texts)
    loaded = interp.load_result(result.save(tmp_path_factory.mktemp("saved")))
    assert_same(loaded, result, 0)
    assert_same(interp.compare(loaded), result, 0)
    assert (loaded.notes, loaded.provenance, list(loaded.provenance)) == (result.notes, result.provenance, labels)
