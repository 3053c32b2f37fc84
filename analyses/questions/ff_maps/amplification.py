"""FF amplification, by kind of pair and by pair of token types.

A corpus has about as many distinct pairs as it has pairs. So each document's sums go to disk, and are joined one
slice of the pairs at a time: the answer is exact, and memory does not follow the corpus.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from interp import processes
from interp.data.batches import Unit
from interp.data.words import BUILT_IN, Categories, Entry
from interp.measures.ranks import dot, standard_ranks
from interp.measures.source_tokens import Map
from interp.runner import Context

ADJACENT, RANDOM, NO_CATEGORY = "adjacent", "random", "other"
RESERVED = (*BUILT_IN, ADJACENT, RANDOM, NO_CATEGORY)
#: How many pairs each token of the vocabulary is in, as the target and as the source.
Totals = Float[np.ndarray, "2 vocab"]

TOP = 50
LEAST = 2  # A pair of types that is seen less often is not ranked.
AT_ONCE = 250_000  # Documents' pairs of types that are joined at once.
PMI_SAMPLE = 100_000  # Beyond this many pairs of types, the correlation with PMI is of a sample.


def _shares(found: Map) -> Float[np.ndarray, "query key"]:
    total = found.sum(1, keepdim=True)
    return (found / total.masked_fill(total == 0, 1)).cpu().numpy()


class TokenPairs:
    """One document's pairs of different positions that hold no special token, and that attention can join."""

    def __init__(self, unit: Unit, owner: "Amplification") -> None:
        tokens, positions = unit.tokens.astype(np.int64), np.arange(len(unit.tokens))
        plain, distance = ~np.isin(tokens, list(owner.categories.speller.special)), positions[:, None] - positions
        self.where = (
            plain[:, None] & plain & (distance > 0 if owner.context.model.architecture.causal else distance != 0)
        )
        masks = owner.categories(tokens.tolist()) | {ADJACENT: abs(distance) == 1, RANDOM: self.where}
        self.kinds = {name: mask[self.where] for name, mask in masks.items()}
        self.keys, self.types = np.unique((tokens[:, None] * owner.vocab + tokens)[self.where], return_inverse=True)
        self.sums: list[Float[np.ndarray, " type"]] = []

    def add(self, before: Map, after: Map) -> Iterator[dict[str, Any]]:
        """One layer's statistics, in percentage points. A random pair's expected value is the mean of all pairs."""
        gains = 100 * (_shares(after) - _shares(before))[self.where].astype(np.float64)
        self.sums.append(np.bincount(self.types, gains, len(self.keys)))
        for name, members in self.kinds.items():
            yield {"category": name, "gain": gains[members].sum(), "count": float(members.sum())}


@dataclass(frozen=True)
class _Types:
    """Ordered pairs of token types."""

    keys: Int[np.ndarray, " type"]  # target · vocabulary size + source
    documents: Int[np.ndarray, " type"]
    counts: Int[np.ndarray, "type kind"]  # The categories, then adjacent pairs, then all pairs.
    sums: Float[np.ndarray, "type layer"]

    def __getitem__(self, which: Any) -> "_Types":
        return _Types(*(getattr(self, column.name)[which] for column in fields(self)))

    @classmethod
    def join(cls, parts: Sequence["_Types"]) -> "_Types":
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def merged(self) -> "_Types":
        ordered = self[np.argsort(self.keys, kind="stable")]
        keys, starts = np.unique(ordered.keys, return_index=True)
        return _Types(keys, *(np.add.reduceat(x, starts) for x in (ordered.documents, ordered.counts, ordered.sums)))

    def score(self, layer: int) -> Float[np.ndarray, " type"]:
        """Each type's mean amplification."""
        return self.sums[:, layer] / self.counts[:, -1]

    def best(self, layer: int) -> Int[np.ndarray, " top"]:
        return np.lexsort((self.keys, -self.score(layer)))[:TOP]

    @property
    def labels(self) -> Int[np.ndarray, " type"]:
        """The first category that holds for at least half of a type's occurrences, or one past the last."""
        holds = 2 * self.counts[:, :-2] >= self.counts[:, -1:]
        return np.column_stack([holds, np.ones(len(self.keys), bool)]).argmax(1)


class Amplification:
    """Keeps each document's sums by pair of token types on disk, and ranks the pairs of any set of documents."""

    def __init__(self, context: Context, layers: Sequence[int], own: Mapping[str, Sequence[Entry]]) -> None:
        self.context, self.layers, self.vocab = context, layers, context.model.encoder.vocab_size
        self.categories = Categories(context.model.encoder, own)
        self.own, self.kinds = list(own), [*self.categories.names, ADJACENT, RANDOM]
        self.sizes: dict[int, int] = {}  # How many pairs of types each stored document has.
        self.overflowed: set[int] = set()

    def store(self, unit: Unit, document: TokenPairs) -> None:
        if not len(keys := document.keys):
            return
        counts = np.stack(
            [np.bincount(document.types[kind], minlength=len(keys)) for kind in document.kinds.values()], 1
        )
        columns = {"keys": keys, "counts": counts, "sums": np.stack(document.sums, 1)}
        self.context.spill.put(
            (self.context.label, unit.number), **{k: torch.from_numpy(x) for k, x in columns.items()}
        )
        self.sizes[unit.number] = len(keys)
        if not np.isfinite(columns["sums"]).all():
            self.overflowed.add(unit.number)

    def _read(self, units: Collection[int]) -> Iterator[_Types]:
        for number in self.sizes:
            if number in units:
                stored = self.context.spill.get((self.context.label, number), torch.device("cpu"))
                keys, counts, sums = (stored[name].numpy() for name in ("keys", "counts", "sums"))
                yield _Types(keys, np.ones_like(keys), counts, sums)

    def _slices(self, units: Collection[int]) -> Iterator[_Types]:
        """The types that occur often enough to be ranked, joined over the documents, a share of them at a time."""
        count = -(-sum(processes.gathered([self.sizes.get(number, 0) for number in units])) // AT_ONCE)
        for index in range(count):
            parts = [types[pd.util.hash_array(types.keys) % count == index] for types in self._read(units)]
            types = _Types.join(processes.gathered(parts)).merged()
            yield types[types.counts[:, -1] >= LEAST]

    def _totals(self, units: Collection[int]) -> Totals:
        totals = np.zeros((2, self.vocab))
        for types in self._read(units):
            for total, tokens in zip(totals, divmod(types.keys, self.vocab), strict=True):
                np.add.at(total, tokens, types.counts[:, -1])
        return np.sum(processes.gathered([totals]), 0)

    def _pmi(self, types: _Types, totals: Totals) -> Float[np.ndarray, " type"]:
        chance = totals[0, types.keys // self.vocab] * totals[1, types.keys % self.vocab]
        return np.log2(types.counts[:, -1] * totals[0].sum() / chance)

    def tables(self, units: Collection[int]) -> dict[str, pd.DataFrame]:
        totals = self._totals(units)
        if not all(processes.gathered([self.overflowed.isdisjoint(units)])):
            self.context.notes.append("No pairs are ranked, because the scores of some are not finite.")
            return {}
        names, indices = np.array([*self.categories.names, NO_CATEGORY], object), range(len(self.layers))
        groups = {RANDOM: np.zeros(len(names)), ADJACENT: np.zeros(len(names))}
        leaders: list[_Types] = []
        sample: list[_Types] = []
        for types in self._slices(units):
            groups[RANDOM] += np.bincount(types.labels, minlength=len(names))
            groups[ADJACENT] += np.bincount(types.labels[types.counts[:, -2] > 0], minlength=len(names))
            joined = _Types.join([*leaders, types])
            leaders = [joined[np.unique([joined.best(index) for index in indices])]]
            joined = _Types.join([*sample, types])
            sample = [joined[np.argsort(pd.util.hash_array(joined.keys + self.context.seed % 2**32))[:PMI_SAMPLE]]]
        if not groups[RANDOM].any():
            self.context.notes.append("No pair of tokens occurs twice, so no pairs are ranked. Add text.")
            return {}

        top, fractions, correlations = [], [], []
        pmi = standard_ranks(self._pmi(sample[0], totals))
        for index, layer in enumerate(self.layers):
            best = leaders[0][leaders[0].best(index)]
            top.append(self._listing(best, index).assign(pmi=self._pmi(best, totals), category=names[best.labels]))
            for group, counts in {"top": np.bincount(best.labels, minlength=len(names)), **groups}.items():
                found = zip(names, counts / counts.sum(), strict=True) if counts.any() else ()
                fractions += [(layer, group, name, fraction, int(counts.sum())) for name, fraction in found]
            ranks = standard_ranks(sample[0].score(index))
            correlations.append(
                (layer, np.nan if pmi is None or ranks is None else dot(pmi, ranks), len(sample[0].keys))
            )
        return {
            "top_pairs": pd.concat(top, ignore_index=True),
            "top_categories": pd.DataFrame(fractions, columns=["layer", "group", "category", "fraction", "types"]),
            "pmi": pd.DataFrame(correlations, columns=["layer", "rank_correlation", "types"]),
        }

    def _listing(self, best: _Types, index: int) -> pd.DataFrame:
        targets, sources = (self.context.model.encoder.pieces(ids.tolist()) for ids in divmod(best.keys, self.vocab))
        return pd.DataFrame(
            {
                "layer": self.layers[index],
                "rank": np.arange(len(targets)) + 1,
                "query_token": targets,
                "key_token": sources,
                "pair": [f"{a.strip(' ') or a} ← {b.strip(' ') or b}" for a, b in zip(targets, sources, strict=True)],
                "amplification": best.score(index),
                "count": best.counts[:, -1],
                "documents": best.documents,
            }
        )
