"""`describe`: what a checkpoint is, and what its norms do."""

import html
import os
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from interp.data.batches import Batch
from interp.data.corpus import Corpus
from interp.data.texts import SAMPLE, load_texts
from interp.loading.checkpoints import load
from interp.models.lens.bridge import TransformerBridge
from interp.models.lens.model import Model
from interp.removal.twin import CARD, CURVE
from interp.results.notes import twin_notice
from interp.results.result import Result, load_result

_STATES = {
    "live": "live",
    "frozen": "constant (LN-free)",
    "clamped": "constant or clamped (LN-free)",
    "dyt": "DyT in place of",
    "absent": "no",
}
_LEGEND = (
    "gain is the median |γ|, with a constant norm's stored factor √ε divided out. scale is what the norm divides by: "
    "1 if constant or clamped, 1/α in a DyT, and else the median σ on sample text. effective_gain is their ratio, "
    "which compares across models."
)


@dataclass(frozen=True, repr=False)
class Description:
    """`norms` has a row for each norm: its name, kind, state, epsilon, gain, scale and effective_gain.

    A twin also has `twin`, its manifest, and two results: `fidelity`, its card, and `training`, its training curve.
    """

    name: str
    family: str
    traits: dict[str, Any]
    norm_state: str
    norms: pd.DataFrame
    twin: dict[str, Any] | None
    fidelity: Result | None
    training: Result | None

    def _lines(self) -> list[str]:
        state = _STATES.get(self.norm_state, "partly constant or replaced")
        return [
            f"{self.name}: {self.family}, with {state} norms",
            ", ".join(f"{name}={value}" for name, value in self.traits.items()),
            *([f"This is {twin_notice(self.twin)}"] if self.twin else []),
            _LEGEND,
        ]

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), self.norms.to_string(index=False, float_format="{:.4g}".format)])

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())
        return paragraphs + self.norms.to_html(index=False, float_format="{:.4g}".format)


def describe(model: str | os.PathLike[str] | TransformerBridge) -> Description:
    """Show a checkpoint's family and traits, whether each norm is live or frozen, and its effective gain.

    Args:
        model: A name, a folder or a bridge.

    Returns:
        A description that shows itself in a notebook. Its `norms` has a row for each norm. A twin also has `twin`, its
        manifest, and two results: `fidelity`, its card, and `training`, its training curve.

    Example:
        >>> interp.describe("gpt2:ln-free").norm_state
        'frozen'
    """
    view = Model(model if isinstance(model, TransformerBridge) else load(model))
    sample = Corpus(load_texts(SAMPLE, limit=4), max_tokens=64, max_docs=4, pack=False, bos=False)
    batch = Batch.of(sample.tokenise(view.encoder).units, view.device)
    with view.evaluating():
        inputs = view.norm_inputs(batch)
    rows = []
    for name, norm in view.norms.items():
        gain = norm.gain.abs().median().item()
        scale = norm.scale(inputs[name][batch.real]).median().item() if name in inputs else torch.nan
        rows.append((name, norm.kind, norm.state, norm.epsilon, gain, scale, gain / scale))
    architecture = view.architecture
    traits = architecture.traits | {"has_head": view.origin.has_head}
    norms = pd.DataFrame(rows, columns=["norm", "kind", "state", "epsilon", "gain", "scale", "effective_gain"])
    origin = view.origin
    saved = [origin.folder / name if origin.twin and origin.folder else None for name in (CARD, CURVE)]
    card, curve = (load_result(at) if at and at.is_dir() else None for at in saved)
    return Description(origin.name, architecture.name, traits, view.norm_state, norms, origin.twin, card, curve)
