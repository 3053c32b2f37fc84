"""What folding the frozen norms away does to speed, and whether float16 then works.

python benchmarks/twin_folded.py gpt2:ln-free

Times are of the blocks and the unembedding in plain transformers, as ratios to the twin with its frozen norms.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import torch

import interp
from interp.data.corpus import join
from interp.data.texts import SAMPLE, load_texts
from interp.loading.checkpoints import locate
from interp.models.architecture.description import Architecture
from interp.models.formats.checkpoint import read_model
from interp.models.lens.model import encoder_for

ROUNDS = 5


@torch.no_grad()
def main(name, scratch):
    located = locate(name)
    folders = {"frozen": located.weights_folder(), "folded": interp.fold_norms(name, out=scratch / "folded")}
    models = {label: read_model(folder, label, torch.float32)[0] for label, folder in folders.items()}
    stream = join(load_texts(SAMPLE, limit=16).items(), encoder_for(Architecture(located.config), located.tokenizer))
    rows = torch.tensor(stream[:512]).long().view(-1, 128)
    for tokens in (rows[:1, :1], rows[:2]):
        best = dict.fromkeys(models, float("inf"))
        for _ in range(ROUNDS):
            for label, model in models.items():
                best[label] = min(best[label], timeit.timeit(lambda: model(tokens), number=1))  # noqa: B023
        print(f"{tokens.numel()} tokens: folded takes {best['folded'] / best['frozen']:.2f} of the time")
    expected = models["frozen"](rows).logits.log_softmax(-1)
    for dtype in (torch.float32, torch.float16):
        found = read_model(folders["folded"], "folded", dtype)[0](rows).logits.float().log_softmax(-1)
        print(f"folded in {dtype}: KL from the twin {(expected.exp() * (expected - found)).sum(-1).mean():.2g}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
