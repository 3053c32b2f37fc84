"""The baseline's predictions, carried to the other checkpoints so that all can explain the same tokens."""

from collections.abc import Sequence
from itertools import accumulate

from interp.runner import Context


def _characters_after(words: Sequence[str]) -> list[int]:
    """Names each position in a way that does not depend on the tokenizer."""
    return list(accumulate(map(len, words[:0:-1]), initial=0))[::-1]


def baseline_predictions(
    context: Context, words: Sequence[str], ids: list[list[int]], spelled: list[str]
) -> list[list[int | None]]:
    """At each position, the baseline's top predictions as this checkpoint's tokens, or None where it has no such token.

    `ids` and `spelled` are this checkpoint's own top predictions. The baseline leaves those for the others.
    """
    encoder, count = context.model.encoder, len(ids[0])
    places = _characters_after(words)
    if "predictions" not in context.memo:
        texts = [spelled[start : start + count] for start in range(0, len(spelled), count)]
        context.memo["predictions"] = [[*row] for row in zip(places, ids, texts, strict=True)]
        return [[] for _ in words]

    def own(token: int, text: str) -> int | None:
        if token < encoder.vocab_size and encoder.pieces([token]) == [text]:
            return token
        found = encoder.continuation("", text)
        return found[0] if len(found) == 1 and found[0] < encoder.vocab_size else None

    theirs = {place: [*map(own, tokens, texts)] for place, tokens, texts in context.memo["predictions"]}
    return [theirs.get(place, [None] * count) for place in places]
