"""What each architecture looks like. No other module knows one by name.

To add a family, describe it here and add a tiny model of it to `tests/tiny.py`. The contract test
then runs every analysis on it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from interp.errors import NormscopeError

#: The attribute in which a configuration says how its model departs from the stock architecture.
CHANGES = "normscope_custom"

#: Where the bridge of a pre-norm model exposes each site, below `blocks.{layer}`.
PRE_NORM_SITES = {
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
#: TransformerLens's aliases name other tensors in BERT: its `hook_attn_out` is the first norm's output.
POST_NORM_SITES = PRE_NORM_SITES | {
    "attn_out": "attn.o.hook_out",
    "resid_mid": "ln1.hook_out",
    "mlp_out": "mlp.out.hook_out",
}


@dataclass(frozen=True)
class Sublayer:
    """Where one sublayer's parts sit in a plain transformers block."""

    norm: str
    module: str
    readers: tuple[str, ...]  # Attention's end with the values, and a gated MLP's begin with the gate.
    writer: str
    activation: str = ""  # An MLP's.


@dataclass(frozen=True)
class Anatomy:
    """Where the parts that norm removal rewrites sit in a plain transformers model."""

    embeddings: tuple[str, ...]  # The token embedding comes first.
    blocks: str
    branches: tuple[Sublayer, ...]
    final_norm: str
    #: How attention's one reader lays out q, k and v, in einops's words. Empty if each has a reader of its own.
    fused: str = ""
    bias_fields: tuple[str, ...] = ()  # The configuration's switches that give every linear layer a bias.


@dataclass(frozen=True)
class Family:
    """An architecture's traits. They vary independently, so ask for the one that matters."""

    name: str
    causal: bool = True
    norm_first: bool = True
    parallel: bool = False
    gated_mlp: bool = False
    rotary: bool = False
    epsilon_field: str = "layer_norm_eps"
    positions_follow_padding: bool = False  # RoBERTa numbers its positions from the padding id + 1.
    cache_argument: str = "past_key_values"  # What a block calls its key-value cache.
    masked_head: str = ""  # The transformers module that takes a masked model from its last block to logits.
    anatomy: Anatomy | None = None
    custom: bool = False  # Opened from a format of normscope's own, in which norms can be replaced or moved.
    #: Configuration values that the bridge assumes. It computes something else for any other value.
    assumes: Mapping[str, object] = field(default_factory=dict)

    @property
    def sites(self) -> dict[str, str]:
        sites = PRE_NORM_SITES if self.norm_first else POST_NORM_SITES
        return {site: hook for site, hook in sites.items() if not (self.parallel and site == "resid_mid")}

    def context(self, config: Any) -> int:
        """The longest sequence that the model reads."""
        return config.max_position_embeddings - (config.pad_token_id + 1 if self.positions_follow_padding else 0)


_BERT = Family("BERT", causal=False, norm_first=False, masked_head="cls", assumes={"is_decoder": False})
FAMILIES = {
    "gpt2": Family(
        "GPT-2",
        epsilon_field="layer_norm_epsilon",
        anatomy=Anatomy(
            embeddings=("transformer.wte", "transformer.wpe"),
            blocks="transformer.h",
            branches=(
                Sublayer("ln_1", "attn", ("attn.c_attn",), "attn.c_proj"),
                Sublayer("ln_2", "mlp", ("mlp.c_fc",), "mlp.c_proj", "mlp.act"),
            ),
            final_norm="transformer.ln_f",
            fused="(part head d)",
        ),
        assumes={"scale_attn_weights": True, "add_cross_attention": False},
    ),
    "gpt_neox": Family(
        "GPT-NeoX",
        parallel=True,
        rotary=True,
        cache_argument="layer_past",
        anatomy=Anatomy(
            embeddings=("gpt_neox.embed_in",),
            blocks="gpt_neox.layers",
            branches=(
                Sublayer("input_layernorm", "attention", ("attention.query_key_value",), "attention.dense"),
                Sublayer("post_attention_layernorm", "mlp", ("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h", "mlp.act"),
            ),
            final_norm="gpt_neox.final_layer_norm",
            fused="(head part d)",
            bias_fields=("attention_bias",),
        ),
    ),
    "llama": Family(
        "Llama",
        gated_mlp=True,
        rotary=True,
        epsilon_field="rms_norm_eps",
        anatomy=Anatomy(
            embeddings=("model.embed_tokens",),
            blocks="model.layers",
            branches=(
                Sublayer(
                    "input_layernorm", "self_attn", tuple(f"self_attn.{x}_proj" for x in "qkv"), "self_attn.o_proj"
                ),
                Sublayer(
                    "post_attention_layernorm", "mlp", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj", "mlp.act_fn"
                ),
            ),
            final_norm="model.norm",
            bias_fields=("attention_bias", "mlp_bias"),
        ),
    ),
    "bert": _BERT,
    "roberta": replace(_BERT, name="RoBERTa", positions_follow_padding=True, masked_head="lm_head"),
}


def family_named(model_type: str | None) -> Family:
    if model_type not in FAMILIES:
        raise NormscopeError(
            f"The architecture {model_type!r} is not supported. The supported ones are {', '.join(FAMILIES)}; "
            "docs/architecture.md shows how to add another."
        )
    return FAMILIES[model_type]


def family_of(config: Any) -> Family:
    """The traits of the model that a transformers configuration describes."""
    family = family_named(config.model_type)
    for name, value in family.assumes.items():
        if getattr(config, name, value) != value:
            raise NormscopeError(
                f"This {family.name} model has {name}={getattr(config, name)}, "
                "which TransformerLens does not reproduce, so its numbers would be wrong."
            )
    if changes := getattr(config, CHANGES, None):
        family = replace(family, custom=True, norm_first=changes.get("norm_first", family.norm_first))
    return replace(family, parallel=getattr(config, "use_parallel_residual", family.parallel))


def has_language_head(config: Any) -> bool:
    """False for a model trained for another task, even if tied embeddings could stand in for the head."""
    tasks = ("Classification", "QuestionAnswering", "MultipleChoice", "NextSentencePrediction")
    names = config.architectures or ()
    if any(name.endswith("Model") and "Head" not in name for name in names):  # The bare stack of blocks.
        return family_of(config).causal and config.tie_word_embeddings
    return not any(name.endswith(tasks) for name in names)
