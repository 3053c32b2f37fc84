"""Files as people save them give what a clean file gives, or a message that names the cause."""

import csv
import json

import datasets
import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.data import records
from interp.data.encoder import Encoder
from interp.data.tasks.benchmarks import Suite
from interp.data.tasks.glue import LabelledTask
from interp.data.texts import FITTING, SAMPLE, load_texts

DOCS = ["First, with a comma; and more", "NA", "null", 'She said "hi"']
ROWS = ['"First, with a comma; and more"', "NA", "null", '"She said ""hi"""']


def table(separator, header="text"):
    return "\n".join([f"id{separator}{header}", *(f"{i}{separator}{row}" for i, row in enumerate(ROWS))]) + "\n"


def write(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", table(",")),
        ("semicolons.csv", table(";")),
        ("tabs.csv", table("\t")),
        ("tabs.tsv", table("\t")),
        ("spaced.csv", table(", ")),
        ("UPPER.CSV", table(",", " Text ")),
        ("windows.csv", "\ufeff" + table(";").replace("\n", "\r\n")),
        ("gaps.csv", table(",").replace("\n", "\n\n,\n")),
        ("title.csv", "My text, collected in May\n\n" + table(";")),
        ("padded-title.csv", "Export,\n,\n" + table(",")),
        ("excel.csv", "sep=;\n" + table(";")),
        ("one-column.csv", "Title\ntext\n" + "\n".join(ROWS)),
        ("one-unquoted-column.csv", "text\n" + "\n".join(DOCS)),
        ("lines.txt", "\ufeff" + "\r\n \r\n".join(DOCS)),
        ("rows.jsonl", "\ufeff" + "\r\n\r\n".join(json.dumps({"Text": doc}) for doc in [*DOCS, "", None])),
    ],
)
def test_variants_equal_the_clean_file(tmp_path, name, content):
    assert interp.read_texts(write(tmp_path, name, content)) == DOCS


def test_parquet_frames_and_datasets(tmp_path):
    frame = pd.DataFrame({"Body": [*DOCS, None]})
    frame.to_parquet(tmp_path / "docs.parquet")
    for source in (str(tmp_path / "docs.parquet"), frame, datasets.Dataset.from_pandas(frame)):
        assert interp.read_texts(source, column="body") == DOCS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", "", "empty.txt is empty"),
        ("header.csv", "id,text\n", "header.csv holds no text"),
        ("broken.jsonl", '{"text": "a"}\n\n{"text": \n', "broken.jsonl, line 3: not valid JSON"),
        ("latin.txt", "fine\ncafé".encode("latin-1"), "latin.txt, line 2: the file is not UTF-8"),
        ("wide.csv", table(",").encode("utf-16"), "wide.csv, line 1: the file is not UTF-8"),
        ("other.csv", "id;body\n1;a\n", "other.csv, line 1: no column called 'text'. Columns found: 'id', 'body'"),
        ("other.jsonl", '{"body": "a"}', "other.jsonl, line 1: no column called 'text'. Columns found: 'body'"),
        ("twice.csv", "text,Text\na,b\n", "more than one column"),
        ("ragged.csv", "id,text\n1,a\n2,one, two\n", "ragged.csv, line 3: 3 cells, but the header has 2"),
        ("quote.csv", 'id,text\n1,"never closed\n2,b\n', "quote.csv, line 2: broken quoting"),
        ("title.csv", "Text\nid,text\n1,a\n", "could be line 1 or line 2"),
        ("number.jsonl", '{"text": 3}', "line 1: 'text' must be text, not int"),
        ("half.jsonl", '{"text": "\\ud83d"}', "line 1: character 0 is half of a surrogate pair"),
        ("fake.parquet", "text", "not a readable Parquet file"),
        ("book.xlsx", "text", "not a readable Excel workbook"),
        ("book.docx", "text", "cannot read this kind of file"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(interp.NormscopeError, match=message):
        interp.read_texts(write(tmp_path, name, content))


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(records.MAX_FILE_BYTES + 1)
    with pytest.raises(interp.NormscopeError, match="limit of 1 GiB"):
        interp.read_texts(tmp_path / "big.txt")


def test_a_misspelt_path_is_never_analysed_as_a_sentence():
    assert load_texts("One sentence.") == {0: "One sentence."}
    for path in ("docs.jsnol", "my docs.csv", "data/docs"):
        with pytest.raises(interp.NormscopeError, match="There is no file"):
            load_texts(path)


def test_documents_keep_their_place_in_the_users_list():
    assert load_texts(["a", " ", "b", "c"], limit=2) == {0: "a", 2: "b"}


document = st.text(st.characters(codec="utf-8", exclude_characters="\r"), min_size=1).filter(str.strip)


@given(st.lists(document, min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_readers_return_what_was_written(tmp_path_factory, docs, separator):
    folder = tmp_path_factory.mktemp("written")
    with (folder / "docs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(docs)])
    write(folder, "docs.jsonl", "\n".join(json.dumps({"text": doc}, ensure_ascii=False) for doc in docs))
    assert interp.read_texts(folder / "docs.csv") == interp.read_texts(folder / "docs.jsonl") == docs


def test_pairs_keep_their_spaces_in_every_format(tmp_path):
    frame = pd.DataFrame(tiny.PAIRS).rename(columns=str.title)
    frame.to_csv(tmp_path / "pairs.csv", sep=";", index=False)
    frame.to_json(tmp_path / "pairs.jsonl", orient="records", lines=True)
    for source in (frame, tmp_path / "pairs.csv", tmp_path / "pairs.jsonl"):
        assert interp.read_pairs(source) == tiny.PAIRS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("clean, answer, wrong\nHi, Mary, John\n", "line 1: a space follows each separator"),
        ("clean,answer,wrong\n, Mary, John\n", "line 2: 'clean' is empty"),
        ("start,answer\nHi, Mary\n", "no column called 'clean'. Columns found: 'start', 'answer'"),
    ],
)
def test_bad_pair_files(tmp_path, content, message):
    with pytest.raises(interp.NormscopeError, match=message):
        interp.read_pairs(write(tmp_path, "pairs.csv", content))


prompt = st.fixed_dictionaries(dict.fromkeys(["clean", "corrupt", "answer", "wrong"], document.map(" a{}".format)))


@given(st.lists(prompt, min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_pairs_are_returned_as_written(tmp_path_factory, pairs, separator):
    folder, frame = tmp_path_factory.mktemp("written"), pd.DataFrame(pairs)
    frame.to_csv(folder / "pairs.csv", sep=separator, index=False)
    frame.to_parquet(folder / "pairs.parquet")
    write(folder, "pairs.jsonl", "\n".join(map(json.dumps, pairs)))
    assert all(interp.read_pairs(path) == pairs for path in folder.iterdir())


def labelled(tmp_path, *labels, header="sentence;label"):
    path = write(tmp_path, "task.csv", "\n".join([header, *(f"A dog;{label}" for label in labels)]))
    return LabelledTask.read(path, path, 128, None, False)


def test_labels_as_spreadsheets_write_them(tmp_path):
    assert labelled(tmp_path, "0.0", "1E+00", header="Sentence ;LABEL") == labelled(tmp_path, 0, 1)
    assert (labelled(tmp_path, 0, 1).classes, labelled(tmp_path, 0, 0.5, 1).classes) == ([0, 1], [])
    encoder = Encoder(tiny.tokenizer(), tiny.CONTEXT, tiny.VOCAB, causal=True)
    assert "read as scores" in labelled(tmp_path, 0.0, 1.0, 2.0).tokenise(encoder).notes[0]
    with pytest.raises(interp.NormscopeError, match="line 2: the label '3,8' has a comma"):
        labelled(tmp_path, "3,8", "0,5")
    with pytest.raises(interp.NormscopeError, match="line 3: the label is '#DIV/0!'"):
        labelled(tmp_path, 1, "#DIV/0!")


def test_benchmark_items_in_any_letter_case_and_with_no_empty_cell(tmp_path):
    def load(rows):
        path = write(tmp_path, "items.csv", "Sentence,Option1,Option2,ANSWER\nWe met _.,Mary,it,1\n" + rows)
        return Suite.load({"winogrande": path}, None, 0, {"max_docs": None}, None)

    assert [item.prompts for item in load("").items] == [["We met Mary .", "We met it ."]]
    with pytest.raises(interp.NormscopeError, match="line 3: no value for option2"):
        load("We met _.,Mary,,1")


def test_the_default_sample_is_not_the_text_that_twins_are_fitted_on():
    fitting = " ".join(interp.read_texts(FITTING))
    assert not any(text[start : start + 60] in fitting for text in interp.read_texts(SAMPLE) for start in (0, 300, 600))
