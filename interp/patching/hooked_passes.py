"""Patching through the bridge's own blocks, for a model with the user's hooks or swapped modules."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from interp.data.batches import Unit
from interp.errors import NormscopeError
from interp.models.architecture.block import Residual
from interp.models.architecture.changed_norms import Key, NormMode, NormRecord
from interp.models.lens.float32 import in_float32
from interp.models.lens.model import Model, differ
from interp.models.lens.norm_hooks import changing_norms, refuse_hooks_inside_norms
from interp.patching.layout import Layout
from interp.patching.metrics import Final
from interp.patching.passes import ChangedRows, Passes, Recording
from interp.patching.replacement import Replacement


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


class HookedPasses(Passes):
    """For prompts of one length. A hook may index positions or mix them, so every pass has all of them."""

    causal = False

    def __init__(
        self, model: Model, pairs: Sequence[Unit], metric: object, replacement: Replacement, norms: NormMode
    ) -> None:
        super().__init__(model, pairs, metric, replacement, norms)
        self.width, self.first = self.layout.length, torch.zeros_like(self.layout.positions[:, 0])

    def _finish(self, x: Residual, start: int, rows: Tensor | slice, inputs: list[Residual] | None = None) -> Final:
        attention = self.attention.part(rows, self.width)
        with in_float32(self.model.bridge):
            for layer in range(start, self.model.n_layers):
                if inputs is not None:
                    inputs.append(x.detach().clone())  # Before any hook, which a resumed pass will apply again.
                x = self.model.runner.block(layer, x, attention)
            return self.model.bridge.ln_final(x)[:, -self.layout.reads :].to(self.model.device)

    def check(self) -> None:
        """Patched passes have other rows than the unpatched ones, so the hooks must treat every row alike."""
        refuse_hooks_inside_norms(self.model, self.norms)

        def repeated(rows: int) -> Final:
            x = Layout(self.model, [self.pairs[0]] * rows, self.metric).embed([self.pairs[0].tokens] * rows)[0]
            return self._finish(x, 0, self.first.new_zeros(rows))

        if differ(repeated(3), repeated(1), self.embedded["clean"].dtype):
            raise NormscopeError(
                "Your hooks give different outputs for equal rows: they are random, or depend on the row's place in "
                "the batch. That difference would be counted as the effect of a patch."
            )

    def run(
        self,
        embedded: Residual,
        sites: Collection[str],
        *,
        relevance: bool = False,
        steps: bool = False,
        untouched: Recording | None = None,
    ) -> Recording:
        run, layers = Recording(record=NormRecord(self.norms)), range(self.model.n_layers)

        def read(key: Key, x: Tensor) -> Tensor | None:
            run.sites[key] = x.detach().flatten(2).clone()
            if not torch.is_grad_enabled():
                return None
            run.handles[key] = torch.zeros_like(x, requires_grad=True)
            return x + run.handles[key]

        # The bridge's resid_mid is only the MLP's input. The stream itself is reached through attn_out.
        indirect = "resid_mid" in sites and not self.model.architecture.post_norm
        wanted = {*sites, "resid_pre", "attn_out"} - {"resid_mid"} if indirect else set(sites)
        with ExitStack() as hooks:
            for key in ((site, layer) for site in wanted for layer in layers):
                hooks.enter_context(self.model.hook(*key, partial(read, key)))
            with changing_norms(self.model, (untouched or run).record):
                run.final = self._finish(embedded.clone(), 0, slice(None), run.inputs)
        for layer in layers if indirect else ():
            run.sites["resid_mid", layer] = run.sites["resid_pre", layer] + run.sites["attn_out", layer]
            if run.handles:
                run.handles["resid_mid", layer] = run.handles["attn_out", layer]
        return run

    @contextmanager
    def _changing(self, key: Key, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """The bridge's resid_mid is only the MLP's input, so the stream there is changed through attn_out."""
        (site, layer), before = key, list[Tensor]()

        def through_attention(x: Tensor) -> Tensor:
            stream = before.pop() + x
            return x + (change(stream) - stream)

        with ExitStack() as hooks:
            if site == "resid_mid" and not self.model.architecture.post_norm:
                hooks.enter_context(self.model.hook("resid_pre", layer, before.append))
                hooks.enter_context(self.model.hook("attn_out", layer, through_attention))
            else:
                hooks.enter_context(self.model.hook(site, layer, change))
            yield

    def patched(
        self, base: Recording, source: Recording, patches: ChangedRows, linear: Collection[str] = ()
    ) -> Iterator[tuple[Int[Tensor, " row"], Final]]:
        first = patches.first_layer
        for start in first.unique().tolist():
            for rows in (first == start).nonzero()[:, 0].split(max(1, self.budget // self.width)):
                chosen = patches[rows]
                with ExitStack() as hooks:
                    for key in sorted(chosen.keys, key=lambda key: key[0] == "resid_mid"):  # After those that it reads.
                        change = partial(chosen.apply, self.model.architecture, key, source)
                        hooks.enter_context(self._changing(key, change))
                    with changing_norms(self.model, base.record, chosen.pair):
                        final = self._finish(base.inputs[start][chosen.pair], start, chosen.pair)
                yield rows, final
