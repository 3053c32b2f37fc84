"""How `ff_maps` is measured and presented."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from analyses.questions.ff_maps.amplification import RESERVED
from analyses.questions.ff_maps.presentation import presentation
from analyses.questions.ff_maps.probe import Maps
from interp.data.words import BUILT_IN, Entry
from interp.errors import NormscopeError, UnsupportedError
from interp.measures.activation_slopes import activation_of
from interp.models.architecture.description import Architecture
from interp.results.presentation import Presentation
from interp.runner import Context, Options, Probe, Question


def _digest(entries: Sequence[Entry]) -> str:
    distinct = sorted({json.dumps(entry) for entry in entries})
    return f"{len(distinct)} entries, hash {hashlib.sha256(json.dumps(distinct).encode()).hexdigest()[:12]}"


class FFOptions(Options):
    layers: list[int] | None
    scopes: str
    keep_maps: int | None
    categories: Mapping[str, Any] | None
    full_matrix: bool


class FFMaps(Question):
    options: FFOptions
    sharded, unsaved = True, ("keep_maps",)

    def __init__(self, options: FFOptions, defaults: Mapping[str, Any]) -> None:
        super().__init__(options, defaults)
        self.layers, self.through_ff, self.categories = (
            options.layers,
            options.scopes == "all",
            options.categories or {},
        )
        if self.categories and not self.through_ff:
            raise NormscopeError('categories sorts the pairs that the MLP amplifies, so it needs scopes="all".')
        if taken := [name for name in self.categories if name in RESERVED]:
            raise NormscopeError(f"A category cannot be named {taken[0]!r}. Use any text but {', '.join(RESERVED)}.")

    @property
    def saved_options(self) -> dict[str, Any]:
        return super().saved_options | {"categories": {name: _digest(own) for name, own in self.categories.items()}}

    @property
    def presentation(self) -> Presentation:
        return presentation(
            by_layer=self.layers is None or len(self.layers) > 1, categories=[*BUILT_IN, *self.categories]
        )

    def check(self, architecture: Architecture) -> None:
        if self.layers and (last := self.layers[-1]) >= (depth := architecture.n_layers):
            raise UnsupportedError(f"layers includes {last}, but this model's layers are 0 to {depth - 1}.")
        if self.through_ff and not architecture.parallel:
            activation_of(architecture)

    def probe(self, context: Context) -> Probe:
        if any(norm.saturates for name, norm in context.model.norms.items() if ".attn." not in name):
            raise UnsupportedError(
                "Splitting a norm by source token needs one scale for each token. A DyT or a clamp has none."
            )
        layers = self.layers or list(range(context.model.n_layers))
        return Maps(context, layers, self.through_ff, self.options.keep_maps, self.categories, self.options.full_matrix)
