"""Tokenised sequences and batches of them. A unit is one input: a document, a packed row or a pair."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.data.cells import Label
from interp.data.encoder import Encoder
from interp.errors import NormscopeError

PREVIEW = 200  # characters


class Identity(NamedTuple):
    """The digest of all of an input. Its first two parts are the same under any tokenizer, BOS or `max_tokens`."""

    text: str  # Of the whole document, or of the clean prompt.
    corrupt: str | None  # Of the corrupt prompt. A pair's mirror has the two the other way round.
    rest: str  # Of the tokens, the answers, what is scored, the roles, the group and the extra columns.


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True)
class Unit:
    """One sequence of tokens: a document, a packed row or a pair's clean prompt."""

    number: int
    digest: str  # Of the tokens, by which results are paired. Saved results hold it, so it must never change.
    text: str
    tokens: Int[np.ndarray, " position"]
    _: KW_ONLY
    whole_text: str | None = field(default=None, repr=False)  # Where `text` is only its start.
    group: str | None = None  # Units of one group are not independent. None for a unit that stands alone.
    extras: Mapping[str, Label] = field(default_factory=dict)  # The other columns of the user's row.
    scored: Bool[np.ndarray, " position"] | None = None  # The tokens whose prediction counts. None for all.
    token_types: Int[np.ndarray, " position"] | None = None  # Each token's segment, in a BERT sentence pair.

    @property
    def run_lengths(self) -> tuple[int, ...]:
        """The length of each text that may be run for this unit."""
        return (len(self.tokens),)

    @cached_property
    def identity(self) -> Identity:
        rest = json.dumps([self.digest, self.group, self.extras], sort_keys=True)
        return Identity(text_digest(self.whole_text or self.text), None, text_digest(rest))

    @property
    def known_as(self) -> tuple[str, str]:
        """`identity.text`, and then the digest in older circuit files, which knew a document by its start."""
        return self.identity.text, text_digest(self.text)


@dataclass(frozen=True)
class Tokenised:
    """The units that one tokenizer made of the input, and what was cut to make them."""

    units: Sequence[Unit]
    record: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Refuse a `group` column that holds a few repeated words: an interval would take each for one input."""
        groups = Counter(unit.group for unit in self.units if unit.group is not None)
        if 1 < len(groups) < min(6, groups.total()) and all(re.fullmatch(r"[^\d,]{2,}", name) for name in groups):
            raise NormscopeError(
                f"In the rows that were read, the column 'group' holds only {', '.join(map(repr, groups))}, and an "
                "interval counts each group as one input. Is it a condition? Then rename the column, and pass its "
                "name as by=. If the rows of each group do depend on each other, number the groups or read more rows."
            )

    def table(self) -> pd.DataFrame:
        """One row for each unit. Its hash matches it across checkpoints, so repeats of an input are numbered."""
        seen: Counter[str] = Counter()
        rows = []
        for unit in self.units:
            rows.append((unit.number, f"{unit.digest}-{seen[unit.digest]}", len(unit.tokens), unit.text[:PREVIEW]))
            seen[unit.digest] += 1
        return pd.DataFrame(rows, columns=["unit", "hash", "tokens", "text"])

    def extras(self) -> pd.DataFrame:
        """The user's extra columns, with a row for each unit, indexed by its number."""
        frame = pd.DataFrame([unit.extras for unit in self.units], [unit.number for unit in self.units], dtype=object)
        return pd.DataFrame({name: _one_type(frame[name]) for name in frame}, frame.index).rename_axis("unit")


def _one_type(column: pd.Series) -> pd.Series:
    """Numbers if every label spells one exactly, as 7 does and 007 does not; otherwise booleans or text.

    A CSV file then gives the same column as a JSON file.
    """
    given = column.dropna()
    text = given.map(str)
    numbers = pd.to_numeric(text, errors="coerce")
    whole = text.str.fullmatch(r"0|-?[1-9]\d{0,14}")
    if np.isfinite(numbers.astype(float)).all() and (whole | (numbers.astype(float).map(str) == text)).all():
        return numbers.reindex(column.index)
    if len(given) == len(column) and text.str.casefold().isin(["true", "false"]).all():
        return text.str.casefold() == "true"
    return text.reindex(column.index)


class Source(Protocol):
    """Input that has been read, but not yet tokenised."""

    @property
    def noun(self) -> str: ...

    @property
    def options(self) -> dict[str, Any]: ...

    def tokenise(self, encoder: Encoder) -> Tokenised: ...


def pad(sequences: Sequence[Int[np.ndarray, " _"]], device: torch.device) -> Int[Tensor, "row position"]:
    rows = [torch.from_numpy(tokens).long() for tokens in sequences]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)


@dataclass(frozen=True)
class Batch:
    """Rows padded on the right, so that column 0 is every row's first real token."""

    units: Sequence[Any]
    tokens: Int[Tensor, "row position"]
    lengths: Int[Tensor, " row"]

    @classmethod
    def of(cls, units: Sequence[Unit], device: torch.device) -> "Batch":
        lengths = torch.tensor([len(unit.tokens) for unit in units], device=device)
        return cls(units, pad([unit.tokens for unit in units], device), lengths)

    @property
    def positions(self) -> Int[Tensor, " position"]:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)

    @property
    def real(self) -> Bool[Tensor, "row position"]:
        return self.positions < self.lengths[:, None]

    @property
    def predicting(self) -> Bool[Tensor, "row position"]:
        """The positions that have a next token whose prediction counts."""
        predicting = self.positions < self.lengths[:, None] - 1
        if any(unit.scored is not None for unit in self.units):
            scored = [np.ones(len(unit.tokens), bool) if unit.scored is None else unit.scored for unit in self.units]
            predicting &= pad(scored, self.tokens.device).roll(-1, 1).bool()
        return predicting

    @property
    def token_types(self) -> Int[Tensor, "row position"] | None:
        """Each token's segment, or None if no row is a sentence pair."""
        if all(unit.token_types is None for unit in self.units):
            return None
        types = [np.zeros_like(unit.tokens) if unit.token_types is None else unit.token_types for unit in self.units]
        return pad(types, self.tokens.device)

    @property
    def next_tokens(self) -> Int[Tensor, "row position"]:
        return self.tokens.roll(-1, 1)

    def sum_rows(self, values: Tensor, where: Bool[Tensor, "row position"]) -> Tensor:
        """Add up `values`, which has one entry for each true cell of `where`, within each row, in float64."""
        totals = torch.zeros(len(self.units), *values.shape[1:], dtype=torch.float64)
        return totals.index_add_(0, where.nonzero()[:, 0].cpu(), values.cpu().double())

    def frame(
        self,
        axes: Mapping[str, Sequence[Any]],
        columns: Mapping[str, Tensor],
        keep: Bool[Tensor, " row"] | None = None,
    ) -> pd.DataFrame:
        """Tidy rows from tensors that broadcast to [row, *axes], for the rows in `keep`."""
        levels = {"unit": [unit.number for unit in self.units], **axes}
        shape = [len(level) for level in levels.values()]
        frame = pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)
        for name, values in columns.items():
            frame[name] = values.cpu().double().expand(shape).flatten().numpy()
        return frame if keep is None else frame[keep.cpu().repeat_interleave(len(frame) // shape[0]).numpy()]


def batches(units: Sequence[Unit], device: torch.device, batch_size: int | None, budget: int = 1024) -> Iterator[Batch]:
    """Batches of `batch_size` rows, or else of about `budget` tokens.

    The longest come first, so that little is padding and a batch too large for memory fails at once.
    """
    ordered = sorted(units, key=lambda unit: -len(unit.tokens))
    start = 0
    while start < len(ordered):
        rows = batch_size or max(1, budget // len(ordered[start].tokens))
        yield Batch.of(ordered[start : start + rows], device)
        start += rows
