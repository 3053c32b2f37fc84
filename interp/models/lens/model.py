"""A bridge as the analyses see it: traits, weights, norms and activations, under one set of names."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from interp.data.batches import Batch
from interp.data.encoder import Encoder
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.families import CHANGES, Family, family_of
from interp.models.architecture.norms import Norm, precise
from interp.models.architecture.readout import Readout
from interp.models.formats.checkpoint import check_tokenizer
from interp.models.lens.bridge import NO_HEAD, TransformerBridge, origin_of
from interp.models.lens.replaced_norms import ReplacedNormBridge
from interp.removal.editable_model import call_to

#: For each tap's name, its tensors in the order of its layers.
Activations = Mapping[str, list[Tensor]]
Hook = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class Tap:
    """A site to read. `keep` shrinks each tensor as it is made, so that no more of it is held than is needed."""

    site: str
    layers: Sequence[int] | None = None
    keep: Callable[[Tensor], Tensor] = lambda tensor: tensor


_DIGESTS: dict[str, str] = {}


def weights_digest(tensors: Iterable[Tensor]) -> str:
    """SHA-256 takes seconds, so weights that this process has seen are recognised by a far quicker checksum."""
    tensors = list(tensors)

    def digested(digest: Any) -> str:
        for tensor in tensors:
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    if (checksum := digested(xxhash.xxh3_128())) not in _DIGESTS:
        _DIGESTS[checksum] = digested(hashlib.sha256())
    return _DIGESTS[checksum]


def encoder_for(config: Any, tokenizer: Any) -> Encoder:
    family = family_of(config)
    return Encoder(tokenizer, family.context(config), config.vocab_size, family.causal)


def require_next_token(family: Family, method: str, *, summed: bool = True) -> None:
    """Refuse a method that reads next-token logits off the final residual stream, and perhaps takes it for a sum."""
    if not family.causal:
        raise UnsupportedError(f"{method} needs a next-token prediction, and {family.name} is a masked language model.")
    if summed and not family.norm_first:
        raise UnsupportedError(f"{method} needs a residual stream that is a sum, and {family.name} normalises it.")


def _is_users(hook: object) -> bool:
    """These packages install hooks of their own, as the bridge does in every BERT block."""
    return not str(getattr(hook, "__module__", "")).startswith(("transformer_lens.", "transformers.", "interp."))


@contextmanager
def _hooked(point: Any, function: Hook) -> Iterator[None]:
    handle = point.add_hook(lambda tensor, hook: function(tensor))
    try:
        yield
    finally:
        # TransformerLens's own clean-up removes hooks by level, which can take the user's with it.
        handle.hook.remove()
        point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]


def _reader(into: list[Tensor], keep: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Hook:
    # Cloned because a later hook may edit the tensor in place, and a slice would keep all of it alive.
    return lambda tensor: into.append(keep(precise(tensor)).clone())


class Model:
    """Made for one analysis. It reads the bridge as it is then, and never changes it."""

    def __init__(self, bridge: TransformerBridge) -> None:
        self.bridge = bridge
        self.origin = origin_of(bridge)
        self.config = bridge.original_model.config
        self.family = family_of(self.config)
        if bridge.compatibility_mode or bridge._weights_processed:
            raise NormscopeError(
                f"{self.origin.name} is in TransformerLens's compatibility mode, which rewrites its weights and "
                "changes what is measured. That cannot be undone, so load the model again."
            )
        check_tokenizer(bridge.tokenizer, self.origin.name)
        self.encoder = encoder_for(self.config, bridge.tokenizer)
        self.device, self.dtype = bridge.embed.weight.device, bridge.embed.weight.dtype
        self.n_layers, self.n_heads, self.d_model = len(bridge.blocks), bridge.cfg.n_heads, bridge.cfg.d_model
        self.norms = {name: self._norm(name) for name in self._norm_names()}
        for norm in self.norms.values():
            norm.check(self.dtype)

    def _norm(self, name: str) -> Norm:
        component = self.bridge.get_submodule(name)
        if isinstance(component, ReplacedNormBridge):
            ones = precise(self.bridge.embed.weight.new_ones(self.d_model))
            return Norm.replacing(component.original_component, ones)
        return Norm.of(component.original_component)

    def _norm_names(self) -> list[str]:
        blocks = [f"blocks.{layer}.ln{k}" for layer in range(self.n_layers) for k in (1, 2)]
        # A masked model's last norm is a part of its head. A causal post-norm model has none.
        final = self.family.norm_first or (self.origin.has_head and not self.family.causal)
        names = ["embed_ln", *blocks, *["ln_final"] * final]
        return [name for name in names if name in blocks or hasattr(self.bridge, name)]

    @property
    def norm_state(self) -> str:
        states = {norm.state for norm in self.norms.values()}
        if states == {"frozen", "clamped"}:
            return "clamped"
        return "mixed" if len(states) > 1 else states.pop()

    @property
    def final_norm(self) -> Norm:
        """What a causal model applies to its last block's output. In a post-norm model that is the identity."""
        return self.norms.get("ln_final") or self._norm("ln_final")

    @cached_property
    def weights_hash(self) -> str:
        tensors = [tensor for _, tensor in sorted(self.bridge.state_dict().items())]
        if changes := getattr(self.config, CHANGES, None):  # Equal weights under another squash are another model.
            tensors.append(torch.tensor(list(repr(changes).encode())))
        return weights_digest(tensors)

    def W_O(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        return precise(self.bridge.blocks[layer].attn.W_O)

    def b_O(self, layer: int) -> Float[Tensor, " d_model"]:
        bias = self.bridge.blocks[layer].attn.b_O
        return precise(self.bridge.embed.weight.new_zeros(self.d_model) if bias is None else bias)

    def W_out(self, layer: int) -> Float[Tensor, "neuron d_model"]:
        return precise(self.bridge.blocks[layer].mlp.W_out)

    @cached_property
    def readout(self) -> Readout:
        """The final norm and the unembedding, to apply to residuals outside the forward pass."""
        if not self.origin.has_head:
            raise UnsupportedError(f"{self.origin.name} {NO_HEAD}.")
        if late := [name for name in self.hooked if name.startswith(("ln_final", "unembed"))]:
            raise NormscopeError(
                f"This analysis applies the final norm and the unembedding itself, so your hook on {late[0]} would "
                "be ignored. Remove it, or move it to the last block's hook_resid_post."
            )
        return Readout.fold(self.final_norm, self.bridge.W_U.T, self.bridge.b_U)

    @property
    def hooked(self) -> list[str]:
        """Where the user has a forward hook, of TransformerLens's kind or of PyTorch's."""
        points = self.bridge.hook_dict.values()
        names = {point.name for point in points if any(_is_users(handle.user_hook) for handle in point.fwd_hooks)}
        for name, module in self.bridge.named_modules():
            if any(map(_is_users, [*module._forward_hooks.values(), *module._forward_pre_hooks.values()])):
                names.add(name.replace("._original_component", ""))
        return sorted(names)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch off dropout and gradients, then leave each module in the mode that it was found in."""
        modules = [*self.bridge.modules(), *self.bridge.original_model.modules()]
        training = [module for module in modules if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def hook(self, site: str, layer: int, function: Hook) -> AbstractContextManager[None]:
        """Call `function` at a site, after the user's own hooks. What it returns replaces the activation."""
        return _hooked(self.bridge.blocks[layer].get_submodule(self.family.sites[site]), function)

    @contextmanager
    def around_matrix(self, layer: int, matrix: str, before: Hook, after: Hook) -> Iterator[None]:
        """Call hooks on the input and the output of an MLP's `mlp_in` or `mlp_out`."""
        linear = self.bridge.blocks[layer].mlp.get_submodule(matrix.removeprefix("mlp_"))
        with _hooked(linear.hook_in, before), _hooked(linear.hook_out, after):
            yield

    def capture(self, batch: Batch, taps: Sequence[Mapping[str, Tap]]) -> list[Activations]:
        """Run the blocks once, without the unembedding, and read each group of taps."""
        found: list[dict[str, list[Tensor]]] = [{name: [] for name in group} for group in taps]
        with ExitStack() as hooks:
            for group, tensors in zip(taps, found, strict=True):
                for name, tap in group.items():
                    for layer in range(self.n_layers) if tap.layers is None else tap.layers:
                        hooks.enter_context(self.hook(tap.site, layer, _reader(tensors[name], tap.keep)))
            self.bridge(batch.tokens, attention_mask=batch.real.long(), stop_at_layer=self.n_layers, use_cache=False)
        return list(found)

    def norm_inputs(self, batch: Batch) -> dict[str, Float[Tensor, "row position d_model"]]:
        """What each norm reads. The pass stops before the unembedding, or in a model with no head at its last block."""
        found: dict[str, list[Tensor]] = {name: [] for name in self.norms}
        options = {"attention_mask": batch.real.long(), "use_cache": False}
        with ExitStack() as hooks:
            for name, into in found.items():
                hooks.enter_context(_hooked(self.bridge.get_submodule(name).hook_in, _reader(into)))
            if self.origin.has_head:
                call_to(self.bridge.unembed, self.bridge, batch.tokens, **options)
            else:
                self.bridge(batch.tokens, stop_at_layer=self.n_layers, **options)
        return {name: tensors[0] for name, tensors in found.items() if tensors}
