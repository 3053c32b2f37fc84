"""A plan on the user's prompts: what `Plan.logits` and `Plan.generate` do."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import NormscopeError, UnsupportedError
from interp.layer_plans.generation import Opening, continuations
from interp.layer_plans.running import final, overflowed, require_head
from interp.layer_plans.steps import Steps, steps_of
from interp.models.lens.bridge import TransformerBridge
from interp.models.lens.model import Model


def _model(plan: Steps, bridge: TransformerBridge) -> Model:
    if not isinstance(bridge, TransformerBridge):
        raise NormscopeError(f"A plan runs on a loaded model, not on a {type(bridge).__name__}. Use interp.load(name).")
    model = Model(bridge)
    require_head(model)
    steps_of(plan, model.n_layers)
    return model


def _tokens(model: Model, prompt: Any, bos: bool | None, more: int = 0) -> Int[Tensor, "row position"]:
    encoder = model.encoder
    if isinstance(prompt, str):
        (before, after), ids = encoder.frame(bos), encoder.encode(prompt, encoder.context)
        prompt = torch.tensor([*([] if ids[:1] == before else before), *ids, *after], dtype=torch.long)
    elif bos:
        raise NormscopeError("bos=True applies to a text. Token ids are read as they are.")
    if not isinstance(prompt, Tensor) or prompt.dtype not in (torch.int32, torch.int64) or prompt.ndim not in (1, 2):
        raise NormscopeError("The prompt must be one text, or an integer tensor of token ids: [row, position].")
    if not prompt.numel():
        raise NormscopeError("The prompt is empty.")
    if prompt.min() < 0 or prompt.max() >= encoder.vocab_size:
        raise NormscopeError(f"The prompt has a token outside this model's ids, 0 to {encoder.vocab_size - 1}.")
    if prompt.shape[-1] + more > encoder.context:
        new = f" and {more + 1} new tokens do" if more else " does"
        raise NormscopeError(f"The prompt{new} not fit in this model's context of {encoder.context} tokens.")
    return torch.atleast_2d(prompt).to(model.device)


def logits(
    plan: Steps, bridge: TransformerBridge, prompt: Any, bos: bool | None
) -> Float[Tensor, "row position vocab"]:
    model = _model(plan, bridge)
    runner, tokens = model.runner, _tokens(model, prompt, bos)
    with model.evaluating():
        residual = final(model, plan, *runner.embed(tokens))
        if (lost := overflowed(model, residual)).any():
            raise NormscopeError(
                f"The plan {plan} overflows at {int(lost.sum())} of {lost.numel()} positions. "
                "analyses.layer_similarity(model, texts, plan=plan) shows the variance at each step."
            )
        return runner.logits(residual)


def generate(
    plan: Steps,
    bridge: TransformerBridge,
    texts: Sequence[str],
    bos: bool | None,
    most: int,
    temperature: float,
    seed: int,
    use_cache: bool,
) -> list[str]:
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise NormscopeError(f"The prompt must be one text or a list of texts, not {texts!r:.60}.")
    model = _model(plan, bridge)
    if not model.architecture.causal:
        raise UnsupportedError(
            f"Generation needs a next-token prediction, and {model.architecture.name} is a masked model."
        )
    ids = [_tokens(model, text, bos, most - 1)[0].tolist() for text in texts]
    prompts = [Opening(tokens, most, seed=seed + index) for index, tokens in enumerate(ids)]
    end = model.encoder.tokenizer.eos_token_id
    with model.evaluating():
        found = dict(continuations(model, plan, prompts, end, temperature=temperature, use_cache=use_cache))
    for index, continuation in found.items():
        if continuation.overflowed:
            raise NormscopeError(
                f"The plan {plan} overflows after {len(ids[index]) + len(continuation.tokens)} tokens."
            )
    return [found[index].text for index in range(len(prompts))]
