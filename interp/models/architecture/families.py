"""The model families, as data. No other module knows one by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from interp.errors import NormscopeError

#: Where a branch's norm sits: before the branch reads the residual stream, after it (on the branch's output alone), on
#: the sum of the stream and that output, or on attention's queries or keys.
Place = Literal["before", "q", "k", "after", "sum"]


@dataclass(frozen=True)
class Branch:
    """A block's attention or its MLP. Each string is a module's path within a transformers block."""

    module: str
    norms: Mapping[Place, str]
    readers: tuple[str, ...]  # The matrices that read the stream. Values come last, and an MLP's gate first.
    writer: str  # The matrix that writes to the stream.
    activation: str = ""  # Only an MLP has one.


@dataclass(frozen=True, kw_only=True)
class Family:
    """What all the models of one `model_type` share. `Architecture` adds what a configuration decides."""

    name: str
    attention: Branch
    mlp: Branch
    #: Paths in the transformers model, by which norm removal finds what it rewrites. The token embedding comes first.
    #: A family without them has no twins.
    embeddings: tuple[str, ...] = ()
    blocks: str = ""
    final_norm: str = ""
    masked_head: str = ""  # The path of a masked model's head. A causal model has none.
    rotary: bool = False
    rotary_by_layer_type: bool = False  # Whether each of the configuration's `layer_types` has its own rotary angles.
    #: Which layers have the configuration's `sliding_window`.
    windows: Literal["none", "all", "by layer type"] = "none"
    window_field: str = "sliding_window"
    layer_types_field: str = "layer_types"
    masks_by_column: bool = False  # Whether attention has a `bias` buffer, a mask of its own that ignores positions.
    scales_scores: bool = True  # Whether attention's scores are divided by a root at all.
    gain_offset: float = 0.0  # What a norm adds to its stored weight to get its gain.
    scales_embedding: bool = False  # By √d_model.
    needs_bos: bool = False  # Whether its predictions are poor on text that does not start with BOS.
    #: The configuration's fields for the number whose root divides attention's scores (by default d_head), and for the
    #: soft caps on those scores and on the logits.
    score_scale_field: str = ""
    score_cap_field: str = ""
    logit_cap_field: str = ""
    #: The configuration's fields for constant factors on the embedding, on what each branch adds to the stream and on
    #: attention's scores, and for a constant that divides the logits.
    embedding_factor_field: str = ""
    branch_factor_field: str = ""
    score_factor_field: str = ""
    logit_divisor_field: str = ""
    bridge_mlp: str = "mlp"  # What the bridge's block calls its MLP.
    activation_field: str = "hidden_act"
    fused_qkv: str = ""  # How one matrix lays out q, k and v, in einops's notation. Empty if each has its own.
    epsilon_field: str = "layer_norm_eps"
    neurons_field: str = "intermediate_size"
    bias_fields: tuple[str, ...] = ()  # The configuration's switches that give every linear layer a bias.
    positions_follow_padding: bool = False  # RoBERTa numbers its positions from the padding id + 1.
    cache_argument: str = "past_key_values"  # What a block calls its key-value cache.
    #: Configuration values that this entry, or TransformerLens, assumes. A model with any other value is refused.
    assumes: Mapping[str, object] = field(default_factory=dict)


_GPT2 = Family(
    name="GPT-2",
    attention=Branch("attn", {"before": "ln_1"}, ("attn.c_attn",), "attn.c_proj"),
    mlp=Branch("mlp", {"before": "ln_2"}, ("mlp.c_fc",), "mlp.c_proj", "mlp.act"),
    embeddings=("transformer.wte", "transformer.wpe"),
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    fused_qkv="(part head d)",
    epsilon_field="layer_norm_epsilon",
    neurons_field="n_inner",
    activation_field="activation_function",
    assumes={"scale_attn_weights": True, "add_cross_attention": False},
)
_NEO_QKV = tuple(f"attn.attention.{part}_proj" for part in "qkv")
_NEO = Family(
    name="GPT-Neo",
    attention=Branch("attn", {"before": "ln_1"}, _NEO_QKV, "attn.attention.out_proj"),
    mlp=_GPT2.mlp,
    windows="by layer type",
    window_field="window_size",
    layer_types_field="attention_layers",
    masks_by_column=True,
    scales_scores=False,
    epsilon_field="layer_norm_epsilon",
    activation_field="activation_function",
    cache_argument="layer_past",
)
_NEOX = Family(
    name="GPT-NeoX",
    attention=Branch("attention", {"before": "input_layernorm"}, ("attention.query_key_value",), "attention.dense"),
    mlp=Branch("mlp", {"before": "post_attention_layernorm"}, ("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h", "mlp.act"),
    embeddings=("gpt_neox.embed_in",),
    blocks="gpt_neox.layers",
    final_norm="gpt_neox.final_layer_norm",
    rotary=True,
    fused_qkv="(head part d)",
    bias_fields=("attention_bias",),
    cache_argument="layer_past",
)
_QKV, _GATED = tuple(f"self_attn.{part}_proj" for part in "qkv"), ("mlp.gate_proj", "mlp.up_proj")
_LLAMA = Family(
    name="Llama",
    attention=Branch("self_attn", {"before": "input_layernorm"}, _QKV, "self_attn.o_proj"),
    mlp=Branch("mlp", {"before": "post_attention_layernorm"}, _GATED, "mlp.down_proj", "mlp.act_fn"),
    embeddings=("model.embed_tokens",),
    blocks="model.layers",
    final_norm="model.norm",
    rotary=True,
    epsilon_field="rms_norm_eps",
    bias_fields=("attention_bias", "mlp_bias"),
)
_QWEN2 = replace(_LLAMA, name="Qwen2", windows="by layer type", bias_fields=())
_ON_Q_AND_K: dict[Place, str] = {"q": "self_attn.q_norm", "k": "self_attn.k_norm"}
_QWEN3 = replace(
    _QWEN2, name="Qwen3", attention=replace(_LLAMA.attention, norms={"before": "input_layernorm", **_ON_Q_AND_K})
)
_OLMO2 = replace(
    _LLAMA,
    name="OLMo 2",
    attention=replace(_LLAMA.attention, norms={**_ON_Q_AND_K, "after": "post_attention_layernorm"}),
    mlp=replace(_LLAMA.mlp, norms={"after": "post_feedforward_layernorm"}),
    bias_fields=(),
    assumes={"clip_qkv": None},
)
_GEMMA2 = replace(
    _QWEN2,
    name="Gemma 2",
    attention=replace(_LLAMA.attention, norms={"before": "input_layernorm", "after": "post_attention_layernorm"}),
    mlp=replace(_LLAMA.mlp, norms={"before": "pre_feedforward_layernorm", "after": "post_feedforward_layernorm"}),
    gain_offset=1.0,
    scales_embedding=True,
    needs_bos=True,
    score_scale_field="query_pre_attn_scalar",
    score_cap_field="attn_logit_softcapping",
    logit_cap_field="final_logit_softcapping",
    activation_field="hidden_activation",
    assumes={"use_bidirectional_attention": False},
)
_GEMMA3 = replace(
    _GEMMA2,
    name="Gemma 3",
    attention=replace(_GEMMA2.attention, norms={**_GEMMA2.attention.norms, **_ON_Q_AND_K}),
    rotary_by_layer_type=True,
    score_cap_field="",
    assumes={**_GEMMA2.assumes, "attn_logit_softcapping": None},  # transformers ignores it, and the bridge applies it.
)
_GRANITE = replace(
    _LLAMA,
    name="Granite",
    embeddings=(),
    scales_scores=False,
    embedding_factor_field="embedding_multiplier",
    branch_factor_field="residual_multiplier",
    score_factor_field="attention_multiplier",
    logit_divisor_field="logits_scaling",
)
_GRANITE4 = replace(
    _GRANITE,
    mlp=replace(
        _LLAMA.mlp,
        module="shared_mlp",
        readers=("shared_mlp.input_linear",) * 2,  # One matrix holds both.
        writer="shared_mlp.output_linear",
        activation="shared_mlp.activation",
    ),
    bridge_mlp="shared_mlp",
    neurons_field="shared_intermediate_size",
    assumes={"num_local_experts": 0},
)
_BERT_QKV = tuple(f"attention.self.{part}" for part in ("query", "key", "value"))
_BERT_ACTIVATION = "intermediate.intermediate_act_fn"
_BERT = Family(
    name="BERT",
    attention=Branch("attention", {"sum": "attention.output.LayerNorm"}, _BERT_QKV, "attention.output.dense"),
    mlp=Branch("intermediate", {"sum": "output.LayerNorm"}, ("intermediate.dense",), "output.dense", _BERT_ACTIVATION),
    masked_head="cls",
    assumes={"is_decoder": False},
)
FAMILIES = {
    "gpt2": _GPT2,
    "gpt_neo": _NEO,
    "gpt_neox": _NEOX,
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, name="Mistral", windows="all", bias_fields=()),
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "olmo2": _OLMO2,
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE4,
    "bert": _BERT,
    "roberta": replace(_BERT, name="RoBERTa", positions_follow_padding=True, masked_head="lm_head"),
}


def family_named(model_type: str | None) -> Family:
    if model_type not in FAMILIES:
        raise NormscopeError(
            f"The architecture {model_type!r} is not supported. The supported ones are {', '.join(FAMILIES)}; "
            "docs/contributors/architecture.md shows how to add another."
        )
    return FAMILIES[model_type]
