"""Tiny random models of every family, with a small tokenizer, and norm gains and biases that are far from trivial."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import interp
from interp.data.texts import SAMPLE

VOCAB, WIDTH, LAYERS, HEADS, CONTEXT = 400, 32, 3, 4, 64
END = "<|endoftext|>"
CAUSAL = ["gpt2", "gpt2-ln-free", "neox", "neox-sequential", "llama", "qwen2"]
MASKED = ["bert", "roberta"]
FAMILIES = CAUSAL + MASKED
#: Variations on those blocks. They are kept apart so that they do not multiply every test that takes a family.
VARIANTS = ["llama-head-dim", "mistral", "qwen3", "gemma2", "gemma3", "olmo2", "neo", "granite4"]

P = "When Mary and John went to the store, John gave a drink to"
TEXTS = [
    P,
    "Mary met John. John waved at",
    "a",
    "one two three four",
    "The river rose in the night, and the town woke.",
]
PAIRS = [
    {"clean": P, "corrupt": P.replace("John gave", "Mary gave"), "answer": " Mary", "wrong": " John"},
    {
        "clean": "Then Mary met John. John waved at",
        "corrupt": "Then Mary met John. Mary waved at",
        "answer": " Mary",
        "wrong": " John",
    },
    {
        "clean": "Then John met Mary and Mary ran to",
        "corrupt": "Then John met Mary and John ran to",
        "answer": " John",
        "wrong": " Mary",
    },
]


@functools.cache
def _trained():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=[END, "[PAD]", "[CLS]", "[SEP]", "[MASK]"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*interp.read_texts(SAMPLE), *[" Mary John", "Mary"] * 500], trainer)
    return core.to_str()


def tokenizer(masked=False):
    core = Tokenizer.from_str(_trained())
    if not masked:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=END, eos_token=END)
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def config(family, **changes):
    wide = {"intermediate_size": 48}
    windowed = {"num_key_value_heads": 2, "sliding_window": 3}
    late_windows = windowed | {"use_sliding_window": True, "max_window_layers": 1}
    gemma = wide | windowed | {"head_dim": 6, "query_pre_attn_scalar": 3, "pad_token_id": 1}
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    layer_types = (layer_types * 9)[: changes.get("num_hidden_layers", LAYERS)]
    angles = {"sliding_attention": 10.0, "full_attention": 1000.0}
    angles = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in angles.items()}
    local = [[["local" if "sliding" in kind else "global" for kind in layer_types], 1]]
    neo = wide | {"num_layers": len(layer_types), "attention_types": local, "window_size": 3}
    granite = wide | {"num_key_value_heads": 2, "attention_bias": True, "attention_multiplier": 0.2}
    granite |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.7}
    dense = {"num_local_experts": 0, "shared_intermediate_size": 40, "layer_types": ["attention"] * len(layer_types)}
    dense |= {"position_embedding_type": "rope", "mamba_n_heads": 4}
    kind, own = {
        "gpt2": (transformers.GPT2Config, {}),
        "neo": (transformers.GPTNeoConfig, neo),
        "neox": (transformers.GPTNeoXConfig, wide),
        "neox-sequential": (transformers.GPTNeoXConfig, wide | {"use_parallel_residual": False}),
        "llama": (transformers.LlamaConfig, wide | {"num_key_value_heads": 2}),
        "qwen2": (transformers.Qwen2Config, wide | late_windows),
        "llama-head-dim": (transformers.LlamaConfig, wide | {"num_key_value_heads": 2, "head_dim": 6}),
        "mistral": (transformers.MistralConfig, wide | windowed | {"head_dim": 6}),
        "qwen3": (transformers.Qwen3Config, wide | late_windows | {"head_dim": 12}),
        "gemma2": (transformers.Gemma2Config, gemma | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
        "gemma3": (transformers.Gemma3TextConfig, gemma | {"layer_types": layer_types, "rope_parameters": angles}),
        "olmo2": (transformers.Olmo2Config, wide | {"num_key_value_heads": 2, "attention_bias": True}),
        "granite": (transformers.GraniteConfig, granite | {"mlp_bias": True}),
        "granite4": (transformers.GraniteMoeHybridConfig, granite | dense),
        "bert": (transformers.BertConfig, wide | {"pad_token_id": 1}),
        "roberta": (transformers.RobertaConfig, wide | {"pad_token_id": 1, "type_vocab_size": 1}),
    }[family.removesuffix("-ln-free")]
    return kind(**SIZES | own | changes)


@torch.no_grad()
def plain(family="gpt2", seed=0, **changes):
    """A plain transformers model. `gpt2-ln-free` is in the published format, with learned gains and biases."""
    torch.manual_seed(seed)
    frozen = family.endswith("-ln-free")
    settings = config(family, **({"layer_norm_epsilon": 1e12} if frozen else {}) | changes)
    auto = transformers.AutoModelForMaskedLM if family in MASKED else transformers.AutoModelForCausalLM
    model = auto.from_config(settings, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.2)
        elif parameter.ndim == 1:
            parameter.uniform_(0.5, 1.5).mul_(1e6 / 2 if frozen else 1).sub_(1 if "gemma" in family else 0)
    return model


def save(model, folder, with_tokenizer=True):
    model.save_pretrained(folder)
    if with_tokenizer:
        tokenizer(masked=model.config.model_type in MASKED).save_pretrained(folder)
    return folder


def ids(text, masked=False):
    return torch.tensor([tokenizer(masked)(text)["input_ids"]])


def value(result, metric, checkpoint=None, column="value"):
    """One number from a summary."""
    rows = result.summary[result.summary["metric"] == metric]
    return rows[column].item() if checkpoint is None else rows.set_index("checkpoint").loc[checkpoint, column]
