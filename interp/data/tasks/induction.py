"""The induction task: a model that has seen random tokens once continues them when they start again."""

from typing import Any

import numpy as np

from interp.data.encoder import tokenizer_of
from interp.errors import NormscopeError
from interp.validation import AtLeastTwo, Count, Whole, validated

#: Ids that are ordinary tokens for GPT-2, Pythia, SmolLM2, Llama and Qwen: past the special tokens and single bytes.
ORDINARY_IDS = range(1000, 20000)


def _pool(tokenizer: Any) -> list[int]:
    if tokenizer is None:
        return list(ORDINARY_IDS)
    ids = ORDINARY_IDS if len(tokenizer) >= ORDINARY_IDS.stop else range(len(tokenizer))
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    return [token for token in ids if token not in special]


@validated
def induction(
    n: Count = 480, seed: Whole = 0, *, length: AtLeastTwo = 10, tokenizer: Any = None
) -> list[dict[str, Any]]:
    """Pairs of token ids like A B C D A B, whose answer is C. The corrupt prompt is A B X D A B, and X is wrong.

    Prompts are ids because random tokens, written as text, would be tokenised in another way. A shorter list is the
    start of a longer one. Each pair has the roles MATCH (the earlier copy of the last token), NEXT (the token after
    it, where the two prompts differ) and END.

    Args:
        n: How many pairs.
        seed: Chooses the tokens.
        length: How many distinct random tokens come first. The first half of them are then repeated.
        tokenizer: A tokenizer or a loaded model, whose special tokens are then avoided. Without one the ids are
            from 1,000 to 19,999, so give it for a smaller vocabulary.

    Returns:
        A dict for each pair, as `read_pairs` gives.

    Example:
        >>> pair = interp.induction(1, length=4)[0]
        >>> pair["clean"][4:] == pair["clean"][:2], pair["answer_id"] == pair["clean"][2]
        (True, True)
    """
    pool, random, repeated = np.array(_pool(tokenizer_of(tokenizer))), np.random.default_rng(seed), length // 2
    if length >= len(pool):
        raise NormscopeError(f"length is {length:,}, but there are only {len(pool):,} tokens to draw from.")
    pairs = []
    for _ in range(n):
        other, *first = random.choice(pool, length + 1, replace=False).tolist()
        clean = first + first[:repeated]
        pairs.append({
            "clean": clean,
            "corrupt": [*clean[:repeated], other, *clean[repeated + 1 :]],
            "answer_id": clean[repeated],
            "wrong_id": other,
            "roles": {"MATCH": -length - 1, "NEXT": -length, "END": -1},  # From the end, so a BOS does not move them.
        })  # fmt: skip
    return pairs
