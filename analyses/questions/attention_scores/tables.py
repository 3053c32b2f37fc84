"""The tables of `attention_scores`, from each input's sums."""

import numpy as np
import pandas as pd

from interp.components import head_name
from interp.measures.score_terms import BIAS, OTHER
from interp.results.intervals import UnitStatistics, ratio
from interp.results.ranges import NON_NEGATIVE, ZERO_TO_ONE

HEADS, SIDES = ["layer", "head"], ("query", "key")
NMAE = ratio("abs_error", "abs_effect", 100, range=NON_NEGATIVE)
_PAIRS_DRAWN, _SENDERS_DRAWN = 10, 7
_HELD, _EXACT = "With σ held", "Exact"


def _bars(rows: pd.DataFrame, column: str, names: pd.Series, several_heads: bool) -> pd.DataFrame:
    if several_heads:
        names = pd.Series([f"{head_name(*head)}: " for head in rows[HEADS].to_numpy()], rows.index, str) + names
    values = {f"value{end}": rows[f"{column}{end}"] for end in ("", "_low", "_high")}
    return pd.DataFrame({"name": names, **values})


def _figure(terms: pd.DataFrame, senders: pd.DataFrame, several_heads: bool, error: float) -> pd.DataFrame:
    """The largest pairs, and the largest senders by the shortcut and exactly."""
    terms = terms.loc[terms["value"].abs().nlargest(_PAIRS_DRAWN).index]
    senders = senders.loc[senders["attribution"].abs().nlargest(_SENDERS_DRAWN).index]
    pairs = _bars(terms, "value", terms["query_sender"] + " × " + terms["key_sender"], several_heads)
    names = senders["sender"] + " (" + senders["side"] + ")"
    both = [
        _bars(senders, column, names, several_heads).assign(method=method)
        for column, method in (("attribution", _HELD), ("exact", _EXACT))
    ]
    panels = [
        pairs.assign(method=_HELD, panel="Pairs of senders", remark="query × key"),
        pd.concat(both).assign(panel="Senders", remark=f"error over all senders: {error:.0f}%"),
    ]
    return pd.concat(panels, ignore_index=True)[
        ["panel", "name", "method", "value", "value_low", "value_high", "remark"]
    ]


def tables_of(sample: UnitStatistics, term_names: pd.DataFrame, sender_names: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The names give the senders that each head's ranks stand for."""
    attention = ratio("attention", "count", range=ZERO_TO_ONE)
    heads = sample.table("heads", HEADS, score=ratio("score", "count"), attention=attention, nmae=NMAE)
    terms = term_names.merge(sample.table("terms", [*HEADS, "rank"], value=ratio("value", "count")))
    means = {name: ratio(name, "count") for name in ("attribution", "exact")}
    senders = sender_names.merge(sample.table("senders", [*HEADS, "side", "rank"], **means))
    is_bias = senders["sender"] == BIAS
    senders.loc[is_bias, ["exact", "exact_low", "exact_high"]] = np.nan
    totals = sample.restrict(sample["heads"])[["abs_error", "abs_effect"]].sum(skipna=False)
    error = 100 * totals["abs_error"] / totals["abs_effect"] if totals["abs_effect"] else 0.0
    named_terms, named_senders = terms[terms["query_sender"] != OTHER], senders[~is_bias & (senders["sender"] != OTHER)]
    return {
        "heads": heads,
        "layers": sample.table("heads", ["layer"], nmae=NMAE),
        "terms": terms.drop(columns="rank"),
        "senders": senders.drop(columns="rank"),
        "largest": _figure(named_terms, named_senders, len(heads) > 1, error),
    }
