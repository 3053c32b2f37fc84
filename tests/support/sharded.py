"""The analyses that shard. `test_sharding.py` calls `answers`, and also runs this file under `accelerate launch`."""

import os
import sys
from pathlib import Path

import tiny

import analyses
from analyses.cli import main
from interp.models.lens.model import Model

TEXTS = [*tiny.TEXTS, tiny.TEXTS[0]]
HEADS = {"site": ["z", "resid_pre"], "screen": 3, "audit": 2, "together": 2, "causes": True}
CASES = {
    "confidence": ("confidence", TEXTS, {}),
    "direct_effect": ("direct_effect", TEXTS, {}),
    "first_token_norms": ("first_token_norms", TEXTS, {}),
    "attention_sinks": ("attention_sinks", TEXTS, {}),
    "entropy_neurons": ("entropy_neurons", TEXTS, {}),
    "ff_maps": ("ff_maps", TEXTS, {"layers": [1]}),
    "layer_order": ("layer_order", TEXTS, {"variants": ["skip"]}),
    "layer_similarity": ("layer_similarity", TEXTS, {}),
    "screened": ("patching", tiny.PAIRS, HEADS),
    "edges": ("edge_patching", tiny.PAIRS, {"estimator": "gradient", "screen": 3, "audit": 2, "ablation": "mean"}),
    "paths": ("path_patching", tiny.PAIRS, {}),
    "faithfulness": ("faithfulness", tiny.PAIRS, {"circuit": ["input->m0", "m0->logits"]}),
    "self_repair": ("self_repair", TEXTS, {"heads": [(1, 2)], "top_share": 0.2}),
    # With one input, the second process has nothing to read.
    "one_pair": ("patching", tiny.PAIRS[:1], {}),
    "one_pair_edges": ("edge_patching", tiny.PAIRS[:1], {"estimator": "gradient", "screen": 3}),
    "one_document": ("entropy_neurons", TEXTS[:1], {}),
}


def answers(models):
    return {case: getattr(analyses, name)(models, data, **own) for case, (name, data, own) in CASES.items()}


if __name__ == "__main__":
    import interp

    out, *folders = sys.argv[1:]
    rank, models = os.environ["RANK"], [interp.load(folder, dtype="float64", device="cpu") for folder in folders]
    CASES["edges"][2]["resume"] = Path(out, "kept")  # Each process then keeps a journal of its own.
    for case, result in answers(models).items():
        result.save(Path(out, rank, case))

    read, capture = [], Model.capture
    Model.capture = lambda self, batch, taps: read.extend(u.number for u in batch.units) or capture(self, batch, taps)
    small = ["--brief", "--norms", "live", "--max-docs", "5"]
    status = main(["report", folders[0], *small, "--device", "cpu", "--out", f"{out}/report"])
    Path(out, rank, "read").write_text(str(sorted(read)))
    sys.exit(status)
