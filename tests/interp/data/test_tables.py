"""A table reads back as it was written or shown, and pairs are recognised wherever they are passed."""

import datetime
import json
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tiny
from tiny import PAIRS, P

import analyses
import interp
from interp.data.files import json_rows
from interp.data.pair_rows import holds_pairs
from interp.data.records import Input

WRITERS = {
    "a.csv": pd.DataFrame.to_csv,
    "a.xlsx": pd.DataFrame.to_excel,
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
} | {
    f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
    for orient in ("columns", "index", "records", "split", "table")
}


def answer(cell):
    return interp.read_pairs([{"clean": "17", "answer": cell}])[0]["answer"]


@pytest.mark.parametrize(
    "cell", ["['33' '34']", "['33'\n '34']", '["33", "34"] ', "[“33”, “34”]", "[‘33’, ‘34’]", "('33', '34')"]
)
def test_a_set_in_a_cell(cell):
    assert answer(cell) == ["33", "34"]


@pytest.mark.parametrize("cell", ["['33' ... '99']", "['33'; '34']", repr(np.array(["33", "34"])), "['33', 34]"])
def test_what_only_looks_like_a_set_is_refused(cell):
    with pytest.raises(interp.NormscopeError, match="cannot be read as a set"):
        answer(cell)


def test_brackets_in_a_phrase_stay_and_numpy_ids_are_read():
    assert [answer(cell) for cell in (" (yes)", '("a")', " [sic]")] == [" (yes)", '("a")', " [sic]"]
    assert interp.read_pairs([{"clean": "[  5 17]", "answer_id": "[3 4]"}]) == [{"clean": [5, 17], "answer_id": [3, 4]}]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("chunk", [7, 2**20])
def test_a_frame_reads_back_the_same_at_any_size(tmp_path, monkeypatch, name, chunk):
    monkeypatch.setattr(json_rows, "CHUNK", chunk)
    for pairs in (interp.ioi(4), interp.induction(2)):
        WRITERS[name](pd.DataFrame(pairs), tmp_path / name)
        assert interp.read_pairs(tmp_path / name) == pairs


def test_feather_and_parquet_without_the_index(tmp_path):
    frame = pd.DataFrame(pairs := interp.greater_than(3), index=[7, 2, 4])
    frame.to_feather(tmp_path / "a.feather")
    frame.to_parquet(tmp_path / "a.parquet")
    assert [interp.read_pairs(path) for path in tmp_path.iterdir()] == [pairs, pairs]


def test_a_large_json_file_keeps_its_columns_and_pythons_numbers(tmp_path):
    rows = [{"text": "word " * 100_000, "group": str(n), "id": 2**70} for n in range(10)]
    (tmp_path / "columns.json").write_text(json.dumps(pd.DataFrame(rows).to_dict("list")))
    (tmp_path / "rows.json").write_text(json.dumps([row | {"note": float("nan")} for row in rows]))
    assert [interp.read_texts(path, keep_columns=True) == rows for path in tmp_path.iterdir()] == [True, True]


def test_excel_cells_are_read_as_shown(tmp_path):
    def read(*cells):
        book = openpyxl.Workbook()
        book.active.append(["text"])
        for row, (value, form) in enumerate(cells, 2):
            book.active.cell(row, 1, value).number_format = form
        book.save(tmp_path / "a.xlsx")
        return interp.read_texts(tmp_path / "a.xlsx")

    cells = (7, "00"), (0.5, "0%"), (1.5, "0.00"), (-1234.5, "#,##0"), (0.1 + 0.2, "General"), (True, "General")
    assert read(*cells) == ["07", "50%", "1.50", "-1,235", "0.3", "TRUE"]
    for cell in ((0.5, "# ?/?"), (datetime.date(2024, 1, 2), "d-mmm")):
        with pytest.raises(interp.NormscopeError, match="cell A2: 'text'"):
            read(cell)


def test_a_group_that_looks_like_a_condition(bridge):
    rows = [pair | {"group": name} for pair, name in zip(PAIRS, ["singular", "plural", "plural"], strict=True)]
    with pytest.raises(interp.NormscopeError, match=r"'singular', 'plural'.*Is it a condition\?.*by="):
        analyses.score(bridge(), rows)
    assert analyses.score(bridge(), [row | {"group": row["group"] + " 1"} for row in rows]).summary["n"].max() == 2


def test_brackets_links_and_code_blocks(tmp_path):
    (run := tmp_path / "run [1]").mkdir()
    (other := tmp_path / "other").mkdir()
    (run / "a.txt").write_text("One")
    blocks = ["Two", "```py\na = 1\n\n\nb = 2\n```", "~~~~\n```\n\nc\n~~~~", "    d\n\n    e", "Three"]
    (other / "b.md").write_text("\n\n".join(blocks))
    (run / "linked").symlink_to(other)
    (other / "loop").symlink_to(run)
    for source in (run, str(run), f"{run}/*"):
        assert interp.read_texts(source) == ["One", *blocks]
    assert interp.read_texts(f"{run}/*.txt") == ["One"]


def test_the_missing_space_is_added_on_request():
    rows = [{"clean": P, "answer": "Mary", "wrong": ["John", " John", "."]}, {"clean": "In 17", "answer": "33"}]
    assert interp.read_pairs(rows) == rows
    assert interp.read_pairs(rows, add_space=True) == [rows[0] | {"answer": " Mary"}, rows[1]]


def test_pairs_are_told_from_documents(tmp_path):
    pd.DataFrame(PAIRS).to_csv(file := tmp_path / "a.csv")
    mapped = Input([{"prompt": P}], {"clean": "prompt"})
    for source in (PAIRS, PAIRS[0], iter(PAIRS), pd.DataFrame(PAIRS), file, str(file), mapped):
        found, source = holds_pairs(source)
        assert found and interp.read_pairs(source)[0]["clean"] == P
    assert not any(holds_pairs(x)[0] for x in (P, [P], [[1, 2]], [], "no.csv", [{"text": P, "clean": True}], 3))


def test_pairs_in_the_place_of_texts(bridge):
    for analysis in (partial(analyses.ablate, heads="L0H0"), analyses.logit_lens):
        pd.testing.assert_frame_equal(analysis(bridge(), PAIRS).summary, analysis(bridge(), pairs=PAIRS).summary)
    with pytest.raises(interp.NormscopeError, match="confidence reads only text, and these are pairs"):
        analyses.confidence(bridge(), tiny.PAIRS)
