"""`analyses.intervene` against hooks that are written out, and against known answers on GPT-2."""

import json

import numpy as np
import pytest
import tiny
import torch
from literal_patching import SHORT, hook_name, pair
from literal_tasks import LiteralTask, means
from tiny import value

import analyses
import interp
from analyses.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:A forward hook edited hook_scale")

VECTOR = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
NAMED = [
    pair(f"{start} Mary to the", f"{start} John to the", roles={"NAME": " Mary"})
    for start in (" a", " the", " and the", " to a the")
]


def prompt(row, name="clean"):
    return tiny.ids(tiny.END + row[name])


def activation(model, tokens, site, layer):
    return model.run_with_cache(tokens)[1][hook_name(model, site, layer)].detach()


@torch.no_grad()
def literal(model, row, changes, frozen=False):
    """The change in the logit difference. `changes` has (site, layer, x -> what is added to x)."""
    logits, untouched = model.run_with_cache(prompt(row))
    hooks = [(name, lambda x, hook: untouched[hook.name]) for name in untouched if frozen and "hook_scale" in name]
    hooks += [(hook_name(model, site, layer), lambda x, hook, f=f: x + f(x)) for site, layer, f in changes]
    change = (model.run_with_hooks(prompt(row), fwd_hooks=hooks) - logits)[0, -1]
    return (change[tiny.ids(row["answer"])] - change[tiny.ids(row["wrong"])]).item()


def at(position, vector):
    def change(x):
        added = torch.zeros_like(x)
        added[0, position] = vector.view(x.shape[2:])
        return added

    return change


def effects(result, **where):
    rows = result.tables["pairs"]
    for column, wanted in where.items():
        rows = rows[rows[column] == wanted]
    return rows["effect"].tolist()


def test_the_known_answers_on_gpt2(gpt2):
    row = {"clean": "Mary went home early because", "corrupt": "John went home early because"}
    she, he = gpt2.to_tokens(" she he", prepend_bos=False)[0]
    vector = gpt2.embed.weight[she] - gpt2.embed.weight[he]
    cases = [
        (interp.Add(vector, layer=6, at=-1), {"strengths": -10}, [-2.19098, -2.15031]),
        (interp.Replace(vector, layer=6), {"ablation": "zero"}, [3.13626, 3.10774]),
        (interp.Replace(vector, layer=6), {"ablation": "corrupt"}, [-0.289253, -0.275628]),
        (interp.Replace("m0.n1457"), {"ablation": "corrupt"}, [-0.49708, -0.664534]),
    ]
    shared = {"pairs": [row | {"answer": " she", "wrong": " he"}], "norms": "both"}
    for edit, options, expected in cases:
        result = analyses.intervene(gpt2, edits=edit, random=0, **shared, **options)
        assert effects(result) == pytest.approx(expected, abs=2e-4)
    neurons = analyses.patching(gpt2, site="neurons", direction="corrupt_to_clean", **shared)
    found = neurons.tables["neurons"].query("layer == 0 and neuron == 1457")["exact"]
    assert found.tolist() == pytest.approx(cases[-1][2], abs=2e-4)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("family", "tolerance"), [("gpt2", 1e-9), ("llama", 1e-5), ("gemma2", 5e-5)])
def test_edits_together_equal_hooks_at_every_strength(bridge, family, tolerance, hooked):
    model, unit = bridge(family), VECTOR / VECTOR.norm()
    edits = [
        interp.Add(VECTOR, site="mlp_out", layer=[0, 1], at="NAME"),
        interp.Replace(VECTOR.numpy(), layer=2, at=[-1, -2]),
        interp.Replace(["L1H2", "m1.n5"], at=-1),
    ]
    with model.hooks([("blocks.0.hook_in", lambda x, hook: None)] * hooked):
        options = {"strengths": [0, -2, 0.5], "ablation": "corrupt", "norms": "both", "random": 1}
        result = analyses.intervene({"m": model}, NAMED, edits=edits, **options)
    assert effects(result, strength=0) == [0] * 8
    assert any("analyses.intervene" in note for note in result.notes) == hooked
    row = NAMED[2]
    z, neurons, stream = (
        activation(model, prompt(row, "corrupt"), *key) for key in (("z", 1), ("neurons", 1), ("resid_pre", 2))
    )

    def towards(source, strength, *index):
        def change(x):
            added = torch.zeros_like(x)
            added[0, -1, *index] = strength * (source - x)[0, -1, *index]
            return added

        return change

    def along(x, strength):
        return (
            strength * ((stream - x) @ unit)[..., None] * unit * (torch.arange(x.shape[1]) >= x.shape[1] - 2)[:, None]
        )

    for s, label in ((-2, "m"), (0.5, "m"), (0.5, "m (frozen norms)")):
        changes = [("mlp_out", layer, at(-3, s * VECTOR)) for layer in (0, 1)]
        changes += [("z", 1, towards(z, s, 2)), ("neurons", 1, towards(neurons, s, 5))]
        expected = literal(model, row, [*changes, ("resid_pre", 2, lambda x, s=s: along(x, s))], label != "m")
        assert effects(result, checkpoint=label, strength=s, pair=2) == pytest.approx([expected], abs=tolerance)
    assert value(result, "effect", "m") == pytest.approx(np.mean(effects(result, checkpoint="m", strength=0.5)))


def test_a_pair_is_steered_by_the_mean_difference_of_the_other_groups(bridge):
    model, rows = bridge(), [row | {"group": group} for row, group in zip(NAMED, "aabc", strict=True)]
    differences = torch.stack(
        [
            (
                activation(model, prompt(row), "resid_pre", 1)
                - activation(model, prompt(row, "corrupt"), "resid_pre", 1)
            )[0, -3]
            for row in rows
        ]
    )
    edit = interp.Add(interp.MeanDifference(rows, at="NAME"), layer=1, at=-1)
    result = analyses.intervene(model, rows, edits=edit, random=0)
    others = [[2, 3], [2, 3], [0, 1, 3], [0, 1, 2]]
    expected = [
        literal(model, row, [("resid_pre", 1, at(-1, differences[own].mean(0)))])
        for row, own in zip(rows, others, strict=True)
    ]
    assert effects(result) == pytest.approx(expected)
    assert result.tables["vectors"]["value"].tolist() == pytest.approx(differences.mean(0).tolist())
    with pytest.raises(interp.NormscopeError, match="never scores a direction that it helped to fit"):
        analyses.intervene(model, rows[:2], edits=interp.Add(interp.MeanDifference(rows[:2]), layer=1))


def test_random_directions_are_as_long_as_the_vector(bridge):
    """In an LN-free model's last stream the effect is linear, so its mean square over directions is known."""
    model, edit = bridge("gpt2-ln-free"), lambda vector: interp.Add(vector, site="resid_post", layer=2, at=-1)
    result = analyses.intervene(model, SHORT[2:], edits=edit(VECTOR), random=2000)
    axes = [literal(model, SHORT[2], [("resid_post", 2, at(-1, axis))]) for axis in torch.eye(tiny.WIDTH).double()]
    expected = VECTOR.square().sum().item() * np.mean(np.square(axes))
    assert np.mean(result.tables["random"]["effect"] ** 2) == pytest.approx(expected, rel=0.1)


def test_a_mean_ablation_on_text(bridge):
    model, texts = bridge(), tiny.TEXTS[:2]
    result = analyses.intervene(model, texts, edits=interp.Replace(["m1", (2, 3)]))
    source = means(model, [tiny.ids(text) for text in texts])
    expected = LiteralTask(model, tiny.ids(texts[1]), source, "loss").exact(("mlp_out", 1, -1, -1), ("z", 2, -1, 3))
    assert result.tables["documents"]["effect"][1] == pytest.approx(expected)
    assert value(analyses.ablate(model, texts, heads=["m1", "2.3"]), "effect") == pytest.approx(value(result, "effect"))


def test_a_position_mean_is_taken_by_role_over_the_corrupt_prompts(bridge):
    model = bridge()
    mean = torch.stack([activation(model, prompt(row, "corrupt"), "mlp_out", 0)[0, -3] for row in NAMED]).mean(0)
    result = analyses.intervene(model, NAMED, edits=interp.Replace("m0", at="NAME"), ablation="position_mean")
    expected = [literal(model, row, [("mlp_out", 0, lambda x: at(-3, mean - x[0, -3])(x))]) for row in NAMED]
    assert effects(result) == pytest.approx(expected)


@pytest.mark.parametrize(("clean", "corrupt"), [(" Anastasia", " John"), (" John", " Anastasia")])
def test_unequal_spans_align_at_their_last_token(bridge, clean, corrupt):
    model, row = bridge(), pair(f" a{clean} to the", f" a{corrupt} to the")
    assert prompt(row).shape != prompt(row, "corrupt").shape

    def aligned(source, part):
        def change(x):
            added = torch.zeros_like(x)
            added[0, -3:, *part] = source[0, -3:, *part] - x[0, -3:, *part]
            return added

        return change

    mlp, z = (activation(model, prompt(row, "corrupt"), *key) for key in (("mlp_out", 0), ("z", 1)))
    ablated = analyses.ablate(model, [row], heads="m0", ablation="corrupt")
    assert value(ablated, "effect") == pytest.approx(literal(model, row, [("mlp_out", 0, aligned(mlp, []))]))
    patched = analyses.patching(model, [row], site=["z", "mlp_out"], direction="both").tables["effects"]
    patched = patched.set_index(["direction", "site", "layer"]).sort_index()
    head = patched.loc["corrupt_to_clean", "z", 1].set_index("head")["exact"][2]
    assert head == pytest.approx(literal(model, row, [("z", 1, aligned(z, [2]))]))
    swapped, own = row | {"clean": row["corrupt"]}, activation(model, prompt(row), "mlp_out", 0)
    name = patched.loc["clean_to_corrupt", "mlp_out", 0]["exact"].iloc[-3]
    assert name == pytest.approx(literal(model, swapped, [("mlp_out", 0, lambda x: at(-3, own[0, -3] - x[0, -3])(x))]))
    with pytest.raises(interp.NormscopeError, match="same number of tokens"):
        analyses.edge_patching(model, [row])


def test_prompts_that_align_in_two_ways_are_refused(bridge):
    with pytest.raises(interp.NormscopeError, match="either of two partners"):
        analyses.ablate(bridge(), [pair(" a the the to", " a the to")], heads="m0", ablation="corrupt")


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (lambda: interp.Add(VECTOR[:5], layer=0), "5 entries, but resid_pre is 32 wide"),
        (lambda: interp.Add(VECTOR, layer=[0, 3]), "no layer 3"),
        (lambda: interp.Add(VECTOR, layer=0, at="S2"), "not a role"),
        (lambda: interp.Add(interp.MeanDifference(NAMED, at="S2"), layer=0), "not a role"),
        (lambda: interp.Add(VECTOR), "needs layer="),
        (lambda: interp.Add(VECTOR * np.nan, layer=0), "NaN"),
        (lambda: interp.Replace(0 * VECTOR, layer=0), "no direction"),
        (lambda: interp.Replace("m0.n128"), "no neuron m0.n128"),
        (lambda: VECTOR, "must be an interp.Add"),
        (list, "Give edits="),
    ],
)
def test_a_mistake_is_refused_before_the_weights_are_read(folder, monkeypatch, edits, message):
    monkeypatch.setattr("interp.runner.checkpoints.Model", None)
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.intervene(folder(), NAMED, edits=edits())


def test_resuming_tells_two_vectors_apart(bridge, tmp_path, capsys):
    def effect(vector):
        return value(analyses.intervene(bridge(), NAMED, edits=interp.Add(vector, layer=1), resume=tmp_path), "effect")

    first = effect(VECTOR)
    assert effect(VECTOR) == first
    assert "Resuming" in capsys.readouterr().err
    assert effect(-VECTOR) != pytest.approx(first)


def test_the_command_line_gives_what_python_does(folder, tmp_path):
    task = tmp_path / "task.jsonl"
    task.write_text("\n".join(map(json.dumps, NAMED)))
    edit = json.dumps({"add": {"pairs": str(task), "at": "NAME"}, "layer": 1, "at": -1})
    flags = ["--pairs", str(task), "--edits", edit, "--strengths", "-1", "2", "--out", str(tmp_path / "out")]
    assert main(["intervene", str(folder()), *flags]) == 0
    same = interp.Add(interp.MeanDifference(NAMED, at="NAME"), layer=1, at=-1)
    expected = analyses.intervene(folder(), NAMED, edits=same, strengths=[-1, 2])
    assert effects(interp.load_result(tmp_path / "out")) == pytest.approx(effects(expected))
