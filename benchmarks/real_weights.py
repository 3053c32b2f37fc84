"""A causal checkpoint's numbers from the analyses, beside the same numbers from plain transformers.

python benchmarks/real_weights.py EleutherAI/gpt-neo-125m ibm-granite/granite-4.0-350m
"""

import sys

import torch
import transformers

import analyses
import interp
from interp.data.texts import SAMPLE
from interp.models.architecture.description import Architecture

CLEAN = "When Mary and John went to the store, John gave a drink to"
PAIR = {"clean": CLEAN, "corrupt": CLEAN.replace("John gave", "Mary gave"), "answer": " Mary", "wrong": " John"}
TOKENS = 300  # More than GPT-Neo's window.
HEAD = 2


def value(result, metric):
    return result.summary.set_index("metric").loc[metric, "value"]


def ours(model, ids, layer):
    scored = analyses.score(model, [PAIR], bos=False)
    ablated = analyses.ablate(model, [PAIR], heads=[(layer, HEAD)], ablation="zero", bos=False)
    return {
        "loss": value(analyses.confidence(model, [ids], bos=False), "loss"),
        "clean": value(scored, "clean"),
        "corrupt": value(scored, "corrupt"),
        "one head zeroed": value(ablated, "ablated"),
    }


@torch.no_grad()
def theirs(plain, encode, ids, layer):
    architecture = Architecture(plain.config)
    (answer,), (wrong,) = encode(PAIR["answer"]), encode(PAIR["wrong"])

    def difference(prompt):
        logits = plain(torch.tensor([encode(prompt)])).logits[0, -1]
        return (logits[answer] - logits[wrong]).item()

    def zero_head(_, inputs):
        return inputs[0].index_fill(-1, torch.arange(architecture.d_head) + HEAD * architecture.d_head, 0)

    found = {"loss": plain(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()}
    found |= {"clean": difference(PAIR["clean"]), "corrupt": difference(PAIR["corrupt"])}
    path = f".{layer}.{architecture.family.attention.writer}"
    (writer,) = (module for name, module in plain.named_modules() if name.endswith(path))
    with writer.register_forward_pre_hook(zero_head):
        return found | {"one head zeroed": difference(PAIR["clean"])}


def compare(name):
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode(text):
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    ids, layer = encode(" ".join(interp.read_texts(SAMPLE)))[:TOKENS], plain.config.num_hidden_layers - 3
    expected = theirs(plain, encode, ids, layer)
    for metric, found in ours(interp.load(name, device="cpu"), ids, layer).items():
        print(f"{name}, {metric}: {found:.5f}, which is {abs(found - expected[metric]):.0e} from transformers'")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        compare(name)
