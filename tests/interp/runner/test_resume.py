"""An interrupted report goes on from its finished parts, and from no part whose inputs changed."""

import shutil
from unittest.mock import Mock

import pytest
import tiny
from questions import question
from same import assert_same

import interp
from analyses.cli import main
from interp.files import UNFINISHED
from interp.runner import answer_all
from interp.runner.run import _Run
from interp.runner.store import Store

pytestmark = pytest.mark.slow


class Watch(list):
    """The parts that were computed. The run is interrupted as it finishes the one called `stop`."""

    stop = None


@pytest.fixture
def computed(monkeypatch):
    seen, keep = Watch(), _Run._keep

    def watched(run, progress, checkpoint, *part):
        name = progress.question.presentation.name, [one.label for one in run.checkpoints].index(checkpoint.label)
        if name == seen.stop:
            raise KeyboardInterrupt
        seen.append(name)
        keep(run, progress, checkpoint, *part)

    monkeypatch.setattr(_Run, "_keep", watched)
    return seen


def test_a_report_that_is_interrupted_twice_equals_one_that_is_not(folder, tmp_path, computed, capsys):
    (tmp_path / "docs.txt").write_text("\n".join(tiny.TEXTS))
    models = [str(folder()), str(folder(seed=1))]
    # In float32, which analyses share a pass decides its kernels, and so its rounding.
    command = ["report", *models, "--dtype", "float64", "--text", str(tmp_path / "docs.txt"), "--out"]

    def run(stop):
        computed.clear()
        computed.stop = stop
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("interp.results.page.write_page", lambda *_, **__: None)
            return main([*command, str(tmp_path / ("whole" if stop == "never" else "out"))])

    assert run("never") == 0
    whole = list(computed)
    with pytest.raises(SystemExit, match="130"):
        run(("confidence", 1))
    assert computed == whole[:5]
    with pytest.raises(SystemExit, match="130"):
        run(whole[-1])
    # The KL needs the baseline's residuals again. The entropy neurons need only its choice of neurons.
    assert computed == [("confidence", 0), *whole[5:-1]]
    assert run(None) == 0
    assert computed == whole[-1:]
    assert "Finished parts reused: 5" in capsys.readouterr().err
    assert not (tmp_path / "out" / UNFINISHED).exists()
    for name in {analysis for analysis, _ in whole}:
        resumed, straight = (interp.load_result(tmp_path / where / name) for where in ("out", "whole"))
        assert_same(resumed, straight, 0)
        assert (resumed.notes, resumed.provenance) == (straight.notes, straight.provenance)


def test_a_report_has_a_page_before_its_twin_is_made_and_ends_as_if_it_had_not(folder, tmp_path, computed, monkeypatch):
    (tmp_path / "docs.txt").write_text("\n".join(tiny.TEXTS))
    monkeypatch.setenv("NORMSCOPE_CACHE", str(tmp_path / "cache"))
    command = ["report", str(folder()), f"{folder()}:ln-free", "--brief", "--text", str(tmp_path / "docs.txt"), "--out"]
    out, page = tmp_path / "out", tmp_path / "out" / "report.html"

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("interp.loading.twins.cached", Mock(side_effect=KeyboardInterrupt))
        main([*command, str(out)])
    first = page.read_text(encoding="utf-8")
    assert f"Still to come: {folder().name}:ln-free, which must first be made." in first
    assert "(frozen norms)" in first and first.rstrip().endswith("</html>")
    assert list(interp.load_result(out / "confidence").provenance) == [folder().name]

    computed.clear()
    assert main([*command, str(out)]) == 0
    assert "Still to come" not in page.read_text(encoding="utf-8")
    # The KL needs the original's residuals again, and the choice of neurons reads the twin's manifest.
    assert {name for name, place in computed if place == 0} == {"confidence", "entropy_neurons"}

    monkeypatch.setattr("interp.results.page.write_page", lambda *_: None)
    assert main([*command, str(tmp_path / "cached")]) == 0
    for name in {analysis for analysis, _ in computed}:
        staged, straight = (interp.load_result(where / name) for where in (out, tmp_path / "cached"))
        assert_same(staged, straight, 1e-4)
        assert staged.notes == straight.notes


def test_no_part_is_reused_once_anything_that_made_it_has_changed(folder, bridge, tmp_path, computed, monkeypatch):
    first = {"models": {"a": bridge(), "b": bridge(seed=1)}, "texts": tiny.TEXTS}

    def run(store, **options):
        computed.clear()
        answer_all([question("attention_sinks", **options)], store=Store(store))
        return [index for _, index in computed]

    def again(**changes):
        shutil.rmtree(tmp_path / "again", ignore_errors=True)
        shutil.copytree(tmp_path / "first", tmp_path / "again")
        return run(tmp_path / "again", **first | changes)

    assert run(tmp_path / "first", **first) == [0, 1]
    assert again() == []
    assert again(texts=[*tiny.TEXTS[:-1], "Another."]) == again(texts=tiny.TEXTS[::-1]) == [0, 1]
    assert again(threshold=0.4) == [0, 1]
    for change in ({"seed": 1}, {"max_tokens": 5}, {"bos": True}, {"batch_size": 1}):
        assert again(**change) == [0, 1]
    assert again(models={"a": bridge(), "b": bridge()}) == [1]
    assert again(models={"a": bridge(seed=1), "b": bridge(seed=1)}) == [0, 1]
    assert again(models={"a": bridge(), "b": bridge(seed=1, activation_function="relu")}) == [1]  # The same weights.
    hooked = interp.load(folder("gpt2", 1), dtype="float64")
    assert again(models={"a": bridge(), "b": hooked}) == []
    hooked.add_hook("blocks.0.hook_mlp_out", lambda tensor, hook: tensor * 0.5)
    assert again(models={"a": bridge(), "b": hooked}) == [1]
    second = next(x for x in (tmp_path / "first").iterdir() if "b" in Store(x).read()["parts"])
    (second / "1.parquet").write_bytes(b"cut short")
    assert again() == [1]
    monkeypatch.setattr("interp.runner.store._code", lambda: "edited")
    assert again() == [0, 1]
