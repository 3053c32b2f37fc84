"""The whole maps of the first few documents, and the refusal of a run that would not fit in memory."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import psutil
import torch
from jaxtyping import Float

from analyses.questions.ff_maps.scopes import ALL
from interp import processes
from interp.data.batches import Unit
from interp.errors import NormscopeError
from interp.measures.source_tokens import Map
from interp.runner import Context

Stack = Float[np.ndarray, "layer scope query key"]

DEFAULT_DOCUMENTS, DEFAULT_ROWS = 3, 12_000_000
DRAWN_TOKENS = 24  # The tokens of the first document that a figure has room for.
_ROW_BYTES = 100  # At the peak, while the runner joins the checkpoints' tables.
_PAIR_BYTES = 200  # Maps, ranks and categories of one sequence in one layer.


def _choose(context: Context, wanted: int | None, layers: int, scopes: int) -> Sequence[Unit]:
    units = context.units[: DEFAULT_DOCUMENTS if wanted is None else wanted]
    rows = np.cumsum([layers * scopes * len(unit.tokens) ** 2 for unit in units], dtype=np.int64)
    if wanted is None and rows[-1] > DEFAULT_ROWS:
        fit = int((rows <= DEFAULT_ROWS).sum())
        context.notes.append(
            f"Whole maps were kept for {fit} of the first {len(units)} documents, because all would take "
            f"{rows[-1]:,} rows. Ask for them with keep_maps={len(units)}, or choose fewer layers."
        )
        units, rows = units[:fit], rows[:fit]

    model, count = context.model, int(rows.max(initial=0))
    longest = max(len(unit.tokens) for unit in context.units)
    patterns = 3 * model.n_heads * model.dtype.itemsize * min(context.batch_size or 1, len(context.units))
    work = longest**2 * (patterns + _PAIR_BYTES + 8 * layers)
    # The baseline leaves room for a second checkpoint, so that the refusal does not come after its run.
    held = count * (_ROW_BYTES + 2 * len(context.label)) * (2 if context.is_baseline and context.has_others else 1)
    if max(work, held) > (free := psutil.virtual_memory().available):
        need = (
            f"The maps of {len(units):,} documents are {count:,} rows a checkpoint, and need about {held / 1e9:,.1f} GB"
            if held > work
            else f"Splitting a document of {longest:,} tokens needs about {work / 1e9:,.1f} GB"
        )
        fix = "keep_maps or max_tokens, or choose fewer layers" if held > work else "max_tokens or batch_size"
        raise NormscopeError(f"{context.label}: {need}, but {free / 1e9:,.1f} GB of memory is free. Lower {fix}.")
    return units


class KeptMaps:
    def __init__(self, context: Context, wanted: int | None, layers: Sequence[int], scopes: Sequence[str]) -> None:
        self.encoder, self.layers, self.scopes = context.model.encoder, list(layers), list(scopes)
        self.units, self.first = _choose(context, wanted, len(layers), len(scopes)), context.units[0]
        self.dtype = np.float64 if context.model.dtype.itemsize == 8 else np.float32
        sizes = [len(unit.tokens) for unit in self.units]
        self.ends = np.cumsum([0, *(len(layers) * len(scopes) * size**2 for size in sizes)])
        self.norms = np.zeros(self.ends[-1], self.dtype)
        self.stacks: dict[int, Stack] = {
            unit.number: self.norms[start:end].reshape(len(layers), len(scopes), size, size)
            for unit, size, start, end in zip(self.units, sizes, self.ends[:-1], self.ends[1:], strict=True)
        }
        drawn = min(DRAWN_TOKENS, len(self.first.tokens))
        self.corner, self.shares = np.zeros((2, len(layers), len(scopes), drawn, drawn))

    def add(self, unit: Unit, layer: int, maps: Mapping[str, Map]) -> None:
        for index, scope in enumerate(self.scopes):
            at, found = (self.layers.index(layer), index), maps[scope]
            if unit.number in self.stacks:
                self.stacks[unit.number][at] = found.cpu().numpy()
            if unit is self.first:
                rows = found[:DRAWN_TOKENS]
                self.corner[at] = rows[:, :DRAWN_TOKENS].cpu().numpy()
                self.shares[at] = (rows / rows.sum(1, keepdim=True))[:, :DRAWN_TOKENS].cpu().numpy()

    def join(self) -> None:
        """Take in the other processes' documents, for which this one holds zeros."""
        for array in (self.norms, self.corner, self.shares):
            array[:] = processes.summed(torch.from_numpy(array)).numpy()

    def _cells(self, stacks: Mapping[int, Stack]) -> pd.DataFrame:
        """The labels of every entry, written in place, because a table of maps can take gigabytes."""
        total, start = sum(stack.size for stack in stacks.values()), 0
        names = ("doc", "layer", "scope", "query", "key")
        columns = {name: np.empty(total, np.int8 if name == "scope" else np.int32) for name in names}
        codes = [ALL.index(scope) for scope in self.scopes]
        for number, stack in stacks.items():
            positions = range(stack.shape[-1])
            labels = [np.array(number), *np.ix_(self.layers, codes, positions, positions)]
            for name, values in zip(names, labels, strict=True):
                columns[name][start : start + stack.size].reshape(stack.shape)[:] = values
            start += stack.size
        return pd.DataFrame(columns | {"scope": pd.Categorical.from_codes(columns["scope"], ALL)}, copy=False)

    def tables(self) -> dict[str, pd.DataFrame]:
        sentence = self._cells({self.first.number: self.corner}).astype({"scope": str})
        pieces = np.array(self.encoder.pieces(self.first.tokens[:DRAWN_TOKENS].tolist()), object)
        sentence = sentence.assign(
            norm=self.corner.ravel(),
            share=self.shares.ravel(),
            query_token=pieces[sentence["query"]],
            key_token=pieces[sentence["key"]],
        )
        if not self.units:
            return {"sentence": sentence}
        tokens = [
            (unit.number, position, piece)
            for unit in self.units
            for position, piece in enumerate(self.encoder.pieces(unit.tokens.tolist()))
        ]
        return {
            "maps": self._cells(self.stacks).assign(norm=self.norms),
            "tokens": pd.DataFrame(tokens, columns=["doc", "position", "token"]),
            "sentence": sentence,
        }
