"""The words of a report: its opening findings, the terms that it uses, and where each section came from."""

import re
from collections.abc import Sequence
from typing import Any

from interp.results.contents import ResultContents
from interp.results.crossed import norms_of, plain_label
from interp.results.marks import listed_with_and
from interp.results.notes import twin_notice
from interp.results.text import prose

#: The sentence that states a main finding, by analysis and metric. `{}` takes each checkpoint's value.
_FINDINGS = {
    ("confidence", "loss"): "The loss on this text is {}.",
    ("direct_effect", "nmae"): "Direct logit attribution misses the heads' direct effects by {}.",
    ("attention_scores", "nmae"): "The same shortcut for attention scores misses each component's effect by {}.",
    ("patching", "attribution_nmae"): "Attribution patching misses the effects of activation patching by {}.",
    ("first_token_norms", "first_to_rest_peak"): "At its peak, the first token's residual norm is {}.",
    ("attention_sinks", "sink_rate"): "The share of heads that rest on the first token is {}.",
    ("entropy_neurons", "norm_share"): "Of the entropy neurons' effect on the loss, the share that runs through the "
    "final norm is {}.",
    ("ff_maps", "change_ff_block"): "On a scale from 0 to 2, a feed-forward block changes which tokens a position "
    "draws on by {}.",
}
_UNITS = {"loss": " nats", "first_to_rest_peak": " times the other tokens'"}

#: Each term, the pattern that shows that a report uses it, and its definition.
_TERMS = [
    ("Baseline", "", "The first checkpoint. A difference is another checkpoint minus this one, on the same inputs."),
    (
        "95% interval",
        "",
        "The brackets after a value. They show how far it could move on other input of the same kind, and say nothing "
        "of other models or training runs.",
    ),
    ("nats", r"\bnats\b", "The unit of a loss in natural logarithms. 0.1 nats more is about 10% more perplexity."),
    ("pt", "%", "Percentage points: the difference between two percentages."),
    ("Norm", "[Nn]orm", "LayerNorm or RMSNorm. It divides each token's vector by σ, the spread of its entries."),
    (
        "Frozen norms",
        "frozen norms",
        "The unchanged model, but in a patched or ablated run each norm divides by the σ of the untouched run. What "
        "differs from the live model is then the norms' own doing.",
    ),
    (
        "Restored norms",
        "restored norms",
        "The unchanged LN-free model, but in a changed run each former norm also divides by σ(changed) / σ(untouched). "
        "A difference is the norms' doing only if it shows both with frozen and with restored norms.",
    ),
    (
        "Constant norms",
        "LN-free|constant",
        "Norms that divide every token by the same fixed number, as in an LN-free model. Live norms divide by its σ.",
    ),
    ("Twin", "twin of", "A copy of a model whose norms normscope replaced, and then fitted to imitate the original."),
    (
        "Control",
        "a control that",
        "A copy that keeps its norms, made worse by noise until it is as far off as the twin.",
    ),
    ("NMAE", "NMAE", "Normalised mean absolute error: an estimate's total error as a share of the total true effect."),
    (
        "DLA",
        "DLA",
        "Direct logit attribution: a component's output projected onto a logit, with the final σ held fixed.",
    ),
    (
        "Direct effect",
        "direct effect",
        "How far a logit falls when a component's output is taken out before the final norm.",
    ),
    (
        "Activation patching",
        "ctivation patching",
        "Copying one activation from a prompt into its counterpart, and measuring how far the answer moves.",
    ),
    ("Attribution patching", "ttribution patching", "An estimate of every such move from one gradient."),
    ("IOI", "IOI", "Indirect object identification: completing “When Mary and John went out, John gave a drink to”."),
    ("Attention sink", "[Ss]ink", "A head that puts much of its attention on the first token, whatever that token is."),
    (
        "Entropy neurons",
        "ntropy neurons",
        "Neurons of the last MLP that change how sure the model is, by changing the final norm's σ.",
    ),
    (
        "FF map",
        r"\bFF\b",
        "How much of each position's vector comes from each token, around a feed-forward (FF) block.",
    ),
    (
        "ECE",
        "ECE",
        "Expected calibration error: the mean gap between the top prediction's probability and its accuracy.",
    ),
    (
        "KL, JSD",
        "KL",
        "The Kullback–Leibler and Jensen–Shannon divergences between two models' predictions. 0 is equal.",
    ),
]
_QUALIFIERS = {"algebra": "by algebra", "built in": "built in by its recipe"}
#: A checkpoint's norms in words, by their stored state. "Frozen" is kept for a live norm that an analysis holds still.
_NORMS = {"frozen": "constant", "clamped": "constant or clamped", "dyt": "Dynamic Tanh", "absent": "none"}
#: Options that a call need not spell out when they have these values.
_SHARED_DEFAULTS = {"pack": False, "seed": 0, "norms": "live"}
#: In these options None is every position. In any other it means that the option had no effect.
_NONE_IS_EVERY = ("at", "query")


def _finding(sentence: str, line: prose.Line, baseline: str) -> str:
    unit = _UNITS.get(line.metric.name, "")
    values = [
        f"{value}{unit} in {label}" + (f" ({_QUALIFIERS[line.marks[label]]})" if label in line.marks else "")
        for label, (value, _) in line.values.items()
    ]
    verdicts = [prose.verdict(line, label, baseline) for label in line.paired if label not in line.marks]
    return " ".join([sentence.format(listed_with_and(values)), *filter(None, verdicts)])


def opening(results: Sequence[ResultContents]) -> list[str]:
    """A plain sentence for each main finding, over all the input. With none of those, each result's headline."""
    lines = {
        (result.analysis, line.metric.name): (line, next(iter(result.provenance)))
        for result in results
        for line in prose.comparison_table([result], overall=True).lines
    }
    sentences = [_finding(sentence, *lines[key]) for key, sentence in _FINDINGS.items() if key in lines]
    return sentences or [sentence for result in results for sentence in prose.findings(result)]


def terms(results: Sequence[ResultContents]) -> dict[str, str]:
    """The definitions of the terms that these results use."""
    words = []
    for result in results:
        about = result._presentation
        words += [about.title, about.measures, about.reading, about.published, *result.provenance, *result.notes]
        words += [metric.title for metric in about.metrics]
    text = " ".join(words)
    return {term: definition for term, pattern, definition in _TERMS if re.search(pattern, text)}


def norms_in_words(entry: dict[str, Any]) -> str:
    """What a run's norms do: "live", "constant", or "frozen" and "restored" for the runs that change them."""
    return _NORMS.get(entry["norm_state"], entry["norm_state"]) if norms_of(entry) == "live" else norms_of(entry)


def described(label: str, entry: dict[str, Any]) -> str:
    """What a checkpoint is, in a sentence or a few."""
    plain = plain_label(label, entry)
    if norms_of(entry) == "frozen":
        return f"The weights of {plain}. In a patched or ablated run, each norm divides by the σ of the untouched run."
    if norms_of(entry) == "restored":
        return f"The weights of {plain}. In a patched or ablated run, its constant norms respond as live ones would."
    norms = "no" if entry["norm_state"] == "absent" else norms_in_words(entry)
    if entry.get("twin"):
        return f"With {norms} norms: {twin_notice(entry['twin'])}"
    name = "" if entry["name"] == label else f"{entry['name']}: "
    return f"{name}A model of the {entry['family']} family, with {norms} norms."


def example_prompt(result: ResultContents) -> list[dict[str, str]]:
    """For maps by position, the first prompt's tokens: each `clean`, any `corrupt` one, and its `role`."""
    table = result.tables.get("effects")
    if table is None or not {"pair", "position", "token", "corrupt_token", "role"} <= set(table):
        return []
    table = table.dropna(subset=["position", "token"])
    for key in ("checkpoint", "pair"):
        table = table[table[key].isin(table[key][:1])]
    rows = table.drop_duplicates("position").sort_values("position")[["token", "corrupt_token", "role"]]
    return [
        {"clean": clean, "corrupt": "" if corrupt == clean else corrupt, "role": role}
        for clean, corrupt, role in rows.astype("string").fillna("").itertuples(index=False)
    ]


def _reads_pairs(entry: dict[str, Any]) -> bool:
    return "pairs" in entry


def _inputs(entry: dict[str, Any]) -> str:
    noun = "pairs" if _reads_pairs(entry) else "rows" if "tokens_left_over" in entry else "inputs"
    noun = "documents" if noun == "inputs" and "documents" in entry else noun
    source = entry.get("source", "")
    source = " of the model-written sample" if source == "sample" else source and f" from {source}"
    return f"{entry['inputs']:,} {noun}{source}, {entry['tokens']:,} tokens (hash {entry['token_hash'][:12]})"


def _by_checkpoint(texts: dict[str, str]) -> str:
    """Said once if it holds for all."""
    distinct = set(texts.values())
    return distinct.pop() if len(distinct) == 1 else "; ".join(f"{label}: {text}" for label, text in texts.items())


def origin(result: ResultContents) -> dict[str, str]:
    """This result's own inputs, checkpoints and date, by heading."""
    entries, checkpoints = result.provenance, []
    for label, entry in entries.items():
        details = [entry["name"]] * (not label.startswith(entry["name"]))
        details += [f"revision {revision[:12]}"] if (revision := entry.get("revision")) else []
        checkpoints.append(f"{label} ({', '.join([*details, 'weights ' + entry['weights_hash'][:12]])})")
    return {
        "Inputs": _by_checkpoint({label: _inputs(entry) for label, entry in entries.items()}),
        "Checkpoints": "; ".join(checkpoints),
        "Run": _by_checkpoint(
            {
                label: f"{entry.get('date', 'Date not recorded')}, in {entry['dtype']} on {entry['device']}, with "
                f"normscope {entry['versions']['normscope']}"
                for label, entry in entries.items()
            }
        ),
    }


def call(result: ResultContents) -> str:
    """The Python that makes a result again. `texts`, `pairs` or `prompt` stands for the user's own input."""
    first, arguments = next(iter(result.provenance.values())), []
    if "recipe" in first:  # The analysis read checkpoints, and did not make its own models.
        labels = {plain_label(label, entry): entry["name"] for label, entry in result.provenance.items()}
        arguments.append(repr(list(labels) if list(labels) == list(labels.values()) else labels))
    source = first.get("source")
    if result.analysis == "explore":
        arguments.append("prompt")
    elif _reads_pairs(first):
        arguments.append(f"pairs={source or 'pairs'}")
    elif "documents" in first and source != "sample":
        arguments.append("texts=texts")
    defaults = _SHARED_DEFAULTS | {"bos": _reads_pairs(first)} | result._defaults
    given = {name: x for name, x in result.options.items() if x is not None or name in _NONE_IS_EVERY}
    arguments += [f"{name}={x!r}" for name, x in given.items() if x != defaults.get(name)]
    arguments += [f"dtype={first['dtype']!r}"] * (first["dtype"] != "float32")
    return f"analyses.{result.analysis}({', '.join(arguments)})"
