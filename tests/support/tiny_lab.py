"""Small transformers with random weights, in which every gain, bias and scalar is far from its initial value."""

import tiny
import torch

from interp.models.formats.toy_files import write_small
from interp.models.toy.transformer import SmallTransformer, ToyConfig

VARIANTS = {
    "layernorm": {},
    "post": {"placement": "post"},
    "post-dyt": {"placement": "post", "norm": "dyt"},
    "rmsnorm": {"norm": "rmsnorm", "init": "gpt2"},
    "dyt": {"norm": "dyt", "attention_alpha": 0.8},
    "hardtanh": {"norm": "dyt", "squash": "hardtanh", "learn_alpha": False},
    "sigmoid": {"norm": "dyt", "squash": "sigmoid", "embedding_scale": False},
    "identity": {"norm": "dyt", "squash": "identity"},
    "fixup": {"norm": "fixup"},
    "skipinit": {"norm": "skipinit"},
    "sigma_reparam": {"norm": "sigma_reparam"},
}


@torch.no_grad()
def small(variant, **changes):
    sizes = {"width": 16, "depth": 2, "heads": 2, "context": 64, "vocab_size": tiny.VOCAB}
    model, random = SmallTransformer(ToyConfig(**sizes | VARIANTS[variant] | changes)), torch.Generator()
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn(parameter.shape, generator=random)
    return model.eval()


def save(model, folder):
    write_small(model, tiny.tokenizer().backend_tokenizer, folder)
    return folder
