"""Tiny checkpoints and files that stand in for those that the manual names."""

import functools
import json
from pathlib import Path

import pandas as pd
import tiny
import tiny_tasks
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import interp
from interp.data.tasks.ioi import NAMES
from interp.data.texts import SAMPLE

#: By a part of the name in lower case. Any other name is a GPT-2.
FAMILIES = {"pythia": "neox", "smollm": "llama", "granite": "granite4", "bert": "bert", "_lnfree": "gpt2-ln-free"}
TEXT_FILES = ["docs.jsonl", "eval.jsonl", "train.jsonl", "other.jsonl", "my-text.jsonl", "big.jsonl", "pile.jsonl"]
TEXT_FILES += ["openwebtext.jsonl"]


@functools.cache
def tokenizer(examples):
    """Like GPT-2's, it keeps the words of the examples and the built-in tasks whole, and splits a year in two."""
    core = Tokenizer(models.BPE())
    digits = pre_tokenizers.Split(Regex(r" ?\d\d"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[tiny.END], initial_alphabet=alphabet, show_progress=False)
    prompts = [pair["clean"] for pair in interp.ioi(480) + interp.greater_than(480)]
    words = [f" {name}" for name in NAMES.split()] + [f"{year:02}" for year in range(100)]
    core.train_from_iterator([examples, *prompts, *words], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=tiny.END, eos_token=tiny.END)


def checkpoint(name, folder, examples, **sizes):
    family = next((family for part, family in FAMILIES.items() if part in name.lower()), "gpt2")
    words = tiny.tokenizer(masked=True) if family in tiny.MASKED else tokenizer(examples)
    tiny.plain(family, len(name), vocab_size=len(words), **sizes).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def _write(path, content):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(content, encoding="utf-8")


def _write_rows(path, rows):
    _write(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_files():
    """The reader's own text and tasks, in the current folder."""
    documents = [{"text": text} for text in interp.read_texts(SAMPLE)]
    for name in TEXT_FILES:
        _write_rows(name, documents)
    pd.DataFrame(documents).to_csv("docs.csv", index=False)
    for number, document in enumerate(documents[:3]):
        _write(f"corpus/{number}.md", document["text"])
    task = pd.DataFrame(interp.ioi(16))[["clean", "corrupt", "answer", "wrong", "roles"]]
    task = task.assign(roles=task["roles"].map(json.dumps), number=["singular", "plural"] * 8)
    for name in ("task.csv", "pairs.csv", "agreement.csv"):
        task.to_csv(name, index=False)
    _write_rows("val.jsonl", tiny_tasks.BENCHMARKS["hellaswag"])
    _write_rows("lambada.jsonl", tiny_tasks.BENCHMARKS["lambada"])
    _write_rows("rte/train.jsonl", tiny_tasks.TRAIN[:8])
    _write_rows("rte/dev.jsonl", tiny_tasks.VALIDATION)
