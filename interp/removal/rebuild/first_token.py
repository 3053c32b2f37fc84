"""Keep what the original still does with a sink's own token: the second attention reads it, and it predicts.

The flag can only give every sink the same keys and values. These two uses depend on the token, so each gets a low-rank
linear map, which added neurons apply to sinks alone.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.models.architecture.linear import matrix
from interp.removal.editable_model import EditableModel
from interp.removal.rebuild.ridge import Moments, eigen, ridge
from interp.removal.rebuild.survey import Tokens
from interp.removal.settings import SinkSettings

Directions = Float[Tensor, "d_model rank"]
Sinks = Float[Tensor, "sink d_model"]


def loudest_directions(read: Sinks, flag: Float[Tensor, " d_model"], rank: int) -> Directions:
    """The directions in which sinks differ most, each scaled so that a sink's projection on it is at most about 1."""
    variances, directions = (part[..., :rank] for part in eigen(Moments().add(read).covariance))
    directions = directions - flag.outer(flag @ directions)
    return directions / (variances + variances.median() + 1e-3 * variances[0] + 1e-12).sqrt()


class Rewrite(nn.Module):
    """What the first MLP writes at a sink, in place of its usual output.

    It erases the token's loudest directions, and writes in the other directions what the original's next attention
    read there. So the next MLP has only those others to erase.
    """

    def __init__(
        self,
        teacher: EditableModel,
        student: EditableModel,
        first: Tokens,
        flag: Tensor,
        rank: int,
        scale: float,
        settings: SinkSettings,
    ) -> None:
        """`first` has rows of one token. `scale` is the σ that the twin's second attention divides by."""
        super().__init__()
        mlp, attention = student.branches[1:3]
        before = student.residual(1, first)[:, 0]
        read, content = mlp.norm(before), before - before.mean(0)
        wanted = teacher.norms[2](teacher.residual(2, first)[:, 0]) * scale
        directions = loudest_directions(read, flag, rank)
        features = (read - read.mean(0)) @ directions
        erase, _ = ridge([(features, -content)], settings.penalties[0])
        rest = content + features @ erase
        restore, _ = ridge([(features, wanted - rest)], settings.penalties[1])

        # Of what the other directions can hold, take what is closest in the next attention's values.
        room = eigen(Moments().add(rest).covariance)[1][:, : max(1, len(flag) - rank - 2)]
        values = matrix(attention.readers[-1])[:, student.value_columns] * matrix(attention.writer).norm(dim=1)
        metric = values @ values.T / values.square().sum() + 0.1 * torch.eye(len(flag)).to(flag) / len(flag)
        write = erase + restore @ metric @ room @ torch.linalg.solve(room.T @ metric @ room, room.T)
        self.directions, self.mean = nn.Buffer(directions.contiguous()), nn.Buffer(read.mean(0))
        self.write = nn.Buffer(write - (write @ flag).outer(flag))

    def forward(self, read: Float[Tensor, "*tokens d_model"]) -> Float[Tensor, "*tokens d_model"]:
        return (read - self.mean) @ self.directions @ self.write


def predictive_directions(
    read: Sinks, wanted: Sinks, fisher: Float[Tensor, "d_model d_model"], rank: int, penalty: float
) -> Directions:
    """Reduced-rank regression of the original's final states on `read`, with errors weighted by their cost in KL."""
    weight, _ = ridge([(read, wanted)], penalty)
    curvatures, axes = eigen(fisher)
    weight = weight @ (axes * curvatures.sqrt())
    return weight @ eigen(Moments().add((read - read.mean(0)) @ weight).covariance)[1][:, :rank]
