"""`direct_effect` on 2,048 tokens of GPT-2, beside TransformerLens's cache-and-stack route, which gives only DLA.

    python benchmarks/direct_effect.py [--kernel default]

Both sides multiply matrices with the same kernel: PyTorch's default, or oneDNN. Each has one small call first, untimed.
"""

import argparse
from contextlib import nullcontext

import numpy as np
from measure import measure

LENGTH, ROWS = 512, 4


def texts(model):
    import interp
    from interp.data.texts import SAMPLE

    ids = model.tokenizer(" ".join(interp.read_texts(SAMPLE)), add_special_tokens=False, verbose=False)["input_ids"]
    return [
        model.tokenizer.decode(ids[start : start + 2 * LENGTH]) for start in range(0, 2 * LENGTH * ROWS, 2 * LENGTH)
    ]


def ours(onednn):
    import torch

    import analyses
    import interp

    torch.backends.mkldnn.enabled = onednn
    model, analysis = interp.load("gpt2", device="cpu"), analyses.direct_effect
    rows = texts(model)
    analysis(model, rows[:1], max_tokens=8)
    return lambda: analysis(model, rows, max_tokens=LENGTH).tables["heads"]["dla"].to_numpy()


def transformer_lens(onednn):
    import torch

    import interp
    from interp.models.architecture.kernels import FastProducts

    torch.backends.mkldnn.enabled = onednn
    model = interp.load("gpt2", device="cpu")
    tokens = model.to_tokens(texts(model), prepend_bos=False)[:, :LENGTH]
    # Without this mode the cache leaves out the final norm's gain. Folding the value bias would move it out of heads.
    model.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)

    @torch.no_grad()
    def work(tokens=tokens):
        with FastProducts() if onednn else nullcontext():
            _, cache = model.run_with_cache(tokens, names_filter=lambda name: name.endswith(("hook_z", "hook_scale")))
        heads = cache.stack_head_results(layer=-1, apply_ln=True)
        directions = model.tokens_to_residual_directions(tokens[:, 1:])
        return torch.einsum("hrpd,rpd->h", heads[:, :, :-1], directions).numpy() / tokens[:, 1:].numel()

    work(tokens[:1, :8])
    return work


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", choices=["default", "onednn"], default="default")
    onednn = parser.parse_args().kernel == "onednn"
    (fast, small, found), (slow, large, expected) = measure(ours, onednn), measure(transformer_lens, onednn)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    print(f"normscope, DLA and direct effect: {fast:.1f} s, {small:.2f} GB")
    print(f"TransformerLens, DLA alone:       {slow:.1f} s, {large:.2f} GB")
    print(f"{slow / fast:.1f} times as fast, in {small / large:.0%} of the memory; the two agree on every head's DLA")
