"""A run's state in one safetensors file, from which it resumes exactly."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from interp import processes
from interp.errors import NormscopeError
from interp.files import staged

#: For each step taken, its scalars by name.
History = list[dict[str, float]]

_FORMAT = "1"


@dataclass(frozen=True)
class Saving:
    """Where a run keeps its state. `key` stands for all that decides the run, so that no other run takes it up."""

    file: Path
    key: str
    every: float = 300  # seconds

    def history(self) -> History | None:
        """The steps that the saved state has taken, if there is one."""
        if not self.file.exists():
            return None
        try:
            with safe_open(self.file, "pt") as file:
                header = file.metadata() or {}
        except SafetensorError as error:
            raise NormscopeError(f"{self.file} is damaged ({error}). Delete it to start again.") from None
        if (header.get("format"), header.get("key")) != (_FORMAT, self.key):
            raise NormscopeError(
                f"{self.file} is the state of an unfinished run with another model, text or settings. "
                "Repeat that run's command to finish it, delete the file, or choose another folder."
            )
        return json.loads(header["history"])

    def restore(self, task: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        weights, moments = {}, {}  # type: ignore[var-annotated]
        for name, tensor in load_file(self.file).items():
            owner, rest = name.split("/", 1)
            if owner == "task":
                weights[rest] = tensor
            else:
                moments.setdefault(int(owner), {})[rest] = tensor.clone()  # The file is about to be replaced.
        task.load_state_dict(weights)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})

    def write(self, task: nn.Module, optimizer: torch.optim.Optimizer, history: History) -> None:
        """Save the weights, the optimiser and the history. Every process holds the same, so one writes them."""
        if not processes.is_main():
            return
        tensors = {f"task/{name}": tensor for name, tensor in task.state_dict().items()}
        for number, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{name}": tensor for name, tensor in state.items() if tensor is not None}
        seen = set()
        for name, tensor in tensors.items():  # safetensors refuses tied weights.
            address = tensor.untyped_storage().data_ptr()
            tensors[name] = (tensor.clone() if address in seen else tensor).contiguous()
            seen.add(address)
        with staged(self.file) as scratch:
            save_file(tensors, scratch, {"format": _FORMAT, "key": self.key, "history": json.dumps(history)})
