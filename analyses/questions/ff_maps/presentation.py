"""The metrics, figures and prose of a result."""

from dataclasses import replace
from typing import Any

from analyses.questions.ff_maps import scopes
from interp.results import ranges
from interp.results.presentation import Metric, Presentation
from interp.results.views import Columns, Lines, Ranking, TokenMaps, View

_LABELS = {
    "query": "Target token",
    "key": "Source token",
    "share": "Share of the target's row",
    **scopes.IN_WORDS,
    "change": "Change, 1 − ρ",
    "change_without_outliers": "The same, outliers dropped",
    "mixing_ratio": "Mixing ratio (%)",
    "amplification": "Gain in share of the row (pt)",
    "fraction": "Fraction of the group",
    "rank_correlation": "Spearman's ρ",
    "ff_to_skip": "FF output ÷ skip, in length",
    "gain_correlation": "Pearson's r, |FF output| and gain",
}
#: For a view, the metrics whose basis it shares. Amplification is measured across the FF step, as `change_ff` is.
_SHARES_BASIS: dict[str, list[str]] = {
    **{name: ["change_ff"] for name in ("top_pairs", "amplification", "top_categories", "pmi", "outliers")},
    "attention_maps": [],
    "attention_changes": [],
    "changes": ["change_ff", "change_ff_norm", "change_ff_block"],
    "mixing": ["mixing_ATB", "mixing_ATBLN"],
}
_CHANGES = {
    scopes.FF: ("change_ff", "Change in the map from the FF network"),
    scopes.FF_RESIDUAL: ("change_ff_residual", "Change from the FF's residual"),
    scopes.FF_NORM: ("change_ff_norm", "Change from the FF's norm"),
    scopes.FF_WITH_NORM: ("change_ff_with_norm", "Change from the norm and the FF network together"),
    scopes.FF_BLOCK: ("change_ff_block", "Change from the whole FF block"),
}


def _maps(name: str, title: str, shown: list[str]) -> TokenMaps:
    ticks = {"query": "query_token", "key": "key_token"}
    rest: dict[str, Any] = {"panel": "scope", "where": {"scope": shown}, "hover": ["norm"]}
    return TokenMaps(name=name, table="sentence", title=title, x="key", y="query", value="share", ticks=ticks, **rest)


def _by_layer(name: str, table: str, title: str, y: Columns, **rest: Any) -> Lines:
    return Lines(name=name, table=table, title=title, x="layer", y=y, **rest)


def _views(categories: list[str]) -> list[View]:
    changes = _by_layer("changes", "changes", "How much each step of the FF block reorders the map", "change")
    return [
        replace(_maps("maps", "Where each token's vector comes from", scopes.ALL), changes_from=scopes.CHANGES_FROM),
        replace(changes, panel="step", where={"step": scopes.FF_STEPS}),
        Ranking(
            name="top_pairs",
            title="The token pairs that the FF network strengthens most (target ← source)",
            x="amplification",
            y="rank",
            series="category",
            ticks={"rank": "pair"},
            hover=["count", "documents"],
        ),
        _by_layer(
            "amplification", "amplification", "FF amplification by kind of pair", "amplification", panel="category"
        ),
        _by_layer(
            "top_categories",
            "top_categories",
            "What the most amplified pairs are, against random and adjacent ones",
            "fraction",
            panel="category",
            series="group",
            where={"category": categories},
        ),
        _by_layer("pmi", "pmi", "FF amplification against the pairs' PMI in this text", "rank_correlation"),
        _by_layer(
            "cancellation",
            "cancellation",
            "The FF network's output against the skip, and against the next norm's gain",
            ["ff_to_skip", "gain_correlation"],
        ),
        _by_layer(
            "outliers",
            "cancellation",
            "The FF network's change, with and without the dimensions of least gain",
            ["change", "change_without_outliers"],
            same_scale=True,
        ),
        _by_layer(
            "mixing",
            "mixing",
            "How much of each vector comes from other tokens",
            "mixing_ratio",
            panel="scope",
            where={"scope": scopes.MAIN},
        ),
        _maps("scopes", "Where each token's vector comes from, scope by scope", scopes.MAIN),
        _maps("attention_maps", "Attention weights and norms, before the FF block", list(scopes.EARLIER)),
        replace(
            changes,
            name="attention_changes",
            title="How much each step of the attention block reorders the map",
            panel="step",
            where={"step": scopes.ATTENTION_STEPS},
        ),
    ]


def presentation(by_layer: bool, categories: list[str]) -> Presentation:
    changes = [
        Metric(
            name, label, stats="changes", top="change", bottom="count", where={"step": [step]}, range=ranges.Range(0, 2)
        )
        for step, (name, label) in _CHANGES.items()
    ]
    percent: dict[str, Any] = {"bottom": "count", "scale": 100, "unit": "%"}
    mixing = [
        Metric(
            f"mixing_{scope}",
            f"Mixing ratio, {scopes.IN_WORDS[scope]} ({scope})",
            stats="mixing",
            top="ratio",
            where={"scope": [scope]},
            range=ranges.ZERO_TO_ONE,
            **percent,
        )
        for scope in scopes.ALL
    ]
    output: dict[str, Any] = {"where": {"scope": ["output"]}}
    return Presentation(
        name="ff_maps",
        title="Maps through the feed-forward block",
        measures="Each vector in a layer is split by the token that it came from, and a map holds the lengths of the "
        "parts: after attention (ATB), then after the norm (LN), the feed-forward network (FF) and the residual (RES).",
        reading="A change of 0 means that a step leaves the map's entries in the same order, and the mixing ratio is "
        "the share of a vector that comes from other tokens; both depend on the documents' length.",
        metrics=[
            *changes,
            *mixing,
            Metric(
                "ff_to_skip",
                "FF output ÷ skip, in length",
                stats="cancellation",
                top="ff",
                bottom="skip",
                by=["layer"],
                across="mean",
                range=ranges.NON_NEGATIVE,
            ),
            Metric(
                "bias_share",
                "Bias part's share of the layer's output",
                stats="biases",
                top="share",
                range=ranges.ZERO_TO_ONE,
                **percent,
                **output,
            ),
            Metric(
                "sum_residual",
                "Relative error of the parts' sum",
                stats="sums",
                top="residual",
                bottom="count",
                range=ranges.NON_NEGATIVE,
                **output,
            ),
        ],
        headline=["change_ff_with_norm", "change_ff_block"],
        components=[replace(metric, by=["layer"]) for metric in changes[-2:] if by_layer],
        labels=_LABELS,
        views=[replace(view, metrics=_SHARES_BASIS.get(view.name)) for view in _views(categories)],
        published="Kobayashi et al. give mixing ratios at ATB of 18.75% for BERT-base and 16.24% for RoBERTa-base, on "
        "pairs of Wikipedia segments of up to 128 tokens with 12% masked. For the FF block they report that it "
        "changes the maps, and that the residual and the norm undo much of that.",
    )
