"""Run a group of prompt pairs, and run them again with activations of one prompt put into the other.

A group's prompts are aligned at their last token, and a column is one of their last `width` positions.
`HookedPatcher` goes through the bridge, so that the user's hooks apply. `interp.patching.partial_passes` has the fast way.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batches import pad
from interp.data.pairs import Pair
from interp.errors import NormscopeError
from interp.models.lens.block_runner import BlockRunner, KeyValues, Residual
from interp.models.lens.model import Model

STREAM_SITES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
HEAD_SITES = ("z", "q", "k", "v")

Final = Float[Tensor, "row d_model"]  # The final norm's output at the last position.
Key = tuple[str, int]  # A site or a step, and its layer.


def parts_of(site: str, config: Any) -> int:
    """How many heads a site has, or 1. With grouped-query attention, `k` and `v` have fewer than `q`."""
    if site not in HEAD_SITES:
        return 1
    return (site in ("k", "v") and getattr(config, "num_key_value_heads", None)) or config.num_attention_heads


def user_hooks(model: Model) -> list[str]:
    """Where the user has a hook, forward or backward. Refuses one on a module that patching never calls."""
    bridge, inner = model.bridge, model.bridge.original_model
    names = sorted({*model.hooked, *(point.name for point in bridge.hook_dict.values() if point.bwd_hooks)})
    whole = any(module._forward_hooks or module._forward_pre_hooks for module in (bridge, inner, inner.base_model))
    if whole or any(name.startswith("unembed") for name in names):
        raise NormscopeError(
            f"Patching runs the blocks and the unembedding itself, so your hook on the "
            f"{'whole model' if whole else 'unembedding'} would be ignored. Make it a part of your own metric."
        )
    return names


def differ(a: Float[Tensor, "*shape"], b: Float[Tensor, "*shape"]) -> bool:
    """By more than rounding."""
    return bool((a - b).abs().max() > max(2e-3, 10 * torch.finfo(a.dtype).eps) * a.abs().max())


@dataclass
class Run:
    """One unpatched pass. A site's gradient is the gradient with respect to its `handle`."""

    final: Final = field(init=False)
    sites: dict[Key, Float[Tensor, "pair column width"]] = field(default_factory=dict)
    handles: dict[Key, Tensor] = field(default_factory=dict)
    inputs: list[Residual] = field(default_factory=list)  # Of each block, from which a patched pass resumes.
    steps: dict[Key, tuple[Tensor, ...]] = field(default_factory=dict)
    pasts: list[KeyValues] = field(default_factory=list)


@dataclass(frozen=True)
class Patches:
    """Each row is one patched pass, which replaces some parts of a site in one column, or in all (-1)."""

    site: str
    pair: Int[Tensor, " row"]
    column: Int[Tensor, " row"]
    parts: Bool[Tensor, "row layer part"]

    def __getitem__(self, rows: Tensor | slice) -> "Patches":
        return Patches(self.site, self.pair[rows], self.column[rows], self.parts[rows])

    @property
    def first_layer(self) -> Int[Tensor, " row"]:
        return self.parts.any(-1).int().argmax(-1)

    def apply(self, layer: int, source: Float[Tensor, "pair column width"], x: Tensor) -> Tensor:
        """`x` holds the first rows and the last columns."""
        rows = self.parts[: len(x), layer].any(-1).nonzero()[:, 0]
        if not len(rows):
            return x
        chosen, columns = self[rows], torch.arange(source.shape[1], device=x.device)[-x.shape[1] :]
        here = (chosen.column[:, None] == columns) | (chosen.column[:, None] < 0)
        where = (here[..., None] & chosen.parts[:, None, layer])[..., None]
        shape = (*where.shape[:3], -1)
        patched = torch.where(where, source[chosen.pair, -x.shape[1] :].reshape(shape), x[rows].reshape(shape))
        return x.index_copy(0, rows, patched.view(len(rows), *x.shape[1:]))


class Patcher(ABC):
    width: int
    embedded: dict[str, Residual]  # For "clean" and "corrupt".
    #: Each pair's first column that can differ between its two prompts.
    first: Int[Tensor, " pair"]
    #: Whether only the last block's keys and values can carry another position to the answer.
    causal: bool

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        self.model, self.pairs, self.runner = model, pairs, BlockRunner(model)
        self.budget = 1024 if model.device.type == "cpu" else 8192  # Tokens in one patched pass.
        self.tokens = {
            "clean": pad([pair.tokens for pair in pairs], model.device),
            "corrupt": pad([pair.corrupt for pair in pairs if pair.corrupt is not None], model.device),
        }

    @abstractmethod
    def run(self, embedded: Residual, sites: Collection[str], *, relevance: bool = False, steps: bool = False) -> Run:
        """Read `sites`, with handles if gradients are on. `steps` keeps what a linearised pass expands about."""

    @abstractmethod
    def patched(
        self, base: Run, source: Run, patches: Patches, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        """Some rows of `patches` at a time, and their outputs. Steps of the `linear` kinds become their tangents."""


class HookedPatcher(Patcher):
    """For prompts of one length. A hook may index positions or mix them, so every pass has all of them."""

    causal = False

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        super().__init__(model, pairs)
        embedded = {name: self.runner.embed(tokens) for name, tokens in self.tokens.items()}
        self.embedded, self.frame = {name: x for name, (x, _) in embedded.items()}, embedded["clean"][1]
        self.width, self.first = self.tokens["clean"].shape[1], torch.zeros_like(self.tokens["clean"][:, 0])

    def _finish(self, x: Residual, start: int, inputs: list[Residual] | None = None) -> Final:
        for layer in range(start, self.model.n_layers):
            if inputs is not None:
                inputs.append(x.detach().clone())  # Before any hook, which a resumed pass will apply again.
            x = self.runner.block(layer, x, self.frame)
        return self.model.bridge.ln_final(x)[:, -1]

    def check(self) -> None:
        """Patched passes have other rows than the unpatched ones, so the hooks must treat every row alike."""
        tokens = self.tokens["clean"][:1]
        alone, among = (self._finish(self.runner.embed(tokens.repeat(rows, 1))[0], 0) for rows in (1, 3))
        if differ(among, alone):
            raise NormscopeError(
                "Your hooks give different outputs for equal rows: they are random, or depend on the row's place in "
                "the batch. That difference would be counted as the effect of a patch."
            )

    def run(self, embedded: Residual, sites: Collection[str], *, relevance: bool = False, steps: bool = False) -> Run:
        run, layers = Run(), range(self.model.n_layers)

        def read(key: Key, x: Tensor) -> Tensor | None:
            run.sites[key] = x.detach().flatten(2).clone()
            if not torch.is_grad_enabled():
                return None
            run.handles[key] = torch.zeros_like(x, requires_grad=True)
            return x + run.handles[key]

        # The bridge's resid_mid is only the MLP's input. The stream itself is reached through attn_out.
        indirect = "resid_mid" in sites and self.model.family.norm_first
        wanted = {*sites, "resid_pre", "attn_out"} - {"resid_mid"} if indirect else set(sites)
        with ExitStack() as hooks:
            for key in ((site, layer) for site in wanted for layer in layers):
                hooks.enter_context(self.model.hook(*key, partial(read, key)))
            run.final = self._finish(embedded.clone(), 0, run.inputs)
        for layer in layers if indirect else ():
            run.sites["resid_mid", layer] = run.sites["resid_pre", layer] + run.sites["attn_out", layer]
            if run.handles:
                run.handles["resid_mid", layer] = run.handles["attn_out", layer]
        return run

    def patched(
        self, base: Run, source: Run, patches: Patches, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        site, first = patches.site, patches.first_layer
        for start in first.unique().tolist():
            for rows in (first == start).nonzero()[:, 0].split(max(1, self.budget // self.width)):
                chosen = patches[rows]
                with ExitStack() as hooks:
                    for layer in chosen.parts.any(2).any(0).nonzero()[:, 0].tolist():
                        point, value = site, source.sites[site, layer]
                        if site == "resid_mid" and self.model.family.norm_first:
                            point, value = "attn_out", value - base.sites["resid_pre", layer]
                        hooks.enter_context(self.model.hook(point, layer, partial(chosen.apply, layer, value)))
                    final = self._finish(base.inputs[start][chosen.pair], start)
                yield rows, final
