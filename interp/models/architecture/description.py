"""One model's architecture, from its family and its configuration. Every path that needs the structure reads this."""

from dataclasses import replace
from typing import Any

from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.families import family_named

#: The attribute in which a configuration says how a model in one of normscope's formats departs from its family.
CHANGES = "normscope_custom"
#: Above this epsilon a token's own variance no longer moves a norm's denominator. The published format uses 1e12.
CONSTANT_ABOVE = 1e8

#: The hook below `blocks.{layer}` at which a bridge exposes each site.
_HOOKS = {
    "resid_pre": "hook_in",
    "q": "attn.q.hook_out",
    "k": "attn.k.hook_out",
    "v": "attn.v.hook_out",
    "pattern": "attn.hook_pattern",
    "z": "attn.o.hook_in",
    "attn_out": "attn.hook_out",
    "resid_mid": "ln2.hook_in",  # For reading only: the skip connection bypasses it.
    "mlp_post": "mlp.out.hook_in",
    "mlp_out": "mlp.hook_out",
    "resid_post": "hook_out",
}
#: TransformerLens's aliases name other tensors in a post-norm block: its `hook_attn_out` is the first norm's output.
_POST_NORM_HOOKS = {"attn_out": "attn.o.hook_out", "resid_mid": "ln1.hook_out", "mlp_out": "mlp.out.hook_out"}


class Architecture:
    """A model's traits and sizes, known before any weights are read. Analyses ask for traits, never for a name."""

    def __init__(self, config: Any) -> None:
        family, changes = family_named(config.model_type), getattr(config, CHANGES, None) or {}
        for name, value in family.assumes.items():
            if getattr(config, name, value) != value:
                raise NormscopeError(
                    f"This {family.name} model has {name}={getattr(config, name)}, "
                    "which TransformerLens does not reproduce, so its numbers would be wrong."
                )
        if not changes.get("norm_first", True):  # A small transformer whose norms were moved onto the sums.
            attention, mlp = (replace(x, norms={"sum": x.norms["before"]}) for x in (family.attention, family.mlp))
            family = replace(family, attention=attention, mlp=mlp)
        self.config, self.family, self.name, self.own_format = config, family, family.name, bool(changes)
        self.causal, self.rotary, self.gated = not family.masked_head, family.rotary, len(family.mlp.readers) > 1
        #: Whether the stream itself is normalised after each branch, so that it is no sum of the branches' outputs.
        self.post_norm = "sum" in family.mlp.norms
        #: Whether attention and the MLP read the same residual.
        self.parallel: bool = getattr(config, "use_parallel_residual", False)
        self.n_layers, self.d_model = config.num_hidden_layers, config.hidden_size
        self.n_heads: int = config.num_attention_heads
        self.n_kv_heads: int = getattr(config, "num_key_value_heads", None) or self.n_heads
        self.d_head: int = getattr(config, "head_dim", None) or self.d_model // self.n_heads
        unused_positions = config.pad_token_id + 1 if family.positions_follow_padding else 0
        self.context: int = config.max_position_embeddings - unused_positions
        self.activation: str = getattr(config, "activation_function", None) or config.hidden_act
        self.ln_free: bool = getattr(config, family.epsilon_field) > CONSTANT_ABOVE
        #: For each site that the model has, its hook. A parallel block has no residual between its two branches.
        self.sites = _HOOKS | (_POST_NORM_HOOKS if self.post_norm else {})
        self.sites = {site: hook for site, hook in self.sites.items() if not (self.parallel and site == "resid_mid")}

    @property
    def traits(self) -> dict[str, Any]:
        """What `interp.describe` shows."""
        sizes = {"layers": self.n_layers, "heads": self.n_heads, "d_model": self.d_model, "context": self.context}
        block = {"norm_first": not self.post_norm, "parallel": self.parallel, "gated_mlp": self.gated}
        return sizes | {"causal": self.causal} | block

    @property
    def has_head(self) -> bool:
        """False for a model trained for another task, even if tied embeddings could stand in for the head."""
        tasks = ("Classification", "QuestionAnswering", "MultipleChoice", "NextSentencePrediction")
        names = self.config.architectures or ()
        if any(name.endswith("Model") and "Head" not in name for name in names):  # The bare stack of blocks.
            return self.causal and self.config.tie_word_embeddings
        return not any(name.endswith(tasks) for name in names)

    def score_scale(self, layer: int) -> float:
        """The factor on a layer's attention scores."""
        return self.d_head**-0.5 / (layer + 1 if getattr(self.config, "scale_attn_by_inverse_layer_idx", False) else 1)

    def window(self, layer: int) -> int | None:
        """How many of the latest tokens a query sees in this layer, or None for all of them."""
        kinds = getattr(self.config, "layer_types", None)
        return getattr(self.config, "sliding_window", None) if not kinds or "sliding" in kinds[layer] else None

    def norm_depths(self, has_head: bool) -> dict[str, float]:
        """Each norm's name in the bridge, in the order of the stream, and how many layers are complete at its input."""
        done, second = 0.5 * self.post_norm, 0.5 * (not self.parallel)
        depths = {} if self.causal else {"embed_ln": 0.0}
        for layer in range(self.n_layers):
            depths |= {f"blocks.{layer}.ln1": layer + done, f"blocks.{layer}.ln2": layer + second + done}
        # A masked model's last norm is a part of its head. A causal post-norm model has none.
        has_final = not self.post_norm if self.causal else has_head
        return depths | ({"ln_final": self.n_layers + done} if has_final else {})

    def norms_around_mlp(self, layer: int) -> tuple[str, str]:
        """The norm whose output a layer's MLP reads, and the next norm to read what that MLP wrote."""
        if self.post_norm:
            return f"blocks.{layer}.ln1", f"blocks.{layer}.ln2"
        return f"blocks.{layer}.ln2", f"blocks.{layer + 1}.ln1" if layer + 1 < self.n_layers else "ln_final"

    def require_next_token(self, method: str) -> None:
        if not self.causal:
            raise UnsupportedError(
                f"{method} needs a next-token prediction, and {self.name} is a masked language model."
            )

    def require_summed_stream(self, method: str) -> None:
        """Refuse a method that takes the final residual of a causal model for the sum of its components' outputs."""
        self.require_next_token(method)
        if self.post_norm:
            raise UnsupportedError(f"{method} needs a residual stream that is a sum, and {self.name} normalises it.")
