"""The hash of a model's weights: always their SHA-256, whatever was edited and wherever they are."""

import hashlib

import pytest
import torch
from simulated_device import simulated_devices

from interp.models.weights_hash import weights_digest


def literal(tensors):
    return hashlib.sha256(
        b"".join(x.cpu().contiguous().view(torch.uint8).numpy().tobytes() for x in tensors)
    ).hexdigest()


def swap_rows(weight):
    weight[[0, 1]] = weight[[1, 0]]


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_in_place_is_noticed(device, dtype):
    edits = [lambda w: w[3, 5].add_(1), lambda w: w[-1, -1].add_(1), lambda w: w[:, 1].neg_(), swap_rows]
    with simulated_devices():
        weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        tensors, seen = [weight, weight[:, 64:128], weight.T], set()
        for edit in [lambda _: None, *edits]:
            edit(weight.data)  # PyTorch's version counter does not see this.
            seen.add(found := weights_digest(tensors))
            assert found == literal(tensors)
        assert weights_digest(tensors[::-1]) == literal(tensors[::-1])
    assert len(seen) == 1 + len(edits)


def test_weights_that_were_hashed_before_stay_on_their_device():
    with simulated_devices() as device:
        weight = torch.arange(2**22, dtype=torch.float32, device="cuda:0")
        first, copied = weights_digest([weight]), device.bytes_to_host
        assert weights_digest([weight]) == first
    assert device.bytes_to_host - copied < weight.nbytes / 100
