"""The `normscope` command."""

import contextlib
import importlib.metadata
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import tiny
from paths import FORMATS

import analyses
import interp
from analyses.cli import main
from interp.results.text import report_text

pytestmark = pytest.mark.slow

FIRST_FIVE = ["confidence", "direct_effect", "first_token_norms", "attention_sinks", "entropy_neurons"]


@pytest.fixture
def text(tmp_path):
    pd.DataFrame({"Text": tiny.TEXTS}).to_csv(tmp_path / "docs.csv", sep=";")
    return tmp_path / "docs.csv"


@pytest.fixture
def run(capsys):
    def command(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return command


@pytest.mark.parametrize("name", FIRST_FIVE)
def test_a_subcommand_equals_its_function(run, folder, text, tmp_path, name):
    models = [folder(), folder("gpt2-ln-free")]
    status, out, _ = run(
        name.replace("_", "-"), *models, "--text", text, "--max-docs", 4, "--bos", "--out", tmp_path / "out"
    )
    expected = getattr(analyses, name)(models, tiny.TEXTS, max_docs=4, bos=True)
    assert (status, out) == (0, f"{expected}\n")
    pd.testing.assert_frame_equal(interp.load_result(tmp_path / "out").summary, expected.summary)


def test_own_options_reach_the_analysis(run, folder, text, tmp_path):
    run("entropy-neurons", folder(), "--text", text, "--neurons", 3, 1, "--controls", 0, "--out", tmp_path / "out")
    assert interp.load_result(tmp_path / "out").tables["neurons"]["neuron"].tolist() == [3, 1]
    pd.DataFrame(tiny.PAIRS).to_csv(tmp_path / "pairs.csv")
    assert "logit_difference" in run("direct-effect", folder(), "--pairs", tmp_path / "pairs.csv")[1]


def test_the_report_compares_a_model_with_its_twin(run, folder, text, tmp_path):
    name, models = folder().name, [str(folder()), f"{folder()}:ln-free"]
    status, out, _ = run("report", *models, "--text", text, "--out", tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    saved = {path.parent.name: interp.load_result(path.parent) for path in (tmp_path / "out").glob("*/result.json")}
    assert status == 0
    assert "0.00% [0.00, 0.00] ≡" in out
    assert "made by normscope" in page
    assert f"Loss: {tiny.value(saved['confidence'], 'loss', name):.3f} nats" in page
    assert all(f'id="{analysis}"' in page for analysis in saved)
    assert len(saved) > 7
    assert list(saved["entropy_neurons"].provenance) == [
        name,
        f"{name} (frozen norms)",
        f"{name}:ln-free",
        f"{name}:ln-free (restored norms)",
    ]
    for path in (tmp_path / "out").rglob("*.*"):
        assert str(folder().parent).encode() not in path.read_bytes(), path

    gap = saved["confidence"].differences.set_index("metric").loc["loss", "value"]
    assert all(f"minus that of {name} is {gap:+.2f} nats" in " ".join(saved[one].notes) for one in FIRST_FIVE)
    assert f"0.00% in {name}:ln-free (by algebra)" in report_text.opening(list(saved.values()))[1]
    assert "for attention scores" in report_text.opening(list(saved.values()))[2]
    assert {"Twin", "Frozen norms", "NMAE"} <= report_text.terms(list(saved.values())).keys()

    # A section's call makes it again, so sharing one forward pass changes only the rounding.
    with contextlib.chdir(folder().parent):
        for result in (saved[one] for one in ("attention_scores", "entropy_neurons", "ff_maps", "patching")):
            again = eval(report_text.call(result), {"analyses": analyses, "interp": interp, "texts": tiny.TEXTS})
            pd.testing.assert_frame_equal(again.summary, result.summary, rtol=1e-2, atol=1e-4)
            assert f"(hash {again.provenance[name]['token_hash'][:12]})" in report_text.origin(result)["Inputs"]


def test_a_second_report_replaces_the_first_and_nothing_else(run, folder, text, tmp_path, monkeypatch):
    def draw(figures, size):
        for path in figures:
            path.write_text("drawn")

    monkeypatch.setattr("interp.results.figures.export.write_figures", draw)
    monkeypatch.setattr(interp.Result, "views", ["heads"])
    monkeypatch.setattr(interp.Result, "plot", lambda *_, **__: None)
    monkeypatch.setattr("interp.results.page.write_page", lambda *_, **__: None)
    out, options = tmp_path / "out", ["--brief", "--text", text, "--norms", "live"]
    assert run("report", folder(), *options, "--out", out, "--figures", "svg")[0] == 0
    (out / "confidence" / "notes.txt").write_text("mine")
    (out / "attention_sinks" / "heads.svg").write_text("retouched")
    analyses.attention_sinks(folder(), tiny.TEXTS).save(out / "mine")
    status, _, err = run("report", folder("bert"), *options, "--out", out, "--figures", "svg")
    assert (status, "heads.svg was not written by this command" in err) == (1, True)
    assert {path.parent.name for path in out.glob("*/result.json")} == {"attention_sinks", "first_token_norms", "mine"}
    assert [path.read_text() for path in out.rglob("*.svg")] == ["retouched"]
    assert [path.name for path in (out / "confidence").iterdir()] == ["notes.txt"]
    assert not (out / "direct_effect").exists()


def test_the_users_own_page_and_another_analysiss_result_are_refused_before_any_work(run, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "report.html is not normscope's page" in run("report", "./nowhere", "--out", tmp_path)[2]
    saved = shutil.copytree(FORMATS / "result-1", tmp_path / "saved")
    assert "holds a result of direct_effect" in run("confidence", "./nowhere", "--out", saved)[2]
    assert "holds one analysis's result" in run("report", "./nowhere", "--out", saved)[2]


def test_plot_takes_a_title_and_a_tables_top_rows(run, tmp_path):
    run("plot", FORMATS / "result-2", "--to", tmp_path / "heads.csv", "--table", "heads", "--top", 1)
    assert len(pd.read_csv(tmp_path / "heads.csv")) < len(interp.load_result(FORMATS / "result-2").tables["heads"])
    run("plot", FORMATS / "result-2", "--to", tmp_path / "layers.html", "--view", "layers", "--title", "Mine alone")
    assert "Mine alone" in (tmp_path / "layers.html").read_text(encoding="utf-8")


def test_the_version_is_the_packages(run):
    assert run("--version")[1].strip() == importlib.metadata.version("normscope") != "0.0.0"


def test_the_report_skips_what_has_no_meaning_and_says_why(run, folder, text, tmp_path):
    assert run("report", folder("bert"), "--text", text, "--out", tmp_path / "alone")[0] == 0
    assert "Skipped. Direct logit attribution needs" in (tmp_path / "alone" / "report.html").read_text(encoding="utf-8")
    assert run("report", folder("bert"), folder(), "--brief", "--text", text, "--out", tmp_path / "mixed")[0] == 0
    result = interp.load_result(tmp_path / "mixed" / "confidence")
    assert list(result.provenance) == [folder().name]
    assert len(list((tmp_path / "mixed").glob("*/result.json"))) == 5
    assert "BERT is a masked language model" in result.notes[-1]


def test_remove_norm_and_describe(run, folder, tmp_path):
    (tmp_path / "own.txt").write_text("\n".join(f"{tiny.P} number {i}" for i in range(40)))
    status, out, err = run("remove-norm", folder(), "--text", tmp_path / "own.txt", "--out", tmp_path / "twin")
    assert (status, "loss gap" in out, "This twin will take" in err) == (0, True, True)
    assert "with constant (LN-free) norms" in run("describe", tmp_path / "twin")[1]


def test_without_chrome_the_result_and_page_are_still_written(run, folder, text, tmp_path, monkeypatch):
    monkeypatch.setattr("choreographer.browsers.chromium.Chromium.find_browser", classmethod(lambda *_, **__: None))
    status, _, err = run("confidence", folder(), "--text", text, "--out", tmp_path / "out", "--figures", "pdf")
    assert (status, "kaleido_get_chrome" in err) == (1, True)
    assert (tmp_path / "out" / "report.html").exists()
    assert interp.load_result(tmp_path / "out").analysis == "confidence"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "./nowhere"], "There is no folder './nowhere'"),
        (["confidence", "./nowhere", "--text", "missing.txt"], "There is no file missing.txt"),
        (["confidence", "./nowhere", "--out", "."], "is not a saved result"),
        (["report", "./nowhere", "--out", "docs.csv/out"], "docs.csv is not a folder"),
        (["confidence", "./nowhere", "--out", "docs.csv"], "is not a saved result"),
        (["confidence", "./nowhere", "--figures", "pdf"], "Add --out"),
        (["plot", "nowhere", "--to", "a.pdf"], "nowhere is not a saved result"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_status(run, text, monkeypatch, arguments, message):
    monkeypatch.chdir(text.parent)
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_help_and_plot_never_import_torch(tmp_path):
    saved = FORMATS / "result-1"
    script = f"""
import sys
from analyses.cli import main
for arguments in (["--help"], ["report", "--help"], ["plot", {str(saved)!r}, "--to", {str(tmp_path / "f.html")!r}]):
    assert main(arguments) == 0
assert "torch" not in sys.modules
"""
    out = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "direct-effect" in out
    assert "--max-tokens" in out
    assert (tmp_path / "f.html").exists()


def test_importing_a_module_does_not_shadow_its_function():
    import analyses.questions.direct_effect

    assert callable(analyses.direct_effect)
    assert all(getattr(package, name) for package in (interp, analyses) for name in package.__all__)
