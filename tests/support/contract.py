"""A small call to each analysis that takes checkpoints, for the tests that hold of all of them."""

import pytest
import tiny
import tiny_tasks
import torch

import analyses
from analyses.declaration import declarations


def sizes(model, tokens):
    names = [f"blocks.{layer}.hook_out" for layer in range(model.cfg.n_layers)]
    _, cache = model.run_with_cache(tokens, names_filter=names)
    return {"size": torch.stack([cache[name].abs().mean().cpu() for name in names])}


#: Every analysis that takes checkpoints is tested. These need more than `texts` or `pairs`, or are slow without it.
OPTIONS = {
    "ablate": {"heads": [(1, 1), (2, 0)]},
    "benchmarks": {"tasks": {"lambada": tiny_tasks.BENCHMARKS["lambada"]}, "plans": [0, 2]},
    "custom": {"measure": sizes},
    "edge_patching": {"steps": 2, "screen": 4, "audit": 2, "drawn": 100},
    "faithfulness": {"circuit": ["input->m0", "m0->a1.h2<v>", "a1.h2->logits", "m0->logits"], "random": 1},
    "self_repair": {"heads": [(0, 1), (2, 0)], "top_share": 0.2},
    "explore": {"prompt": tiny.P, "answer": " Mary", "wrong": " John"},
    "head_behaviour": {"max_docs": 3, "max_tokens": 13},
    # A hook on an MLP's output belongs to no source token, so the layer that is hooked below is left out.
    "ff_maps": {"layers": [1, 2]},
    "layer_finetuning": {"train": tiny_tasks.TRAIN[:8], "validation": tiny_tasks.VALIDATION, "head_only": True},
    "layer_order": {"variants": ["reverse", "looped_parallel"], "loops": [1, 2]},
}
#: The analyses that must answer for a masked language model too. The others must refuse one.
ANSWER_MASKED = {"attention_sinks", "custom", "ff_maps", "first_token_norms", "layer_finetuning", "layer_order"}
ANSWER_MASKED |= {"layer_similarity", "norm_curves", "norm_placement"}
#: These run each head apart, outside the model's own blocks, so they refuse a model that has hooks.
REFUSE_HOOKS = {"edge_patching", "faithfulness", "path_patching", "self_repair"}
PARAMETERS = {name: declared.parameters for name, declared in declarations().items() if "models" in declared.parameters}
every_analysis = pytest.mark.parametrize("name", PARAMETERS)
every_hookable = pytest.mark.parametrize("name", [name for name in PARAMETERS if name not in REFUSE_HOOKS])


def main_input(name):
    """`texts` or `pairs`, whichever the analysis takes first, or None."""
    return next((key for key in PARAMETERS[name] if key in ("texts", "pairs")), None)


def ask(name, models, **options):
    inputs = {"texts": {"texts": tiny.TEXTS}, "pairs": {"pairs": tiny.PAIRS}, None: {}}[main_input(name)]
    return getattr(analyses, name)(models, **inputs | OPTIONS.get(name, {}) | options)
