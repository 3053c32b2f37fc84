"""The maps of one layer by the book: every part as a vector, from a plain transformers model in float64.

It shares no code with normscope. The activation's slopes come from autograd, integrated numerically.
"""

import numpy as np
import torch
from scipy.integrate import quad_vec

#: Below the base model: blocks, values, attention's writer, first norm, readers, activation, writer, second norm.
_GATED = ("mlp.gate_proj", "mlp.up_proj")
_BERT = ["encoder.layer", "attention.self.value", "attention.output.dense", "attention.output.LayerNorm"]
_PLACES = {
    "gpt2": ("h", "attn.c_attn", "attn.c_proj", "ln_2", ("mlp.c_fc",), "mlp.act", "mlp.c_proj", None),
    "gpt_neox": (
        *("layers", "attention.query_key_value", "attention.dense", "post_attention_layernorm"),
        *(("mlp.dense_h_to_4h",), "mlp.act", "mlp.dense_4h_to_h", None),
    ),
    "llama": (
        *("layers", "self_attn.v_proj", "self_attn.o_proj", "post_attention_layernorm"),
        *(_GATED, "mlp.act_fn", "mlp.down_proj", None),
    ),
    "bert": (*_BERT, ("intermediate.dense",), "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
}
_PLACES["roberta"] = _PLACES["bert"]
#: The families with a norm after each branch, and the norm that each has before its MLP.
_BEFORE_MLP = {"gemma2": "pre_feedforward_layernorm", "gemma3_text": "pre_feedforward_layernorm", "olmo2": None}


def _linear(module, parts):
    """`parts` is [query, key + 1, width], and its last key is the bias part."""
    zero = module(torch.zeros_like(parts[0, 0]))
    out = module(parts) - zero
    out[:, -1] += zero
    return out


def _norm(module, parts):
    if isinstance(module, torch.nn.LayerNorm):
        parts = parts - parts.mean(-1, keepdim=True)
    epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
    gain = module.weight + ("Gemma" in type(module).__name__)
    out = gain * parts / (parts.sum(1, keepdim=True).square().mean(-1, keepdim=True) + epsilon).sqrt()
    out[:, -1] += getattr(module, "bias", 0)
    return out


def integrated_gradients(activation, inputs):
    """The mean gradient of φ(x) or φ(x)·y along the line from zero to `inputs`."""

    @torch.enable_grad()
    def gradient(t):
        at = (t * torch.stack(inputs)).requires_grad_()
        return torch.autograd.grad((activation(at[0]) * at[1:].prod(0)).sum(), at)[0].numpy()

    return torch.from_numpy(quad_vec(gradient, 0, 1, epsabs=1e-11, epsrel=1e-11, points=[1e-3, 1e-2, 0.1])[0])


@torch.no_grad()
def literal_parts(model, tokens, layer):
    """For each scope, the parts as [query, key + 1, width]. Weights are parts of width 1."""
    kind, heads, size = model.config.model_type, model.config.num_attention_heads, tokens.shape[1]
    blocks, value, out, first, readers, activation, writer, second = _PLACES.get(kind, _PLACES["llama"])
    block, seen = model.base_model.get_submodule(blocks)[layer], {}
    at = block.get_submodule
    with (
        block.register_forward_pre_hook(lambda _, args: seen.update(x=args[0][0])),
        at(value).register_forward_hook(lambda _, __, output: seen.update(v=output[0])),
    ):
        pattern = model(tokens, output_attentions=True).attentions[layer][0].double()
    x, v = seen["x"], seen["v"]
    v = v.chunk(3, -1)[2] if kind == "gpt2" else v.view(size, heads, 3, -1)[:, :, 2] if kind == "gpt_neox" else v
    v = v.reshape(size, -1, getattr(model.config, "head_dim", None) or x.shape[1] // heads)
    v = v[:, torch.arange(heads) // (heads // v.shape[1])]

    def padded(parts):
        return torch.cat([parts, torch.zeros_like(parts[:, :1])], 1)

    eye = torch.eye(size, dtype=x.dtype)[..., None]
    parts = {"Attn-W": padded(pattern.mean(0)[..., None])}
    parts["AttnRes-W"] = (parts["Attn-W"] + padded(eye)) / 2
    parts["Attn-N"] = _linear(at(out), padded(torch.einsum("hij,jhe->ijhe", pattern, v).flatten(2)))
    if kind in _BEFORE_MLP:
        parts["Attn-N"], first = _norm(block.post_attention_layernorm, parts["Attn-N"]), _BEFORE_MLP[kind]
    parts["AttnRes-N"] = added = parts["Attn-N"] + padded(eye * x)
    if getattr(model.config, "use_parallel_residual", False):
        return parts | {"ATB": added}
    normed = _norm(at(first), added) if first else added
    inputs = [_linear(at(reader), normed) for reader in readers]
    slopes = integrated_gradients(at(activation), [part.sum(1) for part in inputs])
    ff = _linear(at(writer), sum(part * slope[:, None] for part, slope in zip(inputs, slopes, strict=True)))
    if kind in _BEFORE_MLP:
        ff = _norm(block.post_feedforward_layernorm, ff)
    if first is None:
        return parts | {"ATB": added, "ATBFF": ff, "ATBFFRES": ff + added}
    if second is None:
        return parts | {"ATB": added, "ATBLN": normed, "ATBLNFF": ff, "ATBLNFFRES": ff + added}
    return parts | {"ATB": normed, "ATBFF": ff, "ATBFFRES": ff + normed, "ATBFFRESLN": _norm(at(second), ff + normed)}


def map_of(parts):
    return parts[:, :-1].norm(dim=-1).numpy()


def grid(result, scope, layer, doc=0):
    rows = result.tables["maps"].query(f"scope == '{scope}' and layer == {layer} and doc == {doc}")
    return np.asarray(rows.pivot(index="query", columns="key", values="norm"))
