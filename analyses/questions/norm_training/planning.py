"""From a preset and the user's options to a checked plan."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from analyses.questions.norm_training.presets import PLACEMENTS, PRESETS, REPLACEMENTS, Experiment
from interp.errors import NormscopeError, check_choice, check_count, check_positive
from interp.models.toy.transformer import ToyConfig
from interp.runner.seeds import seed_list, several, whole_numbers

_ONLY_FOR = {"sgd_rates": "warmup", "alphas": "alpha", "sizes": "alpha"}
#: What each preset varies itself.
_VARIED = {"warmup": ["placement"], "replacements": ["norm"], "alpha": ["norm", "alpha", "attention_alpha"]}


def _rates(name: str, values: object) -> list[float]:
    for value in (found := several(name, values)):
        check_positive(name, value)
    return sorted(set(map(float, found)))


def _pairs(name: str, values: object, meaning: str, single: bool) -> list[tuple[Any, Any]]:
    pairs = []
    for value in several(name, values):
        pair = several(name, value)
        if len(pair) != 2 and not (single and len(pair) == 1):
            raise NormscopeError(f"Each of {name} is {meaning}, not {value!r}.")
        for number in pair:
            check_positive(name, number)
        pairs.append((pair[0], pair[-1]))
    return list(dict.fromkeys(pairs))


def _architecture(preset: str, changes: Mapping[str, Any] | None) -> ToyConfig:
    if not isinstance(changes or {}, Mapping):
        raise NormscopeError(f"architecture takes a dict, such as {{'width': 128}}, not {changes!r}.")
    for name in changes or {}:
        check_choice("architecture option", name, [field.name for field in fields(ToyConfig)])
        if name in _VARIED[preset]:
            raise NormscopeError(f"The preset {preset!r} sets {name} itself. Leave it out of architecture.")
    return ToyConfig(**PRESETS[preset].get("architecture", {}) | dict(changes or {}))


def _arms(preset: str, base: ToyConfig, wanted: object, sizes: object) -> dict[str, dict[str, Any]]:
    arms: dict[str, dict[str, Any]] = dict(PLACEMENTS if preset == "warmup" else REPLACEMENTS)
    if preset == "alpha":
        width, depth, half = base.width, base.depth, max(1, base.width // base.heads // 2) * base.heads
        around = [(width, depth), (half, depth), (2 * width, depth), (width, max(1, depth // 2)), (width, 2 * depth)]
        pairs = _pairs("sizes", around if sizes is None else sizes, "a pair (width, depth)", single=False)
        arms = {f"width {width}, depth {depth}": {"width": width, "depth": depth} for width, depth in pairs}
    names = list(arms) if wanted is None else several("arms", wanted)
    for name in names:
        check_choice("arm", name, arms)
        replace(base, **arms[name])  # So that an arm that cannot be built stops the call before any training.
    return {name: arms[name] for name in names}


def experiment_for(
    preset: str,
    arms: str | Iterable[str] | None,
    architecture: Mapping[str, Any] | None,
    sizes: object,
    seeds: int,
    seed: int,
    given: Mapping[str, Any],
) -> Experiment:
    check_choice("preset", preset, PRESETS)
    given = {name: value for name, value in {**given, "sizes": sizes}.items() if value is not None}
    for name, owner in _ONLY_FOR.items():
        if name in given and preset != owner:
            raise NormscopeError(f"{name}= belongs to the preset {owner!r}, and has no meaning for {preset!r}.")
    base = _architecture(preset, architecture)
    options: dict[str, Any] = {**PRESETS[preset], **given, "architecture": base}
    options.pop("sizes", None)
    for name in {"steps", "batch_size", "accumulate", "held_out_tokens"} & options.keys():
        check_count(name, options[name])
        options[name] = int(options[name])
    lengths = given.get("warmups", [int(share * options["steps"]) for share in PRESETS[preset]["warmups"]])
    options["warmups"] = whole_numbers("warmups", lengths, 0)
    if options["warmups"][-1] > options["steps"]:
        raise NormscopeError(f"A warm-up of {options['warmups'][-1]} steps is longer than steps={options['steps']}.")
    options["learning_rates"] = _rates("learning_rates", options["learning_rates"])
    if preset == "warmup":
        left_out = isinstance(options["sgd_rates"], list | tuple) and not options["sgd_rates"]
        options["sgd_rates"] = [] if left_out else _rates("sgd_rates", options["sgd_rates"])
    for name in {"replacements": ["warmups"], "alpha": ["warmups", "learning_rates"]}.get(preset, []):
        if len(options[name]) > 1:
            raise NormscopeError(f"The preset {preset!r} takes one value for {name}, not {options[name]}.")
    if preset == "alpha":
        pairs = _pairs("alphas", options["alphas"], "a number, or a pair (at attention, elsewhere)", single=True)
        options["alphas"] = [(float(attention), float(other)) for attention, other in pairs]
        if all(attention != other for attention, other in pairs):
            raise NormscopeError("alphas needs at least one single number, beside the pairs.")
    return Experiment(arms=_arms(preset, base, arms, sizes), seeds=seed_list(seeds, seed), **options)
