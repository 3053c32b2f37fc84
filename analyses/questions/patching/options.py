"""What follows from the options of `patching`, and the combinations of them that have no meaning."""

from functools import cached_property
from typing import Any, Self

from analyses.intervention import Intervention
from interp.components import Head, require_heads
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.description import Architecture
from interp.patching.estimators import PatchingSetup
from interp.patching.sites import SITES

NEURONS = "neurons"
_NEURONS_PATCHED = 100  # Unless `screen` says otherwise.


class PatchingOptions(Intervention):
    site: list[str]
    by_position: bool
    direction: str
    estimator: list[str] | None
    steps: int
    exact: bool
    screen: int | None
    audit: int
    causes: bool
    together: int | list[Head] | None
    top_k: int
    #: Whether a phrase or a soft cap makes even the logit difference nonlinear, in some checkpoint of the call.
    curved_metric: bool = False
    #: One of the baseline's prompts with its roles, for the maps.
    example: str = ""

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        if NEURONS in given["site"] and given["exact"]:
            given = given | {"screen": given["screen"] or _NEURONS_PATCHED}
        return super().of(given)

    @property
    def on_neurons(self) -> bool:
        return NEURONS in self.site

    @cached_property
    def setup(self) -> PatchingSetup:
        directions = ["clean_to_corrupt", "corrupt_to_clean"] if self.direction == "both" else [self.direction]
        return PatchingSetup(
            sites=self.site,
            directions=directions if self.has_gap else [f"{self.ablation}_to_clean"],
            metric=self.metric,
            on_text=self.on_text,
            by_position=self.by_position,
            estimators=self.estimator or [],
            steps=self.steps,
            linearised=self.causes,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        setup = self.setup
        conflicts = {
            "site='neurons' has tables of its own, so patch the other sites in another call.": (
                self.on_neurons and len(self.site) > 1
            ),
            "Each neuron is patched at every position at once, so leave out by_position. To replace some at one "
            "position, use analyses.intervene.": self.on_neurons and self.by_position,
            "site='neurons' needs an estimator, by which it chooses the neurons to patch.": (
                self.on_neurons and not setup.estimators
            ),
            "together is empty. Give at least one head.": self.together == [],
            f"ablation={self.ablation!r} changes the clean run only, so leave out direction='both'.": (
                self.direction == "both" and not self.has_gap
            ),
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
            f"together names a head twice: {self.together}.": (
                isinstance(self.together, list) and len(set(self.together)) < len(self.together)
            ),
        }
        for message in (message for message, holds in conflicts.items() if holds):
            raise NormscopeError(message)

    def check(self, architecture: Architecture) -> None:
        for measured in self.setup.measured.values():
            measured.require(architecture)
        for site in self.head_sites:
            layers, heads = architecture.n_layers, SITES[site].parts(architecture)
            if isinstance(self.together, int) and self.together > layers * heads:
                raise UnsupportedError(
                    f"together={self.together} is too many: {site} has {layers} layers of {heads} heads."
                )
            require_heads(self.together if isinstance(self.together, list) else (), layers, heads, site)

    @property
    def head_sites(self) -> list[str]:
        return [site for site in self.setup.sites if SITES[site].part == "head"]

    @property
    def has_errors(self) -> bool:
        return self.exact and bool(self.setup.estimators)

    @property
    def is_complete(self) -> bool:
        """Whether every cell's exact effect is known."""
        return self.exact and not self.screen

    @property
    def cause_names(self) -> list[str]:
        """The kinds of nonlinear step. The metric is one of them unless it is a plain difference of logits."""
        metric = [] if self.setup.metric == "logit_difference" and not self.curved_metric else ["metric"]
        return ["norms", "attention", "activation", *metric] if self.setup.linearised else []
