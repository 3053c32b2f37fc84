"""The metrics and prose of a patching result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.statistics import AGREEMENT, SERIES
from analyses.questions.patching.views import ESTIMATORS, METHODS, leading_of, views_of
from interp.results import ranges
from interp.results.presentation import AbsoluteSums, Depends, Metric, Presentation


def _error_metrics(options: PatchingOptions) -> Iterator[Metric]:
    """The first estimator's metrics have the plain names. All are pooled over the sites and directions."""
    for index, name in enumerate(options.setup.estimators):
        suffix, title = f"_{name}" if index else "", ESTIMATORS[name]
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
    is_exact = options.is_complete or options.on_neurons  # Only the neurons that are patched are compared.
    kind, one = METHODS["exact" if is_exact else "attribution"], {"estimator": [*setup.estimators[:1]]}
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
            depends=Depends(choice="screened cells" if options.on_neurons else ""),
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
        views=views_of(options),
        leading=leading_of(options),
        headline=["attribution_nmae" if options.has_errors else metrics[0].name],
        components=effects,
        published="On 480 IOI prompts at resid_pre, Baroni et al. found that removing LayerNorm improved a layer's "
        "error by a mean of −0.026 of the gap (SD 0.082 over 12 layers): no gain. Their baseline was fine-tuned with "
        "its norms kept, and they do not say whether they averaged over prompts before taking the error's size.",
        improvements=_improvements(options),
    )
