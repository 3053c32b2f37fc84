"""Tasks as people bring them, from the file to the score."""

import pandas as pd
import pytest
import tiny
from tiny import END, PAIRS, P, value

import analyses
import interp


def log_probabilities(text):
    return tiny.plain()(tiny.ids(END + text)).logits[0].double().log_softmax(-1).detach()


def test_ids_in_a_csv_are_scored_as_ids_and_split_by_its_other_column(bridge, tmp_path):
    rows = {"prompt": [P, P], "correct_idx": [339, 7], "incorrect_idx": [373, 9], "kind": ["a", "b"]}
    pd.DataFrame(rows).to_csv(tmp_path / "task.csv")
    columns = {"clean": "prompt", "answer_id": "correct_idx", "wrong_id": "incorrect_idx"}
    result = analyses.score(bridge(), interp.read_pairs(tmp_path / "task.csv", columns=columns), by="kind")
    last = log_probabilities(P)[-1]
    found = result.summary.query("metric == 'clean'").set_index("kind")["value"]
    assert found[["a", "b"]].tolist() == pytest.approx((last[[339, 7]] - last[[373, 9]]).tolist(), rel=1e-4)


def test_a_fact_needs_no_wrong_answer_and_its_phrase_is_scored_whole(bridge):
    phrase = tiny.ids(" Anastasia")[0]
    expected = log_probabilities(P + " Anastasia")[-len(phrase) - 1 : -1].gather(1, phrase[:, None]).sum().item()
    result = analyses.score(bridge(), [{"clean": P, "answer": " Anastasia"}], metric="log_probability")
    assert value(result, "clean") == pytest.approx(expected, rel=1e-5)


def test_kl_needs_no_answer_at_all(bridge):
    bare = [{"clean": pair["clean"], "corrupt": pair["corrupt"]} for pair in PAIRS]
    with_answers, without = (analyses.patching(bridge(), pairs, metric="kl", site="z") for pairs in (PAIRS, bare))
    assert value(without, "gap") == pytest.approx(value(with_answers, "gap")) != 0


def test_a_warning_quotes_the_prompt_but_the_results_notes_and_tables_do_not(bridge, tmp_path):
    pairs = [{"clean": "The password is swordfish ", "answer": "Mary", "wrong": "John"}]
    with pytest.warns(UserWarning, match="swordfish"):
        result = analyses.score(bridge(), pairs)
    assert "Prompts that end in a space, which are used as typed: 1." in result.notes
    assert "swordfish" not in result.export(tmp_path / "table.tex").read_text("utf-8")
