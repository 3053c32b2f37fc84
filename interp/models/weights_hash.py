"""The hash by which results and the cache of twins recognise a model's weights."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor

_DIGESTS: dict[str, str] = {}


def weights_digest(tensors: Iterable[Tensor]) -> str:
    """SHA-256 takes seconds, so weights that this process has seen are recognised by a far quicker checksum."""
    tensors = list(tensors)

    def digested(digest: Any) -> str:
        for tensor in tensors:
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    if (checksum := digested(xxhash.xxh3_128())) not in _DIGESTS:
        _DIGESTS[checksum] = digested(hashlib.sha256())
    return _DIGESTS[checksum]
