"""Crossed norms: which runs of a result differ only in their norms, and which only in their weights.

                        norms respond       norms do not
    original weights    as it is            frozen norms
    LN-free weights     restored norms      as it is

A row's difference is the norms' effect in that set of weights. A column's is the weights' own effect.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Provenance = Mapping[str, Any]
#: What follows a checkpoint's label, by what its norms do in a changed run.
SUFFIXES = {"live": "", "frozen": " (frozen norms)", "restored": " (restored norms)"}
IN_ORIGINAL, IN_LN_FREE = "norms, in the original weights", "norms, in the LN-free weights"
RESPONDING, CONSTANT = "weights, with responding norms", "weights, with constant norms"


class Contrast(NamedTuple):
    """An effect, measured as `checkpoint` minus `baseline`."""

    effect: str
    checkpoint: str
    baseline: str


class Square(NamedTuple):
    """The labels of the four runs of an original and its LN-free partner."""

    original: str
    frozen: str
    ln_free: str
    restored: str

    @property
    def contrasts(self) -> list[Contrast]:
        return [
            Contrast(IN_ORIGINAL, self.original, self.frozen),
            Contrast(IN_LN_FREE, self.restored, self.ln_free),
            Contrast(RESPONDING, self.restored, self.original),
            Contrast(CONSTANT, self.ln_free, self.frozen),
        ]


def norms_of(entry: Provenance) -> str:
    """What the norms did in this checkpoint's changed runs: live (as in the checkpoint), frozen or restored."""
    return next((norms for norms in SUFFIXES if entry.get(f"{norms}_norms")), "live")


def plain_label(label: str, entry: Provenance) -> str:
    """A run's label without what it says of the norms."""
    return label.removesuffix(SUFFIXES[norms_of(entry)])


def identity(entry: Provenance) -> list[Any]:
    """Equal for two runs of the same model. A hook can do anything, so a hooked run equals only itself."""
    norms = norms_of(entry)
    return _model(entry) + [f"{norms} norms"] * (norms != "live")


def _model(entry: Provenance) -> list[Any]:
    return [entry.get(key) for key in ("weights_hash", "epsilon", "dtype", "hooked_run")]


def _run_twice(provenance: Mapping[str, Provenance], norms: str) -> dict[str, str]:
    """For each checkpoint that also ran with these norms, the label of that run."""
    changed = {label: _model(entry) for label, entry in provenance.items() if norms_of(entry) == norms}
    plain = {label: _model(entry) for label, entry in provenance.items() if norms_of(entry) == "live"}
    return {label: other for label in plain for other in changed if changed[other] == plain[label]}


def squares(provenance: Mapping[str, Provenance]) -> Iterator[Square]:
    """A twin's partner is its source. Without that one, each original of the same family and shape is a partner."""
    originals = _run_twice(provenance, "frozen")
    for ln_free, restored in _run_twice(provenance, "restored").items():
        entry = provenance[ln_free]
        source = entry["twin"]["source"] if entry.get("twin") else {}
        sources = [x for x in originals if all(provenance[x][key] == source.get(key) for key in ("name", "revision"))]
        alike = [x for x in originals if all(provenance[x].get(key) == entry.get(key) for key in ("family", "shape"))]
        for original in sources or alike:
            yield Square(original, originals[original], ln_free, restored)
