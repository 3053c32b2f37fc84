"""Processor time and peak memory on many one-line documents, with a tiny random model so that only the upkeep counts.

python benchmarks/many_documents.py [ANALYSIS ...] [COUNT ...]
"""

import sys
import tempfile
import time

from measure import measure


def analyse(count, analysis):
    import transformers

    import analyses
    import interp

    config = transformers.GPT2Config(n_embd=32, n_layer=3, n_head=4, vocab_size=512, bos_token_id=0, eos_token_id=0)
    words = ["[UNK]", *(f"w{number}" for number in range(511))]
    tokenizer = word_tokenizer(words)
    texts = [
        " ".join(words[1 + number // step % 511] for step in (1, 511, 7, 3, 29, 5, 2, 11)) for number in range(count)
    ]
    models = {label: interp.load(transformers.GPT2LMHeadModel(config), tokenizer=tokenizer) for label in "ab"}

    def work():
        started = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            getattr(analyses, analysis)(models, texts).save(folder)
        return time.process_time() - started

    return work


def word_tokenizer(words):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=words[0], eos_token=words[0])


if __name__ == "__main__":
    names = [argument for argument in sys.argv[1:] if not argument.isdigit()] or ["confidence"]
    counts = [int(argument) for argument in sys.argv[1:] if argument.isdigit()] or [20_000, 200_000]
    for name in names:
        for count in counts:
            _, peak, seconds = measure(analyse, count, name)
            print(f"{name}, two checkpoints, {count:,} documents: {1e6 * seconds / count:.0f} µs each, {peak:.2f} GB.")
