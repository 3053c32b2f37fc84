"""One parser takes every spelling of a head, in every argument."""

import numpy as np
import pytest
import tiny
from same import assert_same

import analyses
import interp
from interp.components import parse_components, parse_heads

SPELLINGS = ["L2H1", "a2.h1", "2.1", (2, 1)]


@pytest.mark.parametrize("head", [*SPELLINGS, " l2h1 ", (np.int64(2), np.int64(1))])
def test_one_head_or_a_list_of_them(head):
    assert parse_heads(head) == parse_heads([head]) == [(2, 1)]
    assert interp.Circuit.of_heads([head]).heads == {(2, 1): None}


@pytest.mark.parametrize("given", [9.1, "a9", "9.h1", [(1, -1)], [(1, 2, 3)], [(True, 1)], [9, 6]])
def test_anything_else_is_refused(given):
    with pytest.raises(interp.NormscopeError, match="is not a head"):
        parse_heads(given)


def test_mlps_and_neurons_are_read_as_they_are_printed():
    parsed = parse_components(["m3", " M0.N1457", (2, 1), "L0H3"])
    assert [component.name for component in sorted(parsed)] == ["a0.h3", "m0.n1457", "a2.h1", "m3"]
    assert parse_components([component.name for component in parsed]) == parse_components(parsed) == parsed
    for given in ("m", "m0.1457", "m0.n-1", "n3"):
        with pytest.raises(interp.NormscopeError, match="is not a head, an MLP or a neuron"):
            parse_components(given)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, head: analyses.ablate(model, pairs=tiny.PAIRS, heads=[head]),
        lambda model, head: analyses.self_repair(model, pairs=tiny.PAIRS, heads=[head]),
        lambda model, head: analyses.patching(model, tiny.PAIRS[:1], site="z", estimator=None, together=[head]),
    ],
)
def test_every_spelling_gives_one_result(bridge, call):
    first, *others = (call(bridge(), head) for head in SPELLINGS[::3])
    for other in others:
        assert_same(first, other, 0)
        assert first.options == other.options


def test_edges_and_receivers_take_them_too(bridge):
    assert interp.Circuit({"L0H1->2.1<q>": 1.0}).effects == {"a0.h1->a2.h1<q>": 1.0}
    assert analyses.path_patching(bridge(), tiny.PAIRS[:1], receivers="L2H1<q>").options["receivers"] == ["a2.h1<q>"]
