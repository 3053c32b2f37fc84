"""One model's architecture, from its family and its configuration. Every path that needs the structure reads this."""

from dataclasses import replace
from typing import Any

from interp.errors import NormscopeError, UnsupportedError
from interp.models.architecture.families import Family, Place, family_named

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
#: `attn_out` and `mlp_out` are what is added to the stream, so they follow a norm that comes after the branch.
_NORMED_OUTPUT_HOOKS = {
    "attn_unnormed": "ln1_post.hook_in",
    "attn_out": "ln1_post.hook_out",
    "resid_mid": "mlp.hook_in",
    "mlp_unnormed": "ln2_post.hook_in",
    "mlp_out": "ln2_post.hook_out",
}
#: Where a constant multiplies each branch's output, these follow it.
_SCALED_HOOKS = {"attn_out": "hook_attn_out", "mlp_out": "hook_mlp_out"}
#: Each norm that a block can have, in the order of the computation: its name in the bridge, its branch and place, and
#: the share of the block that is complete at its input. The shares inside a branch only put those norms in order.
_BLOCK_NORMS: list[tuple[str, str, Place, float]] = [
    ("ln1", "attention", "before", 0.0),
    ("attn.q_norm", "attention", "q", 0.1),
    ("attn.k_norm", "attention", "k", 0.2),
    ("ln1_post", "attention", "after", 0.4),
    ("ln1", "attention", "sum", 0.5),
    ("ln2", "mlp", "before", 0.5),
    ("ln2_post", "mlp", "after", 0.9),
    ("ln2", "mlp", "sum", 1.0),
]


def _check_supported(family: Family, config: Any) -> None:
    for name, value in family.assumes.items():
        if (getattr(config, name, value) or None) != (value or None):
            raise NormscopeError(
                f"This {family.name} model has {name}={getattr(config, name)}. Only {name}={value} is supported: with "
                "any other value the numbers would be wrong."
            )
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := sorted(kinds - {"attention", "full_attention", "sliding_attention"}):
        raise NormscopeError(
            f"This {family.name} model has layers of the type {others[0]!r}. Only models with softmax attention in "
            "every layer are supported, and none with Mamba layers."
        )


class Architecture:
    """A model's traits and sizes, known before any weights are read. Analyses ask for traits, never for a name."""

    def __init__(self, config: Any) -> None:
        family, changes = family_named(config.model_type), getattr(config, CHANGES, None) or {}
        _check_supported(family, config)
        if not changes.get("norm_first", True):  # A small transformer whose norms were moved onto the sums.
            attention, mlp = (replace(x, norms={"sum": x.norms["before"]}) for x in (family.attention, family.mlp))
            family = replace(family, attention=attention, mlp=mlp)
        self.config, self.family, self.name, self.own_format = config, family, family.name, bool(changes)
        self.causal, self.gated = not family.masked_head, len(family.mlp.readers) > 1
        self.mlp_readers = ["gate", "in"] if self.gated else ["in"]  # By their names in the bridge's MLP.
        self.rotary = family.rotary and getattr(config, "position_embedding_type", "rope") == "rope"
        #: Whether the stream itself is normalised after each branch, so that it is no sum of the branches' outputs.
        self.post_norm = "sum" in family.mlp.norms
        #: Whether each branch's output is normalised before it joins the stream, so that heads and neurons interact.
        self.normed_outputs = "after" in family.mlp.norms
        #: Whether queries and keys are normalised, between their matrices and the rotation.
        self.normed_qk = "q" in family.attention.norms
        #: Whether attention and the MLP read the same residual.
        self.parallel: bool = getattr(config, "use_parallel_residual", False)
        self.n_layers, self.d_model = config.num_hidden_layers, config.hidden_size
        self.n_heads: int = config.num_attention_heads
        self.n_kv_heads: int = getattr(config, "num_key_value_heads", None) or self.n_heads
        self.d_head: int = getattr(config, "head_dim", None) or self.d_model // self.n_heads
        self.d_mlp: int = getattr(config, family.neurons_field, None) or 4 * self.d_model
        unused_positions = config.pad_token_id + 1 if family.positions_follow_padding else 0
        self.context: int = config.max_position_embeddings - unused_positions
        self.activation: str = getattr(config, family.activation_field)
        #: Constant factors on the token embedding, on what each branch adds to the stream, and on the logits. `Block`
        #: and `Model.unembed` carry the last two in their weights.
        root = self.d_model**0.5 if family.scales_embedding else 1.0
        self.embedding_scale: float = root * getattr(config, family.embedding_factor_field, 1.0)
        self.branch_scale: float = getattr(config, family.branch_factor_field, 1.0)
        self.logit_scale: float = 1 / getattr(config, family.logit_divisor_field, 1.0)
        #: A soft cap c turns x into c·tanh(x/c). None is no cap.
        self.score_cap: float | None = getattr(config, family.score_cap_field, None)
        self.logit_cap: float | None = getattr(config, family.logit_cap_field, None)
        #: The types of layer that have rotary angles of their own. Empty if all layers share theirs.
        self.rotary_types: list[str] = sorted(set(config.layer_types)) if family.rotary_by_layer_type else []
        self.ln_free: bool = getattr(config, family.epsilon_field) > CONSTANT_ABOVE
        #: For each site that the model has, its hook. A parallel block has no residual between its two branches.
        self.sites = _HOOKS | (_POST_NORM_HOOKS if self.post_norm else {})
        if family.branch_factor_field:
            self.sites |= _SCALED_HOOKS | {"mlp_post": f"{family.bridge_mlp}.out.hook_in"}
        if self.normed_outputs:
            self.sites |= _NORMED_OUTPUT_HOOKS | ({"resid_mid": "ln2.hook_in"} if "before" in family.mlp.norms else {})
        self.sites = {site: hook for site, hook in self.sites.items() if not (self.parallel and site == "resid_mid")}

    @property
    def traits(self) -> dict[str, Any]:
        """What `interp.describe` shows."""
        sizes = {"layers": self.n_layers, "heads": self.n_heads, "d_model": self.d_model, "context": self.context}
        block = {"norm_first": "before" in self.family.mlp.norms, "parallel": self.parallel, "gated_mlp": self.gated}
        rarer = {
            "d_head": self.d_head * self.n_heads != self.d_model and self.d_head,
            "key_value_heads": self.n_kv_heads != self.n_heads and self.n_kv_heads,
            "norm_after_branch": self.normed_outputs,
            "norm_on_q_and_k": self.normed_qk,
            "window": next(filter(None, map(self.window, range(self.n_layers))), None),
            "embedding_scale": self.embedding_scale != 1 and round(self.embedding_scale, 3),
            "branch_scale": self.branch_scale != 1 and self.branch_scale,
            "logit_scale": self.logit_scale != 1 and self.logit_scale,
            "score_cap": self.score_cap,
            "logit_cap": self.logit_cap,
        }
        return sizes | {"causal": self.causal} | block | {name: value for name, value in rarer.items() if value}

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
        scale = getattr(self.config, self.family.score_scale_field, self.d_head) ** -0.5
        scale = scale if self.family.scales_scores else getattr(self.config, self.family.score_factor_field, 1.0)
        return scale / (layer + 1 if getattr(self.config, "scale_attn_by_inverse_layer_idx", False) else 1)

    def window(self, layer: int) -> int | None:
        """How many of the latest tokens a query sees in this layer, or None for all of them."""
        family, slides = self.family, self.family.windows == "all"
        if family.windows == "by layer type":
            slides = getattr(self.config, family.layer_types_field)[layer] in ("sliding_attention", "local")
        return getattr(self.config, family.window_field) if slides else None

    def has_long_angles(self, tokens: int) -> bool:
        """Whether LongRoPE turns a text this long by its second set of angles.

        transformers decides that once for a batch, from its longest row, so no batch may hold texts of both kinds.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        kinds = [rope[kind] for kind in self.rotary_types] or [rope]
        return any(x.get("rope_type") == "longrope" and tokens > x["original_max_position_embeddings"] for x in kinds)

    def rotary_index(self, layer: int) -> int:
        """Which set of rotary angles a layer uses, in the order of `rotary_types`."""
        return self.rotary_types.index(self.config.layer_types[layer]) if self.rotary_types else 0

    def norm_at(self, branch: str, place: Place) -> str | None:
        """The bridge's name, within a block, of the norm at one place of `attention` or `mlp`. None if it has none."""
        names = (name for name, of, at, _ in _BLOCK_NORMS if (of, at) == (branch, place))
        return next(names) if place in getattr(self.family, branch).norms else None

    def norm_depths(self, has_head: bool) -> dict[str, float]:
        """Each norm's name in the bridge, in the order of the stream, and how many layers are complete at its input."""
        shares = {name: share for name, branch, place, share in _BLOCK_NORMS if self.norm_at(branch, place)}
        if self.parallel:
            shares["ln2"] = 0.0
        depths = {} if self.causal else {"embed_ln": 0.0}
        for layer in range(self.n_layers):
            depths |= {f"blocks.{layer}.{name}": layer + share for name, share in shares.items()}
        # A masked model's last norm is a part of its head. A causal post-norm model has none.
        has_final = not self.post_norm if self.causal else has_head
        return depths | ({"ln_final": self.n_layers + 0.5 * self.post_norm} if has_final else {})

    def norms_around_mlp(self, layer: int) -> tuple[str | None, str]:
        """The norm whose output a layer's MLP reads, if any, and the next norm to read the stream that it wrote to."""
        if self.post_norm:
            return f"blocks.{layer}.ln1", f"blocks.{layer}.ln2"
        if not self.norm_at("mlp", "before"):
            return None, "ln_final"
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

    def require_unnormed_outputs(self, method: str) -> None:
        """Refuse a method that takes a neuron's or a head's weights for what it adds to the stream."""
        if self.normed_outputs:
            raise UnsupportedError(
                f"{method} needs attention and the MLP to write straight to the residual stream, and {self.name} "
                "normalises their outputs first."
            )
