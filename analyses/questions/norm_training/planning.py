"""From a preset and the user's options to the settings of an experiment."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from analyses.questions.norm_training.presets import EXPERIMENTS, PLACEMENTS, REPLACEMENTS, Experiment
from interp.errors import NormscopeError, check_choice
from interp.models.toy.transformer import ToyConfig
from interp.runner import Options

_ONLY_FOR = {"sgd_rates": "warmup", "alphas": "alpha", "sizes": "alpha"}
#: What each preset varies itself.
_VARIED = {"warmup": ["placement"], "replacements": ["norm"], "alpha": ["norm", "alpha", "attention_alpha"]}


class TrainingOptions(Options):
    bos: bool
    preset: str
    out: Any
    arms: list[str] | None
    architecture: Mapping[str, Any] | None
    steps: int | None
    learning_rates: list[float] | None
    warmups: list[int] | None
    sgd_rates: list[float] | None
    alphas: list[float | tuple[float, float]] | None
    sizes: list[tuple[int, int]] | None
    accumulate: int
    held_out_tokens: int
    seeds: int


def _architecture(preset: str, changes: Mapping[str, Any] | None) -> ToyConfig:
    for name in changes or {}:
        check_choice("architecture option", name, [field.name for field in fields(ToyConfig)])
        if name in _VARIED[preset]:
            raise NormscopeError(f"The preset {preset!r} sets {name} itself. Leave it out of architecture.")
    return ToyConfig(**EXPERIMENTS[preset].get("architecture", {}) | dict(changes or {}))


def _arms(preset: str, base: ToyConfig, wanted: list[str] | None, sizes: Any) -> dict[str, dict[str, Any]]:
    arms: dict[str, dict[str, Any]] = dict(PLACEMENTS if preset == "warmup" else REPLACEMENTS)
    if preset == "alpha":
        width, depth, half = base.width, base.depth, max(1, base.width // base.heads // 2) * base.heads
        around = [(width, depth), (half, depth), (2 * width, depth), (width, max(1, depth // 2)), (width, 2 * depth)]
        arms = {f"width {width}, depth {depth}": {"width": width, "depth": depth} for width, depth in sizes or around}
    names = wanted or list(arms)
    for name in names:
        check_choice("arm", name, arms)
        replace(base, **arms[name])  # So that an arm that cannot be built stops the call before any training.
    return {name: arms[name] for name in names}


def experiment_for(options: TrainingOptions) -> Experiment:
    preset = options.preset
    for name, owner in _ONLY_FOR.items():
        if getattr(options, name) is not None and preset != owner:
            raise NormscopeError(f"{name}= belongs to the preset {owner!r}, and has no meaning for {preset!r}.")
    base, seeds = _architecture(preset, options.architecture), list(range(options.seed, options.seed + options.seeds))
    given = {field.name: x for field in fields(Experiment) if (x := getattr(options, field.name, None)) is not None}
    chosen: dict[str, Any] = EXPERIMENTS[preset] | given | {"architecture": base, "seeds": seeds}
    shares = sorted({int(share * chosen["steps"]) for share in EXPERIMENTS[preset]["warmups"]})
    chosen |= {"warmups": options.warmups or shares, "arms": _arms(preset, base, options.arms, options.sizes)}
    if chosen["warmups"][-1] > chosen["steps"]:
        raise NormscopeError(f"A warm-up of {chosen['warmups'][-1]} steps is longer than steps={chosen['steps']}.")
    for name in {"replacements": ["warmups"], "alpha": ["warmups", "learning_rates"]}.get(preset, []):
        if len(chosen[name]) > 1:
            raise NormscopeError(f"The preset {preset!r} takes one value for {name}, not {chosen[name]}.")
    if preset == "alpha":
        chosen["alphas"] = list(dict.fromkeys(x if isinstance(x, tuple) else (x, x) for x in chosen["alphas"]))
        if all(attention != other for attention, other in chosen["alphas"]):
            raise NormscopeError("alphas needs at least one single number, beside the pairs.")
    return Experiment(**chosen)
