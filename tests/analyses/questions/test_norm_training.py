"""Training small transformers: the norm-free methods, the three presets, divergence and resuming."""

import math
from dataclasses import replace

import pandas as pd
import pytest
import torch

import analyses
import interp
from analyses.cli import main
from analyses.questions.norm_training.presets import best_rate
from interp.data.texts import SAMPLE
from interp.data.training_text import TrainingText
from interp.models.toy.transformer import SmallTransformer, ToyConfig
from interp.training import pool, scratch

pytestmark = pytest.mark.slow

TEXTS = interp.read_texts(SAMPLE)[:8]
MODEL = {"width": 8, "depth": 1, "heads": 2, "context": 8}
SMALL = {"architecture": MODEL, "steps": 4, "batch_size": 4, "held_out_tokens": 64, "seeds": 2}
TOKENS = torch.arange(16).view(2, 8)


def train(preset, **options):
    return analyses.norm_training(preset, TEXTS, **SMALL | options)


def check_saved(result, folder):
    loaded = interp.load_result(result.save(folder / "result"))
    pd.testing.assert_frame_equal(interp.compare(loaded).summary, result.summary)
    assert (loaded.options, loaded.views) == (result.options, result.views)
    assert all(loaded.plot(view).data for view in loaded.views)


@torch.no_grad()
def test_each_method_starts_as_its_paper_says():
    base = ToyConfig(width=16, depth=2)
    plain, fixup, skip, sigma = (
        SmallTransformer(replace(base, norm=norm)) for norm in ("layernorm", "fixup", "skipinit", "sigma_reparam")
    )
    for model in (fixup, skip):
        assert model.blocks[1](x := model.embedded(TOKENS)).equal(x)
    assert not fixup(TOKENS).any()
    assert fixup.blocks[1].mlp_in.weight.equal(plain.blocks[1].mlp_in.weight / 2)  # Four branches.
    assert skip.blocks[1].mlp_out.weight.equal(plain.blocks[1].mlp_out.weight)
    norms = [torch.linalg.matrix_norm(linear.weight, 2).item() for linear in sigma.linears]
    assert norms == pytest.approx([1] * 9, abs=0.1)
    dyt = SmallTransformer(replace(base, norm="dyt", alpha=0.25, attention_alpha=0.75))
    assert [norm.alpha.item() for norm in dyt.norms.values()] == [0.75, 0.25, 0.75, 0.25, 0.25]


def test_held_out_text_is_never_trained_on_or_used_for_the_vocabulary():
    streams = TrainingText.of(["ab " * 300, "cd" * 25 + "é" * 50], 270, 2)
    decoded = {name: streams.tokenizer.decode(tokens.tolist()) for name, tokens in streams.tokens.items()}
    assert decoded == {"train": "ab " * 300, "validation": "cd" * 25, "test": "é" * 50}
    assert "cd" not in streams.tokenizer.get_vocab() and "ab" in streams.tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("losses", "best", "tried"), [([5, 4, 3, 2, 3], 3, 4), ([1, math.inf, math.nan, math.inf, 9], 0, 4)]
)
def test_the_search_walks_downhill_and_out_of_divergence(losses, best, tried):
    calls = []
    assert best_rate([0, 1, 2, 3, 4], lambda rate: calls.append(rate) or losses[rate]) == best
    assert len(calls) == len(set(calls)) <= tried


def test_a_run_that_diverges_is_a_result_and_is_drawn(tmp_path):
    result = train("warmup", learning_rates=0.03, sgd_rates=1e12, warmups=2, steps=6)
    runs = result.tables["runs"].set_index("optimizer")
    assert set(runs.loc["sgd", "status"]) == {"diverged"} and "diverged" not in set(runs.loc["adam", "status"])
    summary = result.summary.set_index("metric")["value"]
    assert (summary["loss_sgd_2"] == math.inf).all() and (summary["failed_sgd_2"] == 100).all()
    assert summary["loss_adam_2"].tolist() == pytest.approx(
        runs.loc["adam"].groupby("checkpoint", sort=False)["loss"].mean().tolist()
    )
    for view in ("loss_sgd", "curves"):
        assert sum(trace.marker.symbol == "x-thin" and not trace.showlegend for trace in result.plot(view).data) == 2
    assert set(result.tables["gradients"].query("shown")["step"]) == {0, 2}
    check_saved(result, tmp_path)


def test_a_reported_loss_is_that_of_the_saved_checkpoint_and_arms_join_up(tmp_path):
    options = {"learning_rates": [0.001, 0.03], "out": tmp_path}
    result = train("replacements", arms=["DyT, fixed α", "σReparam"], **options)
    rows = TrainingText.of(TEXTS, 257, 8).held_out("test", 64)
    for arm, runs in result.tables["runs"].groupby("checkpoint"):
        assert (
            runs.query("seed == 1")["rate"].item() == runs.query("seed == 0").set_index("rate")["validation"].idxmin()
        )
        bridge = interp.load(runs["folder"].iloc[-1])
        loss = torch.nn.functional.cross_entropy(bridge(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        assert loss.item() == pytest.approx(runs["loss"].iloc[-1], abs=1e-5)
        assert bridge.tokenizer.decode(rows[0]) in " ".join(TEXTS)
        assert set(interp.describe(bridge).norms["scale"]) == {1}, arm  # A fixed α never moves.
    apart = [train("replacements", arms=arm, **options) for arm in result.provenance]
    pd.testing.assert_frame_equal(interp.compare(*apart).differences, result.differences)
    check_saved(result, tmp_path)


def test_a_best_rate_at_an_end_of_the_grid_is_noted():
    said = " ".join(str(train("warmup", arms="pre-LN", learning_rates=[0.01, 0.03], sgd_rates=0.1, warmups=0)).split())
    assert "Under Adam, a best rate is at an end" in said and "Under SGD" not in said


def test_each_arm_stands_on_its_tick_and_beside_layernorms_curve():
    result = train("replacements", arms=["LayerNorm", "Fixup"], learning_rates=0.01)
    figure, curves = result.plot("loss"), result.tables["curves"].groupby("checkpoint")
    assert [trace.x[0] for trace in figure.data if not trace.showlegend] == list(figure.layout.xaxis.tickvals)
    assert curves.get_group("Fixup")["layernorm"].tolist() == curves.get_group("LayerNorm")["training"].tolist()


def test_many_arms_are_printed_a_row_each():
    arms = ["LayerNorm", "RMSNorm", "DyT, sigmoid", "Fixup", "SkipInit"]
    result = train("replacements", arms=arms, learning_rates=0.03, steps=1, seeds=1)
    loss, difference = (table["value"].iloc[-1] for table in (result.summary, result.differences))
    assert str(result).splitlines()[6].split() == ["SkipInit", f"{loss:.3f}", f"{difference:+#.3g}"]
    assert result._repr_html_().count("<tr>") == 6


def test_an_interrupted_experiment_resumes_to_the_same_numbers(tmp_path, monkeypatch):
    options, steps, batch = {"arms": "Fixup", "learning_rates": 0.03}, [], TrainingText.batch
    whole = train("replacements", **options)

    def interrupted(self, rows, seed, step):
        steps.append((seed, step))
        if len(steps) == 7:
            raise KeyboardInterrupt
        return batch(self, rows, seed, step)

    monkeypatch.setattr(TrainingText, "batch", interrupted)
    monkeypatch.setattr(scratch, "Saving", lambda file, key, kind=scratch.Saving: kind(file, key, every=0))
    with pytest.raises(KeyboardInterrupt):
        train("replacements", out=tmp_path, **options)
    resumed = train("replacements", out=tmp_path, **options)
    assert steps[7:] == [(1, 2), (1, 3)]
    pd.testing.assert_frame_equal(resumed.summary, whole.summary, check_exact=True)
    assert not list(tmp_path.glob("runs/*.state*"))
    pd.testing.assert_frame_equal(train("replacements", accumulate=2, **options).summary, whole.summary, atol=1e-3)


def test_worker_processes_give_the_runs_of_one_process(tmp_path, monkeypatch):
    options = {"arms": ["LayerNorm", "DyT", "Fixup"], "learning_rates": [0.003, 0.03]}
    alone = train("replacements", **options)
    monkeypatch.setattr(pool, "_LEAST_STEPS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(scratch, "train", None)  # So none of it can have run here.
    shared = train("replacements", out=tmp_path, **options)
    pd.testing.assert_frame_equal(shared.tables["curves"], alone.tables["curves"], atol=1e-4)
    pd.testing.assert_frame_equal(shared.differences, alone.differences, atol=1e-4)
    assert len(list(tmp_path.glob("runs/*/run.json"))) == len(alone.tables["runs"])


def test_alphas_path_ends_at_the_saved_models_values(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    flags = "--sizes 8x1 4x1 --alphas 0.5 1/0.5 --steps 3 --seeds 1 --held-out-tokens 64 --architecture context=8"
    assert main(["norm-training", "alpha", *flags.split(), "--text", str(text), "--out", str(tmp_path / "out")]) == 0
    assert "final_correlation" in capsys.readouterr().out
    result = interp.load_result(tmp_path / "out" / "result")
    runs, paths = result.tables["runs"], result.tables["paths"].query("at_attention == 1")
    assert runs["at_attention"].tolist() == [0.5, 1, 0.5]
    assert paths.query("step == 0")["alpha"].tolist() == [1, 0.5, 0.5]
    scales = interp.describe(runs["folder"][1]).norms["scale"]
    assert paths.query("step == 3")["alpha"].tolist() == pytest.approx((1 / scales).tolist())
    start = SmallTransformer(ToyConfig(width=8, depth=1, context=8))
    rows = TrainingText.of(interp.read_texts(text), 257, 8).held_out("validation", 4 * 8 * 8)[::4]
    assert paths["inverse_std"].iloc[0] == pytest.approx(1 / start.embedded(rows[:, :-1]).std().item())


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("warm-up", {}, "Choose from: 'warmup'"),
        ("warmup", {"alphas": [1]}, "belongs to the preset 'alpha'"),
        ("warmup", {"warmups": [0, 9]}, "longer than steps=4"),
        ("warmup", {"learning_rates": [0.1, -1]}, "positive number"),
        ("warmup", {"architecture": {"norm": "fixup"}}, "no norm to place"),
        ("warmup", {"architecture": {"context": 4096}}, "text is too short"),
        ("warmup", {"architecture": {"width": 10}}, "between heads=4"),
        ("warmup", {"accumulate": 3}, "multiple of"),
        ("replacements", {"arms": ["dyt"]}, "Unknown arm 'dyt'"),
        ("replacements", {"architecture": {"norm": "dyt"}}, "sets norm itself"),
        ("alpha", {"sizes": [64, 4]}, r"pairs \(width, depth\)"),
    ],
)
def test_a_mistake_is_refused_before_any_training(tmp_path, preset, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        train(preset, out=tmp_path, **options)
    assert not list(tmp_path.iterdir())
