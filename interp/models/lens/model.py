"""A bridge as the analyses see it: traits, weights, norms and activations, under one set of names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import Batch, Unit, batches
from interp.data.encoder import Encoder
from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.attention import KeyValues
from interp.models.architecture.block import Activate, Block, Normalise, Visitor
from interp.models.architecture.description import CHANGES, Architecture
from interp.models.architecture.linear import LinearMap, ScaledMap
from interp.models.architecture.norms import Norm, precise
from interp.models.architecture.readout import Readout, Unembed
from interp.models.formats.checkpoint import check_tokenizer
from interp.models.lens import fused_pass
from interp.models.lens.block_runner import BlockRunner
from interp.models.lens.bridge import NO_HEAD, NOT_FINITE, TransformerBridge, check_tokens, origin_of
from interp.models.lens.float32 import in_float32
from interp.models.lens.hooks import Hook, hooked, user_hook_names, without_user_hooks
from interp.models.lens.packed_blocks import blocks_of
from interp.models.lens.replaced_norms import ReplacedNormBridge
from interp.models.lens.verdicts import verdicts_on
from interp.models.module_hooks import call_to, watching
from interp.models.placement import is_spread, resident, rounding
from interp.models.weights_hash import weights_digest

#: For each tap's name, its tensors in the order of its layers.
Activations = Mapping[str, list[Tensor]]


@dataclass(frozen=True)
class Tap:
    """A site to read. `keep` shrinks each tensor as it is made, so that no more of it is held than is needed."""

    site: str
    layers: Sequence[int] | None = None
    keep: Callable[[Tensor], Tensor] = lambda tensor: tensor


def encoder_for(architecture: Architecture, tokenizer: Any) -> Encoder:
    config = architecture.config
    token_types = getattr(config, "type_vocab_size", 1)
    needs_bos = architecture.family.needs_bos
    return Encoder(tokenizer, architecture.context, config.vocab_size, architecture.causal, token_types, needs_bos)


def differ(a: Float[Tensor, "*shape"], b: Float[Tensor, "*shape"], dtype: torch.dtype) -> bool:
    """Whether two computations of one tensor differ by more than rounding in `dtype` explains. NaN differs."""
    allowed = max(1e-3, 10 * rounding(dtype, a.device)) * precise(a).norm()
    return not (precise(a) - b.to(a.device)).norm() <= allowed < torch.inf


def _reader(into: list[Tensor], keep: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Hook:
    # Cloned because a later hook may edit the tensor in place, and a slice would keep all of it alive.
    return lambda tensor: into.append(keep(precise(tensor)).clone())


def _own_tensors(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


class Model:
    """Made for one analysis. It reads the bridge as it is then, and never changes it.

    Whatever is computed from the architecture's description is first compared with the model's own forward pass on a
    few tokens, so that a wrong description is a refusal and not a wrong number. A bridge that has not changed since an
    earlier analysis is not checked again.
    """

    def __init__(self, bridge: TransformerBridge) -> None:
        self.bridge = bridge
        self.origin = origin_of(bridge)
        self.config = bridge.original_model.config
        self.architecture = Architecture(self.config)
        if bridge.compatibility_mode or bridge._weights_processed:
            raise NormscopeError(
                f"{self.origin.name} is in TransformerLens's compatibility mode, which rewrites its weights and "
                "changes what is measured. That cannot be undone, so load the model again."
            )
        check_tokenizer(bridge.tokenizer, self.origin.name)
        self.encoder = encoder_for(self.architecture, bridge.tokenizer)
        #: Whether a `device_map` has put the weights on several devices, or left some on disk.
        self.spread = is_spread(bridge.original_model)
        embedding = resident(bridge.embed.original_component, "weight")
        self.device, self.stored_dtype = embedding.device, embedding.dtype
        #: What every analysis computes in. Weights that are stored in 16 bits are converted as they are used.
        self.dtype = torch.promote_types(self.stored_dtype, torch.float32)
        self.n_layers, self.n_heads, self.d_model = len(bridge.blocks), bridge.cfg.n_heads, bridge.cfg.d_model
        self.norms = {name: self._norm(name) for name in self.architecture.norm_depths(self.origin.has_head)}
        for norm in self.norms.values():
            norm.check(self.stored_dtype, large_gains=self.architecture.normed_outputs)

    def _norm(self, name: str) -> Norm:
        component = self.bridge.get_submodule(name)
        if isinstance(component, ReplacedNormBridge):
            ones = torch.ones(self._norm_width(name), dtype=self.dtype, device=self.device)
            return Norm.replacing(component.original_component, ones).to(self.device)
        return Norm.of(component.original_component, self.architecture.family.gain_offset).to(self.device)

    def _norm_width(self, name: str) -> int:
        """A norm on q or k is as wide as one head or as all of them, whichever the bridge's attention hands it."""
        if not name.endswith(("q_norm", "k_norm")):
            return self.d_model
        attention = self.bridge.get_submodule(name.rpartition(".")[0])
        heads = self.n_heads if name.endswith("q_norm") else self.architecture.n_kv_heads
        return self.architecture.d_head * (heads if attention._qk_norm_phase == "pre_reshape" else 1)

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
        tensors = [tensor for _, tensor in sorted(self.bridge.state_dict(keep_vars=True).items())]
        if changes := getattr(self.config, CHANGES, None):  # Equal weights under another squash are another model.
            tensors.append(torch.tensor(list(repr(changes).encode())))
        modules = self.bridge.original_model.modules() if self.spread else ()
        owners = {id(x): (module, name) for module in modules for name, x in _own_tensors(module)}
        return weights_digest(tensors, lambda offloaded: resident(*owners[id(offloaded)]))

    def block(self, layer: int) -> Block:
        """A layer's weights. Run it only if `blocks_match`."""
        if self.spread:
            raise UnsupportedError(
                "This analysis reads the blocks' weights itself, and a device_map has spread them over several devices "
                "or left them on disk. Load the model on one device, in bfloat16 if that makes it fit."
            )
        block, prefix = self.bridge.blocks[layer], f"blocks.{layer}."
        mlp, in_mlp = self.architecture.family.bridge_mlp, [*self.architecture.mlp_readers, "out"]
        names = [*(f"attn.{name}" for name in "qkvo"), *(f"{mlp}.{name}" for name in in_mlp)]
        try:
            q, k, v, o, *readers, writer = (LinearMap.of(block.get_submodule(x).original_component) for x in names)
            activate = Activate(attrgetter(self.architecture.family.mlp.activation)(block.original_component))
        except AttributeError as error:
            raise UnsupportedError(
                f"This analysis reads the blocks' weights itself, and a module of layer {layer} has been replaced "
                f"({error}). Load the model afresh, and make your change in the weights or with a hook."
            ) from None
        if (factor := self.architecture.branch_scale) != 1:
            o, writer = ScaledMap(o, factor), ScaledMap(writer, factor)
        norms = {name.removeprefix(prefix): norm for name, norm in self.norms.items() if name.startswith(prefix)}
        weights: dict[str, Any] = {"q": q, "k": k, "v": v, "o": o, "mlp_readers": readers, "mlp_writer": writer}
        return Block(architecture=self.architecture, layer=layer, norms=norms, activate=activate, **weights)

    @contextmanager
    def _checking(self) -> Iterator[Int[Tensor, "1 position"]]:
        with self.evaluating(), without_user_hooks(self.bridge):
            yield check_tokens(self.architecture).to(self.device)

    @cached_property
    def _own_pass(self) -> tuple[Float[Tensor, " d_model"], Float[Tensor, " vocab"]]:
        """The last token's final residual and logits, as the model computes them. With no head, the residual twice."""
        last, stop = self.bridge.blocks[-1].hook_out, None if self.origin.has_head else self.n_layers
        with self._checking() as tokens, watching((), [last]) as (_, outputs):
            logits = self.bridge(tokens, use_cache=False, stop_at_layer=stop)
        return outputs[last][0, -1].to(self.device), logits[0, -1].to(self.device)

    @cached_property
    def _verdicts(self) -> dict[str, bool]:
        return verdicts_on(self.bridge, self.architecture)

    def require_match(self, part: str, own: Float[Tensor, " width"], described: Float[Tensor, " width"]) -> None:
        """Refuse a model whose `own` value is not the one that its description gives."""
        if not own.isfinite().all():
            raise NormscopeError(f"{self.origin.name} {NOT_FINITE}.")
        if differ(own - own.mean(), described - described.mean(), self.dtype):
            raise UnsupportedError(
                f"{self.origin.name} does not compute {part} as normscope's description of {self.architecture.name} "
                "says, so the numbers would be wrong. If you replaced one of its modules, load it afresh."
            )

    @property
    def blocks_match(self) -> bool:
        """Whether each `block` computes what the model does. False with a swapped module, or in a spread model."""
        if "blocks" not in self._verdicts:
            try:
                with self._checking() as tokens:
                    x, inputs = BlockRunner(self.bridge, self.architecture).embed(tokens)
                    for layer in range(self.n_layers):
                        x = self.block(layer)(x, inputs, KeyValues(), Visitor())
            except UnsupportedError:
                return False
            self._verdicts["blocks"] = not differ(self._own_pass[0], x[0, -1], self.dtype)
        return self._verdicts["blocks"]

    @cached_property
    def runner(self) -> BlockRunner:
        """Calls the bridge's own blocks one at a time, so it serves a model with hooks or swapped modules too."""
        runner = BlockRunner(self.bridge, self.architecture)
        if "runner" not in self._verdicts:
            residual, logits = self._own_pass
            with self._checking() as tokens:
                x, inputs = runner.embed(tokens)
                for layer in range(self.n_layers):
                    x = runner.block(layer, x, inputs)
                self.require_match("its blocks", residual, x[0, -1])
                if self.origin.has_head:
                    self.require_match("its logits", logits, runner.logits(x[:, -1:])[0, 0])
            self._verdicts["runner"] = True
        return runner

    @cached_property
    def unembed(self) -> Unembed:
        """From the final norm's output to a causal model's logits."""
        if not self.origin.has_head:
            raise UnsupportedError(f"{self.origin.name} {NO_HEAD}.")
        head = self.bridge.unembed.original_component
        weight, bias = (resident(head, name).detach().to(self.device) for name in ("weight", "bias"))
        unembed = Unembed.scaled(LinearMap(weight.T, bias), self.architecture)
        if "unembed" not in self._verdicts:
            residual, logits = self._own_pass
            self.require_match("its logits", logits, unembed(Normalise(self.final_norm)(precise(residual))))
            self._verdicts["unembed"] = True
        return unembed

    @cached_property
    def readout(self) -> Readout:
        """The final norm and the unembedding, to apply to residuals outside the forward pass."""
        self.refuse_hooks_on_head()
        return Readout(self.final_norm, self.unembed)

    def refuse_hooks_on_head(self) -> None:
        if late := [name for name in self.hooked if name.startswith(("ln_final", "unembed"))]:
            raise NormscopeError(
                f"This analysis applies the final norm and the unembedding itself, so your hook on {late[0]} would "
                "be ignored. Remove it, or move it to the last block's hook_resid_post."
            )

    @property
    def hooked(self) -> list[str]:
        """Where the user has a forward hook."""
        return user_hook_names(self.bridge)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The state in which every analysis runs: float32 at least, no dropout and no gradients. It undoes itself."""
        modules = [*self.bridge.modules(), *self.bridge.original_model.modules()]
        training = [module for module in modules if module.training]
        try:
            for module in training:
                module.training = False
            # An estimate turns gradients on again.
            with torch.inference_mode(False), torch.no_grad(), in_float32(self.bridge):
                yield
        finally:
            for module in training:
                module.training = True

    def hook(self, site: str, layer: int, function: Hook) -> AbstractContextManager[None]:
        """Call `function` at a site, after the user's own hooks. What it returns replaces the activation."""
        return hooked(self.bridge.blocks[layer].get_submodule(self.architecture.sites[site]), function, self.device)

    @contextmanager
    def around_matrix(self, layer: int, matrix: str, before: Hook, after: Hook) -> Iterator[None]:
        """Call hooks on the input and the output of an MLP's `mlp_in` or `mlp_out`."""
        mlp = self.bridge.blocks[layer].get_submodule(self.architecture.family.bridge_mlp)
        linear = mlp.get_submodule(matrix.removeprefix("mlp_"))
        with hooked(linear.hook_in, before, self.device), hooked(linear.hook_out, after, self.device):
            yield

    def batches(self, units: Sequence[Unit], batch_size: int | None, budget: int) -> Iterator[Batch]:
        """Batches on this model's device, in which no row changes another's numbers."""
        kinds: dict[tuple[bool, ...], list[Unit]] = {}
        for unit in sorted(units, key=lambda unit: -len(unit.tokens)):
            long = tuple(map(self.architecture.has_long_angles, unit.run_lengths))
            kinds.setdefault(long, []).append(unit)
        for alike in kinds.values():
            yield from batches(alike, self.device, batch_size, budget)

    def _pass_options(self, batch: Batch) -> dict[str, Any]:
        """Padding is on the right, so a causal model needs no mask. With one, a sliding window can hide every key."""
        mask = {} if self.architecture.causal else {"attention_mask": batch.real.long()}
        segments = {} if (types := batch.token_types) is None else {"token_type_ids": types}
        return {"use_cache": False, **mask, **segments}

    def capture(self, batch: Batch, taps: Sequence[Mapping[str, Tap]]) -> list[Activations]:
        """Run the blocks once, without the unembedding, and read each group of taps."""
        found: list[dict[str, list[Tensor]]] = [{name: [] for name in group} for group in taps]
        readers: dict[tuple[str, int], list[Hook]] = {}
        for group, tensors in zip(taps, found, strict=True):
            for name, tap in group.items():
                for layer in range(self.n_layers) if tap.layers is None else tap.layers:
                    readers.setdefault((tap.site, layer), []).append(_reader(tensors[name], tap.keep))

        def read(site: str, layer: int, x: Tensor) -> None:
            for reader in readers.get((site, layer), ()):
                reader(x)

        # Float64 is asked for to check a number, so it always takes the model's own pass.
        plain = self.architecture.causal and self.dtype != torch.float64 and not self.hooked
        fused = plain and {site for site, _ in readers} <= fused_pass.FUSED_SITES and self.blocks_match
        with ExitStack() as hooks:
            if fused:
                embedded = BlockRunner(self.bridge, self.architecture).embed(batch.tokens)
                fused_pass.read_blocks(blocks_of(self), *embedded, read)
            else:
                for key in readers:
                    hooks.enter_context(self.hook(*key, partial(read, *key)))
                self.bridge(batch.tokens, stop_at_layer=self.n_layers, **self._pass_options(batch))
        return list(found)

    def norm_inputs(self, batch: Batch) -> dict[str, Float[Tensor, "row position *head width"]]:
        """What each norm reads. Only a norm on each head's q or k has the axis of heads.

        The pass stops before the unembedding, or in a model with no head at its last block.
        """
        found: dict[str, list[Tensor]] = {name: [] for name in self.norms}
        options = self._pass_options(batch)
        with ExitStack() as hooks:
            for name, into in found.items():
                hooks.enter_context(hooked(self.bridge.get_submodule(name).hook_in, _reader(into), self.device))
            if self.origin.has_head:
                call_to(self.bridge.unembed, self.bridge, batch.tokens, **options)
            else:
                self.bridge(batch.tokens, stop_at_layer=self.n_layers, **options)
        return {name: x[0].transpose(1, 2) if x[0].ndim == 4 else x[0] for name, x in found.items() if x}
