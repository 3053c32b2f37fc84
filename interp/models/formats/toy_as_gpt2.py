"""A small transformer as a transformers GPT-2, which TransformerLens can wrap.

The embedding scale, the scalars of Fixup and SkipInit, and σReparam's factor are all folded into the matrices. That
changes no residual, no attention pattern and no logit.
"""

import copy
from dataclasses import asdict
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from interp.models.architecture.description import CHANGES
from interp.models.formats.converted import stock_like
from interp.models.toy.transformer import EPSILON, SmallTransformer, ToyConfig, ToyStream

_LINEARS = {"qkv": "attn.c_attn", "attn_out": "attn.c_proj", "mlp_in": "mlp.c_fc", "mlp_out": "mlp.c_proj"}


class PostNormBlock(GPT2Block):
    def forward(
        self,
        hidden_states: ToyStream,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        **options: Any,
    ) -> ToyStream:
        written, _ = self.attn(hidden_states, past_key_values=past_key_values, attention_mask=attention_mask, **options)
        x = self.ln_1(hidden_states + written)
        return self.ln_2(x + self.mlp(x))


def gpt2_config(architecture: ToyConfig) -> Any:
    config = transformers.GPT2Config(
        vocab_size=architecture.vocab_size,
        n_positions=architecture.context,
        n_embd=architecture.width,
        n_layer=architecture.depth,
        n_head=architecture.heads,
        n_inner=architecture.width * architecture.mlp_ratio,
        activation_function="relu",
        layer_norm_epsilon=EPSILON,
        tie_word_embeddings=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 0),
    )
    setattr(config, CHANGES, {"architecture": asdict(architecture), "norm_first": architecture.placement == "pre"})
    return config


@torch.no_grad()
def as_gpt2(model: SmallTransformer) -> Any:
    """A copy of a model that is in eval mode, in the same dtype."""
    module = stock_like(gpt2_config(model.architecture), transformers.AutoModelForCausalLM, model.embed.weight.dtype)
    body, scale = module.transformer, 1 if model.embedding_scale is None else model.embedding_scale
    body.wte.weight.copy_(model.embed.weight * scale)
    body.wpe.weight.copy_(model.pos_embed.weight * scale)
    for ours, theirs in zip(model.blocks, body.h, strict=True):
        if not ours.norm_first:
            theirs.__class__ = PostNormBlock
        theirs.ln_1, theirs.ln_2 = copy.deepcopy(ours.ln1), copy.deepcopy(ours.ln2)
        for name, path in _LINEARS.items():
            weight, bias = getattr(ours, name).folded()
            theirs.get_submodule(path).load_state_dict({"weight": weight.T, "bias": bias})
    body.ln_f = copy.deepcopy(model.ln_final)
    module.lm_head.weight, module.lm_head.bias = (nn.Parameter(part.clone()) for part in model.unembed.folded())
    return module.eval()
