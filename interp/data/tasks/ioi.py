"""Indirect-object identification (IOI) prompts, in the balanced design of Baroni et al. (arXiv 2507.02559)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from interp.data.batches import Tokenised
from interp.data.encoder import Encoder, tokenizer_of
from interp.data.pairs import Prompts
from interp.errors import NormscopeError
from interp.validation import Count, Whole, validated

IOI_TEMPLATE = "Then, {first} and {second} went to the {place}. {subject} gave a {thing} to"
PLACES = ("store", "garden", "restaurant", "school", "hospital", "office", "house", "station")
THINGS = ("ring", "kiss", "bone", "basketball", "computer", "necklace", "drink", "snack")
#: As many as the paper has, but not its list. After a space, each is one token for GPT-2, Pythia and SmolLM2.
NAMES = """
    Aaron Adam Alan Alex Alice Amy Andrew Ann Anna Anne Anthony Arthur Barbara Ben Bill Bob Brian Bruce Carl Carol
    Charles Charlie Chris Daniel David Donald Edward Elizabeth Emily Emma Eric Frank Fred Gary George Greg Harry Helen
    Henry Jack Jacob James Jane Jason Jeff Jennifer Jessica Jim Joe John Jonathan Joseph Julia Karen Kate Kelly Kevin
    Kim Laura Linda Lisa Louis Lucy Luke Margaret Maria Mark Martin Mary Matthew Michael Mike Nancy Nick Patrick Paul
    Peter Rachel Richard Robert Ryan Sam Sarah Scott Simon Stephen Steve Susan Thomas Tim Tom Tony William
"""


class SplitNamesError(NormscopeError):
    """A tokenizer for which the built-in prompts cannot be made."""


def _pieces(tokenizer: Any, name: str) -> list[str]:
    return [tokenizer.decode([token]) for token in tokenizer(f" {name}", add_special_tokens=False)["input_ids"]]


def _names(names: Iterable[str] | None, tokenizer: Any) -> list[str]:
    tokenizer = tokenizer_of(tokenizer)
    if names is None:
        usable = [name for name in NAMES.split() if tokenizer is None or len(_pieces(tokenizer, name)) == 1]
        if len(usable) < 2:
            raise SplitNamesError("This tokenizer splits the built-in IOI names. Give names or pairs of your own.")
        return usable
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if len(given) < 2 or not all(isinstance(name, str) and len(name.split()) == 1 for name in given):
        raise NormscopeError(f"names must be a list of at least two words, such as ['Mary', 'John'], not {names!r}.")
    given = [name.strip() for name in given]
    words = {*IOI_TEMPLATE.split(), *PLACES, *THINGS}
    if repeated := [name for name in given if given.count(name) > 1 or name in words]:
        raise NormscopeError(f"The name {repeated[0]!r} is given twice, or is a word of the template.")
    if split := [pieces for name in given if tokenizer is not None and len(pieces := _pieces(tokenizer, name)) != 1]:
        raise NormscopeError(f"Each name must be one token after a space. These are not: {', '.join(map(str, split))}.")
    return given


@validated
def ioi(
    n: Count = 480,
    seed: Whole = 0,
    *,
    names: Iterable[str] | None = None,
    tokenizer: Any = None,
    corruption: Literal["swap", "abc"] = "swap",
) -> list[dict[str, Any]]:
    """Distinct pairs like "Then, Mary and John went to the store. John gave a drink to", whose answer is " Mary".

    Pairs come in fours (both orders of two names, and each name as the subject), so a multiple of four is balanced.
    The four share a `group`, and count as one in an interval. A shorter list is the start of a longer one.
    Each pair has the roles IO, S1, S2 and END.

    Args:
        n: How many pairs.
        seed: Chooses the names, places and objects.
        names: Your own names. Each must be one token after a space, which an analysis checks before it starts.
        tokenizer: A tokenizer or a loaded model. Your names are then checked at once, and built-in names that it
            splits are not used.
        corruption: With "swap", the corrupt prompt has the other name as its subject, which reverses the answer.
            With "abc" it has three unrelated names, as in Wang et al. (arXiv 2211.00593), and so no answer.

    Returns:
        A dict for each pair, as `read_pairs` gives.

    Example:
        >>> sorted(interp.ioi(4)[0])
        ['answer', 'clean', 'corrupt', 'group', 'roles', 'wrong']
    """
    pool, random = _names(names, tokenizer), np.random.default_rng(seed)
    if n > (most := 4 * math.comb(len(pool), 2) * len(PLACES) * len(THINGS)):
        raise NormscopeError(f"{len(pool)} names make only {most:,} distinct prompts, and n is {n:,}.")
    scenes: dict[tuple[str, str, str, str], None] = {}
    while 4 * len(scenes) < n:
        a, b = sorted(pool[index] for index in random.choice(len(pool), 2, replace=False))
        scenes[a, b, PLACES[random.integers(len(PLACES))], THINGS[random.integers(len(THINGS))]] = None
    pairs: list[dict[str, Any]] = [
        {
            "clean": IOI_TEMPLATE.format(first=first, second=second, place=place, subject=subject, thing=thing),
            "corrupt": IOI_TEMPLATE.format(first=first, second=second, place=place, subject=other, thing=thing),
            "answer": f" {other}",
            "wrong": f" {subject}",
            "roles": {"IO": f" {other}", "S1": [f" {subject}", 0], "S2": [f" {subject}", 1], "END": -1},
            "group": f"{a}, {b}, {place}, {thing}",
        }
        for a, b, place, thing in scenes
        for first, second in ((a, b), (b, a))
        for subject, other in ((a, b), (b, a))
    ]
    if corruption == "abc":
        if len(pool) < 5:
            raise NormscopeError(f"corruption='abc' needs at least five names, and there are {len(pool)}.")
        draws = np.random.default_rng([seed, 1])  # A stream of its own, so that the draws do not depend on n.
        for pair, (a, b, place, thing) in zip(pairs, (scene for scene in scenes for _ in range(4)), strict=True):
            first, second, subject = draws.choice([name for name in pool if name not in (a, b)], 3, replace=False)
            pair["corrupt"] = IOI_TEMPLATE.format(first=first, second=second, place=place, subject=subject, thing=thing)
    return pairs[:n]


@dataclass(frozen=True)
class BuiltInPrompts(Prompts):
    """IOI pairs made for each tokenizer, from the names that it keeps whole: `max_docs` of them, or 32."""

    seed: int = 0

    def tokenise(self, encoder: Encoder) -> Tokenised:
        pairs = ioi(self.max_docs or 32, self.seed, tokenizer=encoder.tokenizer)
        return Prompts.tokenise(replace(self, pairs=pairs), encoder)
