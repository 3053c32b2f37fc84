"""What makes up for a head whose output is replaced (Rushing and Nanda, arXiv 2402.15390).

The change in the final residual is that head's own, plus the later heads', plus the MLPs'. They are added in that
order at the final norm's clean σ, and the last step lets σ move. The four changes in the metric sum to the total
effect. For a logit, or a difference of logits, the order does not matter.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from interp.circuits.runs import GraphRuns, KnownOutputs
from interp.models.architecture.block import Residual
from interp.models.architecture.changed_norms import ChangedNorm
from interp.patching.metrics import Final, Index

STAGES = ("direct_effect", "by_heads", "by_mlps", "by_norm")


@dataclass
class _MLPChanges(KnownOutputs):
    """Adds up how the MLPs' outputs differ from the clean run's, in the columns that the metric reads."""

    runs: GraphRuns = field(kw_only=True)
    total: Tensor | float = field(default=0.0, kw_only=True)

    def site(self, name: str, layer: int, x: Tensor) -> Tensor:
        if name == "mlp_out":
            reads = self.runs.reads
            self.total = self.total + x[:, -reads:] - self.runs.clean.sites[name, layer][self.rows, -reads:]
        return x


def at_clean_scale(runs: GraphRuns) -> Callable[[Residual, Index], Final]:
    """The final norm with the clean run's σ, as a function of a change to some pairs' final residual."""
    norm, clean = runs.passes.ln_final.norm, runs.clean_streams[-1][:, -runs.reads :]
    squared = norm.squared_length(clean)
    return lambda change, pair: ChangedNorm(norm, "frozen", squared[pair])(clean[pair] + change)


def repair_stages(runs: GraphRuns, layer: int, pair: Index, head: Index) -> Iterator[tuple[Index, Sequence[Final]]]:
    """Some of the rows at a time, and their final norm's output after each of the `STAGES`."""
    changes: Float[Tensor, "head pair column d_model"] = runs.head_changes(layer)
    normed, needed, reads = at_clean_scale(runs), runs.needed(layer), runs.reads
    for rows in runs.batched(torch.arange(len(pair), device=runs.device)):
        which, own = pair[rows], changes[head[rows], pair[rows], needed]
        known = {("attn_out", layer): runs.clean.sites["attn_out", layer][which, needed] + own}
        if runs.graph.parallel:
            known["mlp_out", layer] = runs.clean.sites["mlp_out", layer][which, needed]
        visitor = _MLPChanges(runs.clean.record, which, known, runs=runs)
        residual = runs.resume(layer, visitor)
        whole = residual - runs.clean_streams[-1][which, -reads:]
        stages = [normed(change, which) for change in (own[:, -reads:], whole - visitor.total, whole)]
        yield rows, [*stages, runs.final(residual, visitor)]
