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
from interp.removal.settings import RowSettings

Documents = Iterable[tuple[int, str]]

_LEAST_BATCHES = 4
UNWRITTEN = -1  # A token that the original is to sample.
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
        self.vocabulary, self._separator = min(encoder.vocab_size, len(encoder.tokenizer)), encoder.separator
        self.encoder = encoder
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
        breaks = [t for t in np.unique(self.stream).tolist() if t == self._separator or "\n" in encoder.pieces([t])[0]]
        broken = np.isin(self.stream, breaks)
        self._openings = np.append(0, np.flatnonzero(broken[:-1] & ~broken[1:]) + 1)  # Of documents and paragraphs.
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

    def varied_batch(
        self, number: int, rows: int, varied: RowSettings, *, repeats: bool = True
    ) -> Int[Tensor, "row position"]:
        """`batch`, with what packed prose lacks.

        Some rows are left `UNWRITTEN` after a random token, some open a paragraph and some begin with a BOS. With
        `repeats`, some are random tokens that repeat, which keeps induction on the tokens that the text does not have.
        """
        tokens, random = self.batch(number, rows), np.random.default_rng([self.seed, 3, number])
        length = tokens.shape[1]
        for index, row in enumerate(tokens):
            if repeats and (index + 1) % varied.repeated_every == 0 and length >= varied.periods[1]:
                row[:] = torch.from_numpy(self._repeated(random, length, *varied.periods))
            elif length <= varied.longest_sample and random.random() < varied.sampled_share:
                kept = max(0, int(random.integers(-varied.cue_context, varied.cue_context + 1)))
                cue = random.integers(self.vocabulary, size=random.integers(1, varied.longest_cue + 1)).tolist()
                row[:] = row.new_tensor([*row[:kept].tolist(), *cue, *[UNWRITTEN] * length][:length])
            elif length <= varied.longest_opening and random.random() < varied.opening_share:
                row[:] = self._read(random.choice(self._openings, 1), length)[0]
            if random.random() < varied.bos_share:
                row[:] = torch.cat([row.new_tensor([self.encoder.opening]), row[:-1]])
        return tokens

    def _repeated(self, random: np.random.Generator, length: int, shortest: int, longest: int) -> np.ndarray:
        """Random tokens and their copy, then other random tokens and theirs if there is room."""
        period = random.integers(shortest, min(length // 2, longest) + 1)
        periods = (period, (length - 2 * period + 1) // 2) if length > 3 * period else (period,)
        return np.resize(
            np.concatenate([np.tile(random.integers(self.vocabulary, size=n), 2) for n in periods]), length
        )

    def first_tokens(self, count: int) -> Int[Tensor, "row 1"]:
        """Rows of one token, shuffled: the text's own, its paragraphs' first, the BOS and any of the vocabulary."""
        parts = [
            self._random.choice(self.stream, count // 8),
            self._random.permutation(np.unique(self.stream))[: count // 3],
            self._random.permutation(np.unique(self.stream[self._openings]))[: count // 8],
            np.full(1 + count // 48, self.encoder.opening),
        ]
        # Tokenizers number frequent tokens first, so the square favours those.
        rest = self._random.random(count - sum(map(len, parts))) ** 2 * self.vocabulary
        return torch.from_numpy(self._random.permutation(np.concatenate([*parts, rest.astype(int)]))).long()[:, None]
