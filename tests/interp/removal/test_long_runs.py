"""Making a twin survives a kill, shares its steps between processes, and streams its text."""

import itertools
import json
import subprocess
import sys

import long_runs
import pytest
import tiny
import torch
from launched import launch
from safetensors.torch import load_file
from test_rebuild import with_a_sink

import interp
from interp.removal import distil
from interp.removal.fitting_text import FittingText
from interp.removal.recipes import RECIPES
from interp.training import loop

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One for each recipe. Eleven steps of the paper's method are too few for a sink."""
    root = tmp_path_factory.mktemp("models")
    tiny.save(with_a_sink(), root / "ln-free")
    tiny.save(tiny.plain(), root / "paper-small")
    return root


@pytest.fixture(scope="module")
def unbroken(models, tmp_path_factory):
    return {recipe: long_runs.run(models, tmp_path_factory.mktemp("twin"), recipe) for recipe in long_runs.RECIPES}


def steps(folder):
    return interp.load_result(folder / "training").tables["steps"]


@pytest.mark.skipif(sys.platform == "win32", reason="It needs SIGKILL.")
def test_after_a_kill_the_same_call_ends_with_the_same_weights(models, unbroken, tmp_path, monkeypatch):
    subprocess.run([sys.executable, long_runs.__file__, "killed", models, tmp_path], check=True, capture_output=True)
    assert sorted(x.name for x in tmp_path.iterdir()) == [f"{x}.unfinished.safetensors" for x in long_runs.RECIPES]
    with pytest.raises(interp.NormscopeError, match="unfinished run with another"):
        interp.remove_norm(models / "ln-free", out=tmp_path / "ln-free")
    taken, accumulate = [], loop._accumulate
    monkeypatch.setattr(loop, "_accumulate", lambda *given: taken.append(given[3][1]) or accumulate(*given))
    for recipe, expected in unbroken.items():
        taken.clear()
        resumed = long_runs.run(models, tmp_path / recipe, recipe)
        assert taken[0] == 5
        assert (resumed / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
        assert steps(resumed).equals(steps(expected))
    assert sorted(x.name for x in tmp_path.iterdir()) == list(long_runs.RECIPES)


def test_two_processes_make_the_twin_that_one_makes(models, unbroken, tmp_path):
    launch(long_runs.__file__, "together", models, tmp_path)
    for recipe, expected in unbroken.items():
        assert list(steps(tmp_path / recipe)["loss"]) == pytest.approx(list(steps(expected)["loss"]), rel=1e-3)
        ours, theirs = (load_file(at / "model.safetensors") for at in (tmp_path / recipe, expected))
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=2e-3)


def test_a_loss_that_is_not_finite_names_its_step_and_keeps_the_last_good_state(folder, tmp_path, monkeypatch):
    calls, divergence = itertools.count(), distil.divergence
    monkeypatch.setattr(distil, "divergence", lambda *x: divergence(*x) * (torch.nan if next(calls) == 3 else 1))
    with pytest.raises(interp.NormscopeError, match=r"stopped at step 3 of 56.*out\.unfinished"):
        interp.remove_norm(folder(), out=tmp_path / "out")
    (state,) = tmp_path.iterdir()
    saved = load_file(state)
    assert saved["0/step"] == 3
    assert all(tensor.isfinite().all() for tensor in saved.values())


def test_endless_text_is_read_only_as_far_as_the_budget(folder, tmp_path):
    numbers = itertools.count()
    endless = ({"text": f"{tiny.P} {number}"} for number in numbers)
    made = interp.remove_norm(folder(), endless, out=tmp_path / "out", tokens=64 * 8 + 10)
    assert json.loads((made / "normscope.json").read_text())["tokens_read"] == 64 * 8
    assert next(numbers) <= 1001


def test_a_file_past_the_size_limit_streams(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.data.records.MAX_FILE_BYTES", 1000)
    path = tmp_path / "big.jsonl"
    path.write_text("".join(json.dumps({"text": f"{tiny.P} {n}"}) + "\n" for n in range(1100)) + "never read")
    with pytest.raises(interp.NormscopeError, match="over the limit"):
        interp.read_texts(path)
    assert interp.remove_norm(folder(), path, out=tmp_path / "out", tokens=64 * 6).is_dir()


def test_one_pass_reads_each_token_once_and_none_that_is_held_out(bridge):
    from interp.models.lens.model import Model

    recipe = RECIPES["paper-small"].scaled(64, 64 * 40, None)
    text = FittingText(enumerate(f"{n} {tiny.P}" for n in range(2000)), Model(bridge()).encoder, recipe, 0)
    assert (len(text.stream), len(text.held_out)) == (64 * 40, 64 * 4)
    text.stream = torch.arange(len(text.stream)).numpy()
    assert torch.cat([text.batch(n, 1) for n in range(40)]).flatten().sort().values.tolist() == list(range(64 * 40))
