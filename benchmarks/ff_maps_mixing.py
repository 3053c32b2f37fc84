"""The five published mixing ratios of BERT and RoBERTa, by the protocol of Kobayashi et al. (2021).

python benchmarks/ff_maps_mixing.py ARTICLES.jsonl bert-base-uncased roberta-base [--docs 300] [--ablate 30]

Each sequence is an article's first two paragraphs as two segments, cut to 128 tokens, with 12% of its ordinary tokens
masked. `--ablate` repeats some sequences without the masks, and as one segment, to show what each choice is worth.
"""

import argparse
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import interp
from analyses.declaration import declarations
from interp.data.batches import Tokenised, Unit
from interp.runner import answer

LENGTH, MASKED, SHORTEST_PARAGRAPH = 128, 0.12, 15  # tokens, fraction, words
COLUMNS = ["Attn-W", "Attn-N", "AttnRes-W", "AttnRes-N", "ATB"]


@dataclass(frozen=True)
class Segments:
    paragraphs: list[list[str]]
    masked: float = MASKED
    two: bool = True
    noun: ClassVar = "sequence"
    options: ClassVar = {}

    def tokenise(self, encoder):
        random, tokenizer, units = np.random.default_rng(0), encoder.tokenizer, []
        before, after = encoder.frame(bos=False)
        between = after * (tokenizer.num_special_tokens_to_add(pair=True) - 2) if self.two else []
        for number, texts in enumerate(self.paragraphs):
            first, second = map(encoder.encode, texts)
            while len(first) + len(second) + len(between) + 2 > LENGTH:
                max(first, second, key=len).pop()
            ids = np.array([*before, *first, *between, *second, *after], np.int32)
            ordinary = np.flatnonzero(~np.isin(ids, tokenizer.all_special_ids))
            ids[random.permutation(ordinary)[: int(self.masked * len(ordinary))]] = tokenizer.mask_token_id
            units.append(Unit(number, encoder.digest(ids.tolist()), texts[0], ids))
        return Tokenised(units)


def mark_second_segments(model):
    """normscope reads one segment, so BERT's segment ids are put in with hooks. RoBERTa has none."""
    seen = {}

    def note(_, inputs):
        separators = (inputs[0] == model.tokenizer.sep_token_id).long()
        seen["types"] = (separators.cumsum(1) - separators).clamp(max=1)

    if model.original_model.config.type_vocab_size > 1:
        model.embed.register_forward_pre_hook(note)
        model.token_type_embed.register_forward_pre_hook(lambda *_: (seen["types"],))


def report(title, model, source):
    result = answer(declarations()["ff_maps"].question(models=model, scopes="before_ff", keep_maps=0), source)
    summary, last = result.summary.set_index("metric"), result.tables["mixing"].query("scope == 'ATB'")
    cells = ["{} {value:.2f} [{low:.2f}, {high:.2f}]".format(c, **summary.loc[f"mixing_{c}"]) for c in COLUMNS]
    tokens = result.tables["inputs"]["tokens"]
    extremes = f"ATB from {last['min'].min():.2f} to {last['max'].max():.2f}"
    print(f"{title}, {len(tokens)} sequences of {tokens.mean():.0f} tokens:", *cells, extremes, sep="\n  ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("text")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--docs", type=int, default=300)
    parser.add_argument("--ablate", type=int, default=30)
    given = parser.parse_args()
    articles = [
        [line for line in text.split("\n") if len(line.split()) >= SHORTEST_PARAGRAPH][:2]
        for text in interp.read_texts(given.text)
    ]
    pairs = [paragraphs for paragraphs in articles if len(paragraphs) == 2][: given.docs]
    for name in given.models:
        model = interp.load(name)
        mark_second_segments(model)
        report(name, model, Segments(pairs))
        if given.ablate:
            some = pairs[:: max(1, len(pairs) // given.ablate)][: given.ablate]
            report("  as above", model, Segments(some))
            report("  no masks", model, Segments(some, masked=0))
            report("  one segment", model, Segments(some, two=False))
