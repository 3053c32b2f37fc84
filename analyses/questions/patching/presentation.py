"""The metrics, figures and prose of a patching result."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.statistics import SERIES
from interp.results.presentation import Metric, Presentation
from interp.results.views import Heatmap, Lines, Points, Scatter, View

_ESTIMATORS = {"gradient": "gradient", "integrated": "integrated gradients", "relp": "RelP", "atp_star": "AtP*"}
_UNITS = {"logit_difference": "logits", "log_probability": "nats", "kl": "nats"}
_OF_GAP = "Share of the gap"


def _unit(options: PatchingOptions) -> str:
    return _UNITS.get(str(options.setup.metric), "metric units")


def _error_metrics(options: PatchingOptions) -> Iterator[Metric]:
    """The first estimator's metrics have the plain names. All are pooled over the sites and directions."""
    for index, name in enumerate(options.setup.estimators):
        suffix, title = f"_{name}" if index else "", _ESTIMATORS[name]
        of: dict[str, Any] = {"stats": "sites", "where": {"estimator": [name]}}
        percent: dict[str, Any] = of | {"scale": 100, "unit": "%"}
        label = f"Attribution error ({title}), NMAE{', sampled' if options.screen else ''}"
        yield Metric(f"attribution_nmae{suffix}", label, top="abs_error", bottom="abs_exact", **percent)
        if options.is_complete:
            for column, label in {"rank_correlation": "Rank correlation", "top_k_recall": "Top-k recall"}.items():
                yield Metric(column + suffix, f"{label} ({title})", top=column, bottom="ranked", **of)
        elif not index:
            label = "Error in the verified cells alone, NMAE"
            yield Metric("verified_nmae", label, top="verified_error", bottom="verified_exact", **percent)
            yield Metric(
                "missed_effect", "Effect outside the verified cells", top="missed", bottom="abs_exact", **percent
            )
    for cause in [*options.cause_names, "interaction"] if options.cause_names else ():
        label, where = f"Share of the gradient's error: {cause}", {"cause": [cause]}
        yield Metric(
            f"share_{cause}", label, stats="causes", top="removed", bottom="abs_error", where=where, scale=100, unit="%"
        )


def _maps(options: PatchingOptions) -> Iterator[View]:
    setup = options.setup
    shown = ["exact"] * options.exact + ["attribution"] * bool(setup.estimators) + ["error"] * options.has_errors
    names = {"exact": "exact", "attribution": "estimate", "error": "error"}
    labels = names | {f"{column}_normalised": name for column, name in names.items()}
    axes: list[Any] = [setup.sites, setup.directions, setup.estimators or [None]]
    for index, chosen in enumerate(product(*axes)):
        site, direction, estimator = chosen
        stem = "_".join(value for value, axis in zip(chosen, axes, strict=True) if len(axis) > 1)
        heads, placed = site in options.head_sites, setup.has_positions(site)
        title = f"Mean effect of patching {site}, {direction.replace('_', ' ')}"
        if estimator:
            title += f" (estimate: {_ESTIMATORS[estimator]}{'; grey: not patched' if options.screen else ''})"
        own = {"x": "Position" if placed else "Head", "y": "Largest heads" if heads and placed else "Layer"}
        view = Heatmap(
            name=f"effects_{stem}" if index else "effects",
            table="maps",
            title=title,
            x="x",
            y="y",
            labels=labels | own | {"value": _OF_GAP},
            value=[f"{column}_normalised" for column in shown],
            panel="panel",
            where={key: [value] for key, value in zip(SERIES, chosen, strict=True) if value},
            ticks=({"x": "label"} if placed else {}) | ({"y": "row"} if heads and placed else {}),
            diverging=True,
            grey_gaps=True,
        )
        raw = f"Effect ({_unit(options)})"
        if len(shown) == 1:  # The colour bar then takes the column's label.
            view = replace(view, labels=view.labels | {f"{shown[0]}_normalised": _OF_GAP, shown[0]: raw})
        yield view
        if not index:
            yield replace(view, name="raw_effects", value=shown, labels=view.labels | {"value": raw})


def _charts(options: PatchingOptions) -> Iterator[View]:
    labels = {
        "exact": f"Mean exact effect ({_unit(options)})",
        "attribution": f"Mean estimate ({_unit(options)})",
        "nmae": "Error, NMAE (%)",
        "order": "Replaced by its first-order expansion",
        "share": "Error removed (%)",
        "nmae_points": "NMAE removed (points)",
        "k": "Heads patched",
        "recovery": _OF_GAP,
    }
    shared: dict[str, Any] = {"labels": labels, "panel": "panel"}
    if options.has_errors:
        series: dict[str, Any] = {"series": "estimator" if len(options.setup.estimators) > 1 else None}
        cells: dict[str, Any] = {"where": {"live": [True]}, "hover": ["cell"], "diagonal": True} | series | shared
        title = "Each cell's estimate against its exact effect"
        yield Scatter(name="scatter", table="cells", title=title, x="exact", y="attribution", **cells)
        yield Lines(name="layers", title="Error of the estimate, by layer", x="layer", y="nmae", **shared | series)
    if options.cause_names:
        title = "What causes the gradient's error"
        yield Points(name="causes", title=title, x="order", y="share", ticks={"order": "cause"}, **shared)
        table, y = "causes_by_layer", "nmae_points"
        if len(options.setup.sites) * len(options.setup.directions) == 1:
            yield Lines(name=table, title=f"{title}, by layer", x="layer", y=y, labels=labels, panel="cause")
        else:
            yield Lines(name=table, title=f"{title}, by layer", x="layer", y=y, series="cause", **shared)
    if options.together:
        title, hover = "Heads patched together (exact), and the sum of their separate effects", ["layer", "head"]
        yield Lines(name="recovery", title=title, x="k", y="recovery", series="method", hover=hover, **shared)


def _improvements(options: PatchingOptions) -> list[Metric]:
    """The paper does not say whether it averaged over prompts before or after taking the error's size."""
    if not (options.has_errors and options.is_complete):
        return []
    by, unit, cell = [*SERIES, "layer"], _OF_GAP.lower(), ["group", "position", "head"]
    return [
        Metric(
            "per_pair", "Error of each pair", stats="layers", top="normalised_error", bottom="usable", by=by, unit=unit
        ),
        Metric(
            "mean_first", "Error of the mean", stats="cells", top="error", bottom="span", by=by, unit=unit, within=cell
        ),
    ]


def presentation_of(options: PatchingOptions) -> Presentation:
    setup, unit = options.setup, _unit(options)
    first = {"direction": [setup.directions[0]]}
    metrics = [Metric("gap", "Clean minus corrupt", stats="pairs", top="gap", where=first, unit=unit)]
    if options.has_errors:
        metrics += _error_metrics(options)
    if options.together:
        k = options.together if isinstance(options.together, int) else len(options.together)
        last: dict[str, list[Any]] = {"site": options.head_sites[:1], "method": ["exact"], "k": [k], **first}
        label = f"Share of the gap from {k} heads together"
        metrics.append(Metric("recovery", label, stats="recovery", top="recovery", bottom="usable", where=last))
    kind, one = "Exact" if options.is_complete else "Estimated", {"estimator": [*setup.estimators[:1]]}
    where = first | (one if setup.estimators else {})
    effects = [
        Metric(
            site,
            f"{kind} effect of {site}",
            stats="cells",
            top="effect",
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
        headline=["attribution_nmae" if options.has_errors else "gap"],
        components=effects,
        published="On 480 IOI prompts at resid_pre, Baroni et al. found that removing LayerNorm improved a layer's "
        "error by a mean of −0.026 of the gap (SD 0.082 over 12 layers): no gain. Their baseline was fine-tuned with "
        "its norms kept, and they do not say whether they averaged over prompts before taking the error's size.",
        improvements=_improvements(options),
    )
