"""LayerNorm, RMSNorm, DyT and a frozen norm, eager and compiled, as ratios to LayerNorm in the same run.

python benchmarks/norm_layers.py [DEVICE]

The frozen norm is the published LN-free format, which is still a LayerNorm. Compiling on a CPU needs a C++ compiler.
"""

import statistics
import sys
import time

import torch
from torch import nn

from interp.models.architecture.dyt import DyT

TOKENS, WIDTH, ROUNDS, CALLS = 1024, 768, 15, 10
DEVICE = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")


def layers():
    frozen = nn.LayerNorm(WIDTH, eps=1e12)
    nn.init.constant_(frozen.weight, 1e6)
    return {"LayerNorm": nn.LayerNorm(WIDTH), "RMSNorm": nn.RMSNorm(WIDTH, 1e-5), "DyT": DyT(WIDTH), "frozen": frozen}


def seconds(layer, x, slope):
    """Of the forward pass, and of forward and backward together. One compiled graph serves both."""
    found = []
    for backward in (False, True):
        started = time.perf_counter()
        for _ in range(CALLS):
            y = layer(x)
            if backward:
                torch.autograd.grad(y, [x, *layer.parameters()], slope)
        if x.is_cuda:
            torch.cuda.synchronize()
        found.append((time.perf_counter() - started) / CALLS)
    return found


if __name__ == "__main__":
    x, slope = torch.randn(TOKENS, WIDTH, device=DEVICE, requires_grad=True), torch.randn(TOKENS, WIDTH, device=DEVICE)
    cases = {(name, "eager"): layer.to(DEVICE) for name, layer in layers().items()}
    for (name, _), layer in list(cases.items()):
        cases[name, "compiled"] = torch.compile(layer, dynamic=False)
        torch.testing.assert_close(cases[name, "compiled"](x), layer(x), rtol=1e-4, atol=1e-4)
    # The cases take turns, so that a slow spell falls on all of them. The first round is for warming up.
    rounds = [{case: seconds(layer, x, slope) for case, layer in cases.items()} for _ in range(ROUNDS + 1)][1:]
    print(f"{TOKENS} tokens of width {WIDTH}, float32, {DEVICE}, {torch.get_num_threads()} threads; medians")
    for case in cases:
        cells = []
        for index, title in enumerate(("forward", "with backward")):
            ours, peer = (
                statistics.median(row[key][index] for row in rounds) for key in (case, ("LayerNorm", "eager"))
            )
            cells.append(f"{title} {1e3 * ours:5.2f} ms, {ours / peer:4.2f} of eager LayerNorm")
        print(f"{' '.join(case):20}", "   ".join(cells))
