"""The greater-than task of Hanna et al. (arXiv 2305.00586): a period ends in a later year than it starts in."""

from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from interp.data.encoder import tokenizer_of
from interp.errors import NormscopeError
from interp.validation import Count, Whole, validated

YEARS_TEMPLATE = "The {event} lasted from the year {century}{year:02} to the year {century}"
#: Not the paper's list. After a space, each is one token for GPT-2 and Pythia.
EVENTS = """
    alliance campaign conflict construction crisis decline dispute dynasty expedition experiment famine friendship
    journey marriage occupation partnership project rebellion reign rivalry siege strike trial voyage war work
"""
CENTURIES = range(12, 18)
YEARS = range(2, 99)  # Each has both a later and an earlier year in its century.
#: The years among these that GPT-2's tokenizer does not split into a century and two digits.
_SPLIT_OTHERWISE_BY_GPT2 = {1280, *range(1302, 1310), 1440, *range(1502, 1510)}


def _starts(tokenizer: Any) -> list[tuple[int, int]]:
    """Each century and year that the model reads as two tokens, as it does the century's year 01."""

    @cache
    def pieces(century: int, year: int) -> list[str]:
        ids = tokenizer(f"year {century}{year:02}", add_special_tokens=False)["input_ids"]
        return [tokenizer.decode([token]).strip() for token in ids]

    def splits(century: int, year: int) -> bool:
        if tokenizer is None:
            return 100 * century + year not in _SPLIT_OTHERWISE_BY_GPT2
        return pieces(century, year)[-2:] == [str(century), f"{year:02}"]

    every = [(century, year) for century in CENTURIES for year in YEARS]
    found = [(century, year) for century, year in every if splits(century, year) and splits(century, 1)]
    if not found and "year17" not in accumulate(written := pieces(17, 32)):
        raise NormscopeError(f"This tokenizer writes 'year 1732' as {written}, so it never writes 32 after 17.")
    # A tokenizer that reads digit by digit splits no year in two, and treats them all alike.
    return found or every


@validated
def greater_than(n: Count = 480, seed: Whole = 0, *, tokenizer: Any = None) -> list[dict[str, Any]]:
    """Distinct pairs like "The war lasted from the year 1732 to the year 17", whose answers are "33" to "99".

    The wrong answers are "00" to "32", and the corrupt prompt starts in the year 1701. Score it with
    `metric="probability_difference"`. A shorter list is the start of a longer one. Each pair has the roles YY (the
    first year's last token) and END, and the extra column `year`, here 32.

    Args:
        n: How many pairs.
        seed: Chooses the events and years.
        tokenizer: A tokenizer or a loaded model. Only years that it splits into a century and two digits are used,
            if it splits any that way. One that takes three digits at a time is refused. By default, GPT-2's years.

    Returns:
        A dict for each pair, as `read_pairs` gives.

    Example:
        >>> pair = interp.greater_than(1)[0]
        >>> len(pair["answer"]) + len(pair["wrong"]), int(pair["answer"][0]) - pair["year"]
        (100, 1)
    """
    events, starts = EVENTS.split(), _starts(tokenizer_of(tokenizer))
    if n > (most := len(events) * len(starts)):
        raise NormscopeError(f"The task has only {most:,} distinct prompts, and n is {n:,}.")
    digits, pairs = [f"{year:02}" for year in range(100)], []
    for index in np.random.default_rng(seed).permutation(most)[:n].tolist():
        event, (century, year) = events[index % len(events)], starts[index // len(events)]
        pairs.append({
            "clean": YEARS_TEMPLATE.format(event=event, century=century, year=year),
            "corrupt": YEARS_TEMPLATE.format(event=event, century=century, year=1),
            "answer": digits[year + 1 :],
            "wrong": digits[: year + 1],
            "roles": {"YY": f" {century}{year:02}", "END": -1},
            "year": year,
        })  # fmt: skip
    return pairs
