"""The options of `faithfulness`, and the combinations of them that have no meaning."""

from typing import Any, Self

from analyses.intervention import Intervention
from interp.circuits.circuit import Circuit
from interp.circuits.scores import EdgeScores
from interp.errors import NormscopeError
from interp.patching.metrics import METRIC_LABELS


class FaithfulnessOptions(Intervention):
    circuit: Circuit | None
    ranking: Any  # A result, or a circuit file's `EdgeScores`.
    ranked_on: str | None
    estimator: str | None
    sizes: list[int] | None
    search: str
    random: int
    held_out: bool

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        if (given["circuit"] is None) == ((ranking := given["ranking"]) is None):
            raise NormscopeError("Give either circuit=, an interp.Circuit, or ranking=, a result of edge_patching.")
        if ranking is None:
            for name in ("ranked_on", "estimator", "sizes", "search"):
                if given[name] not in (None, "top" if name == "search" else None):
                    raise NormscopeError(f"{name}= chooses circuits from a ranking, so leave it out with circuit=.")
            return super().of(given)
        EdgeScores.of(ranking, given["ranked_on"], given["estimator"])
        if isinstance(ranking, EdgeScores):
            return super().of(given)
        same_input = ("pack" in ranking.options) == (given["texts"] is not None)
        ranked_by = ranking.options["metric"] if same_input and ranking.options["metric"] in METRIC_LABELS else None
        return super().of(given | {"metric": given["metric"] or ranked_by})

    @property
    def rankings(self) -> list[str | None]:
        """The checkpoints that `ranking` has. A circuit file names none."""
        return [None] if isinstance(self.ranking, EdgeScores) else list(self.ranking.provenance)

    @property
    def ranks_by_sign(self) -> bool:
        """Whether there is a second curve, of the edges that help most. A circuit file may not say which those are."""
        return not self.sizes and not (isinstance(self.ranking, EdgeScores) and self.ranking.meaning.helping is None)

    @property
    def ioi_seed(self) -> int:
        return self.seed + 1
