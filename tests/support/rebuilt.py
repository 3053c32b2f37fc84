"""The literal twin of a layer plan: a plain transformers model whose list of blocks is physically rebuilt."""

import copy

import torch

BLOCKS = {
    "gpt2": "transformer.h",
    "gpt_neox": "gpt_neox.layers",
    "llama": "model.layers",
    "bert": "bert.encoder.layer",
    "roberta": "roberta.encoder.layer",
}


class Averaged(torch.nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = torch.nn.ModuleList(blocks)

    def forward(self, *args, **kwargs):
        return torch.stack([block(*args, **kwargs) for block in self.blocks]).mean(0)


def rebuilt(plain, steps):
    """`steps` is a list such as [0, [1, 2]]. The copy has no key-value cache, which transformers keeps by layer."""
    model = copy.deepcopy(plain)
    path = BLOCKS.get(model.config.model_type, BLOCKS["llama"])
    old = model.get_submodule(path)
    new = [Averaged([old[layer] for layer in step]) if isinstance(step, list) else old[step] for step in steps]
    model.set_submodule(path, torch.nn.ModuleList(new))
    if kinds := getattr(model.config, "layer_types", None):  # Each step keeps its own layer's sliding window.
        model.config.layer_types = [kinds[step[0] if isinstance(step, list) else step] for step in steps]
    model.config.num_hidden_layers, model.config.use_cache = len(new), False
    return model
