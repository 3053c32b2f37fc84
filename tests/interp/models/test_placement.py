"""Models that a device_map spreads, and matrix products that a device rounds."""

from types import SimpleNamespace

import pytest
import simulated_device
import tiny
import torch
from accelerate import dispatch_model
from contract import ask, every_analysis
from same import assert_same
from simulated_device import simulated_devices

import interp
from interp.loading import checkpoints
from interp.models.formats import checkpoint
from interp.models.lens.model import Model, differ

#: These compute with the layers' weights, outside the model's own forward pass.
MAY_REFUSE = {"direct_effect", "entropy_neurons", "explore", "ff_maps", "layer_finetuning", "norm_placement"}
MAY_REFUSE |= {"edge_patching", "faithfulness", "path_patching", "self_repair", "sink_causes"}
MAY_REFUSE |= {"attention_scores", "weight_circuits", "writes"}


def device_map(first, rest):
    early = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    return early | dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], rest)


@pytest.fixture(scope="module")
def offloaded(folder):
    return interp.load(folder("llama"), device_map=device_map("cpu", "disk"))


@pytest.fixture(scope="module")
def on_two_gpus(folder):
    with simulated_devices():
        return interp.load(dispatch_model(tiny.plain("llama"), device_map("cuda:0", "cuda:1")), tokenizer=folder())


def answer_or_refusal(name, model):
    try:
        return ask(name, {"m": model}, max_docs=2)
    except interp.NormscopeError as error:
        if "device_map" not in str(error) or name not in MAY_REFUSE:
            raise
        return None


@pytest.mark.slow
@every_analysis
def test_a_spread_model_gives_the_same_numbers_or_a_refusal(offloaded, on_two_gpus, bridge, name):
    with simulated_devices():
        results = [answer_or_refusal(name, on_two_gpus)]
    if results := list(filter(None, [*results, answer_or_refusal(name, offloaded)])):
        whole = ask(name, {"m": bridge("llama", dtype="float32")}, max_docs=2)
    for result in results:
        assert result.summary["value"].tolist() == pytest.approx(
            whole.summary["value"].tolist(), rel=1e-3, abs=1e-4, nan_ok=True
        )
        assert result.provenance["m"]["weights_hash"] == whole.provenance["m"]["weights_hash"]


def test_the_self_checks_allow_for_tf32_only_where_it_is_on(monkeypatch):
    with simulated_devices():
        exact = torch.ones(8, device="cuda:0")
        assert differ(exact, exact * 1.003, torch.float32)
        monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
        assert not differ(exact, exact * 1.003, torch.float32)
        assert differ(exact, exact * 1.05, torch.float32)
        assert differ(exact.cpu(), exact.cpu() * 1.003, torch.float32)


@pytest.mark.parametrize("converted", [False, True])
def test_a_model_for_a_gpu_is_never_whole_on_the_host(folder, tmp_path, monkeypatch, converted):
    source, found, boot = folder("llama"), [], checkpoints.boot
    if converted:
        source = interp.save_converted(interp.to_dyt(tiny.plain("llama")), source, tmp_path / "dyt")

    def booted(module, *arguments):
        found.extend(str(weight.device) for weight in module.parameters())
        return boot(module, *arguments)

    monkeypatch.setattr(checkpoints, "boot", booted)
    with simulated_devices():
        model = interp.load(source, device="cuda:1")
        logits = model(tiny.ids(tiny.P).to("cuda:1")).cpu()
    assert set(found) == {"cuda:1"}
    assert not Model(model).spread
    torch.testing.assert_close(logits, interp.load(source)(tiny.ids(tiny.P)))


def test_a_model_that_does_not_fit_is_refused_with_its_size(folder, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    plain = tiny.plain()
    message = rf"does not fit on cuda:0.* take {4 * plain.num_parameters() / 1e9:.3g} GB.*bfloat16"
    monkeypatch.setattr(checkpoint, "read_model", run_out)
    with simulated_devices(), pytest.raises(interp.NormscopeError, match=message):
        interp.load(folder(), device="cuda:0")
    monkeypatch.setattr(checkpoint, "read_model", None)  # It is not reached.
    monkeypatch.setattr(simulated_device, "FREE_BYTES", 1000)
    for model in (folder(), plain):
        with simulated_devices(), pytest.raises(interp.NormscopeError, match=message):
            interp.load(model, device="cuda:0", tokenizer=folder())


def test_off_the_cpu_attention_gets_a_key_for_each_query_head(folder, monkeypatch):
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, v, **options):
        calls.append((k.shape[1], options["enable_gqa"]))
        return attend(q, k, v, **options)

    expected = ask("confidence", {"m": folder("llama")}, max_docs=2)
    with simulated_devices():
        model = interp.load(folder("llama"), device="cuda:0")
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
        assert_same(ask("confidence", {"m": model}, max_docs=2), expected, 1e-4)
    assert set(calls) == {(tiny.HEADS, False)}
