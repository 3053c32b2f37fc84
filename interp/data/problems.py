"""Collect everything that is wrong with an input's rows, so that one error reports it all."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from interp.errors import NormscopeError

EXAMPLES = 3  # shown for each cause


class Problems:
    """The number of bad rows for each cause, and the first few of them."""

    def __init__(self, noun: str) -> None:
        self.noun = noun
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, message: str) -> None:
        self.counts[cause] += 1
        if len(self.examples[cause]) < EXAMPLES:
            self.examples[cause].append(message)

    @contextmanager
    def noting(self, cause: str) -> Iterator[None]:
        """Count a refusal under `cause`, and carry on."""
        try:
            yield
        except NormscopeError as error:
            self.add(cause, str(error))

    def refuse(self, advice: str = "") -> None:
        """Raise one error for all the problems, if there are any."""
        if not (total := self.counts.total()):
            return
        lines = [f"The {self.noun}s have {total:,} problems."]
        for cause, count in self.counts.most_common():
            lines.append(f"{cause}: {count:,} {self.noun}{'s' * (count > 1)}{', such as' * (count > EXAMPLES)}")
            lines += ["  " + example.replace("\n", "\n  ") for example in self.examples[cause]]
        raise NormscopeError("\n".join([*(self.examples[cause] if total == 1 else lines), advice]).strip())
