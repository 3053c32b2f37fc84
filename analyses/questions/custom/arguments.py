"""What a user's function is given beside the model and the tokens: whatever its parameters name."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from interp.data.batches import Batch, pad
from interp.errors import NormscopeError


def _scored(batch: Batch) -> torch.Tensor:
    scored = batch.units[0].scored
    return batch.real if scored is None else pad([scored], batch.tokens.device).bool()


#: Each parameter that a function may have, and its value for a batch of one row.
_OF_ANY_INPUT: dict[str, Callable[[Batch], Any]] = {
    "columns": lambda batch: dict(batch.units[0].extras),
    "scored": _scored,
    "token_type_ids": lambda batch: torch.zeros_like(batch.tokens) if batch.token_types is None else batch.token_types,
}
_OF_PAIRS: dict[str, Callable[[Batch], Any]] = {
    "answer": lambda batch: batch.units[0].answer,
    "wrong": lambda batch: batch.units[0].wrong,
    "answers": lambda batch: [list(ids) for ids in batch.units[0].answers],
    "wrongs": lambda batch: [list(ids) for ids in batch.units[0].wrongs],
    "corrupt": lambda batch: pad([batch.units[0].corrupt], batch.tokens.device),
    "roles": lambda batch: {role: position for position, role in batch.units[0].roles.items()},
}


class Arguments:
    """The parameters of a function after (model, tokens) that normscope fills."""

    def __init__(self, function: Callable[..., Any], title: str, *, on_pairs: bool) -> None:
        self.title, self.available = title, _OF_ANY_INPUT | (_OF_PAIRS if on_pairs else {})
        try:
            parameters = list(inspect.signature(function).parameters.values())[2:]
        except ValueError:  # It is built in, and has no signature.
            parameters = []
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        # A parameter with a default is the user's own, as in functools.partial(f, answer=339), unless that is None.
        self.names = [p.name for p in named if p.name in self.available and (p.default is p.empty or p.default is None)]
        if unknown := [p.name for p in named if p.default is p.empty and p.name not in self.available]:
            advice = "Pass pairs= for it." if unknown[0] in _OF_PAIRS else f"It can take: {', '.join(self.available)}."
            raise NormscopeError(f"{title} has the parameter {unknown[0]!r}, which nothing here fills. {advice}")

    @property
    def needs(self) -> dict[str, bool]:
        """What each pair must have, for `Prompts.needing`."""
        names = set(self.names)
        one_token = bool(names & {"answer", "wrong"}) and not names & {"answers", "wrongs"}
        sides = {side: bool(names & {side, f"{side}s"}) for side in ("answer", "wrong")}
        return sides | {"corrupt": "corrupt" in names, "single_tokens": one_token, "single_answers": one_token}

    def of(self, batch: Batch) -> dict[str, Any]:
        """The keywords for a batch of one row. A function that would misread the row without one is refused."""
        (unit,) = batch.units
        for name, given, what in (
            ("token_type_ids", unit.token_types, "is a pair of sentences"),
            ("scored", unit.scored, "is scored only in the assistant's turns"),
        ):
            if given is not None and name not in self.names:
                raise NormscopeError(
                    f"Document {unit.number} {what}. Give {self.title} the parameter {name}, and use it."
                )
        return {name: self.available[name](batch) for name in self.names}
