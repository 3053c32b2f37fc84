"""`normscope ff-maps`, and its section of the report."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from analyses.cli.shared import DEFAULTS, Checkpoints, Flags
from interp.errors import NormscopeError

if TYPE_CHECKING:
    from interp.results.result import Result
    from interp.runner.resume import Store

_REPORT_DOCUMENTS, _REPORT_TOKENS = 6, 24


def ff_maps(
    models: Checkpoints,
    /,
    *,
    layers: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    scopes: Literal["all", "before_ff"] = "all",
    keep_maps: int | None = None,
    category: list[Path] | None = None,
    full_matrix: Annotated[bool, Parameter(negative=())] = False,
    flags: Flags = DEFAULTS,
) -> None:
    """Attention maps through the residual, the norms and the feed-forward block.

    The time grows with the square of a document's length, so start with a small --max-tokens.

    Args:
        layers: Which layers to split. By default, all.
        scopes: before_ff stops at the MLP's input, and costs little more than a forward pass.
        keep_maps: Keep whole maps for this many documents. By default three, or fewer if they are long.
        category: A .txt file whose name names a kind of token pair. Each line is a phrase, or two words with a tab
            between them. Repeat the flag for more kinds.
        full_matrix: In a causal model, count the zeros above the diagonal in a change.
    """
    from interp.data.texts import read_texts

    categories: dict[str, list[str | tuple[str, ...]]] = {}
    for path in category or []:
        if path.stem in categories:
            raise NormscopeError(f"Two files name the category {path.stem!r}. Join them, or rename one.")
        lines = [line.strip() for line in read_texts(path)]
        categories[path.stem] = [tuple(line.split("\t")) if "\t" in line else line for line in lines]
    own = {"layers": layers, "scopes": scopes, "keep_maps": keep_maps, "full_matrix": full_matrix}
    flags.run("ff_maps", models, None, categories=categories, **own)


def section(models: list[str], flags: Flags, store: "Store | None" = None) -> tuple[list["Result"], dict[str, str]]:
    """The openings of the first few documents, because the time grows with the square of their length."""
    from analyses.questions.ff_maps import FFMaps

    return flags.ask_of_openings([FFMaps(keep_maps=1)], models, _REPORT_DOCUMENTS, _REPORT_TOKENS, store)
