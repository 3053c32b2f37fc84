"""The types and the documentation of the options that several analyses share. Nothing here imports torch."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, Field, PlainValidator

from interp.components import parse_components, parse_heads
from interp.data.positions import parse_places, typed_places
from interp.layer_plans.plan import Plan, Variant
from interp.validation import AnyNumberOf, Count, Several, Whole, as_list

if TYPE_CHECKING:
    from interp.data.pairs import Pairs
    from interp.data.texts import Texts
    from interp.loading.checkpoints import Device, DType
    from interp.results.result import Result
    from interp.runner.checkpoints import Models
else:  # Their modules are slow to import, and check these values themselves.
    Pairs = Texts = Device = DType = Result = Models = Any

__all__ = ["DType", "Device", "Models", "Pairs", "Result", "Texts"]


@dataclass(frozen=True)
class Flag:
    """Annotates an option that the command line must spell in another way than Python does."""

    kind: Any  # The type that the command line parses.
    help: str = ""
    read: Callable[[Any], Any] = lambda value: value  # From the parsed value to the option's.
    name: str = ""


def _plans(plans: Any) -> list[Plan]:
    """A list that holds a bare layer is one plan. A list of lists is several."""
    given = [plans] if isinstance(plans, Plan) else as_list(plans)
    if not given or any(isinstance(entry, Integral) for entry in given):
        given = [given]
    return list(dict.fromkeys(map(Plan, given)))


ASCENDING = AfterValidator(lambda values: sorted(set(values)))
DISTINCT = AfterValidator(lambda values: list(dict.fromkeys(values)))
Indices = Annotated[Several[Whole], ASCENDING]
Counts = Annotated[Several[Count], ASCENDING]
Ablation = Literal["corrupt", "mean", "position_mean", "resample", "zero"]
AnswerMetric = Literal["logit_difference", "probability_difference", "log_probability"]
MetricName = Literal[AnswerMetric, "kl", "loss"]
Heads = Annotated[Any, PlainValidator(lambda x: x if x is None else parse_heads(x)), Flag(list[str])]
Components = Annotated[Any, PlainValidator(lambda x: x if x is None else parse_components(x)), Flag(list[str])]
At = Annotated[Any, PlainValidator(parse_places), Flag(list[str], read=typed_places)]
Norms: TypeAlias = Literal["live", "frozen", "restored", "both", "crossed"]
By = Annotated[str, Field(strict=True, min_length=1), "the name of one extra column of the input"] | None
Variants: TypeAlias = AnyNumberOf[Variant]
Plans = Annotated[
    Plan | str | Iterable[Any],
    PlainValidator(_plans),
    Flag(list[str], "Your own plans, each as JSON: '[0, 1, [2, 3], 4]' runs 2 and 3 in parallel."),
]
Resume: TypeAlias = Annotated[str, Field(min_length=1)] | Path | None
Table = Annotated[str | os.PathLike[str] | Iterable[Mapping[str, Any]], PlainValidator(lambda rows: rows), Flag(Path)]

#: The options that every analysis takes. The runner and the readers act on them.
SHARED = {
    "max_tokens": "Each document is cut here, or at the model's context. The result counts the cuts.",
    "max_docs": "Read only the first documents or pairs.",
    "pack": "Join documents with end-of-text tokens into full rows.",
    "bos": "Put a BOS token first. By default, pairs get one if the tokenizer has one, and text if it adds one.",
    "batch_size": "Rows in each pass. By default, as many as fit the free memory, up to 1,024 tokens (8,192 on a GPU).",
    "seed": "For any random choice, such as control neurons or built-in prompts.",
    "device": "For checkpoints given by name: cpu, cuda or mps. By default CUDA if there is one.",
    "dtype": "For checkpoints given by name: float32 (the default), float64, bfloat16 or float16.",
    "tokenizer": "For checkpoints given by name that have no tokenizer files.",
}
#: Options that the runner acts on, for the analyses that declare them.
RUNNER = {
    "norms": "live runs the model as it is. frozen makes each norm of a changed run divide by the σ that it "
    "had at that token in the untouched run. restored makes an LN-free model's constants follow σ(changed) / "
    "σ(untouched). both gives a checkpoint with live norms twice, as gpt2 and gpt2 (frozen norms). crossed also gives "
    "an LN-free one twice, and separates the norms' effect from the weights'.",
    "by": "An extra column of the input. The summary, the tables and the figures are split by its values.",
    "resume": "A folder in which to keep each finished group of inputs. The same call then goes on from them.",
}
INPUTS = {
    "models": "One checkpoint, a list or a {label: checkpoint} dict, of names or loaded models. The first is the "
    "baseline.",
    "texts": "Strings, a file, a DataFrame or a Dataset. By default, the model-written sample.",
    "pairs": "Prompts as dicts, a DataFrame or a file. See `interp.read_pairs`.",
}
#: An analysis's docstring gains the entry of each of these that it takes and does not describe itself.
DOCUMENTATION = INPUTS | SHARED | RUNNER
DOCUMENTATION |= {
    "variants": "The paper's changes to the layer order. See `interp.Plan.variant`. By default all if you give "
    "`starts`.",
    "starts": "The start layers N, by default all. Layers 0 to N and the last N run as usual, and the rest are "
    "changed.",
    "loops": "How often looped_parallel and full_repeat run the middle. Several counts add the `loops` figure.",
    "permutations": "How many random orders to average, seeded from `seed` upwards.",
    "plans": "Your own layer orders: one `interp.Plan`, or a list of them.",
}
