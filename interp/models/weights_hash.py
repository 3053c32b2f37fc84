"""The hash by which results and the cache of twins recognise a model's weights.

It is a SHA-256, which takes seconds and needs the weights on the host. It is therefore computed once, and found again
by a checksum that is taken where the weights are. Every call reads them all, because PyTorch's version counters miss an
edit through `.data`.
"""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from jaxtyping import Int, UInt8
from torch import Tensor

_DIGESTS: dict[str, str] = {}
#: A device sums words in rows of this length. It is prime, so that no row or column of a matrix lines up with it.
_ROW = 4093
_CHUNK = 4096 * _ROW  # Words that are summed at once.


def _memory(tensor: Tensor) -> UInt8[Tensor, " byte"]:
    """The whole storage that a tensor is a view of."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0).view(torch.uint8)


def _sums(memory: UInt8[Tensor, " byte"]) -> Int[Tensor, " sum"]:
    """Exact sums of the memory's words, by row and by column. They change when values change or move."""
    whole = len(memory) - len(memory) % (4 * _ROW)
    sums = [memory[whole:].long()]
    for chunk in memory[:whole].view(torch.int32).split(_CHUNK):
        rows = chunk.view(-1, _ROW).long()
        sums += [rows.sum(0), rows.sum(1)]
    return torch.cat(sums)


def _checksum(tensor: Tensor) -> bytes:
    memory = _memory(tensor)
    return xxhash.xxh3_128_digest((memory if memory.is_cpu else _sums(memory).cpu()).numpy().data)


def _fingerprint(tensors: list[Tensor]) -> str:
    """Each storage is read once and in place, however many tensors are tied to it or are slices of it."""
    places = [(tensor.device, tensor.untyped_storage().data_ptr()) for tensor in tensors]
    distinct = dict(zip(places, tensors, strict=True))
    threads = torch.get_num_threads()
    if threads > 1 and all(tensor.is_cpu for tensor in tensors):
        with ThreadPoolExecutor(threads) as pool:
            found = list(pool.map(_checksum, distinct.values()))
    else:
        found = list(map(_checksum, distinct.values()))
    checksums = dict(zip(distinct, found, strict=True))
    views = [
        (checksums[at], x.dtype, x.shape, x.stride(), x.storage_offset()) for at, x in zip(places, tensors, strict=True)
    ]
    return xxhash.xxh3_128_hexdigest(repr(views).encode())


def sha256_of(tensors: Iterable[Tensor]) -> str:
    """The hash itself. One tensor is on the host at a time."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def weights_digest(tensors: Iterable[Tensor], offloaded: Callable[[Tensor], Tensor] | None = None) -> str:
    """The SHA-256 of the tensors' values, in order. `offloaded` gives the values of one that is on the meta device."""
    tensors = list(tensors)
    if offloaded and any(tensor.is_meta for tensor in tensors):
        return sha256_of(offloaded(tensor) if tensor.is_meta else tensor for tensor in tensors)
    if (fingerprint := _fingerprint([tensor.detach() for tensor in tensors])) not in _DIGESTS:
        _DIGESTS[fingerprint] = sha256_of(tensors)
    return _DIGESTS[fingerprint]
