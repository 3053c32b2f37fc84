"""How much of a layer plan's damage does fine-tuning mend?

This is the BERT protocol of Sun et al. (arXiv 2407.09298): change the plan, add a new head, fine-tune on a GLUE task
and score its validation set. Every plan starts from the checkpoint's own weights, the same head and the same seed.
"""

from __future__ import annotations

from typing import Any

from analyses.declaration import analysis, ask
from analyses.options import Counts, Device, DType, Indices, Models, Plans, Result, Table, Variants
from interp.validation import Count, Positive, Whole


@analysis("LayerFinetuning")
def layer_finetuning(
    models: Models,
    train: Table,
    validation: Table,
    *,
    plans: Plans | None = None,
    variants: Variants | None = None,
    starts: Indices | None = None,
    loops: Counts = 3,
    permutations: Count = 10,
    head_only: bool = False,
    epochs: Count = 3,
    learning_rate: Positive | None = None,
    train_batch_size: Count = 32,
    max_tokens: Count = 128,
    max_docs: Count | None = None,
    pack: bool = False,
    bos: bool | None = None,
    batch_size: Count | None = None,
    seed: Whole = 0,
    device: Device = None,
    dtype: DType = None,
    tokenizer: Any = None,
) -> Result:
    """Fine-tune a copy of each checkpoint on a GLUE-format task, unmodified and under each layer plan.

    With no `plans`, `variants` or `starts`, only the unmodified model is trained. The defaults are the paper's.

    Args:
        train: Examples with GLUE's text columns and `label`. Whole numbers and names are classes. Other numbers are
            scores, as in STS-B.
        validation: The examples to score, in the same format.
        head_only: Freeze everything but the new head.
        epochs: Passes over the training set.
        learning_rate: By default 2e-5, or 3e-2 for the head alone.
        train_batch_size: Examples in each update.
        max_tokens: Each example is cut here.
        max_docs: Score only the first validation examples.
        batch_size: Validation examples in each pass. By default 32.

    Returns:
        The table `variants`, with each plan's loss, accuracy and correlation (Matthews's for two classes, Pearson's for
        scores).

    Example:
        >>> rows = [{"sentence": "Mary waved", "label": 1}, {"sentence": "John waved", "label": 0}]
        >>> analyses.layer_finetuning("gpt2", rows, rows, head_only=True).summary["metric"].tolist()
        ['accuracy', 'loss']
    """
    return ask(layer_finetuning, locals())
