"""Models that a device_map spreads, and matrix products that a device rounds."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from accelerate import dispatch_model
from contract import ask, every_analysis
from simulated_device import simulated_devices

import interp
from interp.models.lens.model import differ

#: These compute with the layers' weights, outside the model's own forward pass.
MAY_REFUSE = {"direct_effect", "entropy_neurons", "explore", "ff_maps", "layer_finetuning", "norm_placement"}
MAY_REFUSE |= {"edge_patching", "faithfulness", "path_patching", "self_repair"}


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
