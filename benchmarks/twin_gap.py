"""How much higher each model's loss is than the first one's, on outside text.

python benchmarks/twin_gap.py TEXT gpt2 gpt2:ln-free gpt2:control [--rows 64 16] [--figure gap.svg]

Packed rows are spread evenly over the file. Openings are the first 16 tokens of its first 64 documents that long.
The short facts are model-written, and are not those of the fidelity card.
"""

import argparse
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch

import interp
from interp.data.batches import Unit, batches
from interp.data.corpus import join
from interp.models.lens.model import Model, Tap
from interp.results.figures.export import write_figures
from interp.results.figures.style import COLOURS, PLOTLY_TEMPLATE

LONG = "Rows of 1,024 tokens"
#: Baroni et al.'s LN-free GPT-2 small minus GPT-2 itself, on the filtered Pile. Like a twin's gap, that is measured
#: from the original, on text of a kind that the model was not trained on.
PUBLISHED = 0.086
#: The first token of each one's last word is scored.
FACTS = """
    Margaret Thatcher; Nelson Mandela; Vladimir Putin; Angela Merkel; Isaac Newton; Leonardo da Vinci; Marilyn Monroe;
    Alexander Graham Bell; Buenos Aires; Kuala Lumpur; Rio de Janeiro; Papua New Guinea; Saudi Arabia; Abu Dhabi;
    Mount Everest; Niagara Falls; The Statue of Liberty; The Gulf of Mexico; The Sistine Chapel; The Taj Mahal;
    Romeo and Juliet; Alice in Wonderland; Beauty and the Beast; The Grapes of Wrath; Pirates of the Caribbean;
    Of Mice and Men; The Chicago White Sox; The Toronto Maple Leafs; The Pittsburgh Steelers; Manchester United;
    The Securities and Exchange Commission; The Centers for Disease Control; The North Atlantic Treaty Organization;
    The Environmental Protection Agency; Microsoft co-founder Bill Gates; Tesla chief executive Elon Musk;
    Oliver Twist by Charles Dickens; Moby Dick by Herman Melville; Spring, summer, autumn and winter;
    September, October, November; Mercury, Venus, Earth; First, second, third; Nashville, Tennessee; Anchorage, Alaska;
    Cairo, Egypt; Sodium chloride; Peanut butter and jelly; Ladies and gentlemen
"""


def inputs(texts, encoder, short, long):
    stream, starts = join(enumerate(texts), encoder), (encoder.encode(x, 16)[:16] for x in texts)
    openings = np.array(list(islice((ids for ids in starts if len(ids) == 16), 64)))

    def packed(length, count):
        rows = stream[: len(stream) // length * length].reshape(-1, length)
        return rows[np.linspace(0, len(rows) - 1, count).astype(int)]

    kinds = {LONG: packed(1024, long), "Rows of 128 tokens": packed(128, short), "Openings": openings}
    kinds["Openings after a BOS"] = np.insert(openings, 0, encoder.separator, axis=1)
    return {kind: rows for kind, rows in kinds.items() if len(rows)}


def row_losses(model, rows, last=False):
    losses = np.zeros(len(rows))
    for batch in batches([Unit(number, "", "", row) for number, row in enumerate(rows)], model.device, None):
        final = model.capture(batch, [{"final": Tap("resid_post", [model.n_layers - 1])}])[0]["final"][0]
        pieces = zip(final[batch.predicting].split(128), batch.next_tokens[batch.predicting].split(128), strict=True)
        each = [torch.nn.functional.cross_entropy(model.readout.logits(r), t, reduction="none") for r, t in pieces]
        by_row = torch.cat(each).view(len(batch.units), -1).cpu()
        losses[[unit.number for unit in batch.units]] = by_row[:, -1] if last else by_row.mean(1)
    return losses


def fact_losses(model):
    encoder, losses = model.encoder, []
    for prompt, _, answer in (fact.strip().rpartition(" ") for fact in FACTS.split(";")):
        ids = [encoder.opening, *encoder.encode(prompt), encoder.continuation(prompt, f" {answer}")[0]]
        losses.append(row_losses(model, np.array([ids]), last=True)[0])
    return np.array(losses)


def draw(table, path):
    figure = go.Figure(layout={"template": PLOTLY_TEMPLATE, "width": 760, "height": 340, "scattermode": "group"})
    for colour, (name, rows) in zip(COLOURS, table.groupby("model", sort=False), strict=False):
        bars = {"array": rows["error"], "thickness": 1}
        figure.add_scatter(x=rows["input"], y=rows["gap"], error_y=bars, name=name, mode="markers", marker_color=colour)
    marker = {"symbol": "diamond-open", "color": "black"}
    figure.add_scatter(x=[LONG], y=[PUBLISHED], name="Baroni et al., on the Pile", mode="markers", marker=marker)
    figure.update_yaxes(title="Loss minus the original's (nats)", rangemode="tozero")
    figure.update_layout(margin={"t": 10, "r": 10, "b": 10, "l": 10}, legend={"orientation": "h", "y": 1.12})
    figure.update_layout(scattergap=0.5)
    write_figures({Path(path): figure}, "screen")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--rows", nargs=2, type=int, default=(64, 16), help="Of 128 tokens, and of 1,024.")
    parser.add_argument("--figure")
    given, baseline, found = parser.parse_args(), {}, []
    for name in given.names:
        model = Model(interp.load(name))
        kinds = inputs(interp.read_texts(given.text), model.encoder, *given.rows)
        with model.evaluating():
            measured = {kind: row_losses(model, rows) for kind, rows in kinds.items()}
            measured["Short facts"] = fact_losses(model)
        for kind, losses in measured.items():
            gaps = losses - baseline.setdefault(kind, losses)
            error = gaps.std(ddof=1) / len(gaps) ** 0.5
            found.append((name, kind, losses.mean(), gaps.mean(), error, np.median(gaps), gaps.max()))
    table = pd.DataFrame(found, columns=["model", "input", "loss", "gap", "error", "median", "worst"])
    print(table.to_string(index=False, float_format="{:.3f}".format))
    if given.figure:
        draw(table[table["model"] != given.names[0]], given.figure)
