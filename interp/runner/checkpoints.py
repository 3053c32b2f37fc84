"""The checkpoints of a run, each with its label and its tokens, checked before any weights are read."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from transformers import PreTrainedModel

from interp.data.batches import Source, Tokenised
from interp.data.encoder import Encoder
from interp.errors import NormscopeError
from interp.loading.checkpoints import in_memory, locate
from interp.models.architecture.description import Architecture
from interp.models.lens.bridge import TransformerBridge, origin_of
from interp.models.lens.model import Model, encoder_for
from interp.results.result import unique_label
from interp.runner.options import Options

Checkpoint: TypeAlias = str | os.PathLike[str] | PreTrainedModel | TransformerBridge
Models: TypeAlias = Checkpoint | Iterable[Checkpoint] | Mapping[str, Checkpoint]
_LOADING = ("device", "dtype", "tokenizer")


@dataclass(frozen=True)
class PreparedCheckpoint:
    """A checkpoint that has passed every check that needs no weights."""

    label: str
    architecture: Architecture
    encoder: Encoder
    tokenised: Tokenised
    open: Callable[[], Model]
    by_name: bool
    #: A twin's manifest, or None. The twin is made if need be, and no bridge is booted.
    manifest: Callable[[], dict[str, Any] | None]


def _prepare(
    label: str | None, model: Checkpoint, taken: list[str], source: Source, options: Options
) -> PreparedCheckpoint:
    if isinstance(model, TransformerBridge):
        view = Model(model)
        name, architecture, encoder = view.origin.name, view.architecture, view.encoder
        opener, manifest = lambda: Model(model), lambda: origin_of(model).twin
    else:
        loading = {name: getattr(options, name) for name in _LOADING}
        is_object = isinstance(model, PreTrainedModel)
        located = in_memory(model, share_weights=True, **loading) if is_object else locate(model, **loading)
        name, architecture, opener = str(located.name), Architecture(located.config), lambda: Model(located.open())
        encoder, manifest = encoder_for(architecture, located.tokenizer), located.manifest
    label = unique_label(name if label is None else label, taken)
    try:
        by_name = not isinstance(model, TransformerBridge)
        return PreparedCheckpoint(label, architecture, encoder, source.tokenise(encoder), opener, by_name, manifest)
    except NormscopeError as error:
        raise NormscopeError(f"{label}: {error}") from None


def prepare_checkpoints(models: Models, source: Source, options: Options) -> list[PreparedCheckpoint]:
    labelled: list[tuple[str | None, Any]]
    if isinstance(models, Mapping):
        labelled = [(str(label), model) for label, model in models.items()]
    elif isinstance(models, str | os.PathLike | TransformerBridge) or not isinstance(models, Iterable):
        labelled = [(None, models)]
    else:
        labelled = [(None, model) for model in models]
    if not labelled:
        raise NormscopeError("No checkpoints were given.")
    loading = [name for name in _LOADING if getattr(options, name) is not None]
    if loading and all(isinstance(model, TransformerBridge) for _, model in labelled):
        raise NormscopeError(f"{loading[0]}= applies to checkpoints given by name. Pass it to interp.load instead.")
    checkpoints: list[PreparedCheckpoint] = []
    for label, model in labelled:
        checkpoints.append(_prepare(label, model, [checkpoint.label for checkpoint in checkpoints], source, options))
    return checkpoints
