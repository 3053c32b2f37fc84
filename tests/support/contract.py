"""A small call to each analysis that takes checkpoints, for the tests that hold of all of them."""

import pytest
import tiny
import tiny_tasks
import torch

import analyses
import interp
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
    "intervene": {
        "edits": [interp.Add(torch.linspace(-1, 1, tiny.WIDTH), layer=1), interp.Replace(["a2.h0", "m1.n3"])],
        "strengths": [0.5, 1],
        "random": 2,
    },
    "head_behaviour": {"max_docs": 3, "max_tokens": 13},
    # A hook on an MLP's output belongs to no source token, so the layer that is hooked below is left out.
    "ff_maps": {"layers": [1, 2]},
    "layer_finetuning": {"train": tiny_tasks.TRAIN[:8], "validation": tiny_tasks.VALIDATION, "head_only": True},
    "layer_order": {"variants": ["reverse", "looped_parallel"], "loops": [1, 2]},
    "weight_circuits": {"tokens": 12},
}
#: The metrics of each analysis's summary, in order, under `OPTIONS` on one causal model. Add a new analysis here.
METRICS = {
    "ablate": "clean ablated effect",
    "attention_scores": "score attention nmae",
    "attention_sinks": "sink_rate sink_rate_per_query",
    "benchmarks": "lambada lambada_perplexity plan_1_lambada plan_1_lambada_perplexity",
    "confidence": "loss median_loss entropy ece",
    "custom": "size",
    "direct_effect": "logit nmae nmae_head_mean nmae_mlps",
    "edge_patching": "gap attribution_nmae verified_nmae missed_effect",
    "entropy_neurons": "loss total_effect frozen_effect control_effect norm_share entropy_change",
    "explore": "loss entropy probability logit_difference",
    "faithfulness": "model_score empty_score circuit_score faithfulness random_faithfulness",
    "ff_maps": "change_ff change_ff_residual change_ff_norm change_ff_with_norm change_ff_block mixing_Attn-W "
    "mixing_AttnRes-W mixing_Attn-N mixing_AttnRes-N mixing_ATB mixing_ATBLN mixing_ATBLNFF mixing_ATBLNFFRES "
    "ff_to_skip bias_share sum_residual",
    "first_token_norms": "first_norm_peak first_to_rest_peak",
    "head_behaviour": "previous_token duplicate_token induction sink",
    "intervene": "clean edited effect random_effect",
    "layer_finetuning": "accuracy loss",
    "layer_order": "loss reverse_loss_increase looped_parallel_loss_increase reverse_kl looped_parallel_kl "
    "reverse_agreement looped_parallel_agreement overflow",
    "layer_similarity": "middle_flattened middle_per_token",
    "logit_lens": "loss settling_depth mean_kl",
    "norm_curves": "tanh_r2 line_r2 tanh_r2_tails line_r2_tails tanh_r2_later line_r2_later tanh_r2_tails_later "
    "line_r2_tails_later",
    "norm_placement": "last_gradient last_to_first",
    "patching": "gap attribution_nmae rank_correlation top_k_recall",
    "path_patching": "gap",
    "score": "clean corrupt gap accuracy",
    "self_repair": "repaired repaired_by_heads repaired_by_mlps repaired_by_norm",
    "sink_causes": "loss attention first_norm later_huge writers_first_norm writers_sink_left channels_sink_left",
    "weight_circuits": "copying suppression",
    "writes": "length",
}
#: The flags that a subcommand cannot run without, beside its model and input. `test_contract.py` writes the files.
REQUIRED_FLAGS = {
    "ablate": ["--heads", "a1.h1"],
    "benchmarks": ["--tasks", "lambada=lambada.jsonl"],  # The default tasks are downloaded.
    "explore": ["--prompt", tiny.P],
    "faithfulness": ["--circuit", "circuit.json"],
    "intervene": ["--edits", '{"replace": "m0"}'],
    "layer_finetuning": ["--train", "examples.jsonl", "--validation", "examples.jsonl"],
}
#: The analyses that must answer for a masked language model too. The others must refuse one.
ANSWER_MASKED = {"attention_sinks", "custom", "ff_maps", "first_token_norms", "layer_finetuning", "layer_order"}
ANSWER_MASKED |= {"layer_similarity", "norm_curves", "norm_placement"}
#: These read the weights, or run each head outside the model's own blocks, so they refuse a model that has hooks.
REFUSE_HOOKS = {"edge_patching", "faithfulness", "path_patching", "self_repair", "sink_causes", "weight_circuits"}
PARAMETERS = {name: declared.parameters for name, declared in declarations().items() if "models" in declared.parameters}
every_analysis = pytest.mark.parametrize("name", PARAMETERS)
every_hookable = pytest.mark.parametrize("name", [name for name in PARAMETERS if name not in REFUSE_HOOKS])


def main_input(name):
    """`texts` or `pairs`, whichever the analysis takes first, or None."""
    return next((key for key in PARAMETERS[name] if key in ("texts", "pairs")), None)


def ask(name, models, **options):
    inputs = {"texts": {"texts": tiny.TEXTS}, "pairs": {"pairs": tiny.PAIRS}, None: {}}[main_input(name)]
    return getattr(analyses, name)(models, **inputs | OPTIONS.get(name, {}) | options)
