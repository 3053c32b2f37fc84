"""How much each experiment reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Reading = Mapping[str, Any]


def _reading(documents: int, tokens: int) -> Reading:
    return {"max_docs": documents, "max_tokens": tokens}


@dataclass(frozen=True)
class SampleSizes:
    name: str
    text: Reading
    divergence: Reading  # It runs the original again beside each checkpoint.
    sinks: Reading
    pairs: int
    cause_pairs: int
    head_pairs: int
    maps: Reading
    order: Reading
    permutations: int
    spans: tuple[float, ...] | None  # Shares of the depth that a plan changes. None is every span.
    loops: tuple[int, ...]
    similarity: Reading
    curves: Reading
    theory: Mapping[str, Any]
    training: Mapping[str, Any] | None  # Changes to the presets. None leaves them out.


SIZES = {
    "quick": SampleSizes(
        "quick",
        text=_reading(32, 256),
        divergence=_reading(8, 256),
        sinks=_reading(64, 40),
        pairs=64,
        cause_pairs=16,
        head_pairs=4,
        maps=_reading(24, 48),
        order=_reading(12, 24),
        permutations=2,
        spans=(0.25, 0.42, 0.58, 0.75),
        loops=(1, 2, 3, 4, 6, 8),
        similarity=_reading(8, 96),
        curves=_reading(4, 64),
        theory={"seeds": 3},
        training=None,
    ),
    "full": SampleSizes(
        "full",
        text=_reading(1000, 512),
        divergence=_reading(1000, 512),
        sinks=_reading(1000, 40),
        pairs=480,
        cause_pairs=480,
        head_pairs=64,
        maps=_reading(992, 128),
        order=_reading(100, 128),
        permutations=10,
        spans=None,
        loops=(1, 2, 3, 4, 6, 8, 12, 16, 28),
        similarity=_reading(100, 128),
        curves=_reading(32, 256),
        theory={},
        training={},
    ),
}
