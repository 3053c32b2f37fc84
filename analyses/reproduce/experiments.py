"""Experiments whose results are kept on disk, each under a hash of all that it read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import analyses
from analyses.declaration import declarations
from analyses.reproduce.sizes import SampleSizes
from interp.errors import NormscopeError
from interp.models.lens.model import Model
from interp.progress import say
from interp.results.result import Result
from interp.runner import answer_all
from interp.runner.store import Store


def slug(label: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[-40:]


@dataclass(frozen=True)
class Workspace:
    """What all the experiments of one run share. With no `texts`, each reads its own default."""

    size: SampleSizes
    texts: list[str] | None
    store: Store
    device: str | None = None

    def kept(self, name: str, inputs: Any, make: Callable[[], Mapping[str, Result]]) -> dict[str, Result]:
        """The results that `make` gave for these inputs, made now if they are missing or damaged."""
        place = self.store.at(name, repr(inputs))
        if (results := place.read()) is None:
            say(f"Running {name}.")
            place.write(results := dict(make()))
        return results

    def ask(self, part: str, analysis: str, **arguments: Any) -> dict[str, Result]:
        """An analysis that takes no checkpoint."""
        function, arguments = getattr(analyses, analysis), arguments | {"texts": self.texts}
        inputs = [analysis, {name: value for name, value in arguments.items() if name != "out"}]
        return self.kept(part, inputs, lambda: {part: function(**arguments, device=self.device)})


@dataclass(frozen=True)
class CheckpointTraits:
    """One column, as it is remembered after its weights are freed."""

    label: str
    name: str
    identity: str
    shape: tuple[Any, ...]
    live: bool
    twin: Mapping[str, Any] | None

    @classmethod
    def of(cls, label: str, name: str, model: Model) -> "CheckpointTraits":
        config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
        identity = repr([label, model.weights_hash, model.encoder.vocabulary_digest, sorted(config.items())])
        shape = (model.architecture.name, model.n_layers, model.n_heads, model.d_model)
        return cls(label, name, identity, shape, model.norm_state == "live", model.origin.twin)


@dataclass(frozen=True)
class OpenCheckpoint:
    """The checkpoint that is open, and the first one, which is the original."""

    workspace: Workspace
    model: Model
    checkpoint: CheckpointTraits
    original: CheckpointTraits
    of_original: Mapping[str, Result]

    def _kept(self, part: str, inputs: Any, make: Callable[[], Mapping[str, Result]]) -> dict[str, Result]:
        return self.workspace.kept(f"{part} on {self.checkpoint.label}", [self.checkpoint.identity, inputs], make)

    @property
    def _models(self) -> dict[str, Any]:
        return {self.checkpoint.label: self.model.bridge}

    def ask(self, part: str, analysis: str, **arguments: Any) -> dict[str, Result]:
        function = getattr(analyses, analysis)
        return self._kept(part, [analysis, arguments], lambda: {part: function(self._models, **arguments)})

    def ask_beside_original(self, part: str, analysis: str, **arguments: Any) -> dict[str, Result]:
        models, function = {self.original.label: self.original.name} | self._models, getattr(analyses, analysis)
        inputs = [self.original.identity, analysis, arguments]
        return self._kept(part, inputs, lambda: {part: function(models, **arguments, device=self.workspace.device)})

    def ask_together(
        self, name: str, calls: Mapping[str, tuple[str, dict[str, Any]]], **shared: Any
    ) -> dict[str, Result]:
        """Analyses that share one pass over the text. Each part gives an analysis's name and its own options."""

        def make() -> dict[str, Result]:
            given = {"models": self._models, "texts": self.workspace.texts, **shared}
            questions = [declarations()[analysis].question(**given, **own) for analysis, own in calls.values()]
            return dict(zip(calls, answer_all(questions, lenient=False)[0], strict=True))

        return self._kept(name, [calls, self.workspace.texts, shared], make)


def labelled(models: list[str]) -> dict[str, str]:
    """`label=name` names a column. An existing path wins, even if it holds `=`."""
    columns: dict[str, str] = {}
    for given in models:
        label, _, name = given.partition("=") if "=" in given and not Path(given).exists() else (given, "", given)
        if not label.strip() or not name:
            raise NormscopeError(f"{given!r} is neither a checkpoint nor LABEL=CHECKPOINT.")
        if label in columns:
            raise NormscopeError(f"{label!r} is given twice. Name the columns, as in mine={name}.")
        columns[label] = name
    return columns
