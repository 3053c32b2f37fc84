"""An interrupted analysis of circuits goes on from its finished groups of inputs."""

import json

import pytest
import tiny
from literal_patching import SHORT
from same import assert_same

import analyses
import interp
from analyses.cli import main
from interp.files import UNFINISHED
from interp.runner.journal import Journal

CIRCUIT = interp.Circuit(["input->m0", "m0->a1.h2<v>", "a1.h2->logits"])
CALLS = {
    "screen": (analyses.edge_patching, {"pairs": SHORT, "estimator": "gradient", "screen": 5, "audit": 3}),
    "list": (analyses.edge_patching, {"pairs": SHORT, "estimator": None, "exact": CIRCUIT, "norms": "both"}),
    "paths": (analyses.path_patching, {"pairs": SHORT}),
    "faithfulness": (analyses.faithfulness, {"pairs": SHORT, "circuit": CIRCUIT, "random": 1}),
    "repair": (analyses.self_repair, {"texts": tiny.TEXTS, "heads": [(1, 0)], "top_share": 0.3}),
}


class Groups(list):
    """The groups that were computed. The run is interrupted once there are `most` of them."""

    most = None


@pytest.fixture
def groups(monkeypatch):
    seen, write = Groups(), Journal.write

    def watched(journal, stage, units, rows):
        if len(seen) == seen.most:
            raise KeyboardInterrupt
        seen.append((stage, *units))
        write(journal, stage, units, rows)

    monkeypatch.setattr(Journal, "write", watched)
    return seen


def interrupted(groups, after, call):
    groups.clear()
    groups.most = after
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        call()
    groups.most = None


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_call_measures_each_group_once_and_equals_a_straight_one(bridge, tmp_path, groups, name):
    analysis, options = CALLS[name]

    def call(folder):
        return analysis(bridge(), **options, batch_size=1, resume=tmp_path / folder)

    straight = call("straight")
    whole = list(groups)
    assert len(whole) > 1
    interrupted(groups, len(whole) - 1, lambda: call("resumed"))
    assert_same(call("resumed"), straight, 0)
    assert groups == whole
    assert not [*(tmp_path / "resumed" / UNFINISHED).glob("groups-*")]


def test_a_group_is_measured_again_if_it_is_damaged_or_what_made_it_has_changed(bridge, tmp_path, groups):
    def call(model=None, circuit=CIRCUIT):
        return analyses.faithfulness(model or bridge(), SHORT, circuit=circuit, batch_size=1, resume=tmp_path)

    other = interp.Circuit(["input->m1", "m0->a1.h2<v>", "a1.h2->logits"])
    interrupted(groups, 2, call)
    next(tmp_path.glob(f"{UNFINISHED}/groups-*/*/*/0")).write_bytes(b"PAR1")
    for change, count in (({"model": bridge(seed=1)}, 3), ({"circuit": other}, 3), ({}, 2)):
        groups.clear()
        result = call(**change)
        assert len(groups) == count
    assert_same(result, analyses.faithfulness(bridge(), SHORT, circuit=CIRCUIT))
    with pytest.raises(interp.NormscopeError, match="only a named metric"):
        analyses.path_patching(bridge(), SHORT, metric=lambda logits, pairs: logits[:, 0], resume=tmp_path)


def test_a_command_resumes_from_its_folder_and_leaves_only_the_result(folder, tmp_path, groups, capsys):
    (tmp_path / "pairs.json").write_text(json.dumps(SHORT))
    out = tmp_path / "out"
    command = ["path-patching", str(folder()), "--pairs", str(tmp_path / "pairs.json"), "--batch-size", "1"]
    interrupted(groups, 2, lambda: main([*command, "--out", str(out)]))
    assert main([*command, "--out", str(out)]) == 0
    assert len(groups) == 3 and "Finished inputs reused: 2" in capsys.readouterr().err
    assert len(interp.load_result(out).tables["pairs"]) == 3 and not (out / UNFINISHED).exists()
