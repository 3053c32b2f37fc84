"""What every analysis promises, on a tiny random model of every family."""

from inspect import Parameter, signature

import pandas as pd
import pytest
import tiny
import tiny_tasks
import torch
from contract import (
    ANSWER_MASKED,
    METRICS,
    OPTIONS,
    PARAMETERS,
    REQUIRED_FLAGS,
    ask,
    every_analysis,
    every_hookable,
    main_input,
)
from same import assert_same

import interp
from analyses.cli import COMMANDS, app, main
from analyses.declaration import declarations
from analyses.options import SHARED


def hooks_on(model):
    return {name: len(point._forward_hooks) for name, point in model.hook_dict.items() if point._forward_hooks}


def assert_has_its_metrics(summary, name, family, compared=False):
    found, wanted = list(summary["metric"]), METRICS[name].split()
    wanted += ["kl", "jsd"] * (compared and name == "confidence")
    if name == "ff_maps" and family != "gpt2":  # Its steps follow the order of the block's norms.
        found, wanted = ([metric for metric in names if metric in SHARED_FF_METRICS] for names in (found, wanted))
        wanted = ["mixing_ATB", "sum_residual"] if family == "neox" else wanted  # Its MLP mixes no tokens.
    assert found == wanted
    assert summary["value"].notna().all()


@every_analysis
def test_it_takes_every_shared_option_as_a_keyword(name):
    assert [key for key in PARAMETERS[name] if key in SHARED] == list(SHARED)
    assert all(PARAMETERS[name][key].kind is Parameter.KEYWORD_ONLY for key in SHARED)


#: The families on which comparing, saving and drawing are tested too. The rest have Llama's shapes.
IN_FULL = ["gpt2", "gpt2-ln-free", "neox", "llama", *tiny.MASKED]
IN_FLOAT32 = ["gpt2", "gpt2-ln-free", "llama"]
SHARED_FF_METRICS = {"change_ff", "change_ff_block", "mixing_ATB", "ff_to_skip", "sum_residual"}


@every_analysis
@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES + tiny.VARIANTS if family not in IN_FULL])
def test_it_answers_whatever_the_padding(bridge, name, family):
    if name == "entropy_neurons" and family in ("gemma2", "gemma3", "olmo2"):  # A norm follows the MLP.
        with pytest.raises(interp.NormscopeError, match="needs"):
            ask(name, bridge(family))
        return
    result = ask(name, bridge(family))
    assert_has_its_metrics(result.summary, name, family)
    assert_same(result, ask(name, bridge(family), batch_size=1), 1e-4)


@pytest.mark.slow
@every_analysis
@pytest.mark.parametrize("family", IN_FLOAT32)
def test_float32_gives_the_metrics_of_float64(bridge, name, family):
    """Only float32, which users get, takes the fused pass and the fast kernels."""
    single, double = (ask(name, bridge(family, dtype=dtype)).summary for dtype in ("float32", "float64"))
    assert_has_its_metrics(single, name, family)
    atol = 0.05 if name == "edge_patching" else 2e-3  # Its errors are in percent, of effects that are near rounding.
    pd.testing.assert_series_equal(single["value"], double["value"], rtol=2e-3, atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PARAMETERS if declarations()[name].has_command])
def test_its_subcommand_runs_with_its_defaults(folder, tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    files = {"texts": [{"text": text} for text in tiny.TEXTS[:2]], "pairs": tiny.PAIRS[1:]}
    files |= {"lambada": tiny_tasks.BENCHMARKS["lambada"], "examples": tiny_tasks.TRAIN[:4]}
    for stem, rows in files.items():
        pd.DataFrame(rows).to_json(f"{stem}.jsonl", orient="records", lines=True)
    interp.Circuit(OPTIONS["faithfulness"]["circuit"]).save("circuit.json")
    read = {"texts": ["--text", "texts.jsonl"], "pairs": ["--pairs", "pairs.jsonl"], None: []}[main_input(name)]
    assert main([name.replace("_", "-"), str(folder()), *read, *REQUIRED_FLAGS.get(name, ())]) == 0
    assert folder().name in capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.__name__)
def test_every_default_of_a_subcommand_is_a_value_that_its_flag_takes(command):
    required = [flag for flag in signature(command).parameters.values() if flag.default is flag.empty]
    words = {"preset": ["warmup"]}
    arguments = [
        word
        for flag in required
        for word in [f"--{flag.name}"] * (flag.kind is flag.KEYWORD_ONLY) + words.get(flag.name, ["x"])
    ]
    assert app.parse_args([command.__name__.replace("_", "-"), *arguments], exit_on_error=False)[0] is command


@every_analysis
@pytest.mark.parametrize("family", IN_FULL)
def test_it_answers_or_says_why_not(bridge, tmp_path, name, family):
    models = {"a": bridge(family), "b": bridge(family, seed=1)}
    if family in tiny.MASKED and name not in ANSWER_MASKED:
        with pytest.raises(interp.NormscopeError, match=r"^a: .* (needs|has no meaning)"):
            ask(name, models)
        return
    before = hooks_on(models["a"])
    weights = {key: tensor.clone() for key, tensor in models["a"].state_dict().items()}
    with torch.enable_grad():
        result = ask(name, models)

    assert list(result.summary.columns) == ["checkpoint", "metric", "value", "low", "high", "n"]
    assert list(result.differences.columns) == [*result.summary.columns, "baseline"]
    assert set(result.summary["checkpoint"]) == {"a", "b"}
    assert set(result.differences["baseline"]) == {"a"}
    assert_has_its_metrics(result.summary[result.summary["checkpoint"] == "a"], name, family, compared=True)
    assert result.summary["value"].notna().all()
    assert all("checkpoint" in table for table in result.tables.values())
    torch.testing.assert_close(dict(models["a"].state_dict()), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in models["a"].parameters())
    assert hooks_on(models["a"]) == before
    assert result.provenance["a"]["hooks"] == []

    # One row at a time has no padding. Some families round to float32 inside softmax or the norm.
    assert_same(result, ask(name, models, batch_size=1), 1e-4)

    loaded = interp.load_result(result.save(tmp_path / "saved"))
    assert_same(result, loaded, 0)
    assert (loaded.notes, loaded.options, loaded.provenance) == (result.notes, result.options, result.provenance)
    assert_same(result, interp.compare(loaded), 0)
    assert loaded.views == result.views
    for view in result.views if family in ("gpt2", "neox", "bert") else result.views[:1]:
        assert loaded.plot(view).data


@pytest.mark.slow
@every_hookable
def test_train_mode_and_the_users_hook_are_left_as_found(folder, name):
    model = interp.load(folder(), dtype="float64")
    fresh, calls = ask(name, model), []
    model.add_hook("blocks.1.hook_mlp_out", lambda tensor, hook: calls.append(1))
    model.train()
    before = hooks_on(model)
    assert_same(ask(name, model), fresh)
    assert calls
    assert hooks_on(model) == before
    assert all(module.training for module in model.original_model.modules())


@pytest.mark.slow
@every_hookable
def test_the_users_hook_changes_the_answer_as_the_same_edit_to_the_weights_does(folder, name):
    hooked, edited = (interp.load(folder(), dtype="float64") for _ in range(2))
    # Halving a matrix doubles its own gradient, and `norm_placement` measures the MLP's.
    site, writer = ("attn", edited.blocks[0].attn.o) if name == "norm_placement" else ("mlp", edited.blocks[0].mlp.out)
    hooked.add_hook(f"blocks.0.hook_{site}_out", lambda tensor, hook: tensor * 0.5)
    with torch.no_grad():
        for parameter in writer.parameters():
            parameter *= 0.5
    pd.testing.assert_frame_equal(ask(name, hooked).summary, ask(name, edited).summary)


@every_hookable
def test_an_interrupt_leaves_the_same_logits_and_only_the_users_hook(folder, name):
    model, tokens, armed = interp.load(folder()), tiny.ids(tiny.P), []

    def interrupt(tensor, hook):
        if armed:
            raise KeyboardInterrupt

    model.add_hook("blocks.1.hook_resid_post", interrupt)
    logits, before = model(tokens), hooks_on(model)
    armed.append(True)
    with pytest.raises(KeyboardInterrupt):
        ask(name, model)
    armed.clear()
    assert hooks_on(model) == before
    torch.testing.assert_close(model(tokens), logits, rtol=0, atol=0)


@every_analysis
def test_compatibility_mode_is_refused(folder, name):
    model = interp.load(folder())
    model.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(interp.NormscopeError, match="compatibility mode"):
        ask(name, model)
