"""The notes that a result carries about its checkpoints."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any


def twin_notice(twin: Mapping[str, Any]) -> str:
    gaps = " and ".join(f"{row['gap']:+.2f} nats at {row['length']:,} tokens" for row in twin["held_out"])
    kind = "Dynamic Tanh" if twin["recipe"].get("tanh") else "LN-free"
    reused = {layer: len(neurons) for layer, neurons in twin.get("reused_neurons", {}).items() if neurons}
    neurons = f" {sum(reused.values()):,} neurons (layers: {', '.join(reused)}) do the norms' work, not their old one."
    clamps = " What its blocks read is clamped at fixed limits, channel by channel." * bool(twin.get("clamped"))
    return (
        f"normscope's {kind} twin of {twin['source']['name']} (recipe {twin['recipe']['name']}), not the paper's "
        f"checkpoint. Its loss gap on text held out from its fitting is {gaps}, so a difference may come from "
        "imperfect imitation as well as from the missing norms." + neurons * bool(reused) + clamps
    )


def _same_weights(provenance: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Two revisions with one set of weights would pass for a model that training did not change."""
    labels: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
    for label, entry in provenance.items():
        if entry.get("revision") and entry.get("weights_hash"):
            labels[entry["weights_hash"]].setdefault((entry["name"], entry["revision"]), label)
    groups = [list(same.values()) for same in labels.values() if len(same) > 1]
    return [f"{', '.join(same[:-1])} and {same[-1]} have the same weights." for same in groups]


def checkpoint_notes(provenance: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A note that holds for every checkpoint is given once."""
    notes = [f"{label} is {twin_notice(entry['twin'])}" for label, entry in provenance.items() if entry.get("twin")]
    notes += _same_weights(provenance)
    for label, entry in provenance.items():
        for note in entry["notes"]:
            everywhere = all(note in other["notes"] for other in provenance.values())
            notes.append(note if everywhere else f"{label}: {note}")
    return list(dict.fromkeys(notes))
