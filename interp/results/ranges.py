"""The values that a metric can take. Its interval is cut to them."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Range:
    low: float = -math.inf
    high: float = math.inf
    #: A share of successes, or a difference of two. A sample in which all inputs agree then proves no certainty.
    proportion: bool = False

    def times(self, factor: float) -> "Range":
        low, high = sorted((self.low * factor, self.high * factor))
        return replace(self, low=low, high=high, proportion=self.proportion and factor > 0)

    def minus(self, other: "Range") -> "Range":
        return Range(self.low - other.high, self.high - other.low, self.proportion and other.proportion)


ANY = Range()
NON_NEGATIVE = Range(0)  # A loss, a divergence, a length or the size of an error.
ZERO_TO_ONE = Range(0, 1)  # A probability or an attention weight.
PROPORTION = Range(0, 1, proportion=True)  # An accuracy, or another share of successes.
MINUS_ONE_TO_ONE = Range(-1, 1)  # A correlation, a cosine or a difference of probabilities.
AT_MOST_ONE = Range(high=1)  # One minus a ratio of sizes, such as a share of variance explained.

_SCORES = {
    "probability_difference": MINUS_ONE_TO_ONE,
    "log_probability": Range(high=0),
    "kl": NON_NEGATIVE,
    "loss": NON_NEGATIVE,
}


def of_score(metric: object) -> Range:
    """The range of a run's score under an analysis's `metric=`. A user's function can give any value."""
    return _SCORES.get(metric, ANY) if isinstance(metric, str) else ANY
