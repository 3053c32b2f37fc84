"""Run a group of prompt pairs, and run them again with activations of one prompt put into the other.

A group's prompts are aligned at their last token, and a column is one of their last `width` positions.
`partial_passes` has the fast way to do it, and `hooked_passes` the way on which the user's hooks fire.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batches import pad
from interp.data.pairs import Pair
from interp.models.architecture.attention import KeyValues
from interp.models.architecture.block import Residual
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Model

HEAD_SITES = ("z", "q", "k", "v")

Final = Float[Tensor, "row d_model"]  # The final norm's output at the last position.
Key = tuple[str, int]  # A site or a step, and its layer.


def parts_of(site: str, architecture: Architecture) -> int:
    """How many heads a site has, or 1. With grouped-query attention, `k` and `v` have fewer than `q`."""
    return 1 if site not in HEAD_SITES else architecture.n_kv_heads if site in ("k", "v") else architecture.n_heads


@dataclass
class Run:
    """One unpatched pass. A site's gradient is the gradient with respect to its `handle`."""

    final: Final = field(init=False)
    sites: dict[Key, Float[Tensor, "pair column width"]] = field(default_factory=dict)
    handles: dict[Key, Tensor] = field(default_factory=dict)
    inputs: list[Residual] = field(default_factory=list)  # Of each block, from which a patched pass resumes.
    steps: dict[Key, tuple[Tensor, ...]] = field(default_factory=dict)
    pasts: list[KeyValues] = field(default_factory=list)


@dataclass(frozen=True)
class Patches:
    """Each row is one patched pass, which replaces some parts of a site in one column, or in all (-1)."""

    site: str
    pair: Int[Tensor, " row"]
    column: Int[Tensor, " row"]
    parts: Bool[Tensor, "row layer part"]

    def __getitem__(self, rows: Tensor | slice) -> "Patches":
        return Patches(self.site, self.pair[rows], self.column[rows], self.parts[rows])

    @property
    def first_layer(self) -> Int[Tensor, " row"]:
        return self.parts.any(-1).int().argmax(-1)

    def apply(self, layer: int, source: Float[Tensor, "pair column width"], x: Tensor) -> Tensor:
        """`x` holds the first rows and the last columns."""
        rows = self.parts[: len(x), layer].any(-1).nonzero()[:, 0]
        if not len(rows):
            return x
        chosen, columns = self[rows], torch.arange(source.shape[1], device=x.device)[-x.shape[1] :]
        here = (chosen.column[:, None] == columns) | (chosen.column[:, None] < 0)
        where = (here[..., None] & chosen.parts[:, None, layer])[..., None]
        shape = (*where.shape[:3], -1)
        patched = torch.where(where, source[chosen.pair, -x.shape[1] :].reshape(shape), x[rows].reshape(shape))
        return x.index_copy(0, rows, patched.view(len(rows), *x.shape[1:]))


class Patcher(ABC):
    width: int
    embedded: dict[str, Residual]  # For "clean" and "corrupt".
    #: Each pair's first column that can differ between its two prompts.
    first: Int[Tensor, " pair"]
    #: Whether only the last block's keys and values can carry another position to the answer.
    causal: bool

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        self.model, self.pairs, self.runner = model, pairs, model.runner
        self.budget = 1024 if model.device.type == "cpu" else 8192  # Tokens in one patched pass.
        self.tokens = {
            "clean": pad([pair.tokens for pair in pairs], model.device),
            "corrupt": pad([pair.corrupt for pair in pairs if pair.corrupt is not None], model.device),
        }

    @abstractmethod
    def run(self, embedded: Residual, sites: Collection[str], *, relevance: bool = False, steps: bool = False) -> Run:
        """Read `sites`, with handles if gradients are on. `steps` keeps what a linearised pass expands about."""

    @abstractmethod
    def patched(
        self, base: Run, source: Run, patches: Patches, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        """Some rows of `patches` at a time, and their outputs. Steps of the `linear` kinds become their tangents."""
