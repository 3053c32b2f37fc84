"""The options of `edge_patching`, and the combinations of them that have no meaning."""

from typing import Any, Self

from analyses.intervention import Intervention
from interp.circuits.graph import split_edge
from interp.errors import NormscopeError


class EdgeOptions(Intervention):
    estimator: list[str]
    steps: int
    exact: bool | list[str]
    screen: int | None
    tolerance: float | None
    audit: int
    drawn: int

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        exact = given["exact"]
        if isinstance(exact, list):
            exact = list(dict.fromkeys("->".join(split_edge(edge)) for edge in exact))
        elif given["screen"]:  # The screen says which edges are patched.
            exact = False
        estimators = given["estimator"] or []
        if estimators == ["auto"]:
            estimators = ["local" if given["tolerance"] else "integrated"]
        return super().of(given | {"estimator": estimators, "exact": exact})

    def __post_init__(self) -> None:
        super().__post_init__()
        if "auto" in self.estimator:
            raise NormscopeError("estimator='auto' stands alone. In a list, name each estimator.")
        if self.tolerance and (self.screen or self.exact):
            raise NormscopeError("tolerance= chooses the edges to patch, so leave out screen= and exact=.")
        if self.tolerance and self.estimator[:1] not in (["local"], ["gradient"]):
            raise NormscopeError(
                "tolerance= corrects the first estimator, which must estimate effects: 'local' or 'gradient'. To rank "
                "edges by integrated gradients too, pass estimator=['local', 'integrated']."
            )
        if self.screen and (self.listed or not self.estimator):
            raise NormscopeError("screen= chooses the edges to patch by an estimate. Give an estimator, and no list.")
        if not (self.exact or self.estimator):
            raise NormscopeError("exact=False and estimator=None leave nothing to measure.")
        if self.metric == "kl" and not self.has_gap and "gradient" in self.estimator:
            raise NormscopeError("The gradient of KL from the clean run is zero there. Use 'local' or 'integrated'.")

    @property
    def audited(self) -> bool:
        """Whether some edges are patched by their estimates, and a random audit stands for the others."""
        return bool(self.screen or self.tolerance)

    @property
    def checks_whole_graph(self) -> bool:
        """Whether exact effects, or a sample of them, stand for every edge."""
        return self.audited or self.exact is True

    @property
    def listed(self) -> list[str]:
        """The edges that the user named."""
        return self.exact if isinstance(self.exact, list) else []
