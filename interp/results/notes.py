"""The notes that a result carries about its checkpoints."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from interp.files import public_name
from interp.results.crossed import plain_label


def twins_of(provenance: Mapping[str, Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """The manifest of each checkpoint that normscope made, once however many runs it has."""
    return {plain_label(label, entry): entry["twin"] for label, entry in provenance.items() if entry.get("twin")}


def _kind(twin: Mapping[str, Any]) -> str:
    if twin.get("control"):
        return "a noisy control"
    return "a Dynamic Tanh twin" if twin["recipe"].get("tanh") else "an LN-free twin"


def twin_in_brief(twin: Mapping[str, Any]) -> str:
    """`twin_notice` in one line."""
    gaps = [f", with a loss gap of {row['gap']:+.2f} nats on held-out text" for row in twin["held_out"][-1:]]
    return f"{_kind(twin)} of {public_name(twin['source']['name'])}, made by normscope{''.join(gaps)}."


def twin_notice(twin: Mapping[str, Any]) -> str:
    """What a checkpoint that normscope made is, to follow "LABEL is". It must make sense in a paper's footnote."""
    gaps = " and ".join(f"{row['gap']:+.2f} nats at {row['length']:,} tokens" for row in twin["held_out"])
    source = public_name(twin["source"]["name"])
    if control := twin.get("control"):
        return (
            f"a control that normscope made from {source}. It keeps its norms, and noise on its weights puts it as far "
            f"from {source} as the LN-free twin is (KL {control['kl']:.2f} nats). Its loss gap on held-out text is "
            f"{gaps}."
        )
    reused = {layer: len(neurons) for layer, neurons in twin.get("reused_neurons", {}).items() if neurons}
    neurons = f" {sum(reused.values()):,} neurons (layers: {', '.join(reused)}) were rewired to do the norms' work."
    clamps = " What its blocks read is clamped at fixed limits, channel by channel." * bool(twin.get("clamped"))
    return (
        f"{_kind(twin)} of {source}, made by normscope (recipe {twin['recipe']['name']}) and not one of Baroni et "
        f"al.'s published models. Its loss gap on text held out from its fitting is {gaps}, so a difference may come "
        "from imperfect imitation as well as from the missing norms." + neurons * bool(reused) + clamps
    )


def gaps_on_input(provenance: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Each twin's loss minus its original's, on the input of this result."""
    provenance = {plain_label(label, entry): entry for label, entry in provenance.items()}
    notes, losses = [], {label: entry["input_loss"] for label, entry in provenance.items() if entry.get("input_loss")}
    originals = [label for label in losses if not provenance[label].get("twin")]
    for label, own in losses.items():
        alike = [other for other in originals if losses[other]["read"] == own["read"]]
        if (twin := provenance[label].get("twin")) and alike:
            source = public_name(twin["source"]["name"])
            original = next((other for other in alike if provenance[other]["name"] == source), alike[0])
            scored = "answer" if own.get("of") == "answers" else "token"
            where = "this input" if own["whole"] else f"a sample of {own['predictions']:,} {scored}s of this input"
            gap = own["loss"] - losses[original]["loss"]
            notes.append(f"On {where}, the loss of {label} minus that of {original} is {gap:+.2f} nats per {scored}.")
    return notes


def _same_weights(provenance: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Two revisions with one set of weights would pass for a model that training did not change."""
    labels: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
    for label, entry in provenance.items():
        if entry.get("revision") and entry.get("weights_hash"):
            labels[entry["weights_hash"]].setdefault((entry["name"], entry["revision"]), label)
    groups = [list(same.values()) for same in labels.values() if len(same) > 1]
    return [f"{', '.join(same[:-1])} and {same[-1]} have the same weights." for same in groups]


def twin_notes(provenance: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return [f"{label} is {twin_notice(twin)}" for label, twin in twins_of(provenance).items()]


def checkpoint_notes(provenance: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A note that holds for every checkpoint is given once."""
    notes = twin_notes(provenance) + gaps_on_input(provenance) + _same_weights(provenance)
    for label, entry in provenance.items():
        for note in entry["notes"]:
            everywhere = all(note in other["notes"] for other in provenance.values())
            plain = plain_label(label, entry)  # A run with changed norms does not repeat its checkpoint's notes.
            owner = plain if note in provenance.get(plain, {}).get("notes", ()) else label
            notes.append(note if everywhere else f"{owner}: {note}")
    return list(dict.fromkeys(notes))
