"""Run a group of prompt pairs, and run them again with activations of one prompt put into the other.

A group is laid out as `layout` describes, and a column here is one of the last `width` of the layout's.
`partial_passes` has the fast way to do it, and `hooked_passes` the way on which the user's hooks fire.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import Unit
from interp.models.architecture.attention import KeyValues
from interp.models.architecture.block import Residual
from interp.models.architecture.changed_norms import Key, NormMode, NormRecord
from interp.models.lens.model import Model
from interp.models.memory import token_budget
from interp.patching.layout import Layout
from interp.patching.metrics import Final
from interp.patching.replacement import Replacement
from interp.patching.sites import Patches


@dataclass
class Run:
    """One unpatched pass. A site's gradient is the gradient with respect to its `handle`."""

    final: Final = field(init=False)
    sites: dict[Key, Float[Tensor, "pair column width"]] = field(default_factory=dict)
    handles: dict[Key, Tensor] = field(default_factory=dict)
    inputs: list[Residual] = field(default_factory=list)  # Of each block, from which a patched pass resumes.
    steps: dict[Key, tuple[Tensor, ...]] = field(default_factory=dict)
    pasts: list[KeyValues] = field(default_factory=list)
    record: NormRecord = field(default_factory=NormRecord)


class Passes(ABC):
    """Passes over one group of pairs or documents. `norms` is what the norms do in the changed ones."""

    width: int
    #: The first block's input for "clean" and, if the replacement comes from a prompt, for "corrupt".
    embedded: dict[str, Residual]
    #: Each pair's first column that a replacement can change.
    first: Int[Tensor, " pair"]
    #: Whether only the last block's keys and values can carry another position to the answer.
    causal: bool

    def __init__(
        self, model: Model, pairs: Sequence[Unit], metric: object, replacement: Replacement | None, norms: NormMode
    ) -> None:
        self.model, self.pairs, self.metric, self.norms = model, pairs, metric, norms
        self.replacement, self.layout = replacement or Replacement(), Layout(model, pairs, metric)
        self.budget = token_budget(model.architecture, model.device, self.layout.length)  # Tokens in one patched pass.
        clean, self.attention = self.layout.embed([pair.tokens for pair in pairs])
        self.embedded = {"clean": clean}
        if self.replacement.from_prompt:
            self.embedded["corrupt"] = self.layout.embed([self.replacement.prompt(pair) for pair in pairs])[0]

    @property
    def end(self) -> int:
        """The column after the prompts' last token."""
        return self.width - self.layout.tail

    def replacing(self, clean: Run, sites: Collection[str]) -> Run:
        """The activations that take the place of the clean run's, at `sites`."""
        if self.replacement.from_prompt:
            return self.run(self.embedded["corrupt"], sites)
        positions, constant = self.layout.positions, self.replacement.constant
        return Run({key: constant(*key, like, positions) for key, like in clean.sites.items() if key[0] in sites})

    @abstractmethod
    def run(
        self,
        embedded: Residual,
        sites: Collection[str],
        *,
        relevance: bool = False,
        steps: bool = False,
        untouched: Run | None = None,
    ) -> Run:
        """Read `sites`, with handles if gradients are on.

        `steps` keeps what a linearised pass expands about. With `untouched`, this is a changed run of that one.
        """

    @abstractmethod
    def patched(
        self, base: Run, source: Run, patches: Patches, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        """Some rows of `patches` at a time, and their outputs. Steps of the `linear` kinds become their tangents."""
