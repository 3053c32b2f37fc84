"""Sweeps over layer plans and the cosine matrix, against one plan and one document at a time."""

import json

import expected
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from questions import report_section
from rebuilt import rebuilt

import analyses
import interp
from analyses.cli import main
from interp import NormscopeError, Plan
from interp.layer_plans.plan import VARIANTS

DEEP = {"num_hidden_layers": 6}


def test_gpt2_gives_the_known_losses(gpt2):
    known = expected.EXPECTED["layer_order"]
    result = analyses.layer_order(gpt2, expected.TEXTS, starts=[known["start"]], variants=list(known["loss"]))
    losses = result.tables["variants"].set_index("variant")["loss"]
    expected.assert_matches(losses[list(known["loss"])], list(known["loss"].values()))
    expected.assert_matches(tiny.value(result, "loss"), expected.EXPECTED["loss"])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_every_row_equals_a_rebuilt_model(bridge, family):
    result = analyses.layer_order(bridge(family, **DEEP), tiny.TEXTS, starts=[0, 1], permutations=2, plans=[2, [0, 1]])
    table, plain = result.tables["variants"], tiny.plain(family, **DEEP).double()
    assert set(table["variant"]) == {*VARIANTS, "custom"}

    def log_probs(model):
        return torch.cat([model(tiny.ids(text)).logits[0, :-1] for text in tiny.TEXTS]).log_softmax(-1)

    log_p, targets = log_probs(plain), torch.cat([tiny.ids(text)[0, 1:] for text in tiny.TEXTS])
    for row in table.itertuples():
        log_q = log_probs(rebuilt(plain, json.loads(row.plan)))
        literal = [
            torch.nn.functional.nll_loss(log_q, targets),
            torch.nn.functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True),
            (log_q.argmax(-1) == log_p.argmax(-1)).double().mean(),
        ]
        np.testing.assert_allclose([row.loss, row.kl, row.agreement], literal, atol=1e-5)
    np.testing.assert_allclose(table["loss"] - table["loss_increase"], tiny.value(result, "loss"))
    shuffled, curves = table[table["variant"] == "random"], result.tables["curves"]
    np.testing.assert_allclose(curves[curves["variant"] == "random"]["kl"], shuffled.groupby("start")["kl"].mean())
    assert tiny.value(result, "random_kl") == pytest.approx(shuffled["kl"].mean())


@pytest.mark.parametrize("family", tiny.MASKED)
@torch.no_grad()
def test_a_masked_model_is_scored_on_the_tokens_that_were_hidden(folder, family):
    model, read = interp.load(folder(family), dtype="float64"), []
    model.embed.register_forward_pre_hook(lambda _, args: read.append(args[0]))
    result = analyses.layer_order(model, [tiny.P], plans=[2, 0])
    tokens = tiny.ids(tiny.P, masked=True)
    hidden = read[0] == tiny.tokenizer(masked=True).mask_token_id
    assert hidden.sum() == round(0.15 * (tokens.numel() - 2))
    assert torch.equal(read[0][~hidden], tokens[~hidden])
    loss = rebuilt(tiny.plain(family).double(), [2, 0])(read[0], labels=tokens.where(hidden, -100)).loss
    assert result.tables["variants"]["loss"].item() == pytest.approx(loss.item(), abs=1e-5)


def test_a_plan_that_overflows_is_named_counted_and_summarised(folder):
    model = interp.load(folder())
    model.add_hook("blocks.1.hook_resid_post", lambda tensor, hook: tensor * 1e9)
    result = analyses.layer_order(model, tiny.TEXTS, variants=["skip", "full_repeat"], loops=3)
    table = result.tables["variants"].set_index("variant")
    assert table["status"].to_dict() == {"skip": "ok", "full_repeat": "overflow"}
    assert table.loc["full_repeat", ["loss", "kl"]].isna().all()
    predictions = sum(tiny.ids(text).numel() - 1 for text in tiny.TEXTS)
    assert table["overflows"].to_dict() == {"skip": 0, "full_repeat": predictions}
    summary = [tiny.value(result, name) for name in ("full_repeat_agreement", "full_repeat_kl", "overflow")]
    assert summary == [0, 100, 50]
    assert result.summary["value"].notna().all()
    assert any("overflowed" in note and "full repeat ×3, start 0" in note for note in result.notes)
    similarity = analyses.layer_similarity(model, tiny.TEXTS, plan=[1, 1, 1, 0])
    assert similarity.tables["variance"]["variance"].isna().tolist() == [False, False, False, True, True]


def test_a_huge_loss_is_capped_in_the_summary_and_true_in_the_table(folder):
    model = interp.load(folder("gpt2-ln-free"))
    model.add_hook("blocks.1.hook_resid_post", lambda tensor, hook: tensor * 3)
    result = analyses.layer_order(model, tiny.TEXTS, plans=[0, 1, 1, 1, 1, 1, 2])
    assert result.tables["variants"]["loss_increase"].item() > 100 >= tiny.value(result, "plan_1_loss_increase")
    assert any("lower bounds" in note for note in result.notes)


def test_loops_are_swept_and_the_main_figure_has_a_line_for_each_variant(bridge):
    result = analyses.layer_order(bridge(**DEEP), [tiny.P], variants=["parallel", "looped_parallel"], loops=range(1, 5))
    loops, curves = result.tables["loops"], result.tables["curves"]
    assert len(loops) == 4 * 3
    assert loops[loops["loops"] == 1]["loss"].tolist() == curves[curves["variant"] == "parallel"]["loss"].tolist()
    assert [trace.name for trace in result.plot().data if trace.showlegend] == ["parallel", "looped parallel ×3"]
    assert np.shape(result.plot("loops").data[0].z) == (4, 3)


def test_models_of_different_depths_keep_their_own_plans_and_are_not_paired(bridge):
    result = analyses.layer_order({"a": bridge(), "b": bridge(**DEEP)}, tiny.TEXTS, variants="skip")
    assert result.tables["variants"]["layers"].tolist() == [2, 5, 3, 1]
    assert result.differences.empty


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": ["shuffle"]}, "'skip', 'repeat'"),
        ({"variants": []}, "nothing to run"),
        ({"starts": [1]}, "Choose from 0 to 0"),
        ({"starts": []}, "empty"),
        ({"loops": 0}, "at least 1"),
        ({"plans": []}, "empty"),
        ({"plans": [Plan([0]), Plan([7])]}, "layers are 0 to 2"),
    ],
)
def test_a_bad_sweep_is_refused(bridge, options, message):
    with pytest.raises(NormscopeError, match=message):
        analyses.layer_order(bridge(), tiny.TEXTS, **options)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@torch.no_grad()
def test_the_cosines_and_variances_equal_those_of_a_rebuilt_model(bridge, family):
    steps = [0, [1, 2], 1]
    result = analyses.layer_similarity(bridge(family), tiny.TEXTS, plan=steps)
    plain, documents = rebuilt(tiny.plain(family).double(), [[0], [1, 2], [1]]), []
    blocks = plain.transformer.h if family == "gpt2" else plain.bert.encoder.layer
    blocks[0].register_forward_pre_hook(lambda _, args: documents.append([args[0][0]]))
    for block in blocks:
        block.register_forward_hook(lambda _, args, output: documents[-1].append(output[0]))
    for text in tiny.TEXTS:
        plain(tiny.ids(text, masked=family == "bert"))
    for row in result.tables["cosines"].itertuples():
        pairs = [(states[row.step], states[row.other]) for states in documents]
        flattened = np.mean([torch.cosine_similarity(x.flatten(), y.flatten(), 0) for x, y in pairs])
        per_token = torch.cat([torch.cosine_similarity(x[1:], y[1:]) for x, y in pairs]).mean()
        np.testing.assert_allclose([row.flattened, row.per_token], [flattened, per_token], atol=1e-6)
    variance = np.mean([[x.numpy().var() for x in states] for states in documents], 0)
    np.testing.assert_allclose(result.tables["variance"]["variance"], variance, rtol=1e-5)


@pytest.mark.parametrize(("positions", "verdict"), [(slice(1), "disappears"), (slice(None), "survives")])
def test_a_block_that_the_first_token_made_does_not_survive(folder, positions, verdict):
    def enlarge(tensor, hook):
        tensor[:, positions, 0] += 1e3

    model = interp.load(folder())
    model.add_hook("blocks.0.hook_resid_post", enlarge)
    block = analyses.layer_similarity(model, [tiny.P], threshold=0.95).tables["blocks"].iloc[0]
    assert (block["first"], block["last"], block["verdict"]) == (1, 3, verdict)


def test_the_subcommands_and_the_section_of_the_report(folder, tmp_path):
    model, small = str(folder()), ["--max-docs", "2", "--max-tokens", "12", "--out", str(tmp_path / "out")]
    own = ["--variants", "skip", "looped_parallel", "--loops", "1", "2", "--plans", "[0, [1, 2]]", "[2, 0]"]
    assert main(["layer-order", model, *own, *small]) == 0
    options = {"variants": ["skip", "looped_parallel"], "loops": [1, 2], "plans": [[0, [1, 2]], [2, 0]]}
    same = analyses.layer_order(model, max_docs=2, max_tokens=12, **options)
    pd.testing.assert_frame_equal(interp.load_result(tmp_path / "out").summary, same.summary)
    assert main(["layer-order", model, "--plans", "[2, 0]", *small]) == 0
    assert interp.load_result(tmp_path / "out").options["plans"] == ["[2, 0]"]
    assert main(["layer-similarity", model, "--plan", "[0, 0]", *small[:-1], str(tmp_path / "other")]) == 0
    assert interp.load_result(tmp_path / "other").tables["variance"]["layers"].tolist() == ["embedding", "0", "0"]
    for name in ("layer_order", "layer_similarity"):
        results, skipped = report_section(name, [model])
        assert ([result.analysis for result in results], skipped) == ([name], {})
