"""Attention scores and what components write as they are defined: one sender and one whole block at a time."""

from dataclasses import replace

import tiny
import torch

import interp
from interp.models.architecture.attention import KeyValues
from interp.models.architecture.block import Visitor
from interp.models.architecture.clamp import Clamp
from interp.models.lens.bridge import origin_of
from interp.models.lens.model import Model

CAUSAL = tiny.CAUSAL + tiny.VARIANTS


def with_dyt(family, folder):
    return interp.load(interp.to_dyt(tiny.plain(family)), tokenizer=folder, dtype="float64")


def with_clamps(out):
    model = tiny.plain("llama")
    for block in model.model.layers:
        block.input_layernorm = Clamp(tiny.WIDTH)
        block.input_layernorm.low[:], block.input_layernorm.high[:] = -0.3, 0.5
    return interp.load(interp.save_converted(model, tiny.tokenizer(), out / "clamped"), dtype="float64")


def activations(bridge, tokens, *sites):
    """For each site, its tensor in each layer, from the model's own forward pass over one prompt."""
    sites_of, layers = Model(bridge).architecture.sites, range(tiny.LAYERS)
    found = {site: [] for site in sites}
    hooks = [
        (f"blocks.{layer}.{sites_of[site]}", lambda x, hook, into=into: into.append(x[0].clone()))
        for layer in layers
        for site, into in found.items()
    ]
    with torch.no_grad():
        logits = bridge.run_with_hooks(tokens, fwd_hooks=hooks)[0]
    return found | {"logits": logits}


def outputs(bridge, tokens):
    """What each sender adds to the stream at each position, and the activations."""
    model, seen = Model(bridge), activations(bridge, tokens, "resid_pre", "z", "mlp_out", "pattern", "resid_post")
    written = {"input": seen["resid_pre"][0]}
    for layer in range(tiny.LAYERS):
        heads = model.block(layer).head_outputs(seen["z"][layer].reshape(tokens.shape[1], tiny.HEADS, -1))
        written |= {f"a{layer}.h{head}": heads[:, head] for head in range(tiny.HEADS)}
        written[f"m{layer}"] = seen["mlp_out"][layer]
    return written, seen


class _Held(Visitor):
    """Each norm keeps the factor that it had the first time."""

    def __init__(self):
        self.factors = {}

    def step(self, name, layer, step, x):
        norm = step.norm
        return norm.centre(x) * self.factors.setdefault(name, norm.factor(x)) * norm.gain + norm.bias


class LiteralScores:
    """Each result is [head, query, key], for one layer and one prompt."""

    def __init__(self, bridge, tokens, layer):
        model, (written, seen) = Model(bridge), outputs(bridge, tokens)
        self.block, self.x, self.pattern = model.block(layer), seen["resid_pre"][layer], seen["pattern"][layer]
        self.senders = dict(list(written.items())[: 1 + layer * (tiny.HEADS + 1)])
        self.attend = self.block.attend(model.runner.embed(tokens)[1], KeyValues())
        self.held, self.score = _Held(), self._score(self.x, self.x, Visitor())
        self._score(self.x, self.x, self.held)

    def _score(self, at_query, at_key, visitor):
        block = self.block
        q, k = (
            block.norm(
                "attention", part, getattr(block, part)(block.norm("attention", "before", x[None], visitor)), visitor
            )
            for part, x in (("q", at_query), ("k", at_key))
        )
        return replace(self.attend, cap=None).scores(q, self.attend.keys(k))[0]

    def _without(self, query_sender, key_sender, visitor):
        return self._score(
            self.x - self.senders.get(query_sender, 0), self.x - self.senders.get(key_sender, 0), visitor
        )

    def term(self, u, v):
        """With every σ held the score is bilinear, so a term is a difference of differences."""
        alone = self._without(u, None, self.held) + self._without(None, v, self.held)
        return (self.score - alone + self._without(u, v, self.held)).nan_to_num(0, 0, 0)

    def effect(self, side, sender, held=False):
        pair = (sender, None) if side == "query" else (None, sender)
        return self.score - self._without(*pair, self.held if held else Visitor())


def as_twin(bridge, **entries):
    """Give a loaded model the manifest of a twin."""
    manifest = {"source": {"name": "original"}, "recipe": {"name": "test"}, "held_out": [{"gap": 0.1, "length": 8}]}
    marks = [
        {"analysis": "attention_sinks", "metric": "*", "basis": "built in", "why": "The recipe rebuilds the sink."}
    ]
    object.__setattr__(origin_of(bridge), "twin", manifest | {"marks": marks} | entries)
    return bridge
