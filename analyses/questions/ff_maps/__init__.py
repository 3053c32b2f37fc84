"""Which tokens does each token draw on, once the MLP, the residual and the norms have had their say?

Within one layer, the vector at query i is split into a part p_ij for each key j and a bias part (Kobayashi et al.,
arXiv 2302.00456). A scope is a point in the layer, and its map holds the lengths ‖p_ij‖.

    change        = 1 − Spearman's ρ between two scopes' maps
    mixing ratio  = ‖Σ_{j≠i} p_ij‖ / (‖Σ_{j≠i} p_ij‖ + ‖p_ii‖)
    amplification = the map after the MLP minus the map before it, each with rows that sum to 1

This describes a forward pass. It does not predict the effect of removing a token.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from analyses.declaration import Section, analysis, ask
from analyses.options import By, Device, DType, Flag, Indices, Models, Result, Texts
from interp.errors import NormscopeError
from interp.validation import Count, Whole


def _category_files(paths: list[Path]) -> dict[str, list[Any]]:
    from interp.data.texts import read_texts

    if len({path.stem for path in paths}) < len(paths):
        raise NormscopeError("Two files name the same category. Join them, or rename one.")
    lines = {path.stem: map(str.strip, read_texts(path)) for path in paths}
    return {name: [line.split("\t") if "\t" in line else line for line in own] for name, own in lines.items()}


_Words = Annotated[str, Field(pattern=r"\S")]
_FILES = "Each .txt file names a kind of token pair. A line is a phrase, or two words with a tab between them."
OwnCategories = Annotated[
    Mapping[_Words, Annotated[Sequence[_Words | tuple[_Words, _Words]], Field(min_length=1)]],
    Flag(list[Path], _FILES, _category_files, name="--category"),
    'a list of phrases or pairs of words for each name, as in {"compound": ["soap opera", ("night", "week")]}',
]


@analysis("FFMaps", report=Section(7, at_most={"max_docs": 6, "max_tokens": 24}, options={"keep_maps": 1}))
def ff_maps(
    models: Models,
    texts: Texts | None = None,
    *,
    layers: Indices | None = None,
    scopes: Literal["all", "before_ff"] = "all",
    keep_maps: Whole | None = None,
    categories: OwnCategories | None = None,
    full_matrix: bool = False,
    by: By = None,
    max_tokens: Count = 512,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """Attention maps that follow each token's part through the residual, the norms and the feed-forward block.

    The time grows with the square of a document's length, so start with a small `max_tokens`.

    Args:
        layers: Which layers to split. By default, all.
        scopes: `before_ff` stops at the MLP's input, and costs little more than a forward pass.
        keep_maps: Keep whole maps for this many documents, from the first. By default three, or fewer if they are long.
        categories: Your own kinds of token pair, as in {"compound": ["soap opera"], "related": [("night", "week")]}.
        full_matrix: In a causal model, count the zeros above the diagonal in a change. It then shrinks about sevenfold.

    Returns:
        The change that each step makes to the map, and the mixing ratio at each scope. The tables are `maps`, `tokens`,
        `changes`, `mixing`, `sums`, `amplification`, `top_pairs`, `top_categories`, `pmi`, `cancellation`,
        `dimensions`, and `sentence`, which is the corner of the first document's maps that is drawn.

    Example:
        >>> result = analyses.ff_maps(["gpt2", "gpt2:ln-free"], layers=[1], max_docs=2, max_tokens=16)
        >>> figure = result.plot("changes")
    """
    return ask(ff_maps, locals())
