"""Formats, folders and globs give what one plain file gives, and a path is never read as a sentence."""

import gzip
import json
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
import tiny

import interp
from interp.data import records
from interp.data.files import json_rows
from interp.data.texts import load_texts

DOCS = ["First, with a comma", 'She said "hi"', "NA", "Ünïcode 漢字"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(DOCS)]
LINES = "\n".join(map(json.dumps, ROWS))
FRAME = pd.DataFrame(ROWS)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def saved(name, content):
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content.encode()) if name.lower().endswith(".gz") else content.encode())
        return path

    return saved


@pytest.fixture(params=["whole", "in chunks"])
def any_chunk(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(json_rows, "CHUNK", 7)


def texts(source):
    return list(load_texts(source).values())


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("array.json", json.dumps(ROWS)),
        ("indented.json", "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n")),
        ("strings.json", json.dumps(DOCS)),
        ("keyed.json", json.dumps({"version": {"a": 1}, "labels": ["x"], "data": ROWS, "notes": [{"by": "me"}]})),
        ("texts.json", json.dumps({"text": DOCS})),
        ("lines.json", LINES),
        ("array.jsonl", json.dumps(ROWS, indent=1)),
        ("array.json.gz", json.dumps(ROWS)),
        ("rows.jsonl.gz", LINES),
        ("ROWS.CSV.GZ", FRAME.to_csv()),
        ("lines.txt.gz", "\n".join(DOCS)),
        ("export.txt", "Title\n" + FRAME.to_csv(sep="\t", index=False)),
        ("one-column.txt", FRAME[["text"]].to_csv(sep="\t", index=False)),
        ("notes.md", "\n\n".join(DOCS).replace(", ", ",\n")),
    ],
)
def test_a_format_equals_the_plain_file(write, any_chunk, name, content):
    assert interp.read_texts(write(name, content)) == DOCS


@pytest.mark.parametrize("orient", ["columns", "records", "split", "table"])
def test_json_as_pandas_writes_it(write, orient):
    assert (
        interp.read_texts(write("a.json", FRAME.to_json(orient=orient)), keep_columns=True)[1].items()
        >= ROWS[1].items()
    )


def test_of_several_tables_the_user_chooses(write, any_chunk):
    rows = [["Title"], [], ["id", "Text"], *FRAME.to_numpy().tolist()]
    book = workbook("book.xlsx", notes=[["about"]], train=[["text"], ["other"]], test=rows)
    for path in (write("splits.json", json.dumps({"train": ROWS[:1], "test": ROWS})), book):
        assert interp.read_texts(path, table="test") == DOCS
        with pytest.raises(interp.NormscopeError, match=r"more than one table.*table=.*'train', 'test'"):
            interp.read_texts(path)
        with pytest.raises(interp.NormscopeError, match=r"no table 'dev'.*'test'"):
            interp.read_texts(path, table="dev")


def test_a_workbook_keeps_spaces_and_names_a_formula(write):
    pd.DataFrame(tiny.PAIRS).to_excel("pairs.xlsx")
    assert interp.read_pairs("pairs.xlsx") == tiny.PAIRS
    assert interp.read_texts(workbook("a.xlsx", a=[["text"], [1984], [None], ["b"]])) == ["1984", "b"]
    with pytest.raises(interp.NormscopeError, match=r"sheet 'a', row 3: 'text' is '=1\+1', a formula"):
        interp.read_texts(workbook("a.xlsx", a=[["text"], ["b"], ["=1+1"]]))
    with pytest.raises(interp.NormscopeError, match="Columns found: 'id', 'body'"):
        interp.read_texts(workbook("a.xlsx", a=[["Title"], ["id", "body"], [1, "b"]]))


def test_folders_globs_and_lists_of_shards(write, monkeypatch):
    shards = [write(f"corpus/part-{n}.jsonl", json.dumps(row)) for n, row in zip((1, 2, 10, 11), ROWS, strict=True)]
    write("corpus/README.md", "About")
    write("corpus/.git/a.txt", "Hidden")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    names = list(map(str, shards))
    globs = ["corpus/*.jsonl", "**/part-*", "~/corpus/*", Path("corpus").glob("*.jsonl")]
    for source in ["corpus", ["corpus"], shards, names, set(names), pd.Series(names), *globs]:
        assert texts(source) == DOCS
    assert texts(names[::-1]) == DOCS[::-1]
    assert texts(["corpus/part-1.jsonl"]) == texts(f"~/{write('my notes.md', DOCS[0])}") == DOCS[:1]
    write("corpus/scan.pdf", "")
    with pytest.warns(UserWarning, match="left out: 1, such as scan.pdf"):
        assert texts("corpus") == DOCS


def test_a_saved_dataset(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "set")
    assert texts(tmp_path / "set") == DOCS


@pytest.mark.parametrize(
    "source",
    [
        "my docs.jsnol",
        "~/my notes.md",
        "~nobody/a",
        "/my data/docs",
        "C:\\My Data\\docs",
        "a/*.txt",
        ["a.txt", "b.txt"],
    ],
)
def test_a_missing_path_is_refused(write, source):
    with pytest.raises(interp.NormscopeError, match="There is no file"):
        texts(source)


def test_text_is_not_taken_for_a_path(write):
    write("corpus/a.txt", "Inside")
    for text in ("Is it 3.5 or 4.5?", "Yes and/or no", "What?", "It costs 3.50", "a\nb.txt", "word " * 5000):
        assert texts(text) == [text]
    assert texts(["corpus", "one two", "See notes.txt"]) == ["corpus", "one two", "See notes.txt"]
    assert texts([{"text": "corpus/a.txt"}]) == ["corpus/a.txt"]
    with pytest.raises(interp.NormscopeError, match="mixes files"):
        texts(["corpus/a.txt", "A sentence."])
    assert texts(write("words.txt", "tokens\nmessages")) == ["tokens", "messages"]
    Path("empty").mkdir()
    with pytest.raises(interp.NormscopeError, match="holds no file"):
        texts("empty")


def test_hard_wrapped_text_by_line_paragraph_or_file(write):
    content = "The river\nrose. \n \n\n# List\nof two:\n- a\n- b"
    path = write("book.txt", content + "\n")
    assert len(interp.read_texts(path)) == 6
    assert interp.read_texts(path, split="paragraph") == ["The river rose. ", "# List\nof two:\n- a\n- b"]
    assert interp.read_texts(path, split="file") == [content]


@pytest.mark.parametrize(
    "cells",
    [['"Go home', "second", 'now."'], ['"Hello," she said', "b"], ["a", '"never closed'], ['"Go', 'on" and "on', "c"]],
)
def test_a_tsv_without_quoting_has_a_row_on_each_line(write, cells):
    content = "\n".join(["id\ttext", *(f"{n}\t{cell}" for n, cell in enumerate(cells))])
    assert interp.read_texts(write("a.tsv", content)) == cells


def test_a_tsv_with_quoting_keeps_its_line_breaks(write):
    docs = ["def f():\n\treturn 1", "two\nlines"]
    for some in (docs, docs[:1]):
        assert interp.read_texts(write("a.tsv", pd.DataFrame({"text": some}).to_csv(sep="\t"))) == some


def test_stray_quotes_never_give_fewer_rows_in_silence(write):
    late = "id\ttext\n" + "0\tfine\n" * 3000 + '1\t"Go home\n2\tsecond\n3\tnow."\n'
    with pytest.raises(interp.NormscopeError, match="line 3002: a quotation mark joins 3 lines"):
        interp.read_texts(write("a.tsv", late))
    with pytest.warns(UserWarning, match="line 2: a quotation mark joins 3 lines"):
        interp.read_texts(write("a.tsv", 'text\n"Go home\nsecond\nnow."\n'))


def test_two_columns_with_one_name_are_refused(write):
    for source in (
        write("a.csv", "text,label,label\na,b,c\n"),
        write("a.jsonl", '{"text": "a", "text": "b"}'),
        workbook("a.xlsx", a=[["text", "text"], ["a", "b"]]),
        pd.DataFrame([["a", "b"]], columns=["text", "text"]),
    ):
        with pytest.raises(interp.NormscopeError, match="more than one column is called"):
            interp.read_texts(source)


def test_the_limit_on_nesting_names_the_file_and_the_place(write, any_chunk):
    def nested(depth):
        return '{"text": "' + "[" * 200 + '", "x": ' + "[" * depth + "]" * depth + "}"

    assert len(interp.read_texts(write("a.jsonl", f"{LINES}\n{nested(99)}"))) == 5
    for name, content in (
        ("a.jsonl", f"{LINES}\n{nested(1000)}"),
        ("a.json", f'[\n"a", "b", "c", "d",\n\n\n{nested(1000)}]'),
    ):
        with pytest.raises(interp.NormscopeError, match=rf"{name}, (line|row) 5: .*limit of 100"):
            interp.read_texts(write(name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", LINES + "\n{"), ("a.csv", FRAME.to_csv() + '9,9,"'), ("a.json", json.dumps(ROWS)[:-1] + ", {")],
)
def test_max_docs_reads_no_further_and_lifts_the_limit_on_size(write, monkeypatch, name, content):
    monkeypatch.setattr(json_rows, "CHUNK", 7)
    with pytest.raises(interp.NormscopeError, match=r"not valid JSON|broken quoting"):
        interp.read_texts(write(name, content))
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 10)
    assert interp.read_texts(name, max_docs=4) == DOCS
    with pytest.raises(interp.NormscopeError, match=r"over the limit.*max_docs"):
        interp.read_texts(name)


def test_a_compressed_file_that_is_damaged_or_unpacks_past_the_limit(write, monkeypatch):
    path = write("a.txt.gz", "line\n" * 1000)
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 1000)
    with pytest.raises(interp.NormscopeError, match="unpacked, is over the limit"):
        interp.read_texts(path)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(interp.NormscopeError, match=r"a\.txt\.gz cannot be read"):
        interp.read_texts(path)


def test_all_bad_documents_are_reported_at_once(write):
    rows = [{"text": "a"}, *[{"text": 3}] * 5, {"body": "b"}]
    with pytest.raises(interp.NormscopeError, match=r"(?s)6 problems.*text: 5 documents.*line 4.*column: 1 .*line 7"):
        interp.read_texts(write("a.jsonl", "\n".join(map(json.dumps, rows))))


def test_a_misspelt_mapping_is_refused():
    with pytest.raises(interp.NormscopeError, match="no column called 'autor'"):
        interp.read_texts([{"text": "a", "author": "b"}], columns={"group": "autor"})
    with pytest.raises(interp.NormscopeError, match="Ours is the key"):
        interp.read_texts([{"body": "a"}], columns={"body": "text"})
