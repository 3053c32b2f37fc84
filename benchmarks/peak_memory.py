"""Peak memory of each analysis against the model's weights, at 128 tokens. The target is 1.25 × the weights + 1.5 GB.

    python benchmarks/peak_memory.py openai-community/gpt2-medium
    python benchmarks/peak_memory.py random-1b --dtype bfloat16

`random-1b` has the shape of Llama 3.2 1B and random weights, and is written once to out/random-1b. The peak is the
resident memory on Linux, with Python and the libraries. Each analysis has a process of its own, loads the checkpoint
by name, and does the least work that reaches its peak: one document or pair, and a few cells or layers.
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers

import analyses
import interp
from interp.data.texts import SAMPLE
from interp.loading.checkpoints import locate
from interp.models.formats.checkpoint import model_class
from interp.models.formats.converted import stock_like

TOKENS = 128
OF_TEXT = ("confidence", "direct_effect", "entropy_neurons", "attention_sinks", "first_token_norms")


def write_random(folder):
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = stock_like(config, transformers.AutoModelForCausalLM, torch.bfloat16).requires_grad_(False)
    noise = torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0)).mul(0.02).bfloat16()
    for shift, weight in enumerate(model.parameters()):
        for part in weight.view(-1).split(len(noise)) if weight.ndim == 2 else ():
            part.copy_(noise.roll(shift)[: len(part)])
        if weight.ndim == 1:
            weight.fill_(1)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder)


def ask(name, model, dtype):
    text, shared = " ".join(interp.read_texts(SAMPLE))[:5000], {"dtype": dtype, "device": "cpu", "max_tokens": TOKENS}
    if name == "load":
        interp.load(model, dtype=dtype, device="cpu")
    elif name == "patching":
        tokenizer = locate(model).tokenizer
        rest = tokenizer(text)["input_ids"][: TOKENS - 2]  # The prompts differ at once, so nothing is shared.
        clean, corrupt = (tokenizer(who)["input_ids"] + rest for who in (" Mary", " John"))
        pair = {"clean": clean, "corrupt": corrupt, "answer": " John", "wrong": " Mary"}
        analyses.patching(model, [pair], site="z", screen=1, audit=1, **shared)
    elif name == "ff_maps":
        analyses.ff_maps(model, [text], layers=[0, 1], **shared)
    else:
        getattr(analyses, name)(model, [text], **shared)


def peak_of(name, model, dtype):
    """In GB. A forked process starts without its parent's pages of the libraries, so they are added."""
    unshared = psutil.Process().parent().memory_info().rss - psutil.Process().memory_info().rss
    ask(name, model, dtype)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + max(0, unshared)) / 1e9


def apart(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", nargs="+", default=["load", *OF_TEXT, "patching", "ff_maps"])
    options = parser.parse_args()
    model = "out/random-1b" if options.model == "random-1b" else options.model
    if options.model == "random-1b" and not Path(model, "tokenizer.json").exists():
        apart(write_random, model)
    config = locate(model).config
    with torch.device("meta"):
        count = model_class(config).from_config(config).num_parameters()
    weights = count * getattr(torch, options.dtype).itemsize / 1e9
    limit = 1.25 * weights + 1.5
    print(f"{count / 1e6:,.0f}M parameters in {options.dtype}: {weights:.2f} GB. The target is {limit:.2f} GB.")
    for name in options.only:
        peak = apart(peak_of, name, model, options.dtype)
        print(f"{name:20}{peak:6.2f} GB{'' if peak <= limit else '  over the target'}", flush=True)


if __name__ == "__main__":
    main()
