"""A twin's loss gap on outside text, as a mean over packed rows.

python benchmarks/twin_gap.py TEXT gpt2 gpt2:ln-free [MORE TWINS] [--rows 64 16] [--figure gap.svg]

The short rows are spread evenly over the file, and so are the long ones. The figure draws each twin's gap against
the tokens that it read, beside the gap that Baroni et al. give for GPT-2 small.
"""

import argparse

import numpy as np
import plotly.graph_objects as go
import torch

import interp
from interp.data.batches import Batch, Unit
from interp.data.corpus import join
from interp.models.lens.model import Model, Tap
from interp.results.figures.style import COLOURS, FAINT, TEMPLATE

LENGTHS = (128, 1024)
PUBLISHED = 0.067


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
    """The first model that `baseline` meets is the original. Yields each length's gap and its standard error."""
    for length, count in zip(LENGTHS, counts, strict=True):
        with model.evaluating():
            losses = row_losses(model, stream, length, count)
        gaps = losses - baseline.setdefault(length, losses)
        error = gaps.std(ddof=1) / count**0.5
        print(
            f"{name}: {count} rows of {length}: loss {losses.mean():.3f}, gap {gaps.mean():+.3f} "
            f"(standard error {error:.3f}, median {np.median(gaps):+.3f}, "
            f"worst {gaps.max():+.3f})",
            flush=True,
        )
        yield gaps.mean(), error


def draw(twins, path):
    """`twins` maps the tokens read to what `report` yielded."""
    tokens, figure = sorted(twins), go.Figure(layout={"template": TEMPLATE, "width": 640, "height": 360})
    for index, length in enumerate(LENGTHS):
        gaps, errors = zip(*(twins[count][index] for count in tokens), strict=True)
        bars = {"array": errors, "thickness": 1}
        figure.add_scatter(x=tokens, y=gaps, error_y=bars, name=f"Rows of {length:,}", line_color=COLOURS[index])
    label = {"text": "  Baroni et al., after 157 million tokens", "textposition": "start", "yanchor": "top"}
    figure.add_hline(PUBLISHED, line={"dash": "dash", "color": FAINT, "width": 1}, label=label)
    figure.update_xaxes(title="Tokens read", type="log", tickvals=tokens, ticktext=[f"{x:,}" for x in tokens])
    figure.update_yaxes(title="Loss gap (nats), ± standard error", rangemode="tozero")
    figure.update_layout(margin={"t": 10, "r": 10, "b": 10, "l": 10}, legend={"x": 1, "xanchor": "right"})
    figure.write_image(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--rows", nargs=2, type=int, default=(64, 16), help="Short, in eights, and long.")
    parser.add_argument("--figure")
    given, baseline, twins = parser.parse_args(), {}, {}
    for name in given.names:
        model = Model(interp.load(name))
        stream = join(enumerate(interp.read_texts(given.text)), model.encoder)
        found = list(report(name, model, stream, given.rows, baseline))
        if model.origin.twin:
            twins[model.origin.twin["tokens_read"]] = found
    if given.figure:
        draw(twins, given.figure)
