"""Which heads read which, and which copy or suppress the token that they attend to? From the weights alone.

With the norms folded in, OV = W_V · W_O and QK = W_Q · W_Kᵀ. The composition of an earlier head's A = OV with a later
head's B is ‖A·B‖ / (‖A‖ ‖B‖), where B is its QK for q, QKᵀ for k and OV for v (Elhage et al., 2021).

A token's effective embedding is the stream after the first block, with no position and no other token. A head copies
the token if that, sent through OV and the unembedding, has the token among its ten highest logits, and suppresses it
if among its ten lowest (McDougall et al., arXiv 2310.04625).
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

from pydantic import PlainValidator

from analyses.declaration import analysis, ask
from analyses.options import Device, DType, Flag, Models, Result
from interp.validation import Count, Several, Whole, checked

_Ids: TypeAlias = Several[Whole]


def _tokens(given: Any) -> int | list[int]:
    if isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        return checked("tokens", Count, given)
    return list(dict.fromkeys(checked("tokens", _Ids, given)))


TokenSample = Annotated[
    Any,
    PlainValidator(_tokens),
    Flag(list[int], "How many tokens to draw, or two or more token ids.", lambda ids: ids if ids[1:] else ids[0]),
]


@analysis("WeightCircuits")
def weight_circuits(
    models: Models,
    *,
    tokens: TokenSample = 1000,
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
    """Each pair of heads' Q, K and V composition, and each head's copying and suppression. It reads no text.

    Args:
        tokens: For copying and suppression: how many tokens to draw from the vocabulary, or a list of token ids.
        max_tokens: It has no effect here.
        max_docs: Use only the first of those tokens.
        bos: It has no effect here.

    Returns:
        The table `heads`, with `copying` and `suppression` as shares of the tokens, and `composition`, with `sender`,
        `receiver`, `q`, `k`, `v` and `baseline`, which is the score of random matrices.

    Example:
        >>> table = analyses.weight_circuits("gpt2", tokens=100).tables["composition"]
        >>> partners = table.query("receiver == 'a2.h1'").nlargest(3, "k")
    """
    return ask(weight_circuits, locals())
