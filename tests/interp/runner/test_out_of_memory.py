"""A call that runs out of memory goes on with smaller batches. Revisions with one set of weights are named."""

import pytest
import tiny
import torch
from same import assert_same

import analyses
import interp
from interp.results.notes import checkpoint_notes


def test_a_batch_that_is_too_large_is_halved_and_no_number_changes(folder):
    model, texts, rows = interp.load(folder(), dtype="float64"), [tiny.P + " a" * n for n in range(12)], []
    most = len(texts)

    def allocate(tensor, hook):
        rows.append(len(tensor))
        if len(tensor) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.add_hook("blocks.1.hook_in", allocate)
    whole, most = analyses.confidence({"a": model, "b": model}, texts), 4
    assert max(rows) == len(texts)
    assert_same(analyses.confidence({"a": model, "b": model}, texts), whole)
    with pytest.raises(interp.NormscopeError, match=r"out of memory\. Lower max_tokens or batch_size"):
        analyses.confidence(model, texts, batch_size=8)


def test_revisions_with_the_same_weights_are_named():
    hashes = {"m@1": "a", "m@2": "b", "m@3": "a"}
    provenance = {name: {"name": name, "revision": name, "weights_hash": x, "notes": []} for name, x in hashes.items()}
    assert checkpoint_notes(provenance) == ["m@1 and m@3 have the same weights."]
