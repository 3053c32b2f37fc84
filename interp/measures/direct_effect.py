"""A component's direct logit attribution and its true direct effect, from inner products alone.

With r the final residual, c a component's output and u a logit direction, all centred:

    DLA = u·c / σ(r)        direct effect = u·r / σ(r) − u·(r − c) / σ(r − c)

|r − c|² = |r|² − 2 r·c + |c|², so σ(r − c) needs three numbers for each component and no vector of its own.

A final DyT, f, has no σ. DLA then holds each channel's factor f(r)/r fixed, as it held 1/σ, so that the components
still add up to the logit. The direct effect needs the component's whole vector:

    DLA = u·(c ⊙ f(r)/r)        direct effect = u·(f(r) − f(r − c))

A soft cap on the logits is treated alike: DLA holds fixed the factor by which it shrinks the logit, and the direct
effect goes through the cap itself.
"""

from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from interp.models.architecture.changed_norms import ChangedNorm, NormMode
from interp.models.architecture.linear import soft_cap
from interp.models.architecture.norms import Norm
from interp.models.architecture.readout import Readout

Effects = tuple[Float[Tensor, "token component"], Float[Tensor, "token component"]]


def _exact(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The direct effect is a small difference of large terms, so the scalars are combined in float64."""
    return x.cpu().double()


@dataclass(frozen=True)
class HeadWriter:
    """One layer's W_O, centred, with the Gram matrix that gives the length of each head's output."""

    weight: Float[Tensor, "head d_head d_model"]
    gram: Float[Tensor, "head d_head d_head"]

    @classmethod
    def of(cls, W_O: Float[Tensor, "head d_head d_model"], norm: Norm) -> "HeadWriter":
        weight = norm.centre(W_O)
        return cls(weight, weight @ weight.mT)


class Logit:
    """One logit direction for each token, read from that token's final residual."""

    def __init__(
        self, norm: Norm, r: Float[Tensor, "token d_model"], u: Float[Tensor, "token d_model"], norms: NormMode = "live"
    ) -> None:
        self.norm, self.r, self.u = norm, norm.centre(r), u
        self._rr = _exact(self.r).square().sum(-1, keepdim=True)
        self._ur = (_exact(u) * _exact(self.r)).sum(-1, keepdim=True)
        self._scale, self._changed = norm.scale_from(self._rr), ChangedNorm(norm, norms, self._rr)

    @property
    def value(self) -> Float[Tensor, " token"]:
        """The logit, without the unembedding's bias."""
        return (self._ur / self._scale)[:, 0]

    def _effects(self, uc: Tensor, rc: Tensor, cc: Tensor) -> Effects:
        uc, rc, cc = map(_exact, (uc, rc, cc))
        without = self._changed.scale_from(self._rr - 2 * rc + cc)
        return uc / self._scale, uc / without + self._ur * (1 / self._scale - 1 / without)

    def of_vector(self, c: Float[Tensor, "#token d_model"]) -> Effects:
        """The DLA and the direct effect of one component."""
        c = self.norm.centre(c)
        return self._effects(*((x * c).sum(-1, keepdim=True) for x in (self.u, self.r, c)))

    def of_heads(self, z: Float[Tensor, "token head d_head"], writer: HeadWriter) -> Effects:
        """The DLA and the direct effect of each head in a layer."""
        pulled = torch.stack([self.u, self.r]) @ writer.weight.flatten(0, 1).T
        uc, rc = (pulled.unflatten(-1, z.shape[1:]) * z).sum(-1)
        cc = (einsum(z, writer.gram, "token head i, head i j -> token head j") * z).sum(-1)
        return self._effects(uc, rc, cc)


class SquashedLogit:
    """One logit direction for each token, in a model whose final norm is a DyT."""

    def __init__(
        self, norm: Norm, r: Float[Tensor, "token d_model"], u: Float[Tensor, "token d_model"], norms: NormMode = "live"
    ) -> None:
        self.norm, self.r, self.u = norm, _exact(r), _exact(u)
        self._changed = ChangedNorm(norm, norms, norm.squared_length(self.r))
        self._output, self._held = norm.normalise(self.r), self.u * norm.factor(self.r)

    @property
    def value(self) -> Float[Tensor, " token"]:
        return (self.u * self._output).sum(-1)

    def of_vector(self, c: Float[Tensor, "#token d_model"]) -> Effects:
        c = _exact(c)
        change = self._output - self._changed.normalise(self.r - c)
        return (self._held * c).sum(-1, keepdim=True), (self.u * change).sum(-1, keepdim=True)

    def of_heads(self, z: Float[Tensor, "token head d_head"], writer: HeadWriter) -> Effects:
        heads = [self.of_vector(z[:, head] @ weight) for head, weight in enumerate(writer.weight)]
        return torch.cat([dla for dla, _ in heads], -1), torch.cat([effect for _, effect in heads], -1)


def logit_under(
    norm: Norm, r: Float[Tensor, "token d_model"], u: Float[Tensor, "token d_model"], norms: NormMode = "live"
) -> Logit | SquashedLogit:
    return (SquashedLogit if norm.saturates else Logit)(norm, r, u, norms)


class CappedLogit:
    """One token's soft-capped logit at each position, or the first of two tokens' minus the second's."""

    def __init__(
        self,
        readout: Readout,
        r: Float[Tensor, "token d_model"],
        *tokens: Int[Tensor, " token"],
        norms: NormMode = "live",
    ) -> None:
        self.cap = readout.cap
        self._logits = [logit_under(readout.norm, r, readout.directions_of(ids), norms) for ids in tokens]
        biases = torch.stack([_exact(readout.bias[ids]) for ids in tokens])
        values = torch.stack([logit.value for logit in self._logits])
        self._uncapped = (values + biases)[..., None]
        self._signs = torch.tensor([1.0, -1.0], dtype=torch.float64)[: len(tokens), None, None]
        self._factors = self._signs * (soft_cap(self._uncapped, self.cap) / self._uncapped).where(
            self._uncapped != 0, 1
        )
        #: As in `Logit`, `value` leaves out the bias. The two add up to the capped logit.
        self.value, self.bias = ((x * self._factors[..., 0]).sum(0) for x in (values, biases))

    def _through_cap(self, effects: list[Effects]) -> Effects:
        dla, effect = (torch.stack(kind) for kind in zip(*effects, strict=True))
        change = soft_cap(self._uncapped, self.cap) - soft_cap(self._uncapped - effect, self.cap)
        return (dla * self._factors).sum(0), (change * self._signs).sum(0)

    def of_vector(self, c: Float[Tensor, "#token d_model"]) -> Effects:
        return self._through_cap([logit.of_vector(c) for logit in self._logits])

    def of_heads(self, z: Float[Tensor, "token head d_head"], writer: HeadWriter) -> Effects:
        return self._through_cap([logit.of_heads(z, writer) for logit in self._logits])


def logit_of(
    readout: Readout,
    r: Float[Tensor, "token d_model"],
    tokens: Int[Tensor, " token"],
    wrong: Int[Tensor, " token"] | None = None,
    norms: NormMode = "live",
) -> tuple[Logit | SquashedLogit | CappedLogit, Float[Tensor, " token"]]:
    """The logit of `tokens`, minus that of `wrong`, at each final residual. Its bias is returned apart, on the CPU."""
    if readout.cap:
        capped = CappedLogit(readout, r, tokens, *([] if wrong is None else [wrong]), norms=norms)
        return capped, capped.bias
    direction, bias = readout.directions_of(tokens), readout.bias[tokens]
    if wrong is not None:
        direction, bias = direction - readout.directions_of(wrong), bias - readout.bias[wrong]
    return logit_under(readout.norm, r, direction, norms), _exact(bias)
