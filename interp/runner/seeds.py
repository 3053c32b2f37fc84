"""A result for models that an analysis makes itself. Its units are seeds, where other results' are documents."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from interp.results.comparison import Measurements
from interp.results.intervals import UnitStatistics
from interp.runner import provenance


@dataclass(frozen=True)
class SeededExperiment:
    """What all the arms of one experiment share. Arms are paired by seed, if they read the same text."""

    seeds: Sequence[int]
    text_digest: str
    tokens: int  # That one model reads.
    device: torch.device

    @property
    def units(self) -> pd.DataFrame:
        rows = [(seed, f"{self.text_digest[:24]}-{seed}", self.tokens, f"seed {seed}") for seed in self.seeds]
        return pd.DataFrame(rows, columns=["unit", "hash", "tokens", "text"])

    def sample(self, stats: dict[str, pd.DataFrame]) -> UnitStatistics:
        return UnitStatistics.of(stats, self.units, self.seeds[0])

    def part(
        self,
        name: str,
        made_by: object,
        norm: str,
        sample: UnitStatistics,
        tables: dict[str, pd.DataFrame],
        notes: list[str],
    ) -> Measurements:
        """`made_by` is all that decides the arm's weights, and its hash stands for theirs."""
        count = len(self.seeds)
        record = {
            "name": name,
            "weights_hash": hashlib.sha256(repr(made_by).encode()).hexdigest(),
            "family": "small transformer",
            "norm_state": norm,
            "token_hash": self.text_digest,
            "inputs": count,
            "tokens": count * self.tokens,
            "seed": self.seeds[0],
            "dtype": "float32",
            "device": str(self.device),
            "date": provenance.today(),
            "versions": provenance.versions(),
            "notes": notes,
        }
        return Measurements(record, self.units, dict(sample.stats), tables)
