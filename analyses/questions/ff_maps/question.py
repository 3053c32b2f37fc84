"""The public function and its options."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Unpack

from analyses.questions.ff_maps.amplification import RESERVED
from analyses.questions.ff_maps.presentation import presentation
from analyses.questions.ff_maps.probe import Maps
from interp.data.texts import Texts
from interp.data.words import BUILT_IN, Entry
from interp.errors import NormscopeError, UnsupportedError, check_choice, check_count
from interp.models.architecture.families import Family
from interp.models.lens.block_activations import activation_of
from interp.results.presentation import Presentation
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Settings, answer, documented


@documented
def ff_maps(
    models: Models,
    texts: Texts | None = None,
    *,
    layers: Iterable[int] | None = None,
    scopes: Literal["all", "before_ff"] = "all",
    keep_maps: int | None = None,
    categories: Mapping[str, Iterable[str | tuple[str, str]]] | None = None,
    full_matrix: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Attention maps that follow each token's part through the residual, the norms and the feed-forward block.

    The time grows with the square of a document's length, so start with a small `max_tokens`.

    Args:
        layers: Which layers to split. By default, all.
        scopes: "before_ff" stops at the MLP's input, and costs little more than a forward pass.
        keep_maps: Keep whole maps for this many documents, from the first. By default three, or fewer if they are long.
        categories: Your own kinds of token pair, as in {"compound": ["soap opera"], "related": [("night", "week")]}.
        full_matrix: In a causal model, count the zeros above the diagonal in a change. It then shrinks about sevenfold.

    Tables: `maps`, `tokens`, `changes`, `mixing`, `sums`, `amplification`, `top_pairs`, `top_categories`, `pmi`,
    `cancellation`, `dimensions`, and `sentence`, which is the corner of the first document's maps that is drawn.
    """
    settings = Settings.of(options)
    question = FFMaps(_layers(layers), scopes, keep_maps, _categories(categories), full_matrix)
    return answer(question, models, settings.text(texts), settings)


def _layers(layers: Any) -> list[int] | None:
    if layers is None:
        return None
    if isinstance(layers, str) or not isinstance(layers, Iterable) or not (chosen := list(layers)):
        raise NormscopeError(f"layers is a list of layer numbers, such as [0, 5], not {layers!r}.")
    for layer in chosen:
        check_count("Each layer", layer, 0)
    return sorted(set(map(int, chosen)))


def _entry(name: str, entry: Any) -> Entry:
    words = [entry] if isinstance(entry, str) else list(entry) if isinstance(entry, Sequence) else []
    if len(words) != 2 - isinstance(entry, str) or not all(isinstance(word, str) and word.strip() for word in words):
        raise NormscopeError(f"The category {name!r} has {entry!r}, which is neither a phrase nor a pair of words.")
    return entry if isinstance(entry, str) else (words[0], words[1])


def _categories(categories: Any) -> dict[str, list[Entry]]:
    if categories is None:
        return {}
    if not isinstance(categories, Mapping):
        raise NormscopeError('categories maps each name to a list, as in {"compound": ["soap opera", "New York"]}.')
    checked = {}
    for name, entries in categories.items():
        if not isinstance(name, str) or not name.strip() or name in RESERVED:
            raise NormscopeError(f"A category cannot be named {name!r}. Use any text but {', '.join(RESERVED)}.")
        if isinstance(entries, str) or not isinstance(entries, Iterable) or not (listed := list(entries)):
            raise NormscopeError(f"The category {name!r} needs a list of phrases or word pairs, not {entries!r}.")
        checked[name] = [_entry(name, entry) for entry in listed]
    return checked


def _digest(entries: Sequence[Entry]) -> str:
    distinct = sorted({json.dumps(entry) for entry in entries})
    return f"{len(distinct)} entries, hash {hashlib.sha256(json.dumps(distinct).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class FFMaps(Question):
    layers: list[int] | None = None
    scopes: str = "all"
    keep_maps: int | None = None
    categories: dict[str, list[Entry]] = field(default_factory=dict)
    full_matrix: bool = False
    sharded = True

    def __post_init__(self) -> None:
        check_choice("scopes", self.scopes, ("all", "before_ff"))
        check_choice("full_matrix", self.full_matrix, (True, False))
        if self.keep_maps is not None:
            check_count("keep_maps", self.keep_maps, 0)
        if self.categories and self.scopes != "all":
            raise NormscopeError('categories sorts the pairs that the MLP amplifies, so it needs scopes="all".')

    @property
    def options(self) -> dict[str, Any]:
        """`keep_maps` changes no number, so results that differ in it can be compared."""
        return {
            "layers": self.layers,
            "scopes": self.scopes,
            "categories": {name: _digest(entries) for name, entries in self.categories.items()},
            "full_matrix": bool(self.full_matrix),
        }

    @property
    def presentation(self) -> Presentation:
        return presentation(
            by_layer=self.layers is None or len(self.layers) > 1, categories=[*BUILT_IN, *self.categories]
        )

    def check(self, family: Family, config: Any) -> None:
        if self.layers and (last := self.layers[-1]) >= (depth := config.num_hidden_layers):
            raise UnsupportedError(f"layers includes {last}, but this model's layers are 0 to {depth - 1}.")
        if self.scopes == "all" and not family.parallel:
            activation_of(config)

    def probe(self, context: Context) -> Probe:
        if any(norm.saturates for norm in context.model.norms.values()):
            raise UnsupportedError(
                "Splitting a norm by source token needs one scale for each token. A DyT or a clamp has none."
            )
        layers = self.layers or list(range(context.model.n_layers))
        return Maps(context, layers, self.scopes == "all", self.keep_maps, self.categories, self.full_matrix)
