"""The IOI design, and roles."""

import json
from collections import Counter

import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from questions import question

import interp
from interp.models.lens.model import Model

PAIR = tiny.PAIRS[0]


def units(model, pairs, **options):
    return question(**options).options.prompts(pairs).tokenise(Model(model).encoder).units


@given(st.integers(1, 64), st.integers(0, 100))
def test_the_design_is_distinct_and_balanced_and_every_prompt_serves_both_ways(fours, seed):
    pairs = interp.ioi(4 * fours, seed, names=["Ann", "Anna"])
    assert len({pair["clean"] for pair in pairs}) == 4 * fours
    assert {pair["clean"] for pair in pairs} == {pair["corrupt"] for pair in pairs}
    orders = Counter((pair["answer"], pair["clean"].startswith(f"Then,{pair['answer']} ")) for pair in pairs)
    assert list(orders.values()) == [fours] * 4
    assert interp.ioi(3, seed, names=["Ann", "Anna"]) == pairs[:3]


def test_the_papers_480_prompts_have_16_tokens_with_the_subject_at_11(gpt2):
    found = units(gpt2, interp.ioi())
    assert len(found) == 480
    assert {(len(pair.tokens), *pair.differences, pair.roles[11], pair.roles[15]) for pair in found} == {
        (16, 11, "S2", "END")
    }
    assert all(pair.roles[at] == ("IO" if pair.tokens[at] == pair.answer else "S1") for pair in found for at in (3, 5))
    assert interp.ioi(8, seed=1) != interp.ioi(8)
    assert interp.ioi(8, tokenizer=gpt2) == interp.ioi(8)  # No name was dropped.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["Mary", "Anastasia"], "tokenizer": tiny.tokenizer()}, r"These are not: \[' "),
        ({"names": "Mary"}, "at least two words"),
        ({"names": ["Mary", " Mary"]}, "given twice"),
        ({"names": ["Mary", "John"], "n": 257}, "only 256 distinct"),
        ({"n": 0}, "n must be a whole number"),
        ({"tokenizer": "gpt2"}, "a tokenizer or a loaded model"),
    ],
)
def test_a_bad_design_is_refused(options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        interp.ioi(**options)


@pytest.mark.parametrize("bos", [False, True])
def test_roles_land_on_their_tokens(bridge, bos):
    roles = {"IO": "Mary", "S2": [" John", -1], "place": " store", "END": -1}
    (pair,) = units(bridge(), [PAIR | {"roles": roles}], bos=bos)
    before = {role: tiny.tokenizer().decode(pair.tokens[bos : at + 1]) for at, role in pair.roles.items()}
    assert before == {"IO": "When Mary", "place": tiny.P[:36], "S2": tiny.P[:42], "END": tiny.P}


def test_roles_survive_a_frame_and_each_kind_of_file(tmp_path):
    pairs = [*interp.ioi(2), PAIR]
    frame = pd.DataFrame(pairs)
    frame.to_json(tmp_path / "p.jsonl", orient="records", lines=True)
    frame.assign(roles=frame["roles"].map(json.dumps, na_action="ignore")).to_csv(tmp_path / "p.csv", index=False)
    for source in (frame, tmp_path / "p.jsonl", tmp_path / "p.csv"):
        assert interp.read_pairs(source) == pairs


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"S": " John"}, "occurs 2 times"),
        ({"S": [" John", 2]}, "has ' John' 2 times"),
        ({"S": " Jo"}, "0 times"),
        ({"S": 99}, "is at 99"),
        ({"S": 1.5}, "must be a position"),
        ({"A": -1, "B": [" to", 1]}, "both at position"),
        ("END", "a dict or a JSON object"),
    ],
)
def test_a_bad_role_is_refused(bridge, roles, message):
    with pytest.raises(interp.NormscopeError, match=f"Pair 0: .*{message}"):
        units(bridge(), [PAIR | {"roles": roles}])
