"""Take the chosen papers over the checkpoints, one checkpoint at a time."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from analyses.reproduce.claims import Column, Paper, PaperSection
from analyses.reproduce.experiments import CheckpointTraits, OpenCheckpoint, Workspace
from interp.errors import NormscopeError, UnsupportedError
from interp.loading.checkpoints import Located, locate
from interp.models.architecture.description import Architecture
from interp.models.lens.model import Model


@dataclass
class SectionResults:
    """One section's results for each checkpoint, and the reason for each checkpoint that it left out."""

    section: PaperSection
    columns: list[Column] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def add(self, model: Model, workspace: Workspace, checkpoint: CheckpointTraits, original: CheckpointTraits) -> None:
        assert self.section.each
        first = next((found.results for found in self.columns if found.checkpoint is original), {})
        try:
            results = self.section.each(OpenCheckpoint(workspace, model, checkpoint, original, first))
        except UnsupportedError as error:
            self.skipped[f"{self.section.title}, on {checkpoint.label}"] = str(error)
            return
        live = [found for found in self.columns if found.checkpoint and found.checkpoint.live]
        self.columns.append(Column(checkpoint.label, checkpoint, dict(results), live[-1] if live else None))


def _check_original(label: str, located: Located) -> None:
    if located.name.recipe or Architecture(located.config).ln_free:
        raise NormscopeError(f"{label} is LN-free. Name its original first, as in: normscope reproduce gpt2 {label}")


def run(papers: Sequence[Paper], models: Mapping[str, str], workspace: Workspace) -> dict[str, list[SectionResults]]:
    """For each paper's name, its sections. Every checkpoint is found before the first is run."""
    outcomes = {paper.name: [SectionResults(section) for section in paper.sections] for paper in papers}
    every = [outcome for sections in outcomes.values() for outcome in sections]
    if of_each := [outcome for outcome in every if outcome.section.each]:
        located = {label: locate(name, device=workspace.device) for label, name in models.items()}
        _check_original(*next(iter(located.items())))
        seen: list[CheckpointTraits] = []
        for label, place in located.items():
            model = Model(place.open())
            seen.append(CheckpointTraits.of(label, models[label], model))
            for outcome in of_each:
                outcome.add(model, workspace, seen[-1], seen[0])
            del model
            gc.collect()  # A bridge is full of cycles.
    for outcome in every:
        if outcome.section.once:
            try:
                outcome.columns.append(Column("Ours", results=dict(outcome.section.once(workspace))))
            except UnsupportedError as error:
                outcome.skipped[outcome.section.title] = str(error)
    return outcomes
