"""The norm lab's subcommands, and `norm_curves` as a section of the report."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from analyses.cli.shared import DEFAULTS, Checkpoints, Flags
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.results.result import Result
    from interp.runner.resume import Store

_SEVERAL = Parameter(consume_multiple=True)
_HIDDEN = Parameter(parse=False)
_REPORT_DOCS, _REPORT_TOKENS = 6, 64


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class PlacementFlags(Flags):
    max_tokens: int | None = None  # type: ignore[assignment]
    """Cut each document here, by default at 512. With no checkpoints, the length of a row, by default 32."""

    @property
    def options(self) -> Any:
        return {name: value for name, value in super().options.items() if value is not None}


@Parameter(name="*", group="Input and output")
@dataclass(frozen=True, kw_only=True)
class TrainingFlags(Flags):
    """The models are made here, so nothing about loading one applies."""

    out: Path | None = None
    """A folder for each run's checkpoint, and under result/ the saved result and a page. Repeat a command to resume."""
    batch_size: int | None = None
    """Rows in each update."""
    bos: bool = False
    """Start every row with the end-of-text token."""
    seed: int = 0
    """The first seed."""
    max_tokens: Annotated[int, _HIDDEN] = 512
    max_docs: Annotated[None, _HIDDEN] = None
    pack: Annotated[bool, _HIDDEN] = False
    dtype: Annotated[None, _HIDDEN] = None
    tokenizer: Annotated[None, _HIDDEN] = None


_PLACEMENT, _TRAINING = PlacementFlags(), TrainingFlags()


def norm_curves(
    models: Checkpoints, /, *, show: Annotated[list[str] | None, _SEVERAL] = None, flags: Flags = DEFAULTS
) -> None:
    """Each norm's output against its input, with a fitted tanh.

    Args:
        show: The norms to draw, such as blocks.5.ln2, or all. By default four, from the first to the last.
    """
    flags.run("norm_curves", models, show="all" if show == ["all"] else show)


def norm_placement(
    models: Annotated[list[str] | None, Parameter(name="MODEL", help="Checkpoints, for their gradients alone.")] = None,
    /,
    *,
    init: Literal["paper", "xavier", "gpt2"] | None = None,
    width: int | None = None,
    depths: Annotated[list[int] | None, _SEVERAL] = None,
    seeds: int | None = None,
    flags: PlacementFlags = _PLACEMENT,
) -> None:
    """Pre-LN and post-LN at initialisation, beside the theory. Given checkpoints, their gradients by layer.

    Args:
        init: By default paper, which the theory assumes.
        width: By default 256.
        depths: By default 6 10 14 20 32.
        seeds: How many models of each kind, by default 10.
    """
    flags.run("norm_placement", models, init=init, width=width, depths=depths, seeds=seeds)  # type: ignore[arg-type]


def _split(flag: str, items: list[str] | None, separator: str, kind: type, example: str) -> list[Any] | None:
    try:
        return items and [tuple(map(kind, item.split(separator))) for item in items]
    except ValueError:
        raise NormscopeError(f"{flag} takes values such as {example}, not {' '.join(items or ())}.") from None


def _changes(items: list[str]) -> dict[str, Any]:
    changes = {}
    for name, given, value in (item.partition("=") for item in items):
        if not given:
            raise NormscopeError(f"--architecture takes values such as width=128, not {name}.")
        try:
            changes[name.replace("-", "_")] = json.loads(value.lower())
        except ValueError:
            changes[name.replace("-", "_")] = value
    return changes


def norm_training(
    preset: Literal["warmup", "replacements", "alpha"],
    /,
    *,
    arms: Annotated[list[str] | None, _SEVERAL] = None,
    architecture: Annotated[list[str] | None, _SEVERAL] = None,
    steps: int | None = None,
    learning_rates: Annotated[list[float] | None, _SEVERAL] = None,
    warmups: Annotated[list[int] | None, _SEVERAL] = None,
    sgd_rates: Annotated[list[float] | None, _SEVERAL] = None,
    alphas: Annotated[list[str] | None, _SEVERAL] = None,
    sizes: Annotated[list[str] | None, _SEVERAL] = None,
    accumulate: int = 1,
    held_out_tokens: int = 16_384,
    seeds: int = 3,
    flags: TrainingFlags = _TRAINING,
) -> None:
    """Train small transformers on your text: warm-up, replacements for the norm, or DyT's α. About ten minutes.

    Args:
        preset: Which experiment. Flags that are left out take its values.
        arms: Some of the preset's arms, as in LayerNorm DyT.
        architecture: Changes to the model, as in width=512 depth=12 context=256 vocab_size=4096.
        steps: Each run's updates.
        learning_rates: Adam's peak rates.
        warmups: Warm-up lengths in steps.
        sgd_rates: For warmup, SGD's peak rates.
        alphas: For alpha, initial values. 0.8/0.2 is 0.8 at attention and 0.2 elsewhere.
        sizes: For alpha, widths and depths, as in 64x4 128x4.
        accumulate: Split each batch into this many passes, to save memory.
        held_out_tokens: How much of each held-out part to score.
        seeds: How many seeds.
    """
    import analyses
    from interp import processes

    saved = replace(flags, out=flags.out and flags.out / "result")
    saved.check_output()
    result = analyses.norm_training(
        preset, flags.texts(), out=flags.out, arms=arms, architecture=_changes(architecture or []), steps=steps,
        batch_size=flags.batch_size, learning_rates=learning_rates, warmups=warmups, sgd_rates=sgd_rates,
        alphas=_split("--alphas", alphas, "/", float, "0.8/0.2"), sizes=_split("--sizes", sizes, "x", int, "64x4"),
        accumulate=accumulate, held_out_tokens=held_out_tokens, bos=flags.bos, seeds=seeds, seed=flags.seed,
        device=flags.device,
    )  # fmt: skip
    if processes.is_main():
        print(result)
        saved.write({"": result}, flags.source, {})


def section(models: list[str], flags: Flags, store: "Store | None" = None) -> tuple[list["Result"], dict[str, str]]:
    """The openings of a few documents, which already give every norm some hundred thousand points."""
    from analyses.questions.norm_curves import NormCurves

    return flags.ask_of_openings([NormCurves()], models, _REPORT_DOCS, _REPORT_TOKENS, store)
