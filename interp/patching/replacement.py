"""What an activation is replaced by.

corrupt         its value on the pair's corrupt prompt
resample        its value on another prompt or document of the input, drawn by the seed
mean            its mean over the tokens of the input's clean prompts or documents
position_mean   its mean at that role or position, over the corrupt prompts if there are any
zero            zero
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from interp.data.batches import Batch, Unit
from interp.data.pairs import Pair
from interp.errors import NormscopeError
from interp.models.lens.model import Model
from interp.patching.layout import PromptTokens
from interp.patching.means import Means, PositionMeans, TokenMeans

#: How titles name each replacement.
ABLATIONS = {
    "corrupt": "Corrupt ablation",
    "resample": "Resample ablation",
    "mean": "Mean ablation",
    "position_mean": "Position-mean ablation",
    "zero": "Zero ablation",
}


def _joined(unit: Unit, others: Iterable[Unit]) -> PromptTokens:
    """As many tokens as `unit` has, from the others in turn. A prompt keeps a donor's end, and a document its start."""
    parts: list[PromptTokens] = []
    for other in others:
        parts.append(other.tokens[1:] if parts and len(other.tokens) > 1 else other.tokens)
        if sum(map(len, parts)) >= len(unit.tokens):
            break
    tokens, length = np.concatenate(parts), len(unit.tokens)
    return (
        np.concatenate([tokens[:1], tokens[len(tokens) - length + 1 :]]) if isinstance(unit, Pair) else tokens[:length]
    )


def _donors(units: Sequence[Unit], seed: int) -> dict[bytes, PromptTokens]:
    """For each distinct input, another of its length or else of the next length, whatever order they came in."""
    distinct = {unit.tokens.tobytes(): unit for unit in units}
    if len(distinct) < 2:
        raise NormscopeError(
            "ablation='resample' takes activations from another prompt or document, so it needs two different ones."
        )
    order = sorted(distinct, key=lambda key: (len(key), hashlib.sha256(b"%d " % seed + key).digest()))
    donors, place = dict[bytes, PromptTokens](), 0
    for _, group in groupby(order, len):
        alike = list(group)
        place += len(alike)
        if len(alike) > 1:
            donors |= {key: distinct[donor].tokens for key, donor in zip(alike, alike[1:] + alike[:1], strict=True)}
            continue
        unit = distinct[alike[0]]
        # After the longest come the next longest, as often as it takes.
        others = order[place : place + 1] or order[-2::-1] * len(unit.tokens)
        donors[alike[0]] = _joined(unit, (distinct[key] for key in others))
    return donors


class Replacement:
    """The source of replacement activations for one checkpoint's whole input. `Passes.replacing` gives them.

    If `from_prompt`, they are those of `prompt(unit)`. Otherwise they are `means`, or else zeros.
    """

    def __init__(self, ablation: str = "corrupt", units: Sequence[Unit] = (), seed: int = 0) -> None:
        self.ablation, self.from_prompt = ablation, ablation in ("corrupt", "resample")
        self._donors = _donors(units, seed) if ablation == "resample" else {}
        self.means: Means | None = None
        if ablation in ("mean", "position_mean"):
            self.means = TokenMeans() if ablation == "mean" else PositionMeans(units)
        #: For an analysis that edits only some positions, the first of them in each unit, by the unit's number.
        self.first_edit: dict[int, int] = {}

    def measure(self, model: Model, sites: Collection[str], batches: Iterable[Batch]) -> "Replacement":
        """Take the means at `sites`, if they are wanted."""
        if self.means:
            self.means.measure(model, sites, batches)
        return self

    def prompt(self, unit: Unit) -> PromptTokens:
        """The tokens whose activations replace the unit's own. Only a corrupt prompt can have another length."""
        return self._donors[unit.tokens.tobytes()] if self.ablation == "resample" else vars(unit)["corrupt"]

    def surplus(self, unit: Unit) -> int:
        """How many more tokens `prompt` has than the unit. It is negative if it has fewer."""
        return len(self.prompt(unit)) - len(unit.tokens) if self.from_prompt else 0

    def changed(self, unit: Unit) -> int:
        """How many of a unit's last tokens a changed run can differ in: at least 1, and for a document all."""
        length = len(unit.tokens)
        if not isinstance(unit, Pair):
            return length
        if not self.from_prompt:
            return length - self.first_edit.get(unit.number, 0)
        differing = unit.changed if self.ablation == "corrupt" else replace(unit, corrupt=self.prompt(unit)).changed
        return max(differing, length - self.first_edit.get(unit.number, length))
