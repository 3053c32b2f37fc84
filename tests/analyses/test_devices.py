"""Every analysis, and the making of a twin, on a simulated accelerator. No real one is used."""

import pytest
import tiny
import torch
from contract import ask, every_analysis
from same import assert_same
from simulated_device import DeviceError, simulated_devices

import analyses
import interp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*MPS")]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x[1:].numpy(),
        lambda x: x.double(),
        lambda x: x.multinomial(1, generator=torch.Generator()),
        lambda x: torch.nn.Linear(3, 1).to("cuda:1")(x),
    ],
)
def test_the_simulation_refuses_what_a_device_would(mistake):
    with simulated_devices(), pytest.raises(DeviceError):
        mistake(torch.ones(3, device="mps"))


@pytest.fixture(scope="module")
def on_device(folder):
    with simulated_devices():
        return {"a": interp.load(folder(), device="mps"), "b": interp.load(folder("llama"), device="mps")}


@every_analysis
def test_it_keeps_its_devices_apart(on_device, name):
    with simulated_devices() as device:
        result = ask(name, on_device, max_docs=2)
    assert result.provenance["a"]["device"] == "mps:0"
    assert result.summary["value"].notna().any()
    assert device.waits


def test_fine_tuning_on_the_second_gpu_equals_that_on_the_cpu(folder):
    with simulated_devices():
        result = ask("layer_finetuning", folder("bert"), device="cuda:1")
    assert_same(result, ask("layer_finetuning", folder("bert"), device="cpu"), 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_twin_is_made_and_measured(folder, tmp_path, family):
    mild = {"initializer_range": 0.05} if family == "llama" else {}  # Larger gated MLPs run away.
    with simulated_devices():
        twin = interp.remove_norm(folder(family, **mild), out=tmp_path / "twin", tokens=2048, device="mps")
        result = analyses.norm_curves(twin, tiny.TEXTS, device="mps")
    assert result.provenance[twin.name]["twin"]["device"] == "mps"
