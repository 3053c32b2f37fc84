"""Frozen and restored norms against plain transformers in float64, and the contrasts between them."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np
import pytest
import tiny
import torch
from contract import PARAMETERS, ask
from paths import FORMATS
from rebuilt import rebuilt
from same import assert_same

import analyses
import interp
from interp.models.architecture.norms import is_norm
from interp.removal import basis
from interp.results.text import report_text

TEXTS = [tiny.P, "one two three four"]
CHANGED = {"gpt2": "frozen", "gpt2-ln-free": "restored", "neox": "frozen", "gemma3": "frozen"}


class LiteralNorms:
    """Each norm of a plain model, by the definition. The first pass through a norm is the untouched one."""

    def __init__(self, plain, norms):
        self.norms, self.seen = norms, {}
        for name, module in plain.named_modules():
            if is_norm(module) and "embeddings" not in name:
                module.register_forward_hook(lambda module, x, y, name=name: self.changed(name, module, x[0], y))

    def changed(self, name, module, x, y):
        centres, epsilon = isinstance(module, torch.nn.LayerNorm), module.eps
        variance = (x - x.mean(-1, keepdim=True) * centres).square().mean(-1, keepdim=True)
        before, bias = self.seen.setdefault(name, variance), module.bias if centres else 0
        factor = (variance + epsilon) / (before + epsilon) if self.norms == "frozen" else before / variance
        return (y - bias) * factor.sqrt() + bias


@contextmanager
def zeroed(plain, layer, head):
    size = tiny.WIDTH // tiny.HEADS
    kept = (torch.arange(tiny.WIDTH) // size != head).double()
    with plain.transformer.h[layer].attn.c_proj.register_forward_pre_hook(lambda _, x: (x[0] * kept,)):
        yield


def with_hook(folder, family):
    model = interp.load(folder(family), dtype="float64")
    model.add_hook("blocks.1.hook_mlp_out", lambda tensor, hook: tensor)
    return model


@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_an_ablation_under_restored_norms_is_the_literal_one(folder, bridge, hooked):
    model = with_hook(folder, "gpt2-ln-free") if hooked else bridge("gpt2-ln-free")
    result = analyses.ablate(model, pairs=tiny.PAIRS[:1], heads=[(0, 1)], ablation="zero", bos=False, norms="restored")
    plain, (mary, john) = tiny.plain("gpt2-ln-free").double(), tiny.ids(" Mary John")[0]
    LiteralNorms(plain, "restored")
    clean = plain(tiny.ids(tiny.P)).logits[0, -1]
    with zeroed(plain, 0, 1):
        ablated = plain(tiny.ids(tiny.P)).logits[0, -1]
    found = [tiny.value(result, "clean"), tiny.value(result, "ablated")]
    np.testing.assert_allclose(found, [clean[mary] - clean[john], ablated[mary] - ablated[john]], atol=1e-8)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "gpt2-ln-free", "neox", "gemma3"])
@torch.no_grad()
def test_under_a_plan_a_layer_is_held_to_the_scale_of_its_own_place(folder, bridge, family, hooked):
    plans, norms = [[0, 2], [2, 1, 0], [1, [0, 2], 1, 1], [0, 1], [0, 1, 2, 2]], CHANGED[family]
    model = with_hook(folder, family) if hooked else bridge(family)
    table = analyses.layer_order(model, TEXTS, plans=plans, norms=norms, bos=False).tables["variants"]
    plain, losses = tiny.plain(family).double(), []
    literal = LiteralNorms(plain, norms)
    for tokens in map(tiny.ids, TEXTS):
        literal.seen.clear()
        plain(tokens)
        logits = torch.stack([rebuilt(plain, json.loads(plan))(tokens).logits[0, :-1] for plan in table["plan"]])
        losses.append(-logits.log_softmax(-1)[:, range(logits.shape[1]), tokens[0, 1:]])
    np.testing.assert_allclose(table["loss"], torch.cat(losses, 1).mean(1), rtol=1e-5)


@pytest.mark.slow
def test_a_masked_model_with_frozen_norms_is_itself_under_its_own_order(bridge):
    result = analyses.layer_order({"a": bridge("bert")}, TEXTS, plans=[[0, 1, 2], [0, 2]], norms="both")
    loss = result.tables["variants"].pivot(index="plan", columns="checkpoint", values="loss")
    assert (loss["a"] == loss["a (frozen norms)"]).to_dict() == {"[0, 1, 2]": True, "[0, 2]": False}


@pytest.mark.slow
def test_a_stream_of_zeros_is_finite_under_restored_norms(bridge):
    options = {"site": "resid_pre", "ablation": "zero", "estimator": None, "norms": "restored"}
    result = analyses.patching(bridge("gpt2-ln-free"), tiny.PAIRS[1:], **options)
    assert all(np.isfinite(table["exact"]).all() for table in result.tables.values() if "exact" in table)
    assert any("exact" in table for table in result.tables.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, parameters in PARAMETERS.items() if "norms" in parameters])
def test_every_analysis_that_intervenes_crosses_the_norms_and_resumes(bridge, tmp_path, name):
    models = {"a": bridge(), "b": bridge("gpt2-ln-free")}
    result = ask(name, models, norms="crossed", resume=tmp_path)
    assert list(result.provenance) == ["a", "a (frozen norms)", "b", "b (restored norms)"]
    assert "algebra" not in result.basis.query("checkpoint == 'b (restored norms)'")["basis"].tolist()
    values, crossed = result.summary.set_index(["checkpoint", "metric"])["value"], result.tables["crossed"]
    assert crossed["effect"].nunique() == 4
    for row in crossed.itertuples():
        assert row.value == pytest.approx(values[row.checkpoint, row.metric] - values[row.baseline, row.metric])
    numbers = [
        [table[table["checkpoint"] == label].select_dtypes("float") for label in ("b", "b (restored norms)")]
        for table in result.tables.values()
    ]
    assert any(a.shape == b.shape and not np.allclose(a, b, equal_nan=True) for a, b in numbers)
    assert_same(ask(name, models, norms="crossed", resume=tmp_path), result, 0)


@pytest.mark.slow
def test_the_contrasts_are_paired_printed_saved_and_found_again_by_compare(bridge, tmp_path):
    models = {"a": bridge(), "deeper": bridge(num_hidden_layers=4), "b": bridge("gpt2-ln-free")}
    rows = [{"text": text, "half": "xy"[index % 2]} for index, text in enumerate(tiny.TEXTS)]

    def call(models, norms, **options):
        return analyses.layer_order(models, rows, plans=[2, 0], norms=norms, **options)

    result = call(models, "crossed")
    crossed = result.tables["crossed"]
    assert crossed[["effect", "checkpoint", "baseline"]].drop_duplicates().values.tolist() == [
        ["norms, in the original weights", "a", "a (frozen norms)"],
        ["norms, in the LN-free weights", "b (restored norms)", "b"],
        ["weights, with responding norms", "b (restored norms)", "a"],
        ["weights, with constant norms", "b", "a (frozen norms)"],
    ]
    alone = interp.compare(call({"a": models["a"]}, "frozen"), call({"b": models["b"]}, "live")).differences
    columns = ["value", "low", "high", "n"]
    np.testing.assert_allclose(crossed.query("effect == 'weights, with constant norms'")[columns], alone[columns])
    assert "norms, in the LN-free weights" in repr(result) and "Crossed norms" in result._repr_html_()
    assert "norms='crossed'" in report_text.call(result) and "restored" not in report_text.call(result)
    assert repr(interp.load_result(result.save(tmp_path / "saved"))) == repr(result)
    joined = interp.compare(call(models, "both"), call({"b": models["b"]}, "restored"))
    assert joined.options["norms"] == "crossed"
    assert joined.tables["crossed"].equals(crossed)
    assert (
        "plan_1_kl, x"
        in repr(call({"a": models["a"], "b": models["b"]}, "crossed", by="half")).partition("Crossed norms")[2]
    )


@pytest.mark.slow
def test_a_twin_is_crossed_with_its_own_source_and_its_algebra_ends_where_norms_are_restored(folder, tmp_path):
    twin = shutil.copytree(folder("gpt2-ln-free"), tmp_path / "twin")
    manifest = json.loads((FORMATS / "twin-1" / "normscope.json").read_bytes())
    manifest |= {"source": {"name": str(folder()), "revision": None}}
    manifest |= {"marks": [asdict(mark) for mark in (*basis.ALGEBRA, *basis.REBUILT, *basis.MEASURED)]}
    (twin / "normscope.json").write_text(json.dumps(manifest))
    models = {"other": folder(seed=1), "a": folder(), "twin": twin}
    result = analyses.direct_effect(models, pairs=tiny.PAIRS, norms="crossed")
    bases = result.basis.query("metric == 'nmae'").set_index("checkpoint")["basis"]
    assert (bases["twin"], bases["twin (restored norms)"]) == ("algebra", "measured")
    assert not result.tables["crossed"]["baseline"].str.startswith("other").any()
    assert any("counts a part of its response twice" in note for note in result.notes)

    scores = analyses.score(models, tiny.PAIRS, metric="log_probability")
    gap = tiny.value(scores, "clean", "a") - tiny.value(scores, "clean", "twin")
    assert scores.provenance["twin"]["input_loss"]["loss"] == pytest.approx(-tiny.value(scores, "clean", "twin"))
    assert sum(f"minus that of a is {gap:+.2f} nats per answer" in note for note in result.notes) == 1
    one = analyses.explore(models, tiny.P, answer=" Mary")
    gap = np.log(tiny.value(one, "probability", "a") / tiny.value(one, "probability", "twin"))
    assert any(f"{gap:+.2f} nats per answer" in note for note in one.notes)
