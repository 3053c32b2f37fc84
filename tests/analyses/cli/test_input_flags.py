"""The flags that say what to read, and how."""

import json

import pandas as pd
import pytest
import tiny

import analyses
from analyses.cli import main


@pytest.fixture
def run(capsys, folder):
    def command(name, *arguments):
        capsys.readouterr()
        return main([name, str(folder()), *map(str, arguments)]), *capsys.readouterr()

    return command


def test_columns_are_mapped(run, folder, tmp_path):
    pd.DataFrame(tiny.PAIRS).rename(columns={"clean": "prompt", "wrong": "foil"}).to_csv(tmp_path / "a.csv")
    status, _, error = run("direct-effect", "--pairs", tmp_path / "a.csv")
    assert status and "--columns clean=prompt --columns wrong=foil" in error
    _, out, _ = run(
        "direct-effect", "--pairs", tmp_path / "a.csv", "--columns", "clean=prompt", "--columns", "wrong=foil"
    )
    assert out == f"{analyses.direct_effect(folder(), pairs=tiny.PAIRS)}\n"
    assert "OURS=YOURS" in run("direct-effect", "--pairs", tmp_path / "a.csv", "--columns", "prompt")[2]


def test_a_glob_is_read_only_as_far_as_max_docs(run, folder, tmp_path):
    (tmp_path / "1.txt").write_text(tiny.P.replace(", ", ",\n"))
    (tmp_path / "2.jsonl").write_text(json.dumps({"text": tiny.TEXTS[1]}) + "\nnever read")
    _, out, _ = run("attention-sinks", "--text", tmp_path / "*", "--split", "paragraph", "--max-docs", 2)
    assert out == f"{analyses.attention_sinks(folder(), tiny.TEXTS[:2])}\n"
