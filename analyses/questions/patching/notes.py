"""The notes of a patching result: what a reader must know before trusting its numbers."""

from collections.abc import Iterator

import pandas as pd

from analyses.questions.patching.options import PatchingOptions
from interp.runner.provenance import some


def without_gap(gaps: pd.DataFrame) -> list[int]:
    """The pairs whose clean and corrupt runs score the same."""
    return gaps["unit"][~gaps["usable"]].unique().tolist() if "gap" in gaps else []


def _on_gaps(gaps: pd.DataFrame) -> Iterator[str]:
    pairs, size = gaps["unit"].nunique(), gaps["gap"].abs()
    if zero := without_gap(gaps):
        yield (
            f"The clean and corrupt runs score the same in {len(zero)} of {pairs} pairs ({some(zero)}). "
            "Their raw effects are kept, and they are left out of normalised means."
        )
    if small := gaps["unit"][gaps["usable"] & (size < size.mean() / 20)].unique().tolist():
        yield (
            f"The gap is under a twentieth of the mean in {len(small)} of {pairs} pairs ({some(small)}). "
            "Dividing by it can swamp a normalised mean, so look at the raw effects too."
        )


def for_patching(
    gaps: pd.DataFrame, cells: pd.DataFrame | None, options: PatchingOptions, rounding: float
) -> Iterator[str]:
    if options.has_gap:
        yield from _on_gaps(gaps)
    elif options.setup.metric == "kl" and set(options.setup.estimators) - {"integrated"}:
        yield (
            "KL from the clean run has no gradient at the clean run, so every estimate but `integrated` is zero by "
            "algebra. The exact effects are not affected."
        )
    if cells is not None and rounding > (typical := cells["exact"][cells["weight"] > 0].abs().mean()) / 100:
        yield (
            f"Patching a run with its own activations moves the metric by up to {rounding:.1g}, and the mean size "
            f"of an exact effect is {typical:.1g}. Rounding counts as error here, so try dtype='float64'."
        )
    if options.screen:
        top = "neurons" if options.on_neurons else "cells of each site"
        yield (
            f"Only the top {options.screen} {top} were patched in every pair. Errors over all "
            f"of them are estimated from those and from {options.audit} others in each pair, drawn at random."
        )
