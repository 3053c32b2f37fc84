"""An interrupted analysis of circuits goes on from its finished groups of inputs."""

import json

import pandas as pd
import pytest
import tiny
import torch
from literal_patching import SHORT
from same import assert_same

import analyses
import interp
from analyses.cli import main
from interp.files import UNFINISHED
from interp.runner.store import Store

CIRCUIT = interp.Circuit(["input->m0", "m0->a1.h2<v>", "a1.h2->logits"])
CALLS = {
    "screen": (analyses.edge_patching, {"pairs": SHORT, "estimator": "gradient", "screen": 5, "audit": 3}),
    "list": (analyses.edge_patching, {"pairs": SHORT, "estimator": None, "exact": CIRCUIT, "norms": "both"}),
    "paths": (analyses.path_patching, {"pairs": SHORT}),
    "faithfulness": (analyses.faithfulness, {"pairs": SHORT, "circuit": CIRCUIT, "random": 1}),
    "order": (analyses.layer_order, {"texts": tiny.TEXTS, "plans": [0, 2], "norms": "both"}),
    "repair": (analyses.self_repair, {"texts": tiny.TEXTS, "heads": [(1, 0)], "top_share": 0.3}),
}


class Groups(list):
    """The groups that were computed. The run is interrupted once there are `most` of them."""

    most = None


@pytest.fixture
def groups(monkeypatch):
    seen, write = Groups(), Store.write

    def watched(store, work):
        if "units" in work:
            if len(seen) == seen.most:
                raise KeyboardInterrupt
            seen.append((store.folder.name, *work["units"]))
        write(store, work)

    monkeypatch.setattr(Store, "write", watched)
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
    assert not [*(tmp_path / "resumed" / UNFINISHED).glob("*/*/*")]


def test_a_group_is_measured_again_if_it_is_damaged_or_what_made_it_has_changed(bridge, tmp_path, groups):
    def call(model=None, circuit=CIRCUIT):
        return analyses.faithfulness(model or bridge(), SHORT, circuit=circuit, batch_size=1, resume=tmp_path)

    other = interp.Circuit(["input->m1", "m0->a1.h2<v>", "a1.h2->logits"])
    interrupted(groups, 2, call)
    next(tmp_path.glob(f"{UNFINISHED}/*/*/*/*/0.parquet")).write_bytes(b"PAR1")
    for change, count in (({"model": bridge(seed=1)}, 3), ({"circuit": other}, 3), ({}, 2)):
        groups.clear()
        result = call(**change)
        assert len(groups) == count
    assert_same(result, analyses.faithfulness(bridge(), SHORT, circuit=CIRCUIT))


SCALE = {"by": 1.0}


def scaled(logits, answer, wrong):
    return SCALE["by"] * torch.gather(logits, 1, answer[:, None])[:, 0]


def test_work_is_done_again_once_a_role_or_a_global_of_the_metric_has_changed(bridge, tmp_path, groups, monkeypatch):
    def computed(role="NAME", metric=scaled):
        groups.clear()
        pairs = [tiny.PAIRS[1] | {"roles": {role: 2}}]
        analyses.ablate(bridge(), pairs=pairs, heads=[(0, 0)], metric=metric, resume=tmp_path)
        return bool(groups)

    assert [computed(), computed(), computed(role="OTHER")] == [True, False, True]
    monkeypatch.setitem(SCALE, "by", 2.0)
    assert [computed(), computed()] == [True, False]

    def reads_an_object(logits, answer, wrong):
        return logits[:, 0] * len(tmp_path.name)

    assert [computed(metric=reads_an_object), computed(metric=reads_an_object)] == [True, True]


def test_two_runs_into_one_folder_leave_a_journal_that_resumes(bridge, tmp_path, groups):
    def call(**options):
        return analyses.path_patching(bridge(), SHORT, batch_size=1, **options)

    interrupted(groups, 2, lambda: call(resume=tmp_path))
    first = next(tmp_path.glob(f"{UNFINISHED}/*/*/*/*"))
    Store(first.parent).at(2).write(Store(first).read())  # As a second run that measured the same pair would.
    groups.clear()
    assert_same(call(resume=tmp_path), call(), 0)
    assert len(groups) == 1


def test_a_write_survives_another_run_that_clears_the_folder(tmp_path, monkeypatch):
    store, write = Store(tmp_path / "parts"), pd.DataFrame.to_parquet
    monkeypatch.setattr(pd.DataFrame, "to_parquet", lambda *given, **more: (store.clear(), write(*given, **more)))
    store.at(1).write(pd.DataFrame({"a": [1]}))
    assert store.at(1).read() is None


def test_a_command_resumes_from_its_folder_and_leaves_only_the_result(folder, tmp_path, groups, capsys):
    (tmp_path / "pairs.json").write_text(json.dumps(SHORT))
    out = tmp_path / "out"
    command = ["path-patching", str(folder()), "--pairs", str(tmp_path / "pairs.json"), "--batch-size", "1"]
    interrupted(groups, 2, lambda: main([*command, "--out", str(out)]))
    assert main([*command, "--out", str(out)]) == 0
    assert len(groups) == 3 and "Finished inputs reused: 2" in capsys.readouterr().err
    assert len(interp.load_result(out).tables["pairs"]) == 3 and not (out / UNFINISHED).exists()
