"""A LoRA adapter's folder, merged into its base model by peft."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from interp.errors import NormscopeError
from interp.models.formats.checkpoint import ADAPTER, ADAPTER_WEIGHTS, empty_model, quiet, read_json, weight_files

_UNREADABLE = (SafetensorError, pickle.UnpicklingError, OSError, EOFError, RuntimeError, ValueError, TypeError)


def _token_matrices(config: Any) -> list[str]:
    """What the keys of the embedding's weights contain, and then those of the unembedding's."""
    model = empty_model(config)
    paths = {module: f".{path}." for path, module in model.named_modules()}
    return [paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]]


@dataclass(frozen=True)
class Adapter:
    folder: Path
    name: str
    base: str  # The Hub name or the folder of the model that it was trained on.
    revision: str | None

    @classmethod
    def find(cls, folder: Path, name: str) -> "Adapter | None":
        """The adapter in a folder, or None if it holds none."""
        if not (folder / ADAPTER).exists():
            return None
        stored = read_json(folder / ADAPTER)
        if stored.get("peft_type") != "LORA":
            raise NormscopeError(
                f"{name} is a PEFT adapter of the type {stored.get('peft_type')!r}. Only LoRA adapters are merged here."
            )
        if weight_files(folder):
            raise NormscopeError(f"{name} holds both a whole model and an adapter. Give each a folder of its own.")
        if not any((folder / file).is_file() for file in ADAPTER_WEIGHTS):
            raise NormscopeError(f"{name} is a LoRA adapter with no weights: it lacks {ADAPTER_WEIGHTS[0]}.")
        if not isinstance(base := stored.get("base_model_name_or_path"), str) or not base:
            raise NormscopeError(f"{name} names no base model. Set base_model_name_or_path in its {ADAPTER}.")
        return cls(folder, name, base, stored.get("revision"))

    def vocabulary(self, config: Any) -> int:
        """The merged model's number of tokens. An adapter with added tokens stores the whole embedding."""
        import peft  # Here, because it takes seconds to import.

        path = _token_matrices(config)[0]
        try:
            weights = peft.load_peft_weights(str(self.folder), device="cpu")
        except _UNREADABLE as error:
            raise NormscopeError(f"The weights of {self.name} cannot be read ({type(error).__name__}).") from None
        whole = (tensor for key, tensor in weights.items() if path in key and key.endswith(".weight"))
        return max(map(len, whole), default=config.vocab_size)

    def _check_keys(self, report: Any, base: Any) -> None:
        """peft stores a resized embedding under several names, and reads only one of them."""
        repeated = _token_matrices(base.config)
        unread = [key for key in report.unexpected_keys if "lora_" in key or not any(x in key for x in repeated)]
        if report.missing_keys or unread:
            fault = f"{report.missing_keys[0]} is missing" if report.missing_keys else f"{unread[0]} has no place"
            raise NormscopeError(f"{self.name} cannot be merged into {self.base}: {fault}.")

    @torch.no_grad()
    def merged_into(self, base: Any) -> Any:
        """The base model, which this uses up, with the adapter's changes in its weights."""
        import peft

        try:
            with quiet(), torch.random.fork_rng(devices=[]):
                if (size := self.vocabulary(base.config)) != base.config.vocab_size:
                    base.resize_token_embeddings(size, mean_resizing=False)
                adapted = peft.PeftModel(base, peft.LoraConfig.from_pretrained(path := str(self.folder)))
                report = adapted.load_adapter(path, "default", torch_device="cpu", strict_adapter_check="ignore")
                self._check_keys(report, base)
                # A change to one of two tied matrices must not reach the other when it is merged.
                head = base.get_output_embeddings()
                head = head.get_base_layer() if hasattr(head, "get_base_layer") else head
                if isinstance(head, torch.nn.Linear):
                    head.weight = torch.nn.Parameter(head.weight.clone())
                merged = adapted.eval().merge_and_unload(safe_merge=True)
        except (torch.OutOfMemoryError, NormscopeError):
            raise
        except _UNREADABLE as error:
            raise NormscopeError(f"{self.name} cannot be merged into {self.base}: {error!s:.300}") from None
        embedding, head = merged.get_input_embeddings(), merged.get_output_embeddings()
        merged.config.tie_word_embeddings = tied = torch.equal(embedding.weight, head.weight)
        if tied:
            head.weight = embedding.weight
        return merged.requires_grad_().eval()
