"""A task in GLUE's format: a sentence or a pair of them, and a class or a score."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from interp.data.batches import PREVIEW, Tokenised, Unit
from interp.data.cells import text_in
from interp.data.encoder import Encoder
from interp.data.rows import read_records
from interp.errors import NormscopeError

#: The text columns of GLUE's tasks, as the Hub names them. Pairs come first.
_COLUMNS = [
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("sentence",),
    ("text",),
]


@dataclass(frozen=True)
class Example:
    where: str
    texts: tuple[str, ...]
    label: int | float | str


def _label(where: str, value: Any) -> int | float | str:
    if isinstance(value, str) and value.strip():  # As every cell of a CSV file is.
        for kind in (int, float):
            try:
                return _label(where, kind(value))
            except NormscopeError:
                raise
            except ValueError:
                continue
        if re.fullmatch(r"[-+]?\d+,\d+", value.strip()):
            raise NormscopeError(f"{where}: the label {value!r} has a comma. Write a score with a decimal point.")
        return value.strip()
    if not isinstance(value, Real) or not math.isfinite(value):
        raise NormscopeError(f"{where}: the label must be a class or a number, not {value!r}.")
    if isinstance(value, Integral) and int(value) < 0:
        raise NormscopeError(f"{where}: the label is {value}, as in GLUE's unlabelled test splits. Use validation.")
    return int(value) if isinstance(value, Integral) else float(value)


def _examples(source: Any, noun: str) -> list[Example]:
    rows = read_records(source, ["label"], ["label", *(name for names in _COLUMNS for name in names)], noun)
    where, first = rows[0]
    columns = next((names for names in _COLUMNS if set(names) <= set(first)), None)
    if columns is None or "label" not in first:
        raise NormscopeError(
            f"{where}: expected a label column, and one of: {'; '.join(' and '.join(names) for names in _COLUMNS)}. "
            f"Columns found: {', '.join(map(str, first))}."
        )
    examples = []
    for where, row in rows:
        texts = tuple(text_in(where, name, row.get(name)) for name in columns)
        if not all(text.strip() for text in texts):
            raise NormscopeError(f"{where}: {' or '.join(columns)} is empty.")
        examples.append(Example(where, texts, _label(where, row.get("label"))))
    return examples


@dataclass(frozen=True)
class LabelledTask:
    """The runner's input: a unit for each validation example. With no `classes`, the labels are scores."""

    train: Sequence[Example]
    validation: Sequence[Example]
    classes: list[Any]
    max_tokens: int
    max_docs: int | None
    bos: bool | None
    noun: str = "example"

    @classmethod
    def read(
        cls, train: Any, validation: Any, max_tokens: int, max_docs: int | None, bos: bool | None
    ) -> "LabelledTask":
        fitted, held = _examples(train, "training example"), _examples(validation, "validation example")[:max_docs]
        if len(fitted[0].texts) != len(held[0].texts):
            raise NormscopeError(
                "One of the training and validation sets has pairs of sentences, and the other has not."
            )
        kinds = {type(example.label) for example in [*fitted, *held]}
        if str in kinds and len(kinds) > 1:
            named = next(example for example in [*fitted, *held] if isinstance(example.label, str))
            raise NormscopeError(
                f"{named.where}: the label is {named.label!r}, but others are numbers. Use only names or only numbers."
            )
        if float in kinds and {example.label for example in [*fitted, *held]} == {0, 1}:
            # pandas writes a column of classes as 0.0 and 1.0 once it has held a missing value.
            fitted, held = ([replace(one, label=int(one.label)) for one in part] for part in (fitted, held))
            kinds = {int}
        labels = sorted({example.label for example in fitted})
        if len(labels) < 2:
            raise NormscopeError(f"Every training example has the label {labels[0]!r}, so there is nothing to learn.")
        for example in held if float not in kinds else ():
            if example.label not in labels:
                raise NormscopeError(f"{example.where}: no training example has the label {example.label!r}.")
        return cls(fitted, held, [] if float in kinds else labels, max_tokens, max_docs, bos)

    @property
    def options(self) -> dict[str, Any]:
        digest = hashlib.sha256(json.dumps([[example.texts, example.label] for example in self.train]).encode())
        own = {"max_tokens": self.max_tokens, "max_docs": self.max_docs, "bos": bool(self.bos)}
        return own | {"train_examples": len(self.train), "train_hash": digest.hexdigest()[:24], "classes": self.classes}

    def _features(self, example: Example, encoder: Encoder) -> Mapping[str, Any]:
        length = min(self.max_tokens, encoder.context)
        if length < 8:
            raise NormscopeError(f"max_tokens={length} leaves no room for a sentence beside the special tokens.")
        if encoder.causal:
            before = encoder.frame(self.bos)[0]
            parts = [encoder.encode(text, length) for text in example.texts]
            room = length - len(before) - len(parts) + 1
            cut = sum(map(len, parts)) > room
            while sum(map(len, parts)) > room:
                max(parts, key=len).pop()
            ids = before + parts[0] + ([encoder.separator, *parts[1]] if len(parts) > 1 else [])
            found = {"input_ids": ids}
        else:
            found = encoder.tokenizer(*example.texts, verbose=False)
            if cut := len(found["input_ids"]) > length:
                found = encoder.tokenizer(*example.texts, truncation=True, max_length=length)
        encoder.check(found["input_ids"], example.where)
        label = self.classes.index(example.label) if self.classes else float(example.label)
        return {"tokens": found["input_ids"], "segments": found.get("token_type_ids"), "label": label, "cut": cut}

    def features(self, examples: Sequence[Example], encoder: Encoder) -> list[Mapping[str, Any]]:
        return [self._features(example, encoder) for example in examples]

    def tokenise(self, encoder: Encoder) -> Tokenised:
        train, held = self.features(self.train, encoder), self.features(self.validation, encoder)
        units = [
            Unit(
                number,
                f"{encoder.digest(row['tokens'])}-{row['label']}",
                " | ".join(example.texts)[:PREVIEW],
                np.array(row["tokens"], np.int32),
            )
            for number, (example, row) in enumerate(zip(self.validation, held, strict=True))
        ]
        length, notes = min(self.max_tokens, encoder.context), []
        if cut := sum(row["cut"] for row in train + held):
            notes.append(f"{cut} of {len(train + held)} examples were cut at {length} tokens.")
        if not self.classes and all(float(example.label).is_integer() for example in self.train):
            notes.append("The labels were read as scores. If they are classes, write them with no decimal point.")
        seen = {example.texts for example in self.train}
        if leaked := sum(example.texts in seen for example in self.validation):
            notes.append(f"{leaked} of {len(held)} validation examples are also in the training set.")
        return Tokenised(units, {"max_tokens": length, "documents_cut": cut} | encoder.bos_record(self.bos), notes)
