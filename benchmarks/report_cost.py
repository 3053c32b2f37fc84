"""The report's five first analyses together, beside one plain forward pass with logits on the same tokens.

python benchmarks/report_cost.py [DOCUMENTS] [MODEL]

The default is the input of `make report`: 32 documents of 128 tokens. Both sides run in batches of 1,024 tokens, on a
model that is already loaded. The five are timed from the call to the finished results, intervals included.
normscope takes its large products through oneDNN, so the forward pass is timed with those kernels too.
"""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import wraps

import torch

import interp
from analyses.cli.report import questions
from interp.data.batches import batches
from interp.models.architecture.kernels import FastProducts
from interp.models.lens import model as models
from interp.runner import answer_all

SETUP, PER_TOKEN = "once", "for the tokens"
spent = Counter()


def timed(function, *account):
    @wraps(function)
    def call(*arguments):
        started = time.perf_counter()
        value = function(*arguments)
        value = list(value) if isinstance(value, Iterator) else value
        spent[account] += time.perf_counter() - started
        return value

    return call


def instrumented(question):
    name, make = question.presentation.name, type(question).probe

    def probe(self, context):
        found = timed(make, name, SETUP)(self, context)
        for method, kind in (("observe", PER_TOKEN), ("revisit", PER_TOKEN), ("tables", SETUP)):
            setattr(found, method, timed(getattr(found, method), name, kind))
        return found

    type(question).probe = probe
    return question


@torch.no_grad()
def forward(bridge, units):
    started = time.perf_counter()
    for batch in batches(units, torch.device("cpu"), None):
        bridge(batch.tokens, attention_mask=batch.real.long(), use_cache=False)
    return time.perf_counter() - started


if __name__ == "__main__":
    documents, name = [*sys.argv[1:], None, None][:2]
    bridge = interp.load(name or "gpt2", device="cpu")
    five = questions(models=bridge, norms="live", max_tokens=128, max_docs=int(documents or 32))[0]
    source = five[0].source()
    units = source.tokenise(models.Model(bridge).encoder).units
    models.Model.capture = timed(models.Model.capture, "the shared pass", PER_TOKEN)
    models.weights_digest = timed(models.weights_digest, "hashing the weights", SETUP)

    forward(bridge, units[:1])
    before = forward(bridge, units)
    started = time.perf_counter()
    answer_all([instrumented(question) for question in five], source=source)
    together = time.perf_counter() - started
    plain = (before + (after := forward(bridge, units))) / 2

    with FastProducts():
        fast = forward(bridge, units)

    spent["the rest", SETUP] = together - spent.total()
    tokens = sum(len(unit.tokens) for unit in units)
    print(f"{tokens:,} tokens, {torch.get_num_threads()} threads. Forward pass: {before:.1f} s and {after:.1f} s.")
    print(f"{'In forward passes':22}{PER_TOKEN:>16}{SETUP:>8}")
    for part in dict.fromkeys(part for part, _ in spent):
        print(f"{part:22}{spent[part, PER_TOKEN] / plain:16.2f}{spent[part, SETUP] / plain:8.2f}")
    sums = [sum(seconds for (_, at), seconds in spent.items() if at == kind) / plain for kind in (PER_TOKEN, SETUP)]
    print(f"{'all':22}{sums[0]:16.2f}{sums[1]:8.2f}")
    print(f"The five together: {together:.1f} s, {together / plain:.2f} forward passes. The target is 2.5.")
    print(f"A forward pass with normscope's kernels: {fast:.1f} s. The five are {together / fast:.2f} of those.")
