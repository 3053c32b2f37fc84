"""The changes that a user can ask for in any figure."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class Styling(TypedDict, total=False):
    """The keywords that `Result.plot` and `Result.export` take beside their own."""

    title: str
    x_title: str
    y_title: str | Sequence[str]
    colour_title: str
    footnote: str
    x_limits: Sequence[float]
    y_limits: Sequence[float]
    colour_limits: Sequence[float]
    names: Mapping[str, str]
    difference: bool
    head_labels: Any
