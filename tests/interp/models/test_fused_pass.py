"""The fused pass gives the activations that the bridge's hooks give."""

import pytest
import tiny
import torch
from questions import question

from interp.data.batches import Batch
from interp.models.lens import fused_pass
from interp.models.lens.model import Model, Tap


@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen2", "gemma2", "gemma3", "olmo2"])
def test_every_site_equals_the_bridges(bridge, monkeypatch, family):
    model, calls, read_blocks = Model(bridge(family, dtype="float32")), [], fused_pass.read_blocks
    monkeypatch.setattr(fused_pass, "read_blocks", lambda *arguments: calls.append(read_blocks(*arguments)))
    batch = Batch.of(question().options.prompts(tiny.PAIRS).tokenise(model.encoder).units, model.device)
    taps = {site: Tap(site) for site in fused_pass.FUSED_SITES & model.architecture.sites.keys()}
    with model.evaluating():
        (fused,), (hooked, _) = model.capture(batch, [taps]), model.capture(batch, [taps, {"pattern": Tap("pattern")}])
    assert len(calls) == 1
    torch.testing.assert_close(fused, hooked, rtol=1e-4, atol=1e-4)
