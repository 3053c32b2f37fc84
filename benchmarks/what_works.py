"""Every analysis that takes a checkpoint, on six real ones, at a very small size. Prints a table.

python benchmarks/what_works.py OUT [MODEL ...]

A cell says "Yes" if the whole summary is finite and the result saves and opens. Anything but a refusal is a crash.
The results of each analysis are then compared and drawn, in OUT/report.html.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import analyses
import interp
from interp.data.texts import SAMPLE
from interp.errors import UnsupportedError
from interp.results.page import write_page

MODELS = [
    "gpt2",
    "distilgpt2",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M",
    "bert-base-uncased",
    "roberta-base",
]
OPENINGS = [" ".join(text.split()[:10]) for text in interp.read_texts(SAMPLE)]
LABELLED = [{"sentence": text, "label": number % 2} for number, text in enumerate(OPENINGS)]
TEXT, ONE_PLAN = {"texts": OPENINGS[:3], "max_tokens": 12}, {"variants": "skip", "starts": 1}
PAIRS = {"pairs": interp.ioi(2)}
INPUTS = {
    **dict.fromkeys(("patching", "score"), PAIRS),
    "ablate": PAIRS | {"heads": [(1, 1)]},
    "edge_patching": PAIRS | {"estimator": "gradient"},
    "explore": {"prompt": OPENINGS[0]},
    "faithfulness": PAIRS | {"circuit": ["input->m0", "m0->logits"], "random": 1},
    "head_behaviour": {"max_docs": 2, "max_tokens": 13},
    "path_patching": PAIRS,
    "self_repair": PAIRS | {"heads": [(1, 1)]},
    "layer_order": TEXT | {"variants": ["skip", "parallel"], "starts": 1},
    "benchmarks": {"tasks": {"lambada": [{"text": text} for text in OPENINGS[:3]]}} | ONE_PLAN,
    "layer_finetuning": {"train": LABELLED[:4], "validation": LABELLED[4:8], "epochs": 1} | ONE_PLAN,
}
NAMES = [name for name in analyses.__all__ if name not in ("custom", "norm_training")]


def cells(model, out, results, reasons):
    label = model.split("/")[-1]
    bridge = interp.load(model, device="cpu")
    for name in NAMES:
        try:
            result = getattr(analyses, name)({label: bridge}, **INPUTS.get(name, TEXT))
        except UnsupportedError as error:
            reasons.append(f"{name}, {error}")
            yield "Refused"
        else:
            results[name].append(interp.load_result(result.save(out / label / name)))
            yield "Yes" if np.isfinite(result.summary["value"]).all() else "Not finite"


if __name__ == "__main__":
    out, models = Path(sys.argv[1]), sys.argv[2:] or MODELS
    results, reasons = defaultdict(list), []
    columns = [list(cells(model, out, results, reasons)) for model in models]
    print("| Analysis |", " | ".join(model.split("/")[-1] for model in models), "|\n|---" + "|---" * len(models) + "|")
    for name, *row in zip(NAMES, *columns, strict=True):
        print(f"| `{name}` |", " | ".join(row), "|")
    print("", *reasons, sep="\n", flush=True)
    first, *others = (interp.compare(*own) for own in results.values())
    write_page(out / "report.html", [first], "the openings of the model-written sample", {}, others)
