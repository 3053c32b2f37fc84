"""Short prompts on which a twin can fail while its loss on long text stays close. No twin is fitted on them."""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from interp.data.batches import PREVIEW, Batch, Unit
from interp.data.encoder import Encoder
from interp.data.tasks.greater_than import greater_than
from interp.data.tasks.induction import ORDINARY_IDS
from interp.data.texts import SAMPLE, load_texts
from interp.models.lens.model import Model, Tap

#: Each probe that is scored by its loss, with its title.
LOSSES = {
    "sample": "Loss on the bundled sample",
    "induction": "Loss on the second copy of random tokens",
    "openings": "Loss on documents' first tokens",
    "openings_bos": "Loss on documents' first tokens, after a BOS",
    "facts": "Loss on the answers of short facts",
    "unlike": "Loss on text unlike English prose",
}
#: Model-written text of ten kinds, such as Russian, SQL and chess moves. No recipe was chosen or tuned on them.
UNLIKE = [json.loads(line) for line in SAMPLE.with_name("unlike.jsonl").read_bytes().splitlines()]
_OPENING, _OPENING_ROWS, _SAMPLE_TOKENS, _SAMPLE_ROWS = 16, 32, 128, 12
_REPEATED, _INDUCTION_ROWS, _YEAR_PROMPTS = 40, 8, 24
#: Model-written. The last word of each is its answer, of which the first token is scored.
_FACTS = """
    Abraham Lincoln; Winston Churchill; Hong Kong; Sri Lanka; Puerto Rico; Las Vegas; Tel Aviv; Osama bin Laden;
    The Golden Gate Bridge; The Berlin Wall; The Great Wall of China; The Bay of Pigs; Pride and Prejudice;
    The Wizard of Oz; Game of Thrones; Batman and Robin; Sherlock Holmes; The Boston Red Sox; The Green Bay Packers;
    The Massachusetts Institute of Technology; The Food and Drug Administration; The International Monetary Fund;
    Apple was founded by Steve Jobs; The theory of relativity by Albert Einstein; Amazon founder Jeff Bezos;
    One, two, three, four; North, south, east and west; Thursday, Friday, Saturday; Salt Lake City, Utah;
    Houston, Texas; Carbon dioxide; Once upon a time
"""


def _unit(encoder: Encoder, number: int, ids: Sequence[int], unscored: int = 1) -> Unit:
    text = encoder.tokenizer.decode(ids[:50])[:PREVIEW]
    return Unit(number, encoder.digest(ids), text, np.array(ids), scored=np.arange(len(ids)) >= unscored)


def probe_rows(encoder: Encoder, first_number: int) -> dict[str, list[Unit]]:
    """The rows of each of `LOSSES`, cut to fit the model's context. They are the same for every seed."""
    bos, context = encoder.opening, encoder.context

    def start(text: str) -> list[int]:
        return encoder.encode(text, _SAMPLE_TOKENS)[: min(_SAMPLE_TOKENS, context)]

    documents = [start(text) for text in load_texts(SAMPLE, limit=_OPENING_ROWS).values()]
    vocabulary = min(encoder.vocab_size, len(encoder.tokenizer))
    ids = ORDINARY_IDS if vocabulary >= ORDINARY_IDS.stop else range(vocabulary)
    repeated = np.random.default_rng(0).choice(ids, (_INDUCTION_ROWS, min(_REPEATED, (context - 1) // 2))).tolist()
    facts = [fact.strip().rpartition(" ")[::2] for fact in _FACTS.split(";")]
    answered = [
        [bos, *encoder.encode(prompt), encoder.continuation(prompt, f" {answer}")[0]] for prompt, answer in facts
    ]
    rows = {
        "sample": [(ids, 1) for ids in documents[:_SAMPLE_ROWS]],
        "induction": [([bos, *ids, *ids], len(ids) + 2) for ids in repeated],  # The copy's first token is a surprise.
        "openings": [(ids[:_OPENING], 1) for ids in documents],
        "openings_bos": [([bos, *ids[:_OPENING]][:context], 1) for ids in documents],
        "facts": [(ids, len(ids) - 1) for ids in answered if len(ids) <= context],
        "unlike": [(start(row["text"]), 1) for row in UNLIKE],
    }
    numbers = iter(range(first_number, first_number + sum(map(len, rows.values()))))
    return {name: [_unit(encoder, next(numbers), *row) for row in some] for name, some in rows.items() if some}


def year_prompts(encoder: Encoder, first_number: int) -> tuple[list[Unit], torch.Tensor]:
    """Greater-than prompts, and for each a vector over the vocabulary: 1 for its answers and −1 for its wrong years.

    There are none if the tokenizer splits a two-digit number.
    """
    years = [encoder.encode(f"{year:02}") for year in range(100)]
    units, signs = [], torch.zeros(_YEAR_PROMPTS, encoder.vocab_size)
    if all(len(ids) == 1 for ids in years) and encoder.context >= 2 * _OPENING:
        for number, pair in enumerate(greater_than(_YEAR_PROMPTS, tokenizer=encoder.tokenizer)):
            units.append(_unit(encoder, first_number + number, [encoder.opening, *encoder.encode(pair["clean"])]))
            signs[number, [ids[0] for ids in years]] = (torch.arange(100) > pair["year"]) * 2.0 - 1
    return units, signs


def probability_difference(model: Model, units: Sequence[Unit], signs: torch.Tensor) -> pd.DataFrame:
    batch = Batch.of(units, model.device)
    final = model.capture(batch, [{"final": Tap("resid_post", [model.n_layers - 1])}])[0]["final"][0]
    last = final[batch.positions == batch.lengths[:, None] - 1]
    return batch.frame({}, {"difference": (model.readout.logits(last).softmax(-1).cpu() * signs).sum(-1)})


def first_token_peak(model: Model, units: Sequence[Unit]) -> pd.DataFrame:
    """Each row's residual norm at position 0 and its mean elsewhere, at the site where position 0's is longest."""
    batch = Batch.of(units, model.device)
    lengths = [x.norm(dim=-1) for x in model.norm_inputs(batch).values()]
    peak = max(lengths, key=lambda x: x[:, 0].mean().item())
    rest = (peak * batch.real)[:, 1:].sum(1) / (batch.lengths - 1)
    return batch.frame({}, {"first": peak[:, 0], "rest": rest})
