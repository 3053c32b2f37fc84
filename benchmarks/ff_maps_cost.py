"""The time and memory of `analyses.ff_maps` on GPT-2, beside the literal route and a forward pass in the same run.

python benchmarks/ff_maps_cost.py literal --docs 2              all scopes against the literal T×T×d computation
python benchmarks/ff_maps_cost.py forward --docs 16             the scopes before the FF against a forward pass
python benchmarks/ff_maps_cost.py memory --tokens 1024 --layers 11     the process's peak

Times are of the whole public call, with its statistics, intervals and hash of the weights. The literal route uses
the same kernel for its products as ours. --cpu-time counts CPU seconds, which suits one thread on a busy machine.
"""

import argparse
import resource
import time

import numpy as np
import torch

import analyses
import interp
from interp.data.batches import batches
from interp.data.corpus import Corpus
from interp.data.texts import SAMPLE
from interp.measures.activation_slopes import activation_of, slopes
from interp.measures.source_tokens import SourceSplitter
from interp.models.architecture.kernels import product
from interp.models.lens.block_activations import block_activations
from interp.models.lens.model import Model

QUERIES = 8  # The literal route is tiled too, so that it pays for its arithmetic and not for paging in 200 MB tensors.


def literal_maps(block, seen, activation, read, write):
    """Every pair's part as a vector, through both of the MLP's matrices."""
    norm, size = block.norm_before, len(seen.resid_pre)
    written, scale = seen.values @ block.W_O, norm.scale(seen.resid_pre + seen.attn_out)
    (slope,), tiles = slopes(activation, seen.mlp_pre), []
    for queries in torch.arange(size).split(QUERIES):
        added = torch.einsum("hij,hjd->ijd", seen.pattern[:, queries], written).contiguous()
        added[range(len(queries)), queries] += seen.resid_pre[queries]
        normed = norm.centre(added) * norm.gain / scale[queries, None]
        ff = write(read(normed).mul_(slope[queries, None]))
        tiles.append(torch.stack([parts.norm(dim=-1) for parts in (added, normed, ff, ff + added)]))
    return torch.cat(tiles, 1)


def timed(function, repeats):
    """The last answer, and the least time."""
    seconds = []
    for _ in range(repeats):
        start = clock()
        answer = function()
        seconds.append(clock() - start)
    return answer, min(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["literal", "forward", "memory"])
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--docs", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--layers", type=int, nargs="+")
    parser.add_argument("--scopes", default="all")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    torch.set_grad_enabled(False)
    model = Model(interp.load(given.model, device="cpu"))
    words, random = " ".join(interp.read_texts(SAMPLE)).split(), np.random.default_rng(0)
    texts = [
        " ".join(words[at : at + given.tokens]) for at in random.integers(len(words) - given.tokens, size=given.docs)
    ]
    units = Corpus(dict(enumerate(texts)), given.tokens, None, False, False).tokenise(model.encoder).units
    rows, layers = list(batches(units, model.device, None)), given.layers or range(model.n_layers)
    analyses.ff_maps(model.bridge, ["A few words."], layers=[0])  # Pages in the weights, and imports the analysis.
    options = {"layers": given.layers, "scopes": "before_ff" if given.what == "forward" else given.scopes}
    result, ours = timed(
        lambda: analyses.ff_maps(model.bridge, texts, max_tokens=given.tokens, **options), given.repeats
    )
    print(
        f"{given.docs} × {given.tokens} tokens, {len(layers)} layers, {torch.get_num_threads()} threads: {ours:.2f} s"
    )

    if given.what == "memory":
        print(f"Peak of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    elif given.what == "forward":
        for name, stop in (("with its logits", None), ("blocks only", model.n_layers)):
            _, theirs = timed(
                lambda stop=stop: [len(model.bridge(b.tokens, stop_at_layer=stop)) for b in rows], given.repeats
            )
            print(f"Forward pass, {name}: {theirs:.2f} s. Ours takes {ours / theirs:.2f} times that.")
    else:
        activation = activation_of(model.architecture)
        found = result.tables["maps"].query("doc == 0 and scope.str.startswith('ATB')")["norm"].to_numpy()

        def literal():
            maps = []
            for batch in rows:
                for at, each in block_activations(model, batch, layers):
                    block = SourceSplitter(model, at, activation)
                    read, write = product(block.readers[0].weight), block.from_neurons
                    maps.append([literal_maps(block, seen, activation, read, write) for seen in each])
            return maps

        maps, theirs = timed(literal, given.repeats)
        expected = torch.stack([each[0] for each in maps[: len(layers)]]).flatten().numpy()
        error = (abs(found - expected) / np.maximum(expected, 1e-12)).max()
        print(
            f"Literal, same kernel: {theirs:.2f} s, {theirs / ours:.2f} times ours. Relative difference ≤ {error:.1e}"
        )
