"""Free the neurons that an MLP needs least, and give them new work."""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from interp.models.architecture.linear import matrix
from interp.removal.editable_model import EditableBranch
from interp.removal.rebuild.ridge import Moments

#: x ↦ x @ weight + bias, for some neurons or for all alike.
WeightAndBias = tuple[Float[Tensor, "d_model neuron"], Float[Tensor, " neuron"]]
#: Relative to the median variance, with as many tokens as neurons. So few tokens are fitted too well without it.
_PENALTY = 3.5
_TOKENS_SAMPLED, _ONE_SPARED_IN = 16_384, 128


def activity(mlp: EditableBranch, residuals: Iterable[Float[Tensor, "token d_model"]]) -> Moments:
    moments = Moments()
    for residual in residuals:
        moments.add(mlp.hidden(residual))
    return moments


def free(
    mlp: EditableBranch,
    seen: Moments,
    count: int,
    metric: Float[Tensor, "d_model d_model"] | None = None,
    spared: Sequence[int] = (),
) -> Int[Tensor, " neuron"]:
    """Silence the neurons whose output the others predict best, and let the others write it in their place.

    A neuron's cost is the variance that no other neuron explains, times the squared length of what it writes.
    The `spared` neurons are never freed.
    """
    writer, covariance = matrix(mlp.writer), seen.covariance.cpu().double()
    unit = covariance.diagonal().median() + 1e-6 * covariance.diagonal().max() + 1e-30
    covariance.diagonal().add_(_PENALTY * len(writer) / seen.count * unit)
    unexplained = 1 / torch.cholesky_inverse(torch.linalg.cholesky(covariance)).diagonal()
    length = (writer * (writer if metric is None else writer @ metric)).sum(1)
    cost = unexplained * length.cpu()
    cost[list(spared)] = torch.inf
    order = cost.argsort()
    freed, kept = order[:count], order[count:]
    others = covariance[kept]
    taken_over = torch.linalg.solve(others[:, kept], others[:, freed] @ writer[freed].cpu().double()).to(writer)
    mlp.writer.bias += seen.mean[freed] @ writer[freed] - seen.mean[kept] @ taken_over
    writer[kept] += taken_over
    writer[freed] = 0
    return freed.to(writer.device, copy=True)


def entropy_neurons(mlp: EditableBranch, directions: Float[Tensor, "vocab d_model"]) -> list[int]:
    """The last MLP's highest scorers in `analyses.entropy_neurons`: long outputs that move all logits alike."""
    writer, sample = matrix(mlp.writer), directions[:: 1 + len(directions) // _TOKENS_SAMPLED]
    cosines = normalize(writer, dim=1) @ normalize(sample.to(writer), dim=1).T
    score = (writer.norm(dim=1) / cosines.var(1)).nan_to_num(0)
    return score.topk(len(writer) // _ONE_SPARED_IN).indices.tolist()


def is_gated(mlp: EditableBranch) -> bool:
    return len(mlp.readers) > 1


def wire(
    mlp: EditableBranch, neurons: Int[Tensor, " neuron"], gate: WeightAndBias, value: WeightAndBias | None = None
) -> None:
    """Make neurons pass on `value` as far as `gate` opens them: act(gate + value), or act(gate) · value if gated.

    With no value, each is act(gate).
    """
    value = value or (0 * gate[0], torch.full_like(gate[1], is_gated(mlp)))
    parts = [gate, value] if is_gated(mlp) else [(gate[0] + value[0], gate[1] + value[1])]
    for reader, (weight, bias) in zip(mlp.readers, parts, strict=True):
        matrix(reader)[:, neurons] = weight.expand(-1, len(neurons))
        reader.bias[neurons] = bias.expand(len(neurons))


def silence(mlp: EditableBranch, neurons: Int[Tensor, " neuron"]) -> None:
    """Switch neurons so far off that training cannot find a use for them."""
    bias = mlp.writer.bias
    wire(mlp, neurons, (torch.zeros_like(bias)[:, None], bias.new_tensor([-200.0])))
