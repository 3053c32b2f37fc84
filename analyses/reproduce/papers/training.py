"""The norm lab's training presets, which two of the papers need."""

from collections.abc import Callable, Mapping

from analyses.reproduce.parts import Bench
from interp.errors import UnsupportedError
from interp.results.result import Result


def preset(name: str) -> Callable[[Bench], Mapping[str, Result]]:
    def run(bench: Bench) -> Mapping[str, Result]:
        if bench.size.training is None:
            raise UnsupportedError(
                f"it trains dozens of models, for about ten minutes. Use --full, or `normscope norm-training {name}`."
            )
        return bench.ask(name, "norm_training", preset=name, out=bench.folder / f"runs-{name}", **bench.size.training)

    return run
