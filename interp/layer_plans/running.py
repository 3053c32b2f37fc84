"""Run plans: one, or many that share their first steps."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.data.batches import Batch
from interp.errors import UnsupportedError
from interp.layer_plans.steps import PlanStep, Steps, steps_of
from interp.models.architecture.attention import AttentionInputs, KeyValues
from interp.models.architecture.block import Residual
from interp.models.architecture.changed_norms import NormMode, NormRecord
from interp.models.architecture.norms import precise
from interp.models.architecture.readout import logit_rows
from interp.models.lens.bridge import NO_HEAD
from interp.models.lens.model import Model
from interp.models.lens.norm_hooks import changing_norms

AnyPlan = TypeVar("AnyPlan", bound=Steps)
#: A frozen norm divides by sqrt(variance + ε). Past this share of ε it starts to normalise again.
_STILL_FROZEN = 0.01
_MASKED_SHARE = 0.15


def _mean(outputs: Sequence[Residual]) -> Residual:
    return outputs[0] if len(outputs) == 1 else sum(outputs[1:], outputs[0]) / len(outputs)


def states(
    model: Model,
    plan: Steps,
    residual: Residual,
    attention: AttentionInputs,
    pasts: dict[tuple[int, int], KeyValues] | None = None,
) -> Iterator[Residual]:
    """The residual after each step. `pasts` is filled with a cache for each step and branch, never for each layer."""
    for index, step in enumerate(steps_of(plan, model.n_layers)):
        caches = [None if pasts is None else pasts.setdefault((index, k), KeyValues()) for k in range(len(step))]
        residual = _mean(
            [model.runner.block(layer, residual, attention, past) for layer, past in zip(step, caches, strict=True)]
        )
        yield residual


def final(
    model: Model,
    plan: Steps,
    residual: Residual,
    attention: AttentionInputs,
    pasts: dict[tuple[int, int], KeyValues] | None = None,
) -> Residual:
    for state in states(model, plan, residual, attention, pasts):
        residual = state
    return residual


def finals(
    model: Model, plans: Iterable[AnyPlan], residual: Residual, attention: AttentionInputs, norms: NormMode = "live"
) -> Iterator[tuple[AnyPlan, Residual]]:
    """Each distinct plan's last residual. The first plan comes first, unless another is a prefix of it.

    The plans make a tree, which is walked depth first, so only the residuals at its open forks are held. No block runs
    twice on one residual, even where it is a step of one plan and a branch of another's group.

    With frozen or restored `norms`, a layer's untouched σ is the one that it saw in its own place. The unmodified model
    is run first to learn that, and plans that start as it does go on from its residuals.
    """
    record, in_blocks = NormRecord(norms), [name for name in model.norms if name.startswith("blocks.")]
    unmodified = [residual]
    if norms != "live":
        with changing_norms(model, record, names=in_blocks):
            unmodified += states(model, Steps(range(model.n_layers)), residual, attention)

    def block(layer: int, x: Residual) -> Residual:
        if layer + 1 < len(unmodified) and x is unmodified[layer]:
            return unmodified[layer + 1]
        with changing_norms(model, record, names=[name for name in in_blocks if name.startswith(f"blocks.{layer}.")]):
            return model.runner.block(layer, x, attention)

    steps = {plan: steps_of(plan, model.n_layers) for plan in plans}
    forks = [(0, list(steps), residual)]
    while forks:
        depth, sharing, residual = forks.pop()
        following: dict[PlanStep, list[AnyPlan]] = defaultdict(list)
        for plan in sharing:
            if len(plan) == depth:
                yield plan, residual
            else:
                following[steps[plan][depth]].append(plan)
        outputs = {layer: block(layer, residual) for layer in sorted(set().union(*following))}
        for step, rest in reversed(following.items()):
            forks.append((depth + 1, rest, _mean([outputs[layer] for layer in step])))


def overflowed(model: Model, residual: Float[Tensor, "*tokens d_model"]) -> Bool[Tensor, "*tokens"]:
    """Where a residual is too large to read. Its logits can still be finite, and would then pass for a result.

    A live norm whose variance is infinite returns its bias. A frozen one caps a residual that outgrows ε, where a
    model with no norms at all would go on growing.
    """
    frozen = [_STILL_FROZEN * norm.epsilon for norm in model.norms.values() if norm.constant]
    return ~(precise(residual).square().mean(-1) < min(frozen, default=torch.inf))


def require_head(model: Model) -> None:
    if not model.origin.has_head:
        raise UnsupportedError(f"{model.origin.name} {NO_HEAD}.")


def masking_notes(model: Model) -> list[str]:
    """The note on how a masked model is scored. Refuses one whose tokenizer has no mask token."""
    if model.architecture.causal:
        return []
    if model.encoder.tokenizer.mask_token_id is None:
        raise UnsupportedError("The masked-LM loss needs a mask token, and the tokenizer has none.")
    return [
        f"The scores are on {_MASKED_SHARE:.0%} of the tokens, masked at random, with no fine-tuning. "
        "The masked-LM loss does not compare with a next-token loss."
    ]


def scored_tokens(
    model: Model, batch: Batch, seed: int
) -> tuple[Int[Tensor, "row position"], Bool[Tensor, "row position"], Int[Tensor, " token"]]:
    """What the model reads, where it is scored, and the right tokens there."""
    if model.architecture.causal:
        return batch.tokens, batch.predicting, batch.next_tokens[batch.predicting]
    tokenizer, where = model.encoder.tokenizer, torch.zeros_like(batch.real)
    special = set(tokenizer.all_special_ids)
    for row, unit in enumerate(batch.units):
        words = [position for position, token in enumerate(unit.tokens.tolist()) if token not in special]
        count = min(len(words), max(1, round(_MASKED_SHARE * len(words))))
        # Seeded by the document, so that every plan, checkpoint and batch size hides the same tokens.
        where[row, random.Random(f"{seed} {unit.digest}").sample(words, count)] = True
    return batch.tokens.masked_fill(where, tokenizer.mask_token_id), where, batch.tokens[where]


def spans(model: Model, tokens: int) -> list[slice]:
    """Runs of tokens whose logits are held at once."""
    size = logit_rows(model.config.vocab_size, model.device)
    return [slice(start, start + size) for start in range(0, tokens, size)]


def log_probs(model: Model, residual: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
    """NaN for a token that overflowed."""
    log_p = precise(model.runner.logits(residual[None])[0]).log_softmax(-1)
    return log_p.masked_fill_(overflowed(model, residual)[:, None], torch.nan)
