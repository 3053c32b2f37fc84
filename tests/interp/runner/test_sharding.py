"""Two gloo processes on this machine give the numbers of one."""

import pandas as pd
import pytest
import sharded
import tiny_tasks
from launched import launch
from same import assert_same

import analyses
import interp

pytestmark = pytest.mark.slow


def test_two_processes_split_the_input_and_agree_with_one(folder, bridge, tmp_path):
    run = launch(sharded.__file__, tmp_path, folder("gpt2", 0), folder("gpt2", 1))
    assert [(tmp_path / rank / "read").read_text() for rank in "01"] == ["[0, 2, 4]", "[1, 3]"]
    assert (run.stdout.count("Comparison, with 95% intervals"), run.stderr.count("Wrote ")) == (1, 1)
    alone = analyses.confidence(folder("gpt2", 0), max_docs=5, device="cpu")
    pd.testing.assert_frame_equal(interp.load_result(tmp_path / "report" / "confidence").summary, alone.summary)
    for case, alone in sharded.answers([bridge(), bridge(seed=1)]).items():
        for rank in "01":
            shared = interp.load_result(tmp_path / rank / case)
            assert_same(shared, alone, 1e-6 if case == "screened" else 1e-9)  # Its causes are ratios of small errors.
            assert shared.notes == alone.notes


def test_fine_tuning_refuses_several_processes(bridge, monkeypatch):
    monkeypatch.setattr("interp.processes.count", lambda: 2)
    with pytest.raises(interp.NormscopeError, match="runs in one process"):
        analyses.layer_finetuning(bridge(), train=tiny_tasks.TRAIN, validation=tiny_tasks.VALIDATION)
