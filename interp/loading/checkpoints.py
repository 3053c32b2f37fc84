"""Find a checkpoint, then open it. A run checks every name and input between the two, before it reads weights."""

import gc
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from interp import processes
from interp.data.texts import FITTING, load_texts
from interp.errors import NormscopeError, check_choice
from interp.loading import twins
from interp.loading.model_objects import InMemory, check_object, name_of
from interp.loading.names import Name, fetch
from interp.loading.twin_checksums import verified
from interp.models.architecture.description import Architecture
from interp.models.architecture.norms import check_ln_free_dtype
from interp.models.formats import checkpoint
from interp.models.formats.adapters import Adapter
from interp.models.formats.text_models import text_model
from interp.models.lens import own_tokenizer
from interp.models.lens.bridge import NO_HEAD, Origin, TransformerBridge, boot
from interp.models.lens.model import encoder_for
from interp.models.memory import room_for
from interp.removal.twin import Original, check_removable

Device = str | torch.device | None
DType = str | torch.dtype | None
DeviceMap = str | Mapping[str, int | str] | None

_DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


#: Weights of fewer bytes load in less time than a garbage collection takes.
_LARGE = 2**25


def _free_dropped_models(folder: Path) -> None:
    """A bridge is full of cycles, so a model that an earlier call dropped is freed first."""
    if sum(file.stat().st_size for file in checkpoint.weight_files(folder) if file.exists()) > _LARGE:
        gc.collect()


def pick_device(device: Device) -> torch.device:
    """CUDA if there is one, else the CPU. MPS is used only when asked for."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise NormscopeError(f"Unknown device {device!r}. Choose from: 'cpu', 'cuda', 'cuda:1', 'mps'.") from None
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    check_choice("device", chosen.type, counts)
    if (chosen.index or 0) >= counts[chosen.type]:
        raise NormscopeError(f"The device {str(chosen)!r} is not available on this machine.")
    return processes.own_device(chosen)


def _pick_dtype(dtype: DType) -> torch.dtype:
    name = str(dtype or "float32").removeprefix("torch.")
    check_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def _check_precision(name: str, manifest: dict[str, Any], dtype: torch.dtype) -> None:
    """A twin's sink is the small difference of large numbers, which rounding loses."""
    if manifest.get("sink_classifier") and dtype.itemsize < 4:
        raise NormscopeError(
            f"{name} marks its attention sinks by the small difference of two large neurons, which half precision "
            "loses. Use float32."
        )
    # Only the recipes that write marks keep a part of the sink's own token.
    if manifest.get("silenced_neurons") and "marks" in manifest and dtype == torch.bfloat16:
        raise NormscopeError(
            f"{name} keeps its first token as the small difference of large numbers, which bfloat16 loses, so short "
            "prompts would get wrong predictions. Use float32, or float16 after interp.fold_norms."
        )


@dataclass(frozen=True)
class Located:
    """A checkpoint whose files are on disk and whose configuration and tokenizer have been checked."""

    name: Name
    folder: Path
    commit: str | None
    config: Any
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype
    device_map: DeviceMap = None
    adapter: Adapter | None = None  # A LoRA adapter to merge. `folder` is then its base model's.

    def _read(self, folder: Path, name: str, dtype: torch.dtype, place: DeviceMap | torch.device) -> tuple[Any, bool]:
        module, has_head = checkpoint.read_model(folder, name, dtype, place)
        return self.adapter.merged_into(module) if self.adapter and folder == self.folder else module, has_head

    def original(self) -> Original:
        """The model to make a twin of."""
        _free_dropped_models(self.folder)
        module, has_head = self._read(self.folder, self.name.base, torch.float32, None)
        if not has_head:
            raise NormscopeError(f"{self.name.base} {NO_HEAD} for a twin to imitate.")
        return Original(module, self.tokenizer, self.name.base, self.commit)

    def _identity(self, original: Callable[[], Original]) -> twins.TwinSource:
        if self.adapter:
            weights_hash = original().weights_hash
        else:
            weights_hash = twins.remembered_hash(self.folder, lambda: original().weights_hash)
        return twins.TwinSource(weights_hash, self.config, encoder_for(Architecture(self.config), self.tokenizer))

    def is_made(self) -> bool:
        """False for a twin that is not in the cache yet."""
        recipe = self.name.recipe
        return not recipe or twins.find(self._identity(self.original), recipe, load_texts(FITTING)) is not None

    def weights_folder(self) -> Path:
        """The folder to read the weights from. A twin is made if need be, and only then is its original read."""
        if not (recipe := self.name.recipe):
            return self.folder
        original, documents = cache(self.original), load_texts(FITTING)
        identity = self._identity(original)
        folder = twins.find(identity, recipe, documents)
        folder = folder or twins.cached(original(), identity, recipe, documents, self.device)
        if recipe == "ln-free":
            twins.check_faithful(folder, self.name.base)
        return folder

    def manifest(self) -> dict[str, Any] | None:
        """What a twin says of how it was made. None for any other checkpoint."""
        return None if self.adapter and not self.name.recipe else checkpoint.read_manifest(self.weights_folder())

    def open(self) -> TransformerBridge:
        folder, name = self.weights_folder(), str(self.name)
        manifest = checkpoint.read_manifest(folder)
        _check_precision(name, manifest or {}, self.dtype)
        _free_dropped_models(folder)
        # MPS shares the host's memory, so only a CUDA device gains from being read into.
        place = self.device_map or (self.device if self.device.type == "cuda" else None)
        whole = self.device_map is None and self.device.type != "cpu"
        weights = checkpoint.empty_model(self.config).num_parameters() if whole else 0
        with room_for(name, weights, self.dtype, self.device) if whole else nullcontext():
            module, has_head = self._read(folder, name, self.dtype, place)
            twin = None if self.adapter and not self.name.recipe else manifest
            return boot(module, self.tokenizer, Origin(name, self.commit, has_head, twin, folder), self.device)


def _fetch_checked(name: Name) -> tuple[Path, str | None]:
    described = fetch(name, weights=False)[0]
    if described.resolve().parent == twins.cache_folder().resolve():
        verified(described)
    checkpoint.check_architecture(described)  # Before gigabytes are downloaded.
    return fetch(name)


def locate(
    name: str | os.PathLike[str],
    *,
    device: Device = None,
    dtype: DType = None,
    revision: str | None = None,
    tokenizer: Any = None,
    device_map: DeviceMap = None,
) -> Located:
    if isinstance(name, PreTrainedModel | TransformerBridge):
        raise NormscopeError(f"This needs a checkpoint's Hub name or folder, not a loaded {type(name).__name__}.")
    if not isinstance(name, str | os.PathLike):
        raise NormscopeError(
            f"A checkpoint is a Hub name, a folder, a transformers model or a TransformerBridge, not a "
            f"{type(name).__name__}."
        )
    if device is not None and device_map is not None:
        raise NormscopeError("Give device or device_map, not both.")
    parsed, on, precision = Name.parse(name, revision), pick_device(device), _pick_dtype(dtype)
    if parsed.recipe is not None:
        twins.check_cacheable(parsed.recipe)
    folder, commit = _fetch_checked(parsed)
    if adapter := Adapter.find(folder, parsed.base):
        if device_map is not None:
            raise NormscopeError(f"{parsed.base} is a LoRA adapter, which is merged on one device. Drop device_map.")
        try:
            folder = _fetch_checked(Name(adapter.base, adapter.revision))[0]
            config = checkpoint.read_config(folder, adapter.base)
        except NormscopeError as error:
            raise NormscopeError(f"{parsed.base} is a LoRA adapter, and its base model did not open. {error}") from None
        config.vocab_size = adapter.vocabulary(config)
        if tokenizer is None and checkpoint.has_tokenizer(adapter.folder):
            tokenizer = adapter.folder
    else:
        config = checkpoint.read_config(folder, parsed.base)
    if parsed.recipe:
        check_removable(config, parsed.base)
    if parsed.recipe or Architecture(config).ln_free:
        check_ln_free_dtype(precision)

    if tokenizer is None and parsed.published:
        tokenizer = "gpt2"  # They were all trained with it, and need not carry its files.
    if tokenizer is None:
        tokenizer = checkpoint.read_tokenizer(folder, parsed.base)
        if (folder / checkpoint.MANIFEST).is_file():  # Earlier releases saved a bridge's tokenizer with its twin.
            own_tokenizer.mark_if_edited(tokenizer)
    tokenizer = resolve_tokenizer(tokenizer)
    return Located(parsed, folder, commit, config, tokenizer, on, precision, device_map, adapter)


def in_memory(
    model: PreTrainedModel, *, device: Device, dtype: DType, tokenizer: Any, share_weights: bool = False
) -> InMemory:
    """Check a transformers model, and find the tokenizer that lies where the model was loaded from."""
    model = text_model(model)
    check_object(model)
    if tokenizer is None:
        source = Name(model.name_or_path, getattr(model.config, "_commit_hash", None))
        try:
            tokenizer = (
                resolve_tokenizer("gpt2")
                if source.published
                else checkpoint.read_tokenizer(fetch(source, weights=False)[0], source.source)
            )
        except NormscopeError as error:
            reason = error if model.name_or_path else "It was not loaded from a checkpoint."
            raise NormscopeError(f"To open {name_of(model)}, give its tokenizer=. {reason}") from None
    on, precision = None if device is None else pick_device(device), None if dtype is None else _pick_dtype(dtype)
    return InMemory(model, resolve_tokenizer(tokenizer), on, precision, share_weights)


def resolve_tokenizer(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        return checkpoint.read_tokenizer(fetch(Name.parse(tokenizer), weights=False)[0], str(tokenizer))
    if not hasattr(tokenizer, "all_special_ids"):
        raise NormscopeError(f"tokenizer takes a name, a folder or a transformers tokenizer, not {tokenizer!r:.60}.")
    return own_tokenizer.unedited(tokenizer)


def load(
    name: str | os.PathLike[str] | PreTrainedModel,
    *,
    device: Device = None,
    dtype: DType = None,
    revision: str | None = None,
    tokenizer: Any = None,
    device_map: DeviceMap = None,
) -> TransformerBridge:
    """Open a checkpoint as a TransformerLens bridge, in eval mode and with its weights as stored.

    Args:
        name: `source[@revision][:recipe]`. The source is a folder, a Hub name, or a short name such as
            `paper-small-ln-free`. A LoRA adapter is merged into its base model.
            With `:ln-free`, normscope's LN-free twin is made on first use and cached.
            Or a transformers model, which is copied, and keeps its device and dtype unless you give others.
        device: By default CUDA if there is one, else the CPU.
        dtype: By default float32, whatever the checkpoint stores.
        revision: A Hub branch, tag or commit.
        tokenizer: A name, a folder or a tokenizer, for a checkpoint that has none of its own.
        device_map: In place of `device`, for a model too large for one. It is passed to transformers.

    Returns:
        A `TransformerBridge`, which every analysis takes in place of a name.

    Example:
        >>> model = interp.load("gpt2")
        >>> logits, cache = model.run_with_cache("The harbour was quiet")
    """
    if not isinstance(name, PreTrainedModel):
        options = {"device": device, "dtype": dtype, "revision": revision, "device_map": device_map}
        return locate(name, tokenizer=tokenizer, **cast(Any, options)).open()
    if revision is not None or device_map is not None:
        raise NormscopeError("revision and device_map apply to a checkpoint given by name, not to a loaded model.")
    return in_memory(name, device=device, dtype=dtype, tokenizer=tokenizer).open()
