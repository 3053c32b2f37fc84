"""How much of a task does a circuit do on its own?

The circuit's edges are kept and all the others are replaced. With m the metric's mean over the pairs,

    faithfulness = (m(circuit) − m(no edges)) / (m(all edges) − m(no edges))

Over circuits of 0.1% to 100% of the edges, CMD is the area under |1 − faithfulness| with edges ranked by the size of
their effect, and CPR the area under faithfulness with edges ranked by how much they help (MIB, arXiv 2504.13151).
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

import interp
from analyses.declaration import analysis, ask
from analyses.options import (
    Ablation,
    By,
    Counts,
    Device,
    DType,
    Flag,
    MetricName,
    Models,
    Norms,
    Pairs,
    Result,
    Resume,
    Texts,
)
from interp.validation import Count, Whole


def _circuit(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        return interp.Circuit.load(given)
    return given if given is None or isinstance(given, interp.Circuit) else interp.Circuit(given)


def _ranking(given: Any) -> Any:
    from interp.circuits.circuit_file import read_ranking

    return read_ranking(given)


GivenCircuit = Annotated[Any, PlainValidator(_circuit), Flag(Path, "A circuit's JSON file.")]
GivenRanking = Annotated[Any, PlainValidator(_ranking), Flag(Path, "A result of edge-patching, or a file of scores.")]


@analysis("Faithfulness")
def faithfulness(
    models: Models,
    pairs: Pairs | None = None,
    *,
    texts: Texts | None = None,
    circuit: GivenCircuit = None,
    ranking: GivenRanking = None,
    ranked_on: str | None = None,
    estimator: Literal["exact", "effect", "local", "integrated", "gradient"] | None = None,
    sizes: Counts | None = None,
    search: Literal["top", "greedy"] = "top",
    random: Whole = 3,
    held_out: bool = True,
    ablation: Ablation | None = None,
    metric: MetricName | Callable[..., Any] | None = None,
    norms: Norms = "live",
    by: By = None,
    resume: Resume = None,
    max_tokens: Count = 512,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """Score one circuit, or the circuits of every size that a ranking of edges gives, beside random ones.

    Args:
        pairs: Dicts, a DataFrame or a file; see `interp.read_pairs`. Left out, they come from `interp.ioi`, and differ
            from the ones that `edge_patching` takes: `max_docs` of them, or 32.
        texts: In place of `pairs`, plain text. Each document counts once, whatever its length.
        circuit: An `interp.Circuit`, a list of edges, or a circuit's file. It is scored in every checkpoint.
        ranking: In place of `circuit`, a result of `edge_patching`, its folder, or a circuit file that has scores. Each
            checkpoint takes its own ranking, or the only one that there is.
        ranked_on: The checkpoint of `ranking` whose circuits to score in all the models.
        estimator: Which of the ranking's scores to read. As in `interp.Circuit.top`.
        sizes: With `ranking`, the numbers of edges to take before pruning. By default MIB's ten shares of the graph.
        search: Take the top edges, or grow the circuit greedily from the logits. See `interp.Circuit.greedy`.
        random: How many random circuits of the same size to average, for comparison.
        held_out: Score no pair with a circuit that it helped to choose. A `circuit` leaves such pairs out. A `ranking`
            scores each of them with the circuit that its other pairs choose.
        ablation: What replaces the edges outside the circuit: by default the corrupt prompt's, or on text another
            document's (`resample`). Or each sender's mean over the input, or zero.
        metric: What to measure, as in `patching`. By default the ranking's, or else `logit_difference` on pairs and
            `loss` on text. `kl` is measured from the clean run.

    Returns:
        The metrics `model_score` and `empty_score`. For a circuit, `circuit_score`, `faithfulness` and
        `random_faithfulness`. For a ranking, `cmd` and `cpr`, or with `sizes` one such as `faithfulness_200` for each.
        The table `curve` has each circuit's faithfulness, and its `stability`: the mean Jaccard overlap of the circuits
        that resampled pairs choose.

    Example:
        >>> ranking = analyses.edge_patching("gpt2", max_docs=8)
        >>> result = analyses.faithfulness("gpt2", circuit=interp.Circuit.top(ranking, 100), max_docs=4)
        >>> result.summary["metric"].tolist()
        ['model_score', 'empty_score', 'circuit_score', 'faithfulness', 'random_faithfulness']
    """
    return ask(faithfulness, locals())
