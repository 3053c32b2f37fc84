"""A layer plan: its indexing, and that running it equals a model that was rebuilt in that order."""

import json

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from rebuilt import rebuilt

import interp
from interp import NormscopeError, Plan
from interp.layer_plans.plan import VARIANTS
from interp.layer_plans.running import final, finals
from interp.models.architecture.kernels import FastProducts
from interp.models.lens.model import Model

DEEP = {"num_hidden_layers": 6}
TOKENS = torch.randint(5, tiny.VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))
layers = st.integers(0, tiny.LAYERS - 1)
plans = st.lists(layers | st.lists(layers, min_size=1, max_size=3), min_size=1, max_size=5).map(Plan)


@pytest.mark.parametrize(
    ("name", "middle"),
    [
        ("skip", []),
        ("repeat", [6, 6, 6, 6, 6]),
        ("reverse", [8, 7, 6, 5, 4]),
        ("parallel", [[4, 5, 6, 7, 8]]),
        ("looped_parallel", [[4, 5, 6, 7, 8]] * 3),
        ("full_repeat", [4, 5, 6, 7, 8] * 3),
    ],
)
def test_the_indexing_is_that_of_the_authors_code(name, middle):
    assert list(Plan.variant(name, 12, 3)) == [0, 1, 2, 3, *middle, 9, 10, 11]


def test_the_papers_worked_cases_and_the_single_layer_variants():
    assert (len(Plan.variant("skip", 32, 13)), len(Plan.variant("skip", 32, 15))) == (27, 31)
    assert list(Plan.variant("single_skip", 4, 3)) == [0, 1, 2]
    assert list(Plan.variant("adjacent_switch", 4, 1)) == [0, 2, 1, 3]


def test_a_random_order_shuffles_only_the_middle_and_is_fixed_by_its_seed():
    orders = [list(Plan.variant("random", 12, 2, seed=seed)) for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert [*orders[2][:3], *sorted(orders[2][3:10]), *orders[2][10:]] == list(range(12))


def test_changing_one_layer_changes_nothing():
    for name in ("repeat", "reverse", "random", "parallel"):
        assert Plan.variant(name, 12, 5) == Plan(range(12))
    assert list(Plan.variant("looped_parallel", 6, 2, loops=4)) == [0, 1, 2, 3, 3, 3, 3, 4, 5]


@given(plans)
def test_a_plan_is_a_value(plan):
    assert {Plan(str(plan)), Plan(json.loads(str(plan))), Plan(plan), eval(repr(plan))} == {plan}


def test_a_drawing_has_a_mark_for_each_block_call():
    _, alone, parallel = Plan([0, [1, 2], 0]).plot().data
    assert (alone.x, alone.y, parallel.x, parallel.y) == ((0, 2), (0, 0), (1, 1), (1, 2))


@pytest.mark.parametrize("steps", [[], "[]", [0, []], [-1], [0.5], [True], [[0, [1]]], "0 1", 3, None, {0, 1}, ["0"]])
def test_a_misshapen_plan_is_refused_with_an_example(steps):
    with pytest.raises(NormscopeError, match=r"as in \[0, 1, \[2, 3\], 4\]"):
        Plan(steps)


def test_other_mistakes_list_what_is_valid(bridge):
    plan, model = Plan([0]), bridge()
    for mistake, message in [
        (lambda: Plan([0, 3]).logits(model, "a"), "layers are 0 to 2"),
        (lambda: Plan.variant("shuffle", 12, 1), "'skip', 'repeat'"),
        (lambda: Plan.variant("skip", 12, 6), "0 to 5"),
        (lambda: plan.logits("gpt2", "a"), r"interp\.load"),
        (lambda: plan.logits(model, ""), "empty"),
        (lambda: plan.logits(model, TOKENS + tiny.VOCAB), "0 to 399"),
        (lambda: plan.generate(model, tiny.P, max_new_tokens=60), "context of 64"),
        (lambda: plan.generate(model, "a", temperature=-1), "temperature"),
        (lambda: plan.generate(bridge("bert"), "a"), "masked"),
    ]:
        with pytest.raises(NormscopeError, match=message):
            mistake()


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_the_identity_is_exact_and_each_variant_equals_a_rebuilt_model(bridge, family):
    model, plain = bridge(family, **DEEP), tiny.plain(family, **DEEP).double()
    before = model(TOKENS, use_cache=False)  # A cache changes the memory layout, and so the last bit.
    for name in VARIANTS:
        plan = Plan.variant(name, 6, 1, loops=2)
        found = plan.logits(model, TOKENS)
        torch.testing.assert_close(found, rebuilt(plain, list(plan))(TOKENS).logits, rtol=1e-5, atol=1e-4)
        assert (found - before).abs().max() > 0.01
    assert torch.equal(Plan(range(6)).logits(model, TOKENS), before)
    assert torch.equal(model(TOKENS, use_cache=False), before)


@pytest.mark.parametrize("family", tiny.CAUSAL)
@torch.no_grad()
def test_cached_generation_equals_uncached_and_a_rebuilt_model(bridge, family):
    steps, model = [0, [1, 2], [1, 2], 0, 2], bridge(family)
    literal, tokens = rebuilt(tiny.plain(family).double(), steps), tiny.ids(tiny.P)
    for _ in range(6):
        tokens = torch.cat([tokens, literal(tokens).logits[:, -1:].argmax(-1)], 1)
    plan = Plan(steps)
    assert plan.generate(model, tiny.P, max_new_tokens=6) == tiny.tokenizer().decode(tokens[0, -6:])
    sampled = [
        plan.generate(model, tiny.P, max_new_tokens=6, temperature=1, seed=seed, use_cache=cache)
        for seed, cache in ((0, True), (0, False), (1, True))
    ]
    assert sampled[0] == sampled[1] != sampled[2]


@given(several=st.lists(plans, min_size=1, max_size=4))
def test_a_sweep_runs_each_block_once_on_each_prefix_and_changes_no_number(bridge, several):
    model, calls = Model(bridge()), []
    runner = model.runner
    block = runner.block
    with torch.no_grad():
        embedded = runner.embed(TOKENS)
        literal = {plan: final(model, plan, *embedded) for plan in several}
        runner.block = lambda *args: calls.append(1) or block(*args)
        found = dict(finals(model, several, *embedded))
    assert found.keys() == literal.keys()
    assert all(torch.equal(found[plan], literal[plan]) for plan in several)
    needed = {(plan._steps[:k], layer) for plan in several for k, step in enumerate(plan._steps) for layer in step}
    assert len(calls) == len(needed)


def test_an_overflow_is_refused_although_the_logits_would_be_finite(folder):
    model = interp.load(folder("gpt2-ln-free"))
    model.add_hook("blocks.1.hook_resid_post", lambda tensor, hook: tensor * 1e7)
    assert model(TOKENS).isfinite().all()
    for call in (Plan([0, 1]).logits, Plan([0, 1]).generate):
        with pytest.raises(NormscopeError, match="overflows"):
            call(model, "a b")


@torch.no_grad()
def test_the_faster_products_change_only_the_rounding():
    torch.manual_seed(0)
    x, bias, fused = torch.randn(2, 40, 320), torch.randn(320), torch.randn(320, 960)
    weight, linear = torch.nn.Parameter(fused[:, 320:640].T), torch.nn.functional.linear
    with FastProducts():
        found = [linear(x, weight, bias), linear(x, weight) + bias, linear(x, weight.clone(), bias)]
        other = torch.addmm(bias, x[0], weight)
    for product in found:
        torch.testing.assert_close(product.double(), x.double() @ weight.double().T + bias, rtol=0, atol=1e-3)
    torch.testing.assert_close(other.double(), x[0].double() @ weight.double() + bias, rtol=0, atol=1e-3)
