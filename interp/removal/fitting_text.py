"""The text that a twin is fitted on, and the part of it that is held out."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.data.corpus import join
from interp.data.encoder import Encoder
from interp.errors import NormscopeError
from interp.removal.recipes import Recipe

Documents = Iterable[tuple[int, str]]

_LEAST_BATCHES = 4
_SHUFFLED = 1000  # documents at the start, among which the seed chooses the held-out ones


def batch_length(recipe: Recipe, encoder: Encoder) -> int:
    return min(recipe.max_length, encoder.context)


def _without_repeats(documents: Documents) -> Iterator[tuple[int, str]]:
    """So that a held-out document cannot also be fitted on."""
    seen = set()
    for number, text in documents:
        if (digest := hashlib.sha256(text.encode()).digest()) not in seen:
            seen.add(digest)
            yield number, text


class FittingText:
    """As many documents as the recipe reads, packed into one stream of tokens in a temporary file."""

    def __init__(self, documents: Documents, encoder: Encoder, recipe: Recipe, seed: int) -> None:
        self.length, self.seed, self._random = batch_length(recipe, encoder), seed, np.random.default_rng(seed)
        self._vocabulary, self._separator = min(encoder.vocab_size, len(encoder.tokenizer)), encoder.separator
        rest, wanted = _without_repeats(documents), (recipe.batches_read + recipe.held_out) * self.length
        start = list(islice(rest, _SHUFFLED))
        ends = [0]
        with tempfile.TemporaryFile() as file:
            for document in chain((start[index] for index in self._random.permutation(len(start))), rest):
                ends.append(ends[-1] + file.write(join([document], encoder).tobytes()) // 4)
                if ends[-1] >= wanted:
                    break
            if (size := ends[-1]) < _LEAST_BATCHES * self.length:
                raise NormscopeError(
                    f"The text has {size:,} tokens without its repeated documents, and a twin of this model needs at "
                    f"least {_LEAST_BATCHES * self.length:,}. The recipe reads up to {wanted:,}, and more text helps."
                )
            file.flush()
            stream = np.memmap(file, np.int32, "r")[:wanted]
        self.digest = hashlib.sha256(stream.data).hexdigest()
        held = min(recipe.held_out, max(1, size // self.length // 8)) * self.length
        self.held_out, self.stream = torch.tensor(stream[:held]).long(), stream[held:]
        self._order = np.random.default_rng([seed, 1]).permutation(-(-len(self.stream) // self.length))

    def _shape(self, rows: int) -> tuple[int, int]:
        rows = min(rows, self.length // 2)
        return rows, self.length // rows

    def _read(self, starts: np.ndarray, length: int) -> Int[Tensor, "row position"]:
        return torch.tensor(self.stream[(starts[:, None] + np.arange(length)) % len(self.stream)]).long()

    def batch(self, number: int, rows: int) -> Int[Tensor, "row position"]:
        """The same whenever it is asked for. Its rows lie far apart, and each pass cuts the stream in other places."""
        (rows, length), blocks = self._shape(rows), len(self._order)
        shift = np.random.default_rng([self.seed, 2, number // blocks]).integers(self.length)
        chosen = self._order[(number + np.arange(rows) * max(1, blocks // rows)) % blocks]
        return self._read(chosen * self.length + np.arange(rows) * length + shift, length)

    def first_tokens(self, count: int) -> Int[Tensor, "row 1"]:
        """Rows of one token. Any token can come first, so half are drawn from the whole vocabulary."""
        seen = self._random.choice(self.stream, count // 2)
        unseen = self._random.integers(self._vocabulary, size=count // 2 - 1)
        return torch.from_numpy(np.concatenate([seen, unseen, [self._separator]]))[:, None]
