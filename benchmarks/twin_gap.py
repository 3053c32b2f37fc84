"""A twin's loss gap on outside text, as a mean over packed rows.

python benchmarks/twin_gap.py TEXT gpt2 gpt2:ln-free [MORE TWINS] [--rows 64 16]

The short rows are spread evenly over the file, and so are the long ones.
"""

import argparse

import numpy as np
import torch

import interp
from interp.data.corpus import join
from interp.data.units import Batch, Unit
from interp.models.model import Model, Tap

LENGTHS = (128, 1024)


def row_losses(model, stream, length, count):
    rows = stream[: len(stream) // length * length].reshape(-1, length)
    losses = []
    for chosen in np.linspace(0, len(rows) - 1, count).astype(int).reshape(-1, 1024 // length):
        batch = Batch.of([Unit(0, "", "", rows[index]) for index in chosen], model.device)
        final = model.capture(batch, [{"final": Tap("resid_post", [model.n_layers - 1])}])[0]["final"][0]
        pieces = zip(final[batch.predicting].split(128), batch.next_tokens[batch.predicting].split(128), strict=True)
        each = [torch.nn.functional.cross_entropy(model.readout.logits(r), t, reduction="none") for r, t in pieces]
        losses += torch.cat(each).view(len(chosen), -1).mean(1).tolist()
    return np.array(losses)


def report(name, model, stream, counts, baseline):
    """The first model that `baseline` meets is the original."""
    for length, count in zip(LENGTHS, counts, strict=True):
        with model.evaluating():
            losses = row_losses(model, stream, length, count)
        gaps = losses - baseline.setdefault(length, losses)
        print(
            f"{name}: {count} rows of {length}: loss {losses.mean():.3f}, gap {gaps.mean():+.3f} "
            f"(standard error {gaps.std(ddof=1) / count**0.5:.3f}, median {np.median(gaps):+.3f}, "
            f"worst {gaps.max():+.3f})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--rows", nargs=2, type=int, default=(64, 16), help="Short, in eights, and long.")
    given, baseline = parser.parse_args(), {}
    for name in given.names:
        model = Model(interp.load(name))
        report(name, model, join(enumerate(interp.read_texts(given.text)), model.encoder), given.rows, baseline)
