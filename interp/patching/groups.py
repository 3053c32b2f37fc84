"""Choose between the fast passes and the hooked ones for a checkpoint, and split its input into groups for them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from interp.data.batches import Batch, Unit
from interp.models.architecture.changed_norms import NormMode
from interp.models.lens.model import Model
from interp.models.memory import token_budget
from interp.patching.hooked_passes import HookedPasses, user_hooks
from interp.patching.layout import tail_of
from interp.patching.metrics import scorable
from interp.patching.partial_passes import PartialPasses
from interp.patching.passes import Passes
from interp.patching.replacement import Replacement


class Grouping:
    """Makes the passes for each group of one checkpoint's pairs or documents."""

    def __init__(
        self, model: Model, units: Sequence[Unit], metric: object, replacement: Replacement, norms: NormMode
    ) -> None:
        self.model, self.metric, self.replacement, self.norms = model, metric, replacement, norms
        #: Why the fast passes cannot serve this model, as the rest of a sentence about it. Empty if they can.
        self.obstacle = ""
        if hooks := user_hooks(model):
            shortest = [min(scorable(units) or units, key=lambda unit: len(unit.tokens))]
            HookedPasses(model, shortest, metric, replacement, norms).check()
            self.obstacle = f"has your hooks on {', '.join(hooks[:3])}{' and others' * (len(hooks) > 3)}"
        elif not model.blocks_match:
            self.obstacle = f"does not compute what a plain {model.architecture.name} with its weights would"

    def _columns(self, unit: Unit) -> tuple[int, int]:
        """How many of a unit's own tokens a patched pass may rerun, and how many of its answers'."""
        own = len(unit.tokens) if self.obstacle else self.replacement.changed(unit)
        return own + max(0, self.replacement.surplus(unit)), len(tail_of(unit, self.metric))

    def over(self, batches: Iterable[Batch]) -> Iterator[Passes]:
        """A group has prompts of one length under hooks, and otherwise like numbers of tokens to rerun."""
        kind = HookedPasses if self.obstacle else PartialPasses
        tokens = token_budget(self.model.architecture, self.model.device) // 4  # A gradient keeps far more of each.

        def key(unit: Unit) -> tuple[int, ...]:
            if self.obstacle:
                return *self._columns(unit), self.replacement.surplus(unit)
            return tuple(n.bit_length() for n in self._columns(unit))

        for batch in batches:
            for _, alike in groupby(sorted(scorable(batch.units), key=key, reverse=True), key):
                members = list(alike)
                size = max(1, tokens // max(sum(self._columns(unit)) for unit in members))
                for start in range(0, len(members), size):
                    yield kind(self.model, members[start : start + size], self.metric, self.replacement, self.norms)
