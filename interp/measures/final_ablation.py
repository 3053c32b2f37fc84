"""The loss and entropy after adding multiples of a few fixed vectors to the final residual.

With z the logits, b their bias, σ the final norm's scale and d a vector's image under the unembedding, adding s of it
gives

    frozen scale:  z' = z + (s / σ) d            live scale:  b + (σ / σ') (z' − b)

so no run needs the unembedding, and each costs a few passes over the vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.measures.distributions import BITS_PER_NAT
from interp.models.architecture.changed_norms import ChangedNorm, NormMode
from interp.models.architecture.readout import Readout

TokenLogits = Float[Tensor, "token entry"]

_DRIFT = 16  # Bits that a run's normaliser may stray from the unablated one's before it costs precision.
_ROWS, _TILE = 32, 2**16  # Tokens at a time on a CPU, and the entries of theirs that one core's cache holds.


class Ablator:
    """The runs are: unablated; each vector with the scale live, then frozen; then the first 1, 2, … `together`.

    `norms` is what a live scale does.
    """

    def __init__(
        self, readout: Readout, vectors: Float[Tensor, "vector d_model"], together: int, norms: NormMode = "live"
    ) -> None:
        self.readout, self.vectors, self.together, self.norms = readout, vectors, together, norms
        self.images, self.bias = readout.product(vectors), readout.bias * BITS_PER_NAT
        self.rows = _ROWS if vectors.is_cpu else readout.chunk
        self.tile = _TILE * torch.get_num_threads() // _ROWS if vectors.is_cpu else len(self.bias)

    def __call__(
        self, r: Float[Tensor, "token d_model"], shift: Float[Tensor, "token vector"], targets: Int[Tensor, " token"]
    ) -> Float[Tensor, "token run 2"]:
        """Each run's loss and entropy, in nats and float64, with `shift` times each vector added to `r`."""
        norm = self.readout.norm
        logits = self.readout.project(norm.normalise(r) * BITS_PER_NAT, self.rows)
        parts = zip(logits, *(x.split(self.rows) for x in (r, shift, targets)), strict=True)
        return torch.cat([self._score(*part) for part in parts]) / BITS_PER_NAT

    def _score(self, bits: TokenLogits, r: Tensor, shift: Tensor, targets: Tensor) -> Float[Tensor, "token run 2"]:
        norm, moves = self.readout.norm, shift[..., None] * self.vectors
        ends = torch.cat([r[:, None] + moves, r[:, None] + moves[:, : self.together].cumsum(1)], 1)
        frozen = norm.scale(r)
        steps = (shift * BITS_PER_NAT / frozen).split(1, 1)
        changed = ChangedNorm(norm, self.norms, norm.squared_length(r))
        shrinkage = 1 - frozen / changed.scale_from(norm.squared_length(ends)[..., 0]).expand(ends.shape[:2])
        pulls = [pull if pull.any() else None for pull in shrinkage.split(1, 1)]
        bits.add_(self.bias).sub_(bits.amax(-1, keepdim=True))

        def runs(columns: slice) -> Iterator[TokenLogits | None]:
            return self._runs(bits[:, columns].contiguous(), self.bias[columns], self.images[:, columns], steps, pulls)

        def over_tiles(measure: Callable[[int, TokenLogits], list[Tensor]]) -> Float[Tensor, "tile run value token"]:
            tiles = [slice(start, start + self.tile) for start in range(0, len(self.bias), self.tile)]
            return torch.stack([_each(runs(tile), measure) for tile in tiles]).cpu().double()

        # The unablated maximum keeps the powers in range, unless a run moves far. Then each run takes its own.
        total, weighted = over_tiles(lambda _, z: _sums(z)).sum(0).unbind(1)
        peaks = torch.zeros_like(total)
        if not (total / total[0]).log2().abs().le(_DRIFT).all():
            peaks = over_tiles(lambda _, z: [z.amax(-1)]).amax(0)[:, 0]
            own = peaks.to(bits)[..., None]
            total, weighted = over_tiles(lambda run, z: _sums(z - own[run])).sum(0).unbind(1)
        at = targets[:, None]
        on_target = self._runs(bits.gather(1, at), self.bias[at], self.images[:, at], steps, pulls)
        target = _each(on_target, lambda _, z: [z[:, 0].clone()])[:, 0].cpu().double() - peaks
        return (total.log2() - torch.stack([target, weighted / total])).permute(2, 1, 0)

    def _runs(
        self, bits: TokenLogits, bias: Tensor, images: Tensor, steps: Sequence[Tensor], pulls: Sequence[Tensor | None]
    ) -> Iterator[TokenLogits | None]:
        """Each run's logits in bits, up to a constant for each token. A pull is 1 − σ / σ', or None if that is 0.

        Each is overwritten by the next. None stands for the same as the run before.
        """
        moved, rescaled = bits.new_empty(2, *bits.shape)

        def live(pull: Tensor | None) -> TokenLogits:
            return moved if pull is None else torch.lerp(moved, bias, pull, out=rescaled)

        yield bits
        for image, step, pull in zip(images, steps, pulls, strict=False):
            torch.addcmul(bits, step, image, out=moved)
            yield live(pull)
            yield None if pull is None else moved
        for index, pull in enumerate(pulls[len(steps) :]):
            torch.addcmul(moved if index else bits, steps[index], images[index], out=moved)
            yield live(pull)


def _sums(z: TokenLogits) -> list[Tensor]:
    powers = z.exp2()
    return [powers.sum(-1), powers.mul_(z).sum(-1)]


def _each(
    runs: Iterator[TokenLogits | None], measure: Callable[[int, TokenLogits], list[Tensor]]
) -> Float[Tensor, "run value token"]:
    found: list[list[Tensor]] = []
    for index, z in enumerate(runs):
        found.append(found[-1] if z is None else measure(index, z))
    return torch.stack([value for values in found for value in values]).unflatten(0, (len(found), -1))
