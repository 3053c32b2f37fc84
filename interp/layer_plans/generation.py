"""Generate under a layer plan, for many prompts at once.

The rows of a batch advance together from the length of its shortest prompt, and a row is fed its own prompt until that
ends. So there is no padding, and every row has the same positions. Tokens stay on the device between looks at them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import pad
from interp.layer_plans.running import final, log_probs
from interp.layer_plans.steps import Steps
from interp.models.architecture.attention import KeyValues
from interp.models.lens.model import Model
from interp.models.memory import token_budget

#: The host waits for a device each time that it reads tokens, so it reads this many at once.
_LOOK_EVERY = 16
#: A row keeps only its keys and values, so a batch may have this many times the usual tokens.
_ROOM = 4
_OVERFLOW = -1  # In place of a token.


@dataclass(frozen=True)
class Opening:
    tokens: Sequence[int]
    most: int  # New tokens.
    stops: Sequence[str] = ()  # Texts before which the continuation ends.
    seed: int = 0


@dataclass
class Continuation:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    overflowed: bool = False
    finished: bool = False

    def extend(self, new: Sequence[int], prompt: Opening, end: int | None, model: Model) -> None:
        """Take tokens until the end-of-text token, an overflow, a stop or the prompt's limit."""
        for token in new:
            if self.finished or token in (end, _OVERFLOW):
                self.overflowed |= token == _OVERFLOW and not self.finished
                self.finished = True
                return
            self.tokens.append(token)
            self.text = model.encoder.tokenizer.decode(self.tokens, clean_up_tokenization_spaces=False)
            stops = [self.text.index(stop) for stop in prompt.stops if stop in self.text]
            self.text = self.text[: min(stops, default=None)]
            self.finished = bool(stops) or len(self.tokens) == prompt.most


def _choose(
    log_p: Float[Tensor, "row vocab"], temperature: float, generators: Sequence[torch.Generator | None]
) -> Int[Tensor, " row"]:
    """Sample by the Gumbel trick. The noise is drawn on the host, so that a seed means the same on every device."""
    if not temperature:
        return log_p.argmax(-1)
    noise = torch.ones(log_p.shape, dtype=torch.float64)
    for row, generator in zip(noise, generators, strict=True):
        if generator:
            row.exponential_(generator=generator)
    unit = max(temperature, 1.0)  # Neither term may overflow.
    gumbel = (-noise.log() * (temperature / unit)).to(log_p.dtype).to(log_p.device, non_blocking=True)
    return (log_p * (1 / unit) + gumbel).argmax(-1)


def _continue_batch(
    model: Model, plan: Steps, prompts: Sequence[Opening], end: int | None, temperature: float, use_cache: bool
) -> list[Continuation]:
    lengths, last = [len(prompt.tokens) for prompt in prompts], _longest(prompts)
    rows = pad([np.pad(prompt.tokens, (0, last - len(prompt.tokens))) for prompt in prompts], model.device)
    given = torch.tensor(lengths, device=model.device)
    generators = [torch.Generator().manual_seed(prompt.seed) for prompt in prompts]
    pasts: dict[tuple[int, int], KeyValues] | None = {} if use_cache else None
    found, unread, start = [Continuation() for _ in prompts], [], 0
    for position in range(min(lengths), last):
        residual, attention = model.runner.embed(rows[:, start:position], start=start)
        log_p = log_probs(model, final(model, plan, residual, attention, pasts)[:, -1])
        writing = [
            generator if position >= length else None for generator, length in zip(generators, lengths, strict=True)
        ]
        chosen = _choose(log_p, temperature, writing)
        rows[:, position] = torch.where(position < given, rows[:, position], chosen)
        unread.append(chosen.masked_fill(log_p.isnan().any(-1), _OVERFLOW))
        start = position if use_cache else 0
        if model.device.type == "cpu" or len(unread) == _LOOK_EVERY or position + 1 == last:
            first = position + 1 - len(unread)
            for continuation, prompt, new in zip(found, prompts, torch.stack(unread, 1).tolist(), strict=True):
                continuation.extend(new[max(0, len(prompt.tokens) - first) :], prompt, end, model)
            unread.clear()
            if all(continuation.finished for continuation in found):
                break
    return found


def _longest(prompts: Sequence[Opening]) -> int:
    return max(len(prompt.tokens) + prompt.most for prompt in prompts)


def _batches(model: Model, prompts: Sequence[Opening], rows: int | None) -> Iterator[list[int]]:
    """Prompts of about one length, longest first. Their lengths differ by no more than the tokens to be written."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index].tokens))
    while order:
        first = prompts[order[0]]
        length = _longest([first])
        size = rows or max(1, _ROOM * token_budget(model.architecture, model.device, length) // length)
        batch = [index for index in order[:size] if len(first.tokens) - len(prompts[index].tokens) <= first.most]
        is_long = model.architecture.has_long_angles
        batch = [index for index in batch if is_long(len(prompts[index].tokens)) == is_long(len(first.tokens))]
        yield batch
        order = order[len(batch) :]


def continuations(
    model: Model,
    plan: Steps,
    prompts: Sequence[Opening],
    end: int | None,
    *,
    temperature: float = 0.0,
    use_cache: bool = True,
    rows: int | None = None,
) -> Iterator[tuple[int, Continuation]]:
    """Each prompt's index and its continuation, a batch at a time. `end` is the token that ends one."""
    for batch in _batches(model, prompts, rows):
        found = _continue_batch(model, plan, [prompts[index] for index in batch], end, temperature, use_cache)
        yield from zip(batch, found, strict=True)
