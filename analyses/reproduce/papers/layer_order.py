"""Sun et al. (arXiv 2407.09298). Its results are plots, so its claims are rankings."""

from collections.abc import Callable, Mapping

from analyses.reproduce.claims import AbsentError, Claim, Column, Measured, Paper, PaperSection, Reader, metric
from analyses.reproduce.experiments import OpenCheckpoint
from interp.errors import UnsupportedError
from interp.layer_plans.plan import SINGLES, SPANS, Plan, Variant, layers_affected, valid_starts
from interp.results.presentation import Metric
from interp.results.result import Result

_RANKED = [name for name in SPANS if name != "full_repeat"]
_PLACES: dict[str, Callable[[int], int]] = {"first": lambda _: 0, "centre": lambda n: n // 2, "last": lambda n: n - 1}
_MOST_LOOPED = 3  # Spans that get every loop count in the quick size.


def _starts(subject: OpenCheckpoint) -> list[int]:
    """Widest span first. A span of one layer has no order to change."""
    depth, shares = subject.model.n_layers, subject.workspace.size.spans
    spans = {
        start: span for start in valid_starts("skip", depth) if (span := layers_affected("skip", depth, start)) > 1
    }
    if not spans:
        raise UnsupportedError(f"A model of {depth} layers has no middle to reorder.")
    if shares is None:
        return list(spans)
    return sorted({min(spans, key=lambda start: abs(spans[start] - share * depth)) for share in shares})


def _single(variant: Variant, place: str, depth: int) -> Plan:
    return Plan.variant(variant, depth, min(_PLACES[place](depth), valid_starts(variant, depth)[-1]))


def _order(subject: OpenCheckpoint) -> Mapping[str, Result]:
    size, starts, depth = subject.workspace.size, _starts(subject), subject.model.n_layers
    singles = [_single(variant, place, depth) for variant in SINGLES for place in _PLACES]
    shared = {"texts": subject.workspace.texts, **size.order}
    sweep = {"variants": SPANS, "starts": starts, "permutations": size.permutations, "plans": singles}
    loops = {"variants": "looped_parallel", "loops": size.loops, "starts": starts[-_MOST_LOOPED if size.spans else 0 :]}
    return subject.ask("order", "layer_order", **sweep, **shared) | subject.ask(
        "loops", "layer_order", **loops, **shared
    )


def _similarity(subject: OpenCheckpoint) -> Mapping[str, Result]:
    shared = {"texts": subject.workspace.texts, **subject.workspace.size.similarity}
    repeat = Plan.variant("repeat", subject.model.n_layers, _starts(subject)[0])
    repeated = subject.ask("repeated", "layer_similarity", plan=repeat, **shared)
    return subject.ask("similarity", "layer_similarity", **shared) | repeated


def _cost(variant: Variant, place: str) -> Reader:
    def read(found: Column) -> Measured:
        skipped = Plan(found.result("order").options["plans"][0])  # The model without its first layer.
        where = {"change": [str(_single(variant, place, len(skipped) + 1))]}
        return found.metric("order", Metric("", "", stats="plans", top="loss_increase", bottom="count", where=where))

    return read


def _ranking(found: Column) -> str:
    scores = {name.replace("_", " "): found.metric("order", f"{name}_agreement").value for name in _RANKED}
    lost = [name for name, score in scores.items() if score != score]
    ranked = sorted(scores.keys() - lost, key=lambda name: (-scores[name], name))
    return ", ".join([*ranked, *(f"{name} (overflows)" for name in lost)])


def _best_loops(found: Column) -> str:
    rows = found.table("loops", "loops").dropna(subset="kl")
    best = rows.loc[rows.groupby("layers")["kl"].idxmin()]
    return ", ".join(f"{row.loops} at {row.layers}" for row in best.itertuples())


def _block(prefix: str) -> Reader:
    def read(found: Column) -> str:
        ends = found.table("similarity", "blocks")[[f"{prefix}first", f"{prefix}last"]].dropna()
        return "–".join(map(str, ends.iloc[0])) if len(ends) else "None"

    return read


def _end_layer(found: Column) -> float:
    cosines = found.table("similarity", "cosines")
    last = cosines["step"].max()
    return float(cosines["flattened"][(cosines["step"] == last) & (cosines["other"] < last)].max(skipna=False))


def _variance_ratio(found: Column) -> float:
    repeated, usual = (found.table(part, "variance")["variance_rest"].iloc[-1] for part in ("repeated", "similarity"))
    if not usual:
        raise AbsentError
    return float(repeated / usual)


def _agreement(what: str, variant: str, published: str, note: str = "") -> Claim:
    return Claim(what, published, metric("order", f"{variant}_agreement"), note)


_ORDER = [
    Claim("Unmodified loss (nats)", "", metric("order", "loss")),
    Claim("Loss increase from skipping the first layer", "Catastrophic", _cost("single_skip", "first")),
    Claim("The centre one", "Tolerated", _cost("single_skip", "centre")),
    Claim("The last", "Catastrophic", _cost("single_skip", "last")),
    Claim("From swapping the first two", "Catastrophic", _cost("adjacent_switch", "first")),
    Claim("Two at the centre", "Tolerated", _cost("adjacent_switch", "centre")),
    Claim("The last two", "Catastrophic", _cost("adjacent_switch", "last")),
    _agreement(
        "Top-1 agreement: looped parallel", "looped_parallel", "Best",
        "With the unmodified model, as a mean over the spans. They use benchmark scores.",
    ),
    _agreement("Random", "random", "Beats reverse"),
    _agreement("Reverse", "reverse", "Beats parallel"),
    _agreement("Parallel", "parallel", "Beats skip"),
    _agreement("Skip", "skip", "Beats repeat"),
    _agreement("Repeat", "repeat", "Worst by far"),
    Claim("Best to worst", "Looped parallel, random, reverse, parallel, skip, repeat", _ranking),
    Claim(
        "Loss increase from a full repeat", "Above 0", metric("order", "full_repeat_loss_increase"),
        "They do not define it. Ours runs the span three times.",
    ),
    Claim("Best loop count, at each span", "About linear in the span", _best_loops, "By the least KL."),
]  # fmt: skip

_SIMILARITY = [
    Claim(
        "States in the middle block", "There is one", _block(""),
        "Flattened cosines of at least 0.8. A twin's first token is built to be no larger than the rest.", True,
    ),
    Claim("Those left per token, without position 0", "", _block("per_token_"), "", True),
    Claim("Middle cosine, flattened", "High", metric("similarity", "middle_flattened"), "", True),
    Claim("Per token", "", metric("similarity", "middle_per_token")),
    Claim("The last state's highest cosine with another", "Low in Pythia: one end layer", _end_layer, "", True),
    Claim("Middle cosine per token, with a layer repeated", "It falls", metric("repeated", "middle_per_token")),
    Claim("Last state's variance, repeated ÷ unmodified", "Above 1", _variance_ratio, "Over the widest span."),
]  # fmt: skip

PAPER = Paper(
    "layer-order",
    "Sun et al., Transformer Layers as Painters (arXiv 2407.09298)",
    [
        PaperSection(
            "Changing the order",
            "five benchmarks on Llama 2 (7B to 70B), Mistral-7B and Pythia-6.9B, with ten random orders.",
            _ORDER,
            {"order": ["curves", "by_variant", "loss"], "loops": ["loops"]},
            each=_order,
        ),
        PaperSection(
            "A shared space",
            "100 LAMBADA passages, with each one's positions and width flattened into one vector.",
            _SIMILARITY,
            {"similarity": ["cosines", "variance"], "repeated": ["variance"]},
            each=_similarity,
        ),
    ],
    {
        "Benchmark scores, and that ARC and GSM8K degrade fastest": "small models are near chance on them. "
        "`normscope benchmarks` runs them on a larger one.",
        "BERT-large fine-tuned on GLUE under each plan": "it is seven tasks for each plan. `normscope "
        "layer-finetuning` runs one.",
        "That Pythia is less robust than Llama": "only if you give both kinds as checkpoints.",
    },
)
