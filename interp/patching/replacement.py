"""What an activation is replaced by.

corrupt    its value on the pair's corrupt prompt
resample   its value on another prompt or document of the input, drawn by the seed
mean       its mean over the tokens of the input's clean prompts or documents
zero       zero

The first token has a mean of its own. Its activations are often tens of times larger than all others, so one mean
would be wrong both there and everywhere else.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from interp import processes
from interp.data.batches import Batch, Unit
from interp.data.pairs import Pair
from interp.errors import NormscopeError
from interp.models.lens.model import Model, Tap
from interp.patching.layout import Tokens


def _joined(unit: Unit, others: Iterable[Unit]) -> Tokens:
    """As many tokens as `unit` has, from the others in turn. A prompt keeps a donor's end, and a document its start."""
    parts: list[Tokens] = []
    for other in others:
        parts.append(other.tokens[1:] if parts and len(other.tokens) > 1 else other.tokens)
        if sum(map(len, parts)) >= len(unit.tokens):
            break
    tokens, length = np.concatenate(parts), len(unit.tokens)
    return (
        np.concatenate([tokens[:1], tokens[len(tokens) - length + 1 :]]) if isinstance(unit, Pair) else tokens[:length]
    )


def _donors(units: Sequence[Unit], seed: int) -> dict[bytes, Tokens]:
    """For each distinct input, another of its length or else of the next length, whatever order they came in."""
    distinct = {unit.tokens.tobytes(): unit for unit in units}
    if len(distinct) < 2:
        raise NormscopeError(
            "ablation='resample' takes activations from another prompt or document, so it needs two different ones."
        )
    order = sorted(distinct, key=lambda key: (len(key), hashlib.sha256(b"%d " % seed + key).digest()))
    donors, place = dict[bytes, Tokens](), 0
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
    """The source of replacement activations for one checkpoint's whole input.

    If `from_prompt`, run `prompt(unit)` and take that run's activations. Otherwise `constant` has them.
    """

    def __init__(self, ablation: str = "corrupt", units: Sequence[Unit] = (), seed: int = 0) -> None:
        self.ablation, self.from_prompt = ablation, ablation in ("corrupt", "resample")
        self._donors = _donors(units, seed) if ablation == "resample" else {}
        self._means: dict[tuple[str, int], Float[Tensor, "first_or_later width"]] = {}

    def measure(self, model: Model, sites: Collection[str], batches: Iterable[Batch]) -> "Replacement":
        """Take the means at `sites`, if they are wanted, in one pass over `Context.batches`."""
        if self.ablation != "mean":
            return self
        totals: dict[str, Tensor] = {}
        for batch in batches:
            which = torch.stack([batch.real & (batch.positions == 0), batch.real & (batch.positions > 0)])

            def add(x: Tensor, which: Tensor = which) -> Tensor:
                x = x.flatten(2).masked_fill(~which.any(0)[..., None], 0)
                return einsum(which.to(x), x, "kind row position, row position width -> kind width")

            sums = model.capture(batch, [{site: Tap(site, keep=add) for site in sites}])[0]
            found = {site: torch.stack(sums[site]) for site in sites} | {"count": which.sum((1, 2))[:, None]}
            totals = {name: totals.get(name, 0) + x.cpu().double() for name, x in found.items()}
        shares = [share for share in processes.gathered([totals]) if share]
        totals = {name: torch.stack([share[name] for share in shares]).sum(0) for name in shares[0]}
        means = {site: totals[site] / totals["count"].clamp(min=1) for site in sites}
        self._means = {(site, layer): mean for site in sites for layer, mean in enumerate(means[site])}
        return self

    def prompt(self, unit: Unit) -> Tokens:
        """The tokens, as many as the unit's own, whose activations replace its own."""
        return self._donors[unit.tokens.tobytes()] if self.ablation == "resample" else vars(unit)["corrupt"]

    def changed(self, unit: Unit) -> int:
        """How many of a unit's last tokens a replacement can change: at least 1, and for a document all."""
        if not (self.from_prompt and isinstance(unit, Pair)):
            return len(unit.tokens)
        differences = np.flatnonzero(unit.tokens != self.prompt(unit)).tolist()
        return len(unit.tokens) - min(differences, default=len(unit.tokens) - 1)

    def constant(
        self, site: str, layer: int, like: Float[Tensor, "row column width"], positions: Int[Tensor, "row column"]
    ) -> Float[Tensor, "row column width"]:
        """The mean or the zeros that stand in for `like`, whose columns are at `positions` of their texts."""
        if self.ablation == "zero":
            return like.new_zeros(()).expand_as(like)
        return self._means[site, layer].to(like)[(positions > 0).long()]
