"""`sink_causes` against edits to a plain transformers model in float64, a document at a time."""

import copy

import numpy as np
import pytest
import tiny
import torch

import analyses
import interp

TEXTS = [tiny.TEXTS[index] for index in (0, 1, 4)]
LAYERS = 4  # The residual is read after layer 1, and the attention in layers 1 and 2.


def literal(model, blocks, tokens):
    """The summed loss, the sink, and the residual after layer 1."""
    residuals = []
    with (
        torch.no_grad(),
        blocks[1].register_forward_hook(lambda _, __, y: residuals.append(y[0] if isinstance(y, tuple) else y)),
    ):
        out = model(tokens, output_attentions=True)
    loss = torch.nn.functional.cross_entropy(out.logits[0, :-1], tokens[0, 1:], reduction="sum")
    return loss, torch.stack(out.attentions[1:3])[:, 0, :, tokens.shape[1] // 2 :, 0].mean(), residuals[0][0]


def silence(writer, neurons):
    def hook(_, inputs):
        x = inputs[0].clone()
        x[:, 0, neurons] = 0
        return x

    writer.register_forward_pre_hook(hook)


def freeze(model, untouched, tokens):
    """Each LayerNorm divides by the σ that it has in the untouched model."""
    scales = {}
    norms = {name: norm for name, norm in untouched.named_modules() if isinstance(norm, torch.nn.LayerNorm)}
    hooks = [
        norm.register_forward_pre_hook(
            lambda norm, x, name=name: scales.update({name: (x[0].var(-1, False, True) + norm.eps).sqrt()})
        )
        for name, norm in norms.items()
    ]
    untouched(tokens)
    for hook in hooks:
        hook.remove()
    for name in norms:
        model.get_submodule(name).register_forward_hook(
            lambda norm, x, _, name=name: (x[0] - x[0].mean(-1, True)) / scales[name] * norm.weight + norm.bias
        )


@torch.no_grad()
def edited_gpt2(plain, intervention, channels, writers):
    model, width = copy.deepcopy(plain), tiny.WIDTH
    if intervention == "position":
        model.transformer.wpe.weight[0] = model.transformer.wpe.weight[1]
    for layer, block in enumerate(model.transformer.h):
        qkv = block.attn.c_attn
        if intervention in ("query bias", "both biases"):
            qkv.bias[:width] = 0
        if intervention in ("norm bias", "both biases"):
            qkv.bias[:width] -= block.ln_1.bias @ qkv.weight[:, :width]
        if intervention == "channels":
            qkv.weight[channels, width : 2 * width] = 0
        if intervention == "writers":
            silence(block.mlp.c_proj, [neuron for own, neuron in writers if own == layer])
    return model


def first_token(model, blocks, writer):
    """The mean residual at position 0, and what each neuron of layers 0 and 1 writes along it."""
    written = [[], []]

    def keep(layer):
        block = blocks[layer]
        norm = getattr(block, "post_feedforward_layernorm", None)

        def hook(linear, inputs, output):
            weight = linear.weight.T if isinstance(linear, torch.nn.Linear) else linear.weight
            factor = norm.weight / (output[0, 0].square().mean() + norm.variance_epsilon).sqrt() if norm else 1
            written[layer].append(inputs[0][0, 0, :, None] * weight * factor)

        return block.get_submodule(writer).register_forward_hook(hook)

    with keep(0), keep(1):
        mean = torch.stack([literal(model, blocks, tiny.ids(text))[2][0] for text in TEXTS]).mean(0)
    return mean, torch.stack([torch.stack(own).mean(0) @ mean / mean.norm() for own in written])


def assert_finds(result, mean, values, rtol):
    channels, writers = (result.tables[name][:20] for name in ("channels", "writers"))
    assert channels["channel"].tolist() == mean.abs().argsort(descending=True)[:20].tolist()
    np.testing.assert_allclose(channels["value"], mean[channels["channel"].tolist()], rtol=rtol)
    best = values.flatten().topk(20)
    places = [divmod(index, values.shape[1]) for index in best.indices.tolist()]
    assert writers["neuron"].tolist() == [f"m{layer}.n{neuron}" for layer, neuron in places]
    np.testing.assert_allclose(writers["value"], best.values, rtol=rtol)
    return channels["channel"][:3].tolist(), places[:8]


@pytest.mark.parametrize("norms", ["live", "frozen"])
def test_each_intervention_is_the_same_edit_to_a_plain_gpt2(bridge, norms):
    plain = tiny.plain(num_hidden_layers=LAYERS).double()
    result = analyses.sink_causes(bridge(num_hidden_layers=LAYERS), TEXTS, norms=norms)
    channels, writers = assert_finds(result, *first_token(plain, plain.transformer.h, "mlp.c_proj"), 1e-9)
    table, expected = result.tables["interventions"], []
    assert len(table) == 7
    for intervention in table["intervention"]:
        runs = []
        for tokens in map(tiny.ids, TEXTS):
            model = edited_gpt2(plain, intervention, channels, writers)
            if norms == "frozen":
                freeze(model, plain, tokens)
            loss, sink, residual = literal(model, model.transformer.h, tokens)
            runs.append([loss, sink, residual[0].norm(), tokens.shape[1] - 1])
        loss, sink, norm, predictions = np.mean(runs, 0)
        expected.append([sink, norm, loss / predictions])
    sink, norm, loss = np.transpose(expected)
    found = table[["attention", "sink_left", "first_norm", "loss_change"]].T
    np.testing.assert_allclose(found, [sink, 100 * sink / sink[0], norm, loss - loss[0]], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(("family", "own"), [("llama", []), ("olmo2", ["query bias"])])
def test_a_rotary_family_gets_the_interventions_that_its_weights_allow(bridge, family, own):
    plain = tiny.plain(family, num_hidden_layers=LAYERS).double()
    result = analyses.sink_causes(bridge(family, num_hidden_layers=LAYERS), TEXTS)
    table = result.tables["interventions"].set_index("intervention")
    assert table.index.tolist() == ["none", *own, "channels", "writers"]
    channels, writers = assert_finds(result, *first_token(plain, plain.model.layers, "mlp.down_proj"), 1e-4)
    for intervention in ("channels", "writers"):
        model = copy.deepcopy(plain)
        for layer, block in enumerate(model.model.layers):
            if intervention == "channels":
                block.self_attn.k_proj.weight.data[:, channels] = 0
            else:
                silence(block.mlp.down_proj, [neuron for at, neuron in writers if at == layer])
        sinks = [literal(model, model.model.layers, tiny.ids(text))[1] for text in TEXTS]
        assert table["attention"][intervention] == pytest.approx(np.mean(sinks), rel=1e-4)


def test_it_names_the_later_tokens_that_have_the_huge_channels(tmp_path):
    plain, comma = tiny.plain(), tiny.ids(",")[0, 0]
    plain.transformer.wpe.weight.data[0, 7] = plain.transformer.wte.weight.data[comma, 7] = 1000
    result = analyses.sink_causes(tiny.save(plain, tmp_path), [tiny.P, "John gave a drink to Mary", "a"], channels=1)
    huge = result.tables["tokens"].query("huge")
    assert result.tables["channels"].query("chosen")["channel"].tolist() == [7]
    assert (huge["position"] == 0).sum() == 2
    assert huge.query("position > 0")["token"].tolist() == [","]
    assert tiny.value(result, "later_huge") == 0.5
    assert any("one token are left out (1)" in note for note in result.notes)


def test_what_it_cannot_measure_is_refused(bridge, folder):
    for options, message in [
        ({"layers": [3]}, "no layer 3"),
        ({"channels": 1000}, "channels=1000 is more than"),
        ({"max_tokens": 1}, "two or more tokens"),
    ]:
        with pytest.raises(interp.NormscopeError, match=message):
            analyses.sink_causes(bridge(), TEXTS, **options)
    hooked = interp.load(folder())
    hooked.add_hook("blocks.0.hook_mlp_out", lambda tensor, hook: tensor * 2)
    with pytest.raises(interp.NormscopeError, match="your hook on"):
        analyses.sink_causes(hooked, TEXTS)


def test_gpt2s_sink_outlives_its_huge_vector_only_under_live_norms(gpt2):
    result = analyses.sink_causes({"gpt2": gpt2}, max_docs=2, max_tokens=16, norms="both")
    assert result.tables["channels"]["channel"][:3].tolist() == [447, 138, 378]
    assert set(result.tables["writers"]["neuron"][:3]) == {"m2.n666", "m2.n1825", "m2.n3034"}
    assert tiny.value(result, "writers_first_norm", "gpt2") < 0.2 * tiny.value(result, "first_norm", "gpt2")
    assert tiny.value(result, "writers_sink_left", "gpt2") > 95
    assert tiny.value(result, "writers_sink_left", "gpt2 (frozen norms)") < 80
