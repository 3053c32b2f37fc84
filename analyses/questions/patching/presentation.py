"""The metrics, figures and prose of a patching result."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.statistics import AGREEMENT, SERIES
from interp.patching.replacement import ABLATIONS
from interp.patching.sites import SITES
from interp.results import ranges
from interp.results.presentation import AbsoluteSums, Depends, Metric, Presentation
from interp.results.views import Heatmap, Lines, Points, Scatter, View

_ESTIMATORS = {"gradient": "gradient", "integrated": "integrated gradients", "relp": "RelP", "atp_star": "AtP*"}
_DIRECTIONS = {
    **{f"{ablation}_to_clean": title for ablation, title in ABLATIONS.items()},
    "clean_to_corrupt": "Clean activations patched into the corrupt run",
    "corrupt_to_clean": "Corrupt activations patched into the clean run",
}
_METHODS = {"exact": "Activation patching", "attribution": "Attribution patching", "error": "Attribution's error"}


def _raw_title(options: PatchingOptions) -> str:
    return f"Change in {options.measured}" + " (nats)" * (options.unit == "nats")


def _share_title(options: PatchingOptions) -> str:
    return f"Share of the gap in {options.measured}"


def _error_metrics(options: PatchingOptions) -> Iterator[Metric]:
    """The first estimator's metrics have the plain names. All are pooled over the sites and directions."""
    for index, name in enumerate(options.setup.estimators):
        suffix, title = f"_{name}" if index else "", _ESTIMATORS[name]
        of: dict[str, Any] = {"stats": "sites", "where": {"estimator": [name]}}
        percent: dict[str, Any] = of | {"scale": 100, "unit": "%"}
        label = f"Attribution error ({title}), NMAE{', sampled' if options.screen else ''}"
        yield Metric(
            f"attribution_nmae{suffix}",
            label,
            top="abs_error",
            bottom="abs_exact",
            range=ranges.NON_NEGATIVE,
            **percent,
        )
        if options.is_complete:
            for column, label in {"rank_correlation": "Rank correlation", "top_k_recall": "Top-k recall"}.items():
                yield replace(AGREEMENT[column], name=column + suffix, label=f"{label} ({title})", **of)
        elif not index:
            label = "Error in the verified cells alone, NMAE"
            screened: dict[str, Any] = percent | {"depends": Depends(choice="screened cells")}
            yield Metric(
                "verified_nmae",
                label,
                top="verified_error",
                bottom="verified_exact",
                range=ranges.NON_NEGATIVE,
                **screened,
            )
            yield Metric(
                "missed_effect",
                "Effect outside the verified cells",
                top="missed",
                bottom="abs_exact",
                range=ranges.NON_NEGATIVE,
                **screened,
            )
    for cause in [*options.cause_names, "interaction"] if options.cause_names else ():
        label, where = f"Share of the gradient's error: {cause}", {"cause": [cause]}
        yield Metric(
            f"share_{cause}", label, stats="causes", top="removed", bottom="abs_error", where=where, scale=100, unit="%"
        )


def _maps(options: PatchingOptions) -> Iterator[View]:
    """A map for each site, direction and estimator, in shares of the gap if there is one. The first is also raw."""
    setup = options.setup
    shown = ["exact"] * options.exact + ["attribution"] * bool(setup.estimators) + ["error"] * options.has_errors
    axes: list[Any] = [setup.sites, setup.directions, setup.estimators or [None]]
    for index, chosen in enumerate(product(*axes)):
        site, direction, estimator = chosen
        stem = "_".join(value for value, axis in zip(chosen, axes, strict=True) if len(axis) > 1)
        heads, placed = site in options.head_sites, setup.has_positions(site)
        title = f"{_DIRECTIONS[direction]}, at {SITES[site].description}"
        if estimator and setup.estimators != ["gradient"]:
            title += f" (attribution by {_ESTIMATORS[estimator]})"
        title += ". Grey: not patched" * bool(options.screen)
        labels = {"x": "Token" if placed else "Head", "y": "Largest heads" if heads and placed else "Layer"}
        scales = [("_normalised", _share_title(options))] * options.has_gap + [("", _raw_title(options))]
        for name, (suffix, scale) in zip(["effects", "raw_effects"] if not index else [f"effects_{stem}"], scales):  # noqa: B905
            # With one column of values, the colour bar takes that column's label.
            columns = {column + suffix: _METHODS[column] if len(shown) > 1 else scale for column in shown}
            common: dict[str, Any] = {"name": name, "table": "maps", "title": title}
            common["where"] = {key: [value] for key, value in zip(SERIES, chosen, strict=True) if value}
            if not (heads or placed):
                methods = list(columns)[: 2 if options.has_errors else 1]
                labels = {column: f"{_METHODS[column]}: {scale.lower()}" for column in methods} | {"y": "Layer"}
                yield Lines(**common, x="y", y=methods, labels=labels, same_scale=True)
                continue
            yield Heatmap(
                **common,
                x="x",
                y="y",
                labels=labels | columns | {"value": scale},
                value=list(columns),
                panel="panel",
                ticks=({"x": "label"} if placed else {}) | ({"y": "row"} if heads and placed else {}),
                diverging=True,
                grey_gaps=True,
                difference=not (heads and placed),  # Results that were made apart draw different heads.
            )


def _charts(options: PatchingOptions) -> Iterator[View]:
    measured = options.measured
    labels = {
        "exact": f"Activation patching: change in {measured}",
        "attribution": "Attribution patching's estimate",
        "nmae": "Attribution's error, NMAE (%)",
        "order": "Replaced by its first-order expansion",
        "share": "Error removed (%)",
        "nmae_points": "NMAE removed (points)",
        "k": "Head added to those on its left",
        "recovery": _share_title(options),
        "effect": _raw_title(options),
    }
    several = len(options.setup.sites) * len(options.setup.directions) > 1
    shared: dict[str, Any] = {"labels": labels, "panel": "panel" if several else None}
    if options.has_errors:
        series: dict[str, Any] = {"series": "estimator" if len(options.setup.estimators) > 1 else None}
        cells: dict[str, Any] = {"where": {"live": [True]}, "hover": ["name"], "diagonal": True} | series | shared
        title = "Attribution patching against activation patching, for each activation"
        yield Scatter(
            name="scatter", table="cells", title=title, x="exact", y="attribution", point_names="name", **cells
        )
        yield Lines(
            name="layers", title="Error of attribution patching, by layer", x="layer", y="nmae", **shared | series
        )
    if options.cause_names:
        title = "What causes the error of attribution patching"
        yield Points(name="causes", title=title, x="order", y="share", ticks={"order": "cause"}, **shared)
        table, y = "causes_by_layer", "nmae_points"
        if several:
            yield Lines(name=table, title=f"{title}, by layer", x="layer", y=y, series="cause", **shared)
        else:
            yield Lines(name=table, title=f"{title}, by layer", x="layer", y=y, labels=labels, panel="cause")
    if options.together:
        ways = {"exact": "patched together", "summed": "patched apart, summed", "attribution": "attributions, summed"}
        named: dict[str, Any] = shared | {"labels": labels | ways}
        yield Lines(
            name="recovery",
            title="Heads patched together, and the sum of their separate effects",
            x="k",
            y="recovery" if options.has_gap else "effect",
            series="method",
            ticks={"k": "added"},
            hover=["layer", "head"],
            **named,
        )


def _improvements(options: PatchingOptions) -> list[Metric]:
    """A layer's error in two ways, since the paper does not say whether it averaged prompts before taking its size."""
    if not (options.has_errors and options.is_complete and options.has_gap):
        return []
    by, unit, cell = [*SERIES, "layer"], "share of the gap", ["group", "position", "head"]
    return [
        Metric(
            "per_pair",
            "Error of each pair",
            stats="layers",
            top="normalised_error",
            bottom="usable",
            by=by,
            unit=unit,
            range=ranges.NON_NEGATIVE,
        ),
        Metric(
            "mean_first",
            "Error of the mean",
            stats="cells",
            top="error",
            bottom="span",
            by=by,
            unit=unit,
            across=AbsoluteSums(cell),
            range=ranges.NON_NEGATIVE,
        ),
    ]


def presentation_of(options: PatchingOptions) -> Presentation:
    setup, unit = options.setup, options.unit
    first = {"direction": [setup.directions[0]]}
    measured, tokens = options.measured, "tokens" if setup.on_text else None
    if options.has_gap:
        metrics = [Metric("gap", f"Clean minus corrupt {measured}", stats="pairs", top="gap", where=first, unit=unit)]
    else:
        top = "total" if setup.on_text else "clean"
        metrics = [
            Metric(
                "clean",
                f"Unablated {measured}",
                stats="pairs",
                top=top,
                bottom=tokens,
                unit=unit,
                range=ranges.of_score(setup.metric),
            )
        ]
    if options.has_errors:
        metrics += _error_metrics(options)
    if options.together:
        k = options.together if isinstance(options.together, int) else len(options.together)
        last: dict[str, list[Any]] = {"site": options.head_sites[:1], "method": ["exact"], "k": [k], **first}
        of: dict[str, Any] = {"stats": "recovery", "where": last, "depends": Depends(choice="top heads")}
        if options.has_gap:
            label = f"Share of the gap from {k} heads together"
            metrics.append(Metric("recovery", label, top="recovery", bottom="usable", **of))
        else:
            label = f"Effect of {k} heads together"
            metrics.append(Metric("joint_effect", label, top="effect", bottom=tokens, unit=unit, **of))
    kind, one = _METHODS["exact" if options.is_complete else "attribution"], {"estimator": [*setup.estimators[:1]]}
    where = first | (one if setup.estimators else {})
    effects = [
        Metric(
            site,
            f"{kind} at {site}",
            stats="cells",
            top="effect",
            bottom=tokens,
            by=["cell"],
            where=where | {"site": [site]},
            unit=unit,
        )
        for site in setup.sites
    ]
    return Presentation(
        name="patching",
        title="Patching",
        measures="Activation patching copies one activation from a prompt into its counterpart and measures how far "
        "the answer moves, while attribution patching estimates every such move from one gradient.",
        reading="NMAE is their disagreement as a share of the exact effect, so 0% means that the estimate can be "
        "trusted.",
        metrics=metrics,
        views=[*_maps(options), *_charts(options)],
        headline=["attribution_nmae" if options.has_errors else metrics[0].name],
        components=effects,
        published="On 480 IOI prompts at resid_pre, Baroni et al. found that removing LayerNorm improved a layer's "
        "error by a mean of −0.026 of the gap (SD 0.082 over 12 layers): no gain. Their baseline was fine-tuned with "
        "its norms kept, and they do not say whether they averaged over prompts before taking the error's size.",
        improvements=_improvements(options),
    )
