"""Tensors kept on disk between passes, so that memory follows the batch and not the data set."""

from collections.abc import Hashable
from typing import IO

import safetensors.torch
import torch
from torch import Tensor

from interp.files import writing


class Spill:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[Hashable, tuple[int, int]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def put(self, key: Hashable, **tensors: Tensor) -> None:
        data = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        with writing("a temporary file (TMPDIR sets its folder)"):
            self._places[key] = (self._file.seek(0, 2), self._file.write(data))
            self._file.flush()

    def get(self, key: Hashable, device: torch.device) -> dict[str, Tensor]:
        start, size = self._places[key]
        self._file.seek(start)
        return {name: tensor.to(device) for name, tensor in safetensors.torch.load(self._file.read(size)).items()}
