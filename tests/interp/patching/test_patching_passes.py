"""Patching's fast passes against one literal patch per forward pass, in float64."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from literal_patching import SHORT, SITES, Literal, pair, sites_of, table
from questions import question

import analyses
import interp
from interp.models.lens.model import Model
from interp.patching import sites as every
from interp.patching.estimators import PairedRuns, PatchingSetup
from interp.patching.partial_passes import PartialPasses
from interp.patching.sites import Patches

KINDS = ["norms", "attention", "activation"]


def tolerance(family):
    """Even in float64, transformers' Llama and its kin round to float32 in their norms and their softmax."""
    return 1e-10 if family.startswith(("gpt2", "neox")) else 2e-5


@pytest.mark.parametrize(
    ("family", "by_position"),
    [
        *((family, False) for family in [*tiny.CAUSAL, "gemma2", "gemma3", "olmo2"]),
        ("gpt2", True),
        ("neox", True),
        ("llama", True),
    ],
)
def test_every_site_equals_a_literal_patch_and_a_literal_gradient(bridge, family, by_position):
    model, sites = bridge(family), list("zqkv") if by_position else sites_of(family)
    result = analyses.patching(model, SHORT, site=sites, by_position=by_position)
    literals = [Literal(model, given) for given in SHORT]
    for index, site in enumerate(sites):
        number = index % len(SHORT)
        literal = literals[number]
        for column, method in (("exact", literal.exact), ("attribution", literal.gradient)):
            literal.check(table(result, column, site=site, pair=number), method, site, 6, tolerance(family))


def test_the_cells_that_are_skipped_have_no_effect(bridge):
    model = bridge()
    result, literal = analyses.patching(model, SHORT[2:], site=SITES[:5]), Literal(model, SHORT[2])
    skipped = result.tables["effects"].query("how == 'no effect'")
    assert ((skipped["layer"] == tiny.LAYERS - 1) & (skipped["position"] == 2)).sum() == 4
    assert (skipped[["exact", "attribution"]] == 0).all(axis=None)
    assert max(abs(literal.exact(row.site, row.layer, row.position)) for row in skipped.itertuples()) < 1e-12


@pytest.mark.parametrize("metric", ["logit_difference", "log_probability", "kl"])
def test_each_metric_in_both_directions(bridge, metric):
    result = analyses.patching(bridge(), SHORT, metric=metric, direction="both")
    for reverse, direction in enumerate(["clean_to_corrupt", "corrupt_to_clean"]):
        literal, where = Literal(bridge(), SHORT[1], metric, reverse), {"pair": 1, "direction": direction}
        literal.check(table(result, **where), literal.exact, "resid_pre")
        literal.check(table(result, "attribution", **where), literal.gradient, "resid_pre")
        # The third pair differs in one token, so patching that token's embedding is the source run itself.
        assert table(result, "exact_normalised", pair=2, direction=direction)[0, 2, -1] == pytest.approx(1)


@settings(max_examples=5)
@given(st.lists(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=6), min_size=2, max_size=3))
def test_any_mixture_of_lengths_and_differences_equals_the_literal_patch(bridge, choices):
    """With no BOS, so that a pair can differ at its very first token."""
    pairs = [pair(*("".join((" Mary", " John")[c[side]] for c in row) for side in (0, 1))) for row in choices]
    result = analyses.patching(bridge("neox"), pairs, bos=False, estimator=None)
    for number, given_pair in enumerate(pairs):
        literal = Literal(bridge("neox"), given_pair, bos="")
        for cell, effect in table(result, pair=number).loc[[1]].items():
            assert effect == pytest.approx(literal.exact("resid_pre", *cell), abs=1e-10)


def runs(model, pairs, **design):
    view = Model(model)
    units = question().options.prompts(pairs).tokenise(view.encoder).units
    return PairedRuns(PartialPasses(view, units), PatchingSetup(directions=["clean_to_corrupt"], **design))


@pytest.mark.parametrize("family", tiny.CAUSAL)
@pytest.mark.parametrize("metric", ["logit_difference", "kl"])
@torch.no_grad()
def test_with_every_step_linearised_the_exact_effect_is_the_estimate(bridge, family, metric):
    model, sites = bridge(family), sites_of(family)
    run = runs(model, SHORT, sites=sites, metric=metric, estimators=["gradient"], by_position=True, linearised=True)
    for site, estimate in run.estimates("clean_to_corrupt")["gradient"].items():
        number, layer, column, part = run.differs("clean_to_corrupt", site).nonzero().T
        patches = Patches.of_cells(every.SITES[site], number, column, layer, part)
        expected = estimate[number, layer, column, part]
        found = run.exact("clean_to_corrupt", patches, KINDS + ["metric"] * (metric == "kl"))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)
        assert (run.exact("clean_to_corrupt", patches) - expected).abs().max() > 1e-9


def expansion(literal, function, inputs, output):
    """Hooks that replace `function` by its first-order expansion about the base run, by central differences."""
    seen = {}

    def replace(_, hook):
        about = [literal.bases[name] for name in inputs]
        step = [1e-6 * (seen[name] - x) for name, x in zip(inputs, about, strict=True)]
        ahead, behind = (function(*(x + sign * dx for x, dx in zip(about, step, strict=True))) for sign in (1, -1))
        return function(*about) + (ahead - behind) / 2e-6

    return [*((name, lambda x, hook, name=name: seen.update({name: x})) for name in inputs), (output, replace)]


def test_each_cause_equals_a_literal_expansion(bridge):
    model, plain = bridge(), tiny.plain().double().transformer
    result, literal = analyses.patching(model, SHORT, causes=True), Literal(model, SHORT[0])

    def attention(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    hooks = {"norms": expansion(literal, plain.ln_f, ["ln_final.hook_in"], "ln_final.hook_out")}
    hooks |= {"attention": [], "activation": []}
    for layer, block in enumerate(plain.h):
        at = f"blocks.{layer}."
        for name, norm in (("ln1", block.ln_1), ("ln2", block.ln_2)):
            hooks["norms"] += expansion(literal, norm, [f"{at}{name}.hook_in"], f"{at}{name}.hook_out")
        hooks["attention"] += expansion(literal, attention, [f"{at}attn.hook_{x}" for x in "qkv"], f"{at}attn.hook_z")
        hooks["activation"] += expansion(literal, block.mlp.act, [f"{at}mlp.hook_pre"], f"{at}mlp.hook_post")
    for kind in KINDS:
        found = table(result, f"linear_{kind}", pair=0)
        literal.check(found, literal.exact, "resid_pre", tolerance=1e-7, hooks=hooks[kind])

    effects = result.tables["effects"]
    error = {
        name: (effects[name] - effects["attribution"]).abs().sum() for name in effects.filter(regex="^linear|^exact$")
    }
    shares = {kind: 100 * (1 - error[f"linear_{kind}"] / error["exact"]) for kind in KINDS}
    for cause, share in (shares | {"interaction": 100 - sum(shares.values())}).items():
        assert tiny.value(result, f"share_{cause}") == pytest.approx(share)


def test_frozen_norms_cause_none_of_the_error(bridge):
    result = analyses.patching(bridge("gpt2-ln-free"), SHORT, causes=True)
    assert tiny.value(result, "share_norms") == pytest.approx(0, abs=1e-6)
    assert abs(tiny.value(result, "share_attention")) > 1


def test_integrated_gradients_average_along_the_embeddings_and_converge_there(bridge):
    result, literal = analyses.patching(bridge(), SHORT, estimator="integrated", steps=2), Literal(bridge(), SHORT[0])
    name, change = literal.change("resid_pre", 0)

    def integrated(*cell):
        return np.mean(
            [literal.gradient(*cell, hooks=[(name, lambda x, hook, t=t: x + t * change)]) for t in (0.25, 0.75)]
        )

    literal.check(table(result, "attribution", pair=0), integrated, "resid_pre")
    fine = analyses.patching(bridge(), SHORT[2:], estimator="integrated", steps=60)
    assert table(fine, "attribution_normalised")[0, 2, -1] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.filterwarnings("ignore:A forward hook edited hook_scale")
def test_relp_equals_its_rules_written_as_hooks(bridge, family):
    model, seen = bridge(family), {}
    result, literal = analyses.patching(model, SHORT, estimator="relp", site=["mlp_out", "z"]), Literal(model, SHORT[0])

    def neurons(post, hook):
        if family == "gpt2":
            return seen["pre"] * (post / seen["pre"]).detach()
        gate, linear = seen["pre"], seen["pre_linear"]
        product = gate * gate.sigmoid().detach() * linear
        return product / 2 + product.detach() / 2

    hooks = [(lambda name: name.endswith("hook_scale"), lambda scale, hook: scale.detach())]
    for layer in range(tiny.LAYERS):
        for name in ["pre"] + ["pre_linear"] * (family == "llama"):
            hooks.append((f"blocks.{layer}.mlp.hook_{name}", lambda x, hook, name=name: seen.update({name: x})))
        hooks.append((f"blocks.{layer}.mlp.hook_post", neurons))
    for site in ("mlp_out", "z"):
        found = table(result, "attribution", pair=0, site=site)
        literal.check(found, literal.gradient, site, 6, tolerance(family), hooks=hooks)


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "gemma3", "olmo2"])
@pytest.mark.parametrize("by_position", [False, True])
def test_atp_star_is_the_true_change_in_z_times_its_gradient(bridge, family, by_position):
    model, options = bridge(family), {"estimator": ["atp_star", "gradient"], "by_position": by_position, "exact": False}
    result, literal = analyses.patching(model, SHORT, site=list("qkv"), **options), Literal(model, SHORT[1])

    def through_softmax(site, layer, position, head):
        (name, change), z, seen = literal.change(site, layer, position, head), f"blocks.{layer}.attn.hook_z", []
        literal.score([(name, lambda x, hook: x + change), (z, lambda x, hook: seen.append(x.detach()))])
        size = torch.zeros((), dtype=change.dtype, requires_grad=True)
        return torch.autograd.grad(literal.score([(z, lambda x, hook: x + size * (seen[0] - x))]), size)[0].item()

    for site in "qk":
        found = table(result, "attribution", pair=1, site=site, estimator="atp_star")
        literal.check(found, through_softmax, site, 4, tolerance(family))
    assert table(result, "attribution", site="v", estimator="atp_star").equals(
        table(result, "attribution", site="v", estimator="gradient")
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("site", ["z", "k"])
def test_heads_together_equal_one_pass_with_all_of_them_patched(bridge, family, site):
    heads, literal = [(2, 1), (0, 0), (1, 1), (1, 0)], Literal(bridge(family), SHORT[0])
    curve = analyses.patching(bridge(family), SHORT[:1], site=site, together=heads).tables["recovery"]
    hooks, alone = [], []
    for k, (layer, head) in enumerate(heads, 1):
        name = f"blocks.{layer}.attn.hook_{site}"
        index = torch.tensor([head])
        hooks.append((name, lambda x, hook, n=name, i=index: x.index_copy(2, i, literal.sources[n][:, :, i])))
        alone.append(literal.exact(site, layer, head=head))
        found = curve[curve["k"] == k].set_index("method")["effect"]
        assert found["exact"] == pytest.approx((literal.score(hooks) - literal.unpatched).item(), abs=tolerance(family))
        assert found["summed"] == pytest.approx(sum(alone), abs=tolerance(family))


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("site", ["resid_pre", "resid_mid", "resid_post"])
def test_a_whole_residual_site_recovers_the_gap(bridge, site, gradients):
    with torch.no_grad():
        run = runs(bridge(), SHORT[:1], sites=[site], metric="logit_difference")
    layers = torch.arange(tiny.LAYERS)
    whole = Patches.of_cells(every.SITES[site], 0 * layers, -1, layers, 0 * layers)
    with torch.set_grad_enabled(gradients):
        effects, values = run.exact("clean_to_corrupt", whole), run.values["clean_to_corrupt"]
        # Where only the last token differs, one position is the whole site.
        result = analyses.patching(bridge(), [pair(" to the John", " to the Mary")], site=site)
    torch.testing.assert_close(effects, (values["clean"] - values["corrupt"]).expand(tiny.LAYERS))
    assert table(result, "exact_normalised")[:, 3, -1].tolist() == pytest.approx([1] * tiny.LAYERS)


def test_gpt2s_attention_scale_by_depth_is_followed(bridge):
    model = bridge(scale_attn_by_inverse_layer_idx=True)
    result, literal = analyses.patching(model, SHORT[:1]), Literal(model, SHORT[0])
    literal.check(table(result), literal.exact, "resid_pre")
    assert not result.notes


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_hooks_that_index_and_mix_positions_apply_to_every_pass(folder, family):
    model, sites = interp.load(folder(family), dtype="float64"), sites_of(family)

    def in_place(x, hook):
        x[:, 1] *= 0.5

    model.add_hook("blocks.1.hook_resid_pre", in_place)
    model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: x + x.mean(1, keepdim=True))
    model.add_hook("ln_final.hook_out", lambda x, hook: x - 0.3 * x[:, -2:-1])
    result, literal = analyses.patching(model, SHORT, site=sites), Literal(model, SHORT[0])
    for site in sites:
        literal.check(table(result, site=site, pair=0), literal.exact, site, 4)
        literal.check(table(result, "attribution", site=site, pair=0), literal.gradient, site, 4)
    assert table(result, site="mlp_out", pair=0)[0, 0, -1] != 0


def test_a_pytorch_hook_or_a_swapped_module_is_not_ignored(folder):
    model = interp.load(folder(), dtype="float64")
    with model.blocks[1].mlp.register_forward_hook(lambda module, inputs, output: output * 1.0001):
        literal = Literal(model, SHORT[0])
        literal.check(table(analyses.patching(model, SHORT[:1])), literal.exact, "resid_pre")
    model.blocks[1].mlp.original_component.dropout = torch.nn.Tanh()
    result, literal = analyses.patching(model, SHORT[:1]), Literal(model, SHORT[0])
    literal.check(table(result), literal.exact, "resid_pre")
    assert "does not compute what a plain GPT-2" in result.notes[0]


@pytest.mark.parametrize(
    ("point", "hook", "options", "message"),
    [
        ("blocks.0.hook_mlp_out", lambda x, hook: None, {"causes": True}, "causes=True rewrites the steps"),
        ("blocks.0.hook_mlp_out", lambda x, hook: None, {"estimator": "relp"}, "your hooks on blocks.0.mlp.hook_out"),
        ("unembed.hook_out", lambda x, hook: None, {}, "hook on the unembedding would be ignored"),
        ("blocks.0.hook_mlp_out", lambda x, hook: x + torch.randn_like(x), {}, "they are random"),
        ("blocks.0.hook_mlp_out", lambda x, hook: torch.cat([0 * x[:1], x[1:]]), {}, "place in the batch"),
    ],
)
def test_a_hook_that_cannot_apply_is_refused(folder, point, hook, options, message):
    model = interp.load(folder())
    model.add_hook(point, hook)
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.patching(model, SHORT, **options)
