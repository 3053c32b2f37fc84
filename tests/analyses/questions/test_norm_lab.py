"""norm_curves and norm_placement against literal computations, and the paper's lemmas."""

import numpy as np
import pytest
import tiny
import torch
from scipy import stats

import analyses
import interp
from analyses.cli import main
from interp.measures.initialisation import block_records, untrained
from interp.measures.tanh import fit_tanh

SEEDS, DEPTHS = 8, [4, 16]


def r2(y, fitted):
    return 1 - ((y - fitted).square().sum() / (y - y.mean()).square().sum()).item()


@pytest.mark.parametrize(
    ("family", "name"), [("gpt2", "blocks.1.ln2"), ("llama", "ln_final"), ("bert", "blocks.0.ln1")]
)
@torch.no_grad()
def test_the_curves_equal_a_fit_to_every_point(bridge, family, name):
    model = bridge(family)
    result = analyses.norm_curves(model, tiny.TEXTS, show=name)
    caches = [model.run_with_cache(tiny.ids(text, family == "bert"))[1] for text in tiny.TEXTS]
    tables = {key: result.tables[key].query(f"norm == {name!r}") for key in ("fits", "scores", "channels", "points")}
    for group, start in (("all", 0), ("later", 1)):
        x, y, scale = (
            torch.cat([cache[f"{name}.{hook}"][0, start:] for cache in caches]).double()
            for hook in ("hook_in", "hook_normalized", "hook_scale")
        )
        fit = tables["fits"].query(f"positions == {group!r}").iloc[0]
        height, alpha = fit_tanh(x, y)
        assert fit["slope"] == pytest.approx(height * alpha, rel=1e-3)
        assert fit["inverse_scale"] == pytest.approx(1 / stats.gmean(scale.flatten()), rel=1e-5)
        line = np.polyfit(x.flatten(), y.flatten(), 1)
        curves = {"tanh": fit["height"] * (fit["alpha"] * x).tanh(), "line": line[0] * x + line[1]}
        assert r2(y, curves["tanh"]) == pytest.approx(r2(y, height * (alpha * x).tanh()), abs=1e-5)
        assert 0.01 <= fit["tail_share"] < 0.015
        tails = x.abs() >= x.abs().flatten().topk(round(fit["tail_share"] * x.numel())).values[-1]
        for row in tables["scores"].query(f"positions == {group!r}").itertuples():
            where = tails if row.tails else torch.ones_like(tails)
            assert row.r2 == pytest.approx(r2(y[where], curves[row.curve][where]), abs=1e-5)
        outliers = tables["channels"].query(f"positions == {group!r}")["channel"]
        assert outliers.tolist() == x.abs().amax(0).topk(3).indices.tolist()
        drawn = tables["points"].query("position >= @start")["input"]
        assert [drawn.min(), drawn.max()] == pytest.approx([x.min().item(), x.max().item()])
        assert len(drawn) < x.numel() / 2
    for row in tables["points"].sample(20, random_state=0).itertuples():
        assert row.output == pytest.approx(
            caches[row.doc][f"{name}.hook_normalized"][0, row.position, row.channel].item(), 1e-4
        )
    assert set(result.tables["points"].query("shown")["norm"]) == {name}
    assert f"channel {tables['channels']['channel'].iloc[0]}<" in "".join(
        note.text for note in result.plot("channels").layout.annotations
    )


def test_a_frozen_norm_is_a_line_and_a_bad_name_is_refused(bridge):
    fits = analyses.norm_curves(bridge("gpt2-ln-free"), tiny.TEXTS).tables["fits"]
    assert fits["inverse_scale"].tolist() == pytest.approx([1] * len(fits))
    assert fits["line_slope"].between(0.9, 1).all()  # Short of 1 by the mean that it still subtracts.
    with pytest.raises(interp.NormscopeError, match=r"no norm 'ln_f'.* blocks.0.ln1"):
        analyses.norm_curves(bridge(), tiny.TEXTS, show="ln_f")


def test_a_checkpoints_gradients_equal_autograds(bridge):
    model, total = tiny.plain().double(), 0
    for tokens in map(tiny.ids, tiny.TEXTS):
        torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:], reduction="sum").backward()
        total += tokens.shape[1] - 1
    expected = [
        getattr(block.mlp, name).weight.grad.norm().item() / total
        for name in ("c_fc", "c_proj")
        for block in model.transformer.h
    ]
    with torch.inference_mode():
        found = analyses.norm_placement(bridge(), tiny.TEXTS)
    assert found.tables["gradients"]["gradient"].tolist() == pytest.approx(expected, rel=1e-8)
    assert tiny.value(found, "last_to_first") == pytest.approx(expected[-1] / expected[len(expected) // 2])


@pytest.fixture(scope="module")
def theory():
    return analyses.norm_placement(width=64, depths=DEPTHS, seeds=SEEDS, batch_size=2)


def estimate(values):
    """The mean over seeds, and four of its standard errors."""
    return values.mean(), 4 * values.sem()


def by_seed(theory, arm, table):
    return theory._parts[arm].stats[table]


def test_lemmas_1_and_2(theory):
    post = by_seed(theory, "post-LN", "layers").groupby("unit").mean()
    for column, predicted in (("relu", 0.5), ("squared_norm", 1.5)):
        mean, tolerance = estimate(post[column])
        assert abs(mean - predicted) < tolerance < 0.15
    for blocks, rows in by_seed(theory, "pre-LN", "layers").groupby("blocks"):
        mean, tolerance = estimate(rows["squared_norm"])
        assert 1 + blocks / 2 - tolerance < mean < 1 + 3 * blocks / 2 + tolerance
        assert tolerance < 0.3 * mean


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_lemma_3_holds_exactly_for_the_centred_input(placement):
    model, seen = untrained("paper", 0, width=16, depth=1, placement=placement).double(), []
    norm = model.ln_final if placement == "pre" else model.blocks[0].ln2
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1].detach()))
    (record,) = block_records(model, torch.arange(9)[None], jacobians=True)
    assert record["jacobian"] == pytest.approx(4 / (seen[0] - seen[0].mean()).norm().item(), rel=1e-4)
    assert record["predicted"] == pytest.approx(4 / seen[0].norm().item())


def test_theorem_1_sets_the_two_placements_apart(theory):
    (post, loose), (pre, tolerance) = (
        estimate(by_seed(theory, arm, "slopes")["slope"]) for arm in ("post-LN", "pre-LN")
    )
    paired, spread = estimate(
        by_seed(theory, "pre-LN", "slopes")["slope"] - by_seed(theory, "post-LN", "slopes")["slope"]
    )
    assert abs(post) < loose and abs(pre + 0.5) < tolerance, (post, loose, pre, tolerance)
    assert paired + spread < 0


def test_the_theory_is_saved_and_drawn_beside_the_measurements(theory, tmp_path):
    loaded = interp.load_result(theory.save(tmp_path / "saved"))
    assert interp.compare(loaded).summary.equals(theory.summary)
    assert all(loaded.plot(view).data for view in loaded.views)
    guides = [list(trace.y) for trace in loaded.plot("hidden_norms").data if trace.line.dash in ("dash", "dot")]
    assert [1.5] * DEPTHS[-1] in guides
    assert [1 + 1.5 * blocks for blocks in range(1, DEPTHS[-1] + 1)] in guides


def test_the_commands(folder, tmp_path, capsys):
    small = ["--width", "8", "--depths", "1", "2", "--seeds", "2", "--init", "gpt2"]
    assert main(["norm-placement", *small, "--out", str(tmp_path / "theory")]) == 0
    assert "assume init='paper'" in (tmp_path / "theory" / "report.html").read_text(encoding="utf-8").replace(
        "&#39;", "'"
    )
    assert main(["norm-curves", str(folder()), "--max-docs", "1", "--show", "all"]) == 0
    assert "tanh_r2_tails_later" in capsys.readouterr().out
    assert main(["norm-placement", str(folder()), "--width", "8"]) == 1
    assert "width= describes the untrained models" in capsys.readouterr().err
