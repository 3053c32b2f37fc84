"""The norm lab's training presets, which two of the papers need."""

from collections.abc import Callable, Mapping

from analyses.reproduce.experiments import Workspace
from interp.errors import UnsupportedError
from interp.results.result import Result


def preset(name: str) -> Callable[[Workspace], Mapping[str, Result]]:
    def run(workspace: Workspace) -> Mapping[str, Result]:
        if workspace.size.training is None:
            raise UnsupportedError(
                f"it trains dozens of models, for about ten minutes. Use --full, or `normscope norm-training {name}`."
            )
        return workspace.ask(
            name, "norm_training", preset=name, out=workspace.store.at("runs", name).folder, **workspace.size.training
        )

    return run
