"""Baroni et al.'s own figures (arXiv 2507.02559), on the checkpoints that they published.

They read the Pile, and this reads the model-written sample. So figures of the weights must be theirs exactly, and
figures of text must lie in a range around theirs. Their ablations are left out, since those need long rows.
A checkpoint is skipped only if it cannot be downloaded.
"""

from typing import NamedTuple

import pytest
import tiny

import analyses
import interp
from interp.loading.names import Name, fetch

pytestmark = pytest.mark.slow

READING = {"max_docs": 8, "max_tokens": 32}
TOP_SEVEN = [584, 2123, 2870, 2378, 1611, 2910, 2044]


class Figures(NamedTuple):
    weak_directions: int
    nmae: tuple[float, float]
    first_norm_peak: tuple[float, float]


FIGURES = {
    "gpt2": Figures(12, (20, 90), (2950, 3270)),  # Theirs: 49.07, and about 3,110.
    "paper-small-vanilla": Figures(9, (20, 90), (3030, 3350)),  # 57.85, and about 3,190.
    "paper-small-ln-free": Figures(9, (0, 0.005), (200, 400)),  # 0.00, and about 290.
}
JSD = {"paper-small-vanilla": 0.0202, "paper-small-ln-free": 0.0393}


def downloaded(name):
    try:
        fetch(Name.parse(name))
    except interp.NormscopeError as error:
        pytest.skip(str(error))
    return interp.load(name, device="cpu")


@pytest.mark.parametrize("name", FIGURES)
def test_a_published_checkpoint_gives_the_papers_figures(gpt2, name):
    model, expected = gpt2 if name == "gpt2" else downloaded(name), FIGURES[name]
    neurons = analyses.entropy_neurons(model, controls=0, max_docs=1, max_tokens=8)
    assert set(neurons.tables["scores"].nsmallest(7, "rank")["neuron"]) == set(TOP_SEVEN)
    assert neurons.tables["spectrum"]["null"].sum() == expected.weak_directions
    results = {
        "nmae": analyses.direct_effect(model, target="current", positions="last", **READING),
        "first_norm_peak": analyses.first_token_norms(model, **READING),
    }
    for metric, result in results.items():
        low, high = getattr(expected, metric)
        assert low <= tiny.value(result, metric) <= high, metric
    if name in JSD:
        confidence = analyses.confidence({"gpt2": gpt2, name: model}, **READING)
        assert JSD[name] / 2 < tiny.value(confidence, "jsd", name) < JSD[name] * 2
