"""Leave out the pairs of a task that a tokenizer makes unusable, and count them."""

import warnings
from typing import Any

from interp.data.encoder import Encoder, tokenizer_of
from interp.data.pairs import Needs, Pairs, PairTokeniser, Prompts, read_pairs
from interp.errors import NormscopeError
from interp.validation import validated

_ANY_LENGTH = 2**20  # tokens


@validated
def usable_pairs(pairs: Pairs, tokenizer: Any, *, single_tokens: bool = False) -> list[dict[str, Any]]:
    """The pairs that every analysis would accept. A warning counts the others by cause.

    An analysis refuses a task in which any pair is unusable. For the circuit analyses, that is most often because its
    prompts have different numbers of tokens, which `patching`, `ablate` and `intervene` accept. Call this to go on
    without all such pairs. For several tokenizers, call it once for each.

    Args:
        pairs: Anything that `read_pairs` reads.
        tokenizer: A tokenizer or a loaded model.
        single_tokens: Also leave out the pairs with an answer of more than one token.

    Returns:
        A dict for each pair that is kept, as `read_pairs` gives.

    Example:
        >>> pairs = [{"clean": "I saw John", "corrupt": f"I saw {name}"} for name in ("Mary", "Anastasia")]
        >>> interp.usable_pairs(pairs, interp.load("gpt2"))
        [{'clean': 'I saw John', 'corrupt': 'I saw Mary'}]
    """
    if (tokenizer := tokenizer_of(tokenizer)) is None:
        raise NormscopeError("tokenizer must be a tokenizer or a loaded model, not None.")
    rows = read_pairs(pairs)
    prompts = Prompts(rows, _ANY_LENGTH, None, bos=True, needs=Needs(aligned=True))
    tokeniser = PairTokeniser(prompts, Encoder(tokenizer, _ANY_LENGTH, len(tokenizer), causal=True))
    kept = []
    for number, row in enumerate(rows):
        pair = tokeniser.pair(number, row)
        if pair and single_tokens and any(len(ids) > 1 for ids in pair.answers + pair.wrongs):
            tokeniser.problems.add("An answer of more than one token", f"Pair {number} has a longer answer.")
        elif pair:
            kept.append(row)
    if not kept:
        tokeniser.problems.refuse()
    if len(kept) < len(rows):
        causes = " ".join(f"{cause}: {count:,}." for cause, count in tokeniser.problems.counts.most_common())
        warnings.warn(f"{len(rows) - len(kept):,} of {len(rows):,} pairs were left out. {causes}", stacklevel=3)
    return kept
