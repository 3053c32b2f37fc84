"""A direction from pairs, as the difference of means (Marks and Tegmark, arXiv 2310.06824), with cross-fitting.

A pair's own difference is a part of the mean, so steering it with that mean would flatter the direction. Each input
therefore has a *fold*, which is left out of its mean: the fitting pairs that contain its prompt or share its group.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch, Unit
from interp.data.pairs import Pair
from interp.data.positions import Places, positions_at
from interp.errors import NormscopeError
from interp.models.architecture.changed_norms import Key
from interp.models.lens.model import Model, Tap


class FittingPairs:
    """Tokenised pairs, with the positions at which they are read. It needs no weights."""

    def __init__(self, pairs: Sequence[Pair], at: Places) -> None:
        self.pairs, self._containing = pairs, defaultdict[object, set[int]](set)
        #: By a pair's number, the positions that are read in its clean prompt and in its corrupt one.
        self.positions = {pair.number: self._read_at(pair, at) for pair in pairs}
        for index, pair in enumerate(pairs):
            for key in {pair.tokens.tobytes(), pair.swapped.tokens.tobytes(), pair.group} - {None}:
                self._containing[key].add(index)

    @staticmethod
    def _read_at(pair: Pair, at: Places) -> tuple[np.ndarray, np.ndarray]:
        clean = np.array(positions_at(pair, at, "MeanDifference's at"))
        matched = pair.partners[clean] >= 0
        if at is not None and not matched.all():
            raise NormscopeError(
                f"MeanDifference reads position {clean[~matched][0]} of pair {pair.number}, which has no partner in "
                "the corrupt prompt. Of a span that differs, name the last token."
            )
        return clean[matched], pair.partners[clean[matched]]

    def fold(self, unit: Unit) -> tuple[int, ...]:
        """The fitting pairs that must not shape the direction with which `unit` is edited."""
        keys = [unit.tokens.tobytes(), unit.group if isinstance(unit, Pair) else None]
        fold = {index for key in keys for index in self._containing.get(key, ())}
        if len(fold) == len(self.pairs):
            raise NormscopeError(
                f"Every pair of the MeanDifference contains the prompt of input {unit.number}, or is of its group. An "
                "input never scores a direction that it helped to fit, so give more pairs, in more than one group."
            )
        return tuple(sorted(fold))


def _read(model: Model, batch: Batch, positions: Sequence[np.ndarray], keys: Collection[Key]) -> dict[Key, Tensor]:
    """Each row's mean activation over its `positions`."""
    weights = torch.zeros(batch.tokens.shape, dtype=torch.float64)
    for row, own in zip(weights, positions, strict=True):
        row[torch.as_tensor(own)] = 1 / len(own)

    def mean(x: Tensor) -> Tensor:
        return einsum(weights.to(x), x.flatten(2), "row position, row position width -> row width").cpu()

    found = model.capture(batch, [{"": Tap(site, [layer], mean)} for site, layer in keys])
    return {key: activations[""][0] for key, activations in zip(keys, found, strict=True)}


class FittedDifference:
    """Each fitting pair's clean minus corrupt activation in one checkpoint, at `keys`."""

    def __init__(self, fitting: FittingPairs, model: Model, keys: Collection[Key], batches: Iterable[Batch]) -> None:
        self.fitting, pieces, numbers = fitting, defaultdict(list), list[int]()
        for batch in batches:
            at_clean, at_corrupt = zip(*(fitting.positions[pair.number] for pair in batch.units), strict=True)
            clean = _read(model, batch, at_clean, keys)
            corrupt = _read(model, Batch.of([pair.swapped for pair in batch.units], model.device), at_corrupt, keys)
            numbers += [pair.number for pair in batch.units]
            for key in keys:
                pieces[key].append(clean[key] - corrupt[key])
        order = torch.tensor(numbers).argsort()
        self._differences = {key: torch.cat(pieces.pop(key))[order] for key in keys}
        self._totals = {key: x.sum(0, dtype=torch.float64) for key, x in self._differences.items()}

    def mean(self, key: Key, without: Sequence[int] = ()) -> Float[Tensor, " width"]:
        left_out = self._differences[key][list(without)].sum(0, dtype=torch.float64)
        return (self._totals[key] - left_out) / (len(self.fitting.pairs) - len(without))

    def cross_fitted(self, key: Key, units: Sequence[Unit]) -> Float[Tensor, "unit width"]:
        folds = [self.fitting.fold(unit) for unit in units]
        means = {fold: self.mean(key, fold) for fold in set(folds)}
        return torch.stack([means[fold] for fold in folds])

    def cancels(self, key: Key) -> bool:
        """Whether the mean is no longer than its own standard error, as when half the pairs point the other way."""
        differences, mean = self._differences[key], self.mean(key)
        count = len(differences)
        squared_error = (differences - mean).square().sum() / max(1, count * (count - 1))
        return bool(mean.square().sum() <= squared_error)
