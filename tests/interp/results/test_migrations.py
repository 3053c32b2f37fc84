"""Results of earlier formats get the ranges and the definitions that a new result has."""

import copy
import json

import pandas as pd
import pytest
from paths import FORMATS

import interp
from interp.results import ranges, storage
from interp.results.migrations import upgraded
from interp.results.presentation import AbsoluteSums, Depends

FORMAT_2 = json.loads((FORMATS / "result-2" / "result.json").read_text())


def migrated(analysis, name, options=None, **fields):
    index = copy.deepcopy(FORMAT_2) | {"analysis": analysis, "options": options or {}}
    index["presentation"]["metrics"][0] |= {"name": name, **fields}
    return storage._read_metric(upgraded(index)["presentation"]["metrics"][0])


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("result-1", {"nmae": ranges.NON_NEGATIVE, "dla": ranges.ANY}),
        ("result-2", {"nmae": ranges.NON_NEGATIVE, "logit": ranges.ANY}),
        ("twin-1-with-card/fidelity", {"entropy": ranges.NON_NEGATIVE, "ioi_logit_diff": ranges.ANY}),
    ],
)
def test_an_old_result_is_compared_within_its_ranges_and_saved_again(folder, expected, tmp_path):
    again = interp.compare(interp.load_result(FORMATS / folder))
    metrics = {metric.name: metric for metric in [*again._presentation.metrics, *again._presentation.components]}
    assert {name: metrics[name].range for name in expected} == expected
    for row in again.summary.dropna().itertuples():
        limits = metrics[row.metric].range.times(metrics[row.metric].scale)
        assert min(limits.low, row.value) <= row.low <= row.high <= max(limits.high, row.value)
    reopened = interp.load_result(again.save(tmp_path / "new"))
    assert reopened._presentation.metrics == again._presentation.metrics
    pd.testing.assert_frame_equal(reopened.summary, again.summary)
    assert "Infinity" not in (tmp_path / "new" / "result.json").read_text()


def test_the_flat_fields_of_format_2_keep_their_meaning():
    ece = migrated("confidence", "ece", by=["bin"], across="abs", at_least=10)
    assert (ece.by, ece.across, ece.range) == ([], AbsoluteSums(["bin"], 10), ranges.NON_NEGATIVE)
    error = migrated("patching", "mean_first", by=["layer"], within=["head"])
    assert (error.by, error.across) == (["layer"], AbsoluteSums(["head"]))
    assert migrated("benchmarks", "lambada_perplexity", exponentiate=True).across == "geometric"
    control = migrated("entropy_neurons", "control_effect", choice="controls", sampled="neuron")
    assert (control.depends, control.range) == (Depends(choice="controls", sampled="neuron"), ranges.ANY)
    assert migrated("confidence", "jsd", from_baseline=True).depends.baseline
    assert migrated("score", "accuracy", proportion=True).range == ranges.PROPORTION
    assert migrated("norm_curves", "tanh_r2", r_squared=True).range == ranges.AT_MOST_ONE
    assert migrated("patching", "rank_correlation", correlation=True).range == ranges.MINUS_ONE_TO_ONE
    assert migrated("score", "clean", {"metric": "log_probability"}).range == ranges.Range(high=0)
    assert migrated("score", "gap", {"metric": "log_probability"}).range == ranges.ANY
    assert migrated("custom", "loss").range == ranges.ANY
