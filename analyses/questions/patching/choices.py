"""The options of `patching`, checked before any work."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from interp.errors import NormscopeError, UnsupportedError, check_choice, check_count
from interp.models.architecture.families import Family
from interp.patching.estimators import DIRECTIONS, ESTIMATORS, PatchingSetup
from interp.patching.metrics import METRICS
from interp.patching.patcher import HEAD_SITES, STREAM_SITES


def _several(name: str, given: Any, valid: Collection[str]) -> list[str]:
    chosen = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for value in chosen or [given]:
        check_choice(name, value, valid)
    return list(dict.fromkeys(map(str, chosen)))


def _heads(given: Any) -> int | list[tuple[int, int]]:
    if isinstance(given, Integral):
        check_count("together", given)
        return int(given)
    try:
        heads = [(layer, head) for layer, head in given]
    except (TypeError, ValueError):
        heads = []
    if not heads:
        raise NormscopeError(f"together must be a number of heads or a list of (layer, head), not {given!r}.")
    for number in (number for head in heads for number in head):
        check_count("Each layer and head of together", number, 0)
    if len(set(heads)) < len(heads):
        raise NormscopeError(f"together names a head twice: {given!r}.")
    return [(int(layer), int(head)) for layer, head in heads]


def _fingerprint(function: Any) -> str:
    """Tells two functions of one name apart, so that `compare` does not take their results for one metric's."""
    parts = [function]
    if code := getattr(function, "__code__", None):
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        parts = [code.co_code, code.co_consts, code.co_names, function.__defaults__, closure]
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name} ({hashlib.sha256(repr(parts).encode()).hexdigest()[:8]})"


@dataclass(frozen=True)
class Choices:
    setup: PatchingSetup
    exact: bool
    screen: int | None
    audit: int
    together: int | Sequence[tuple[int, int]] | None
    top_k: int

    @classmethod
    def of(
        cls,
        site: Any = "resid_pre",
        by_position: bool = False,
        direction: str = "clean_to_corrupt",
        metric: Any = "logit_difference",
        estimator: Any = "gradient",
        steps: int = 5,
        exact: bool = True,
        screen: int | None = None,
        audit: int = 8,
        causes: bool = False,
        together: Any = None,
        top_k: int = 10,
    ) -> "Choices":
        check_choice("direction", direction, (*DIRECTIONS, "both"))
        if not callable(metric):
            check_choice("metric", metric, METRICS)
        for name, flag in {"by_position": by_position, "exact": exact, "causes": causes}.items():
            check_choice(name, flag, (True, False))
        for name, count in {"steps": steps, "audit": audit, "top_k": top_k, "screen": screen}.items():
            if count is not None or name != "screen":
                check_count(name, count)
        setup = PatchingSetup(
            _several("site", site, STREAM_SITES + HEAD_SITES),
            list(DIRECTIONS) if direction == "both" else [direction],
            metric,
            bool(by_position),
            [] if estimator is None else _several("estimator", estimator, ESTIMATORS),
            int(steps),
            bool(causes),
        )
        heads = None if together is None else _heads(together)
        return cls(setup, bool(exact), screen and int(screen), int(audit), heads, int(top_k))

    def __post_init__(self) -> None:
        setup = self.setup
        conflicts = {
            "exact=False and estimator=None leave nothing to measure.": not (self.exact or setup.estimators),
            "screen= ranks cells by an estimate and patches the best, so it needs an estimator and exact=True.": (
                self.screen and not self.has_errors
            ),
            "causes=True explains the plain gradient's error, so it needs estimator='gradient' and exact=True.": (
                setup.linearised and not (self.exact and "gradient" in setup.estimators)
            ),
            "atp_star differs from the gradient only at q and k. Add one of those sites.": (
                "atp_star" in setup.estimators and not {"q", "k"} & {*setup.sites}
            ),
            "together= patches heads, so it needs one of the sites z, q, k and v.": (
                self.together and not self.head_sites
            ),
            "together= patches whole heads, so leave out by_position.": self.together and setup.by_position,
        }
        for message in (message for message, holds in conflicts.items() if holds):
            raise NormscopeError(message)

    def check(self, family: Family, layers: int, heads_of: Callable[[str], int]) -> None:
        if "resid_mid" in self.setup.sites and family.parallel:
            raise UnsupportedError(
                f"resid_mid has no meaning here: this {family.name} model runs attention and the MLP side by side."
            )
        for site in self.head_sites:
            heads = heads_of(site)
            shape = f"{site} has {layers} layers of {heads} heads"
            if isinstance(self.together, int) and self.together > layers * heads:
                raise UnsupportedError(f"together={self.together} is too many: {shape}.")
            for layer, head in self.together if isinstance(self.together, Sequence) else ():
                if layer >= layers or head >= heads:
                    raise UnsupportedError(f"There is no head {layer}.{head}: {shape}, counted from 0.")

    @property
    def head_sites(self) -> list[str]:
        return [site for site in self.setup.sites if site in HEAD_SITES]

    @property
    def has_errors(self) -> bool:
        return self.exact and bool(self.setup.estimators)

    @property
    def is_complete(self) -> bool:
        """Whether every cell's exact effect is known."""
        return self.exact and not self.screen

    @property
    def causes(self) -> list[str]:
        """The kinds of nonlinear step. A logit difference is linear in the logits, and the other metrics are not."""
        metric = [] if self.setup.metric == "logit_difference" else ["metric"]
        return ["norms", "attention", "activation", *metric] if self.setup.linearised else []

    def as_json(self) -> dict[str, Any]:
        setup, together = self.setup, self.together
        return {
            "site": setup.sites,
            "by_position": setup.by_position,
            "direction": setup.directions[0] if len(setup.directions) == 1 else "both",
            "metric": _fingerprint(setup.metric) if callable(setup.metric) else setup.metric,
            "estimator": setup.estimators,
            "steps": setup.steps if "integrated" in setup.estimators else None,
            "exact": self.exact,
            "screen": self.screen,
            "audit": self.audit if self.screen else None,
            "causes": setup.linearised,
            "together": [list(head) for head in together] if isinstance(together, Sequence) else together,
            "top_k": self.top_k,
        }
