"""The changes that a user can ask for in any figure, and their validation."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypedDict, cast

from interp.errors import NormscopeError, check_choice


class Styling(TypedDict, total=False):
    """The keywords that `Result.plot` and `Result.export` take beside their own."""

    title: str
    x_title: str
    y_title: str | Sequence[str]  # A list has one title for each quantity that the figure shows.
    colour_title: str
    footnote: str
    x_limits: Sequence[float]
    y_limits: Sequence[float]
    colour_limits: Sequence[float]
    names: Mapping[str, str]  # From a checkpoint's label to the name to print.
    checkpoints: Sequence[str]  # The only ones to draw.
    quantities: Sequence[str]  # See `narrowing.only_quantities`.
    difference: bool
    scope: str  # For token maps that have a menu of scopes, the one to show.
    head_labels: Any  # See `head_labels.labels_from`.


def _are_limits(value: Any) -> bool:
    if not isinstance(value, Sequence) or len(value) != 2 or not all(isinstance(end, Real) for end in value):
        return False
    return math.isfinite(value[1] - value[0]) and value[0] < value[1]


def _are_texts(value: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(text, str) for text in value)


def checked_styling(given: Mapping[str, Any]) -> Styling:
    """The keywords that were given a value, or a `NormscopeError` that names the one at fault."""
    styling = {key.replace("color", "colour"): value for key, value in given.items() if value is not None}
    for key, value in styling.items():
        check_choice("keyword", key, Styling.__annotations__)
        if key.endswith("_limits"):
            styling[key] = value = value.tolist() if hasattr(value, "tolist") else value
            valid, wanted = _are_limits(value), "two finite numbers, the lower first, such as (0, 50)"
        elif key == "names":
            valid = isinstance(value, Mapping) and _are_texts([*value, *value.values()])
            wanted = 'a dict from a checkpoint\'s label to its new name, such as {"gpt2": "GPT-2"}'
        elif key in ("checkpoints", "quantities"):
            styling[key] = value = [value] if isinstance(value, str) else value
            valid, wanted = _are_texts(value) and len(value) > 0, "a name, or a list of one or more"
        elif key == "difference":
            valid, wanted = isinstance(value, bool), "True or False"
        else:
            valid = key == "head_labels" or isinstance(value, str) or (key == "y_title" and _are_texts(value))
            wanted = "text"
        if not valid:
            raise NormscopeError(f"{key} must be {wanted}, not {value!r:.80}.")
    return cast(Styling, styling)
