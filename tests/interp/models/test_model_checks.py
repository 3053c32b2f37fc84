"""A bridge is checked once, and again after any change. Reduced precision is no fault."""

import gc
import weakref
from functools import partial

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode

import analyses
import interp
from interp.models.lens.model import Model


def passes_to_check(bridge):
    """How many passes all of the checks take, and whether the blocks match their description."""
    calls, model = [], Model(bridge)

    def count(*_):
        calls.append(1)

    count.__module__ = "interp.tests"  # The checks hide from the user's hooks.
    with bridge.embed.register_forward_hook(count):
        assert model.runner and model.unembed
        match = model.blocks_match
    return len(calls), match


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


CHANGES = {
    "configuration": lambda bridge: setattr(bridge.original_model.config, "rms_norm_eps", 0.1),
    "weight": lambda bridge: bridge.blocks[1].attn.q.weight.detach().mul_(2),
    "dtype": lambda bridge: bridge.to(torch.float64),
    "setting": lambda bridge: setattr(bridge.blocks[1].attn.original_component, "scaling", 3.0),
    "module": lambda bridge: bridge.blocks[1].mlp.original_component.add_module("act_fn", torch.nn.Tanh()),
}


@pytest.mark.parametrize("family", ["gpt2", "neox", "gemma3"])
def test_a_second_analysis_takes_no_pass_to_check(bridge, family):
    analyses.first_token_norms(bridge(family), [tiny.P])
    passes_to_check(bridge(family))
    assert passes_to_check(bridge(family)) == (0, True)


@pytest.mark.parametrize("change", CHANGES)
def test_a_bridge_is_checked_again_only_after_a_change(folder, change):
    bridge = interp.load(folder("llama"))
    assert passes_to_check(bridge) == (3, True)
    analyses.first_token_norms(bridge, [tiny.P])
    assert passes_to_check(bridge) == (0, True)
    CHANGES[change](bridge)
    assert passes_to_check(bridge) == (3, change != "setting")


def test_a_module_of_the_users_own_is_checked_every_time(folder):
    bridge = interp.load(folder("llama"))
    assert Model(bridge).blocks_match
    block = bridge.blocks[1].original_component
    block.mlp = Doubled(block.mlp)
    assert [passes_to_check(bridge) for _ in range(2)] == [(3, False)] * 2
    with pytest.raises(interp.NormscopeError, match="a module of layer 1 has been replaced"):
        analyses.ff_maps(bridge, [tiny.P])


def test_what_is_remembered_keeps_no_bridge_alive(folder):
    bridge = interp.load(folder())
    assert Model(bridge).blocks_match
    held = weakref.ref(bridge)
    del bridge
    gc.collect()
    assert held() is None


class TF32(TorchFunctionMode):
    """Disturbs the inputs of float32 products in their tenth bit, as a GPU's kernels do, each in its own way."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("linear", "addmm", "matmul", "__matmul__", "mm"):
            args = [self.rounded(x) if torch.is_tensor(x) and x.dtype == torch.float32 else x for x in args]
        return func(*args, **kwargs or {})

    @staticmethod
    def rounded(x):
        return x * (1 + 2.0**-10 * (2 * torch.rand_like(x) - 1))


def test_tf32_is_not_taken_for_a_wrong_description(folder, request):
    bridges = [interp.load(folder("llama")) for _ in range(2)]
    torch.manual_seed(0)
    with TF32():
        assert not Model(bridges[0]).blocks_match
        setting = torch.backends.mkldnn.matmul
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = "tf32"
        assert passes_to_check(bridges[1])[1]
        assert tiny.value(analyses.ff_maps(bridges[1], [tiny.P], layers=[1]), "sum_residual") > 1e-4
