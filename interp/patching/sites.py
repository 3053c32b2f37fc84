"""The places in a block at which an activation can be replaced, and which of their parts a pass replaces."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.models.architecture.changed_norms import Key
from interp.models.architecture.description import Architecture

if TYPE_CHECKING:
    from interp.patching.passes import Recording

Activation = Float[Tensor, "row column width"]


@dataclass(frozen=True)
class Site:
    """An activation that is replaced whole. docs/contributors/architecture.md shows how to add one with parts."""

    name: str  # As `Block` and `Architecture.sites` know it.
    description: str
    #: Whether the last block can carry a change here from another position to the answer.
    read_by_attention: bool = False

    #: What tables call one part. Empty for a site that is one part.
    part = ""

    def require(self, architecture: Architecture) -> None:
        if self.name not in architecture.sites:  # Only resid_mid can be missing.
            raise UnsupportedError(
                f"{self.name} has no meaning: this {architecture.name} model runs attention and the MLP side by side."
            )

    def parts(self, architecture: Architecture) -> int:
        return 1

    def width(self, architecture: Architecture) -> int:
        """How many numbers the activation has at each token."""
        return architecture.d_model

    def by_part(self, x: Activation, architecture: Architecture) -> Float[Tensor, "row column part d"]:
        return x.flatten(2).unflatten(2, (self.parts(architecture), -1))

    def write(self, x: Activation, source: Activation, where: Bool[Tensor, "row column part"]) -> Activation:
        """`x`, with the parts that are marked taken from `source`."""
        shape = (*where.shape, -1)
        return torch.where(where[..., None], source.reshape(shape), x.reshape(shape)).view(x.shape)


@dataclass(frozen=True)
class HeadSite(Site):
    #: With grouped-query attention, keys and values have fewer heads than queries.
    shared: bool = False
    part = "head"

    def parts(self, architecture: Architecture) -> int:
        return architecture.n_kv_heads if self.shared else architecture.n_heads

    def width(self, architecture: Architecture) -> int:
        return self.parts(architecture) * architecture.d_head


@dataclass(frozen=True)
class NeuronSite(Site):
    """What the MLP's writer reads: the activation's output, times the linear branch in a gated MLP."""

    part = "neuron"

    def parts(self, architecture: Architecture) -> int:
        return architecture.d_mlp

    def width(self, architecture: Architecture) -> int:
        return architecture.d_mlp


@dataclass(frozen=True)
class AddedNeuronSite(Site):
    """The neurons that a twin's recipe added to an MLP, as one part. They are those from `first` on."""

    name: str = "mlp_post"
    description: str = "the neurons that the recipe added"
    first: int = 0

    def by_part(self, x: Activation, architecture: Architecture) -> Float[Tensor, "row column part d"]:
        return x[:, :, None, self.first :]

    def write(self, x: Activation, source: Activation, where: Bool[Tensor, "row column part"]) -> Activation:
        return torch.where(where & (torch.arange(x.shape[2], device=x.device) >= self.first), source, x)


SITES = {
    site.name: site
    for site in (
        Site("resid_pre", "the residual stream before each block", read_by_attention=True),
        Site("resid_mid", "the residual stream before each MLP"),
        Site("resid_post", "the residual stream after each block"),
        Site("attn_out", "attention's output"),
        Site("mlp_out", "the MLP's output"),
        HeadSite("z", "each head's output"),
        HeadSite("q", "each head's query"),
        HeadSite("k", "each head's key", read_by_attention=True, shared=True),
        HeadSite("v", "each head's value", read_by_attention=True, shared=True),
    )
}
SITES["neurons"] = NeuronSite("mlp_post", "each MLP neuron")


@dataclass(frozen=True)
class Patches:
    """Each row is one changed pass, which replaces some parts of a site in one column, or in all (-1).

    A row lists its parts, each with its layer, so it is as small for a neuron as for a head. It may repeat one.
    """

    site: Site
    pair: Int[Tensor, " row"]
    column: Int[Tensor, " row"]
    layer: Int[Tensor, "row listed"]
    part: Int[Tensor, "row listed"]

    @classmethod
    def of_cells(cls, site: Site, pair: Tensor, column: Tensor | int, layer: Tensor, part: Tensor) -> "Patches":
        """One part in each row."""
        return cls(site, pair, torch.zeros_like(pair) + column, layer[:, None], part[:, None])

    def __getitem__(self, rows: Tensor | slice) -> "Patches":
        return replace(self, **{name: getattr(self, name)[rows] for name in ("pair", "column", "layer", "part")})

    @property
    def first_layer(self) -> Int[Tensor, " row"]:
        return self.layer.amin(1)

    @property
    def keys(self) -> list[Key]:
        return [(self.site.name, layer) for layer in self.layer.unique().tolist()]

    def apply(self, architecture: Architecture, key: Key, source: "Recording", x: Tensor) -> Tensor:
        (name, layer), last = key, slice(-x.shape[1], None)
        if name != self.site.name or not len(rows := (self.layer[: len(x)] == layer).any(1).nonzero()[:, 0]):
            return x
        chosen, values, count = self[rows], source.sites[key], self.site.parts(architecture)
        parts = rows.new_zeros(len(rows), count + 1, dtype=torch.bool)  # The last place takes other layers' parts.
        parts = parts.scatter(1, chosen.part.where(chosen.layer == layer, count), True)[:, None, :count]
        columns = torch.arange(values.shape[1], device=x.device)[last]
        here = ((chosen.column[:, None] == columns) | (chosen.column[:, None] < 0)) & source.has(chosen.pair, last)
        return x.index_copy(0, rows, self.site.write(x[rows], values[chosen.pair, last], here[..., None] & parts))
