"""The figures of a patching result, and the tables that it shows first. Each says what its sign means."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from analyses.neurons import ADDED_NEURONS, ranked_view
from analyses.questions.patching.options import PatchingOptions
from analyses.questions.patching.statistics import SERIES
from interp.patching.replacement import ABLATIONS
from interp.patching.sites import SITES
from interp.results.presentation import Leading
from interp.results.views import Heatmap, Lines, Points, Scatter, View

ESTIMATORS = {"gradient": "gradient", "integrated": "integrated gradients", "relp": "RelP", "atp_star": "AtP*"}
_DIRECTIONS = {
    **{f"{ablation}_to_clean": title for ablation, title in ABLATIONS.items()},
    "clean_to_corrupt": "Clean activations patched into the corrupt run",
    "corrupt_to_clean": "Corrupt activations patched into the clean run",
}
METHODS = {"exact": "Activation patching", "attribution": "Attribution patching", "error": "Attribution's error"}


def _sign(options: PatchingOptions, direction: str = "", *, as_share: bool = False) -> str:
    """What a positive effect means, in one direction or in all of the call's."""
    directions = [direction] if direction else options.setup.directions
    source = directions[0].partition("_")[0] if len(directions) == 1 else "source"
    if as_share:
        return f"Above 0: the patch moves the metric towards the {source} run's, and 1 is the whole way."
    return options.sign(f"patching in the {source} activation" if options.has_gap else "the ablation")


def _share_title(options: PatchingOptions) -> str:
    return f"Share of the gap in {options.measured}"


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
            title += f" (attribution by {ESTIMATORS[estimator]})"
        title += ". Grey: not patched" * bool(options.screen)
        labels = {"x": "Token" if placed else "Head", "y": "Largest heads" if heads and placed else "Layer"}
        scales = [("_normalised", _share_title(options))] * options.has_gap + [("", options.change_title)]
        for name, (suffix, scale) in zip(["effects", "raw_effects"] if not index else [f"effects_{stem}"], scales):  # noqa: B905
            # With one column of values, the colour bar takes that column's label.
            columns = {column + suffix: METHODS[column] if len(shown) > 1 else scale for column in shown}
            common: dict[str, Any] = {"name": name, "table": "maps", "title": title}
            common["footnote"] = _sign(options, direction, as_share=bool(suffix))
            common["footnote"] += f" {options.example}" if placed and options.example else ""
            common["where"] = {key: [value] for key, value in zip(SERIES, chosen, strict=True) if value}
            if not (heads or placed):
                methods = list(columns)[: 2 if options.has_errors else 1]
                labels = {column: f"{METHODS[column]}: {scale.lower()}" for column in methods} | {"y": "Layer"}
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
        "effect": options.change_title,
    }
    several = len(options.setup.sites) * len(options.setup.directions) > 1
    shared: dict[str, Any] = {"labels": labels, "panel": "panel" if several else None}
    if options.has_errors:
        series: dict[str, Any] = {"series": "estimator" if len(options.setup.estimators) > 1 else None}
        cells: dict[str, Any] = {"table": "cells", "where": {"live": [True]}} | series | shared
        yield Scatter(
            name="scatter",
            title="Attribution patching against activation patching, for each activation",
            x="exact",
            y="attribution",
            point_names="name",
            hover=["name"],
            diagonal=True,
            footnote=_sign(options),
            **({"table": "largest", "labels": labels} if options.on_neurons else cells),
        )
        yield Lines(
            name="layers", title="Error of attribution patching, by layer", x="layer", y="nmae", **shared | series
        )
    if options.cause_names:
        title = "What causes the error of attribution patching"
        sign = "Above 0: the error shrinks when that kind of step is made linear."
        yield Points(
            name="causes", title=title, x="order", y="share", ticks={"order": "cause"}, footnote=sign, **shared
        )
        split: dict[str, Any] = shared | ({"series": "cause"} if several else {"panel": "cause"})
        yield Lines(
            name="causes_by_layer", title=f"{title}, by layer", x="layer", y="nmae_points", footnote=sign, **split
        )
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
            footnote=_sign(options, as_share=options.has_gap),
            **named,
        )


def _largest_neurons(options: PatchingOptions) -> View:
    direction, value = options.setup.directions[0], "exact" if options.exact else "attribution"
    title = f"{_DIRECTIONS[direction]}: the neurons with the largest {'effect' if options.exact else 'estimate'}"
    sign = _sign(options, direction)
    return ranked_view(value, options.change_title, name="neurons", table="largest", title=title, footnote=sign)


def _marked(view: View) -> View:
    """A twin's MLP includes the neurons that its recipe added, so the footnote says that their part is built in."""
    if view.where["site"] != ["mlp_out"]:
        return view
    labels = view.labels | {ADDED_NEURONS: "the part of an MLP's effect that comes from added neurons"}
    return replace(view, metrics=["exact", ADDED_NEURONS], labels=labels)


def views_of(options: PatchingOptions) -> list[View]:
    if options.on_neurons:
        return [_largest_neurons(options), *_charts(options)]
    maps = list(_maps(options))
    of_mlps = [view for view in maps if view.where["site"] == ["mlp_out"]][:1]
    added: dict[str, Any] = {"name": ADDED_NEURONS, "table": "added_maps", "metrics": [ADDED_NEURONS]}
    added["title"] = "The effect of only those neurons that the twin's recipe added to each MLP"
    return [*map(_marked, maps), *(replace(view, **added) for view in of_mlps), *_charts(options)]


def leading_of(options: PatchingOptions) -> list[Leading]:
    """Each site's largest effects, in the first direction."""
    setup, value = options.setup, "exact" if options.exact else "attribution"
    first = {"direction": [setup.directions[0]]} | ({"estimator": [setup.estimators[0]]} if setup.estimators else {})
    what, sign = (
        f"Largest {'' if options.exact else 'estimated '}changes in {options.measured}",
        _sign(options, setup.directions[0]),
    )
    if options.on_neurons:
        return [Leading(title=f"{what}, by neuron. {sign}", table="largest", names=["layer", "neuron"], value=value)]
    tables = [
        Leading(
            title=f"{what}, at {site}. {sign}",
            table="maps",
            names=["name"],
            value=value,
            where=first | {"site": [site]},
        )
        for site in setup.sites
    ]
    title = "† Built in: the part of mlp_out's effect from the neurons that the twin's recipe added"
    return [*tables, Leading(title=title, table="added_maps", names=["name"], value=value, rows=3, where=first)]
