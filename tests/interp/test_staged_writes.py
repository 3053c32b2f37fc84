"""Writes that fail or are killed lose nothing, leave nothing behind, and say why."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import safetensors

import interp
from interp.files import public_name, staged, sweep, updated


def listing(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "full"), "no space left on device. Free some space"),
        (safetensors.SafetensorError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error 28)"), "no space left"),
        (OSError(errno.EROFS, "no"), "read-only file system. Choose another place"),
    ],
)
def test_a_failed_write_names_the_file_and_keeps_the_old_one(tmp_path, error, message):
    (tmp_path / "file").write_text("old")
    with pytest.raises(interp.NormscopeError, match=f"Cannot write .*file: {message}"), staged(tmp_path / "file"):
        raise error
    assert listing(tmp_path) == {"file": "old"}


def test_what_a_killed_writer_left_is_cleared_and_a_live_writer_is_left_alone(tmp_path):
    with staged(tmp_path / "live" / "model") as scratch:
        scratch.write_text("half")
        shutil.copytree(tmp_path / "live", tmp_path / "killed")  # The same files, with nobody holding the lock.
        for folder in ("live", "killed"):
            with staged(tmp_path / folder / "other") as other:
                other.write_text("whole")
    assert listing(tmp_path / "killed") == {"other": "whole"}
    assert listing(tmp_path / "live") == {"other": "whole", "model": "half"}


def test_an_update_that_is_killed_halfway_is_never_a_mixture(tmp_path, monkeypatch):
    folder, replace, moments = tmp_path / "out", Path.replace, []
    folder.mkdir()
    for name in ("index", "a", "stale", "mine"):
        (folder / name).write_text("old")

    def watched(self, target):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", watched)
        with updated(folder, "index", {"index", "a", "stale"}) as scratch:
            for name in ("index", "a", "b"):
                (scratch / name).write_text("new")
    old, new = dict.fromkeys(["index", "a", "stale", "mine"], "old"), dict.fromkeys(["index", "a", "b"], "new")
    for moment in moments:
        sweep(moment)
    assert [listing(moment) for moment in [*moments, folder]] == [old, *[new | {"mine": "old"}] * 4]


def test_only_an_absolute_path_is_shortened():
    names = ["/home/ann/run/step-5:ln-free", "~/step-5", "EleutherAI/pythia-70m", "runs/a"]
    assert [*map(public_name, names)] == ["step-5:ln-free", "step-5", "EleutherAI/pythia-70m", "runs/a"]


def test_a_scratch_folder_that_is_not_yet_locked_is_left_to_its_writer(tmp_path):
    (scratch := tmp_path / ".a.partial-x").mkdir()
    sweep(tmp_path)
    assert scratch.is_dir()
