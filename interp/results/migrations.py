"""The index of a result that an earlier release saved, brought to the present format."""

import re
from dataclasses import asdict, fields
from typing import Any

from interp.results import ranges
from interp.results.ranges import Range
from interp.results.views import KINDS

METRIC_LISTS = ("metrics", "components", "improvements")

_NMAE = {r"(attribution|verified)_nmae.*|missed_effect": ranges.NON_NEGATIVE}
#: Formats 1 and 2 recorded few ranges. These are the others, by analysis and by a pattern for the metric's name.
_UNRECORDED: dict[str, dict[str, Range]] = {
    "attention_sinks": {"attention": ranges.ZERO_TO_ONE, "sink_rate.*": ranges.PROPORTION},
    "benchmarks": {".*_perplexity": ranges.NON_NEGATIVE},
    "confidence": {".*": ranges.NON_NEGATIVE},
    "direct_effect": {"nmae.*": ranges.NON_NEGATIVE, "accuracy": ranges.PROPORTION},
    "edge_patching": _NMAE,
    "entropy_neurons": {"loss": ranges.NON_NEGATIVE},
    "explore": {"loss|entropy": ranges.NON_NEGATIVE, "probability": ranges.ZERO_TO_ONE},
    "faithfulness": {"cmd": ranges.NON_NEGATIVE},
    "ff_maps": {"mixing_.*|bias_share": ranges.ZERO_TO_ONE, "change_.*": Range(0, 2), ".*": ranges.NON_NEGATIVE},
    "fidelity": {
        "top1_agreement": Range(0, 100, proportion=True),
        "greater_than": ranges.MINUS_ONE_TO_ONE,
        "(loss|kl)_.*|.*_(loss|kl)|entropy|first_token_ratio": ranges.NON_NEGATIVE,
    },
    "first_token_norms": {".*": ranges.NON_NEGATIVE},
    "head_behaviour": {".*": ranges.ZERO_TO_ONE},
    "layer_finetuning": {"(.*_)?loss": ranges.NON_NEGATIVE},
    "layer_order": {"loss|.*_kl": ranges.NON_NEGATIVE},
    "layer_similarity": {".*": ranges.MINUS_ONE_TO_ONE},
    "logit_lens": {"(?!logit_difference).*": ranges.NON_NEGATIVE},
    "norm_placement": {"above_mean": ranges.ZERO_TO_ONE, "(?!gradient_slope).*": ranges.NON_NEGATIVE},
    "norm_training": {
        "failed_.*": ranges.PROPORTION,
        ".*_correlation": ranges.MINUS_ONE_TO_ONE,
        ".*": ranges.NON_NEGATIVE,
    },
    "patching": _NMAE | {"per_pair|mean_first": ranges.NON_NEGATIVE},
    "training": {"final_loss": ranges.NON_NEGATIVE},
}
#: The metrics that are a run's own score, whose range follows from the option `metric`.
_SCORES = {
    "ablate": "(?!effect|faithfulness).*",
    "faithfulness": ".*_score",
    "patching": "clean",
    "score": "clean|corrupt",
}
_FLAGS = {"proportion": ranges.PROPORTION, "correlation": ranges.MINUS_ONE_TO_ONE, "r_squared": ranges.AT_MOST_ONE}


def _from_format_1(index: dict[str, Any]) -> dict[str, Any]:
    """Format 1 gave a view the fields of every kind of view, called the presentation `layout`, and had no defaults."""
    for holder in (index["layout"], index["derived"]):
        for view in holder["views"]:
            for name in view.keys() - {"kind", *(field.name for field in fields(KINDS[view["kind"]]))}:
                del view[name]
    return index | {"presentation": index["layout"], "defaults": {}}


def _regroup(metric: dict[str, Any], known: dict[str, Range]) -> None:
    """Format 2 gave a metric one flat list of fields."""
    found = [limits for flag, limits in _FLAGS.items() if metric.pop(flag, False)]
    found += [limits for name, limits in known.items() if re.fullmatch(name, metric["name"])]
    metric["range"] = asdict(found[0] if found else ranges.ANY)
    metric["depends"] = {
        "baseline": metric.pop("from_baseline", False),
        "choice": metric.pop("choice", ""),
        "sampled": metric.pop("sampled", ""),
    }
    within, at_least = metric.pop("within", []), metric.pop("at_least", 0)
    if metric.get("across") == "abs":
        within, metric["by"] = metric["by"], []
    if within:
        metric["across"] = {"within": within, "at_least": at_least}
    if metric.pop("exponentiate", False):
        metric["across"] = "geometric"


def upgraded(index: dict[str, Any]) -> dict[str, Any]:
    if index["format"] == 1:
        index = _from_format_1(index)
    for view in [*index["presentation"]["views"], *index["derived"]["views"]]:
        view.pop("twin_caveat", None)  # A figure's footnotes now follow from its checkpoints' marks.
    if index["format"] <= 2:
        known = dict(_UNRECORDED.get(index["analysis"], {}))
        if scores := _SCORES.get(index["analysis"]):
            known[scores] = ranges.of_score(index["options"].get("metric"))
        for key in METRIC_LISTS:
            for metric in index["presentation"].get(key, []):
                _regroup(metric, known)
    return index
