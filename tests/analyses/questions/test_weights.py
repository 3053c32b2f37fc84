"""`interp.weights`, `weight_circuits` and `writes`, against the model's own pass and whole matrices in float64."""

import numpy as np
import pytest
import tiny
import torch
from literal_heads import CAUSAL, activations, as_twin, outputs, with_clamps, with_dyt
from transformer_lens import FactoredMatrix

import analyses
import interp
from interp.measures import head_weights
from interp.models.architecture.folding import FoldedBlock
from interp.models.lens.model import Model

TOKENS = tiny.ids(tiny.END + "Then Mary met John. John waved at")


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=1e-5, atol=1e-5)


def sigma(model, name, x):
    """What a live norm divides by. Any other is in the weights."""
    norm = model.norms.get(name)
    if norm is None or norm.state != "live":
        return 1
    x = x.unflatten(-1, (-1, len(norm.weight)))
    spread = x.var(-1, correction=0) if norm.centres else x.square().mean(-1)
    return (spread + norm.epsilon).sqrt().repeat_interleave(len(norm.weight), -1)


@pytest.mark.parametrize("family", CAUSAL)
def test_folded_weights_give_the_models_own_activations(bridge, family):
    model, weights, layer = Model(bridge(family)), interp.weights(bridge(family)), 1
    sites = ["resid_pre", "q", "k", "v", "z", "attn_out", "mlp_post", "mlp_out", "resid_post"]
    every = activations(bridge(family), TOKENS, *sites)
    seen, block, prefix = (
        {site: every[site][layer].flatten(1) for site in sites},
        model.block(layer),
        f"blocks.{layer}.",
    )
    centre = model.final_norm.centre
    assert weights.exact == (family == "gpt2-ln-free")

    x = seen["resid_pre"]
    for part in "qkv":
        matrix, bias = (getattr(weights, f"{kind}_{part.upper()}")[layer] for kind in "Wb")
        found = (torch.einsum("pm,hmd->phd", x / sigma(model, prefix + "ln1", x), matrix) + bias).flatten(1)
        own = model.norms.get(f"{prefix}attn.{part}_norm")
        close(found, seen[part] * (own.gain.repeat(found.shape[1] // len(own.gain)) if own else 1))
    written = seen["z"] @ weights.W_O[layer].flatten(0, 1) + weights.b_O[layer]
    close(written / sigma(model, prefix + "ln1_post", block.o(seen["z"])), centre(seen["attn_out"]))

    x = x if model.architecture.parallel else x + seen["attn_out"]
    x = x / sigma(model, prefix + "ln2", x)
    gate = [] if weights.W_gate is None else [x @ weights.W_gate[layer] + weights.b_gate[layer]]
    close(block.activate(*gate, x @ weights.W_in[layer] + weights.b_in[layer]), seen["mlp_post"])
    written = seen["mlp_post"] @ weights.W_out[layer] + weights.b_out[layer]
    close(written / sigma(model, prefix + "ln2_post", block.mlp_writer(seen["mlp_post"])), centre(seen["mlp_out"]))

    positions = 0 if weights.W_pos is None else weights.W_pos[: TOKENS.shape[1]]
    close(weights.W_E[TOKENS[0]] + positions, centre(every["resid_pre"][0]))
    x, cap, own = every["resid_post"][-1], model.architecture.logit_cap, every["logits"]
    logits = x / sigma(model, "ln_final", x) @ weights.W_U + weights.b_U
    close(cap * (logits / cap).tanh() if cap else logits, own if cap else own - own.mean(-1, keepdim=True))


@pytest.mark.parametrize("family", ["llama-head-dim", "gemma3"])
def test_there_is_one_qk_for_each_offset(bridge, family):
    model, weights = Model(bridge(family)), interp.weights(bridge(family))
    seen = activations(bridge(family), TOKENS, "resid_pre", "pattern", "q", "k")
    for layer in (0, 1):
        x = seen["resid_pre"][layer] / sigma(model, f"blocks.{layer}.ln1", seen["resid_pre"][layer])
        q, k = (
            torch.ones_like(own) * sigma(model, f"blocks.{layer}.attn.{part}_norm", own)
            for part, own in (("q", seen["q"][layer].flatten(1)), ("k", seen["k"][layer].flatten(1)))
        )
        scores = [x[2] @ weights.QK_at(2 - key)[layer, 3].AB @ x[key] / q[2, -1] / k[key, -1] for key in range(3)]
        close((torch.stack(scores) * weights.score_scale[layer]).softmax(0), seen["pattern"][layer][3, 2, :3])


def test_weights_have_transformer_lens_shapes_fold_one_layer_and_leave_the_model_alone(folder, monkeypatch):
    model, folded = interp.load(folder()), []
    weights, before = interp.weights(model), {name: x.clone() for name, x in model.state_dict().items()}
    for name in ["W_E", "W_pos", "W_U", "b_U", *(f"{kind}_{x}" for kind in "Wb" for x in [*"QKVO", "in", "out"])]:
        assert getattr(weights, name).shape == getattr(model, name).shape, name
        getattr(weights, name)[1].zero_()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert isinstance(weights.QK, FactoredMatrix)
    assert (weights.QK.shape, weights.OV.shape) == (model.QK.shape, model.OV.shape)
    whole = weights.W_V.tensor()
    close(weights.OV.AB, weights.W_V @ weights.W_O)
    close(weights.OV[-1, 2].AB, whole[2, 2] @ weights.W_O[2][2])
    close(weights.W_V[1:, 0], whole[1:, 0])
    close(torch.einsum("lhmd->l", weights.W_V), (2 * weights.W_V).sum((1, 2, 3)) / 2)
    with pytest.raises(IndexError, match="no layer 3"):
        weights.W_Q[3]

    reader = FoldedBlock.attention_reader
    monkeypatch.setattr(
        FoldedBlock, "attention_reader", lambda x, part: folded.append(x.block.layer) or reader(x, part)
    )
    assert weights.W_Q[2, 1].shape == (tiny.WIDTH, 8)
    assert folded == [2]


@pytest.mark.slow
@pytest.mark.parametrize("ask", [interp.weights, analyses.weight_circuits])
def test_what_no_matrix_describes_is_refused(folder, tmp_path, ask):
    with pytest.raises(interp.NormscopeError, match=r"has a clamp at blocks\.0\.ln1"):
        ask(with_clamps(tmp_path))
    with pytest.raises(interp.NormscopeError, match="has a Dynamic Tanh"):
        ask(with_dyt("gpt2", folder()))


def effective_embeddings(bridge, ids):
    """The model's own first block, on each token alone, with the position's embedding taken out."""
    model, found = Model(bridge), []
    position = 0 if model.architecture.rotary else bridge.W_pos[0].detach()
    hooks = [("blocks.0.hook_in", lambda x, hook: x - position), ("blocks.0.hook_out", lambda x, hook: found.append(x))]
    with torch.no_grad():
        bridge.run_with_hooks(torch.tensor(ids)[:, None], fwd_hooks=hooks)
    return found[0][:, 0]


@pytest.mark.parametrize("family", CAUSAL)
def test_weight_circuits_equal_those_of_whole_matrices(bridge, family, monkeypatch):
    monkeypatch.setattr(head_weights, "_PIECE", 160)
    ids, weights = list(range(5, tiny.VOCAB, 3)), interp.weights(bridge(family))
    tables, OV, QK = analyses.weight_circuits(bridge(family), tokens=ids).tables, weights.OV.AB, weights.QK.AB
    logits = effective_embeddings(bridge(family), ids) @ OV @ weights.W_U
    for name, largest in (("copying", True), ("suppression", False)):
        among = (logits.topk(10, largest=largest).indices == torch.tensor(ids)[:, None]).any(-1)
        assert among.any()
        close(tables["heads"][name], among.double().mean(-1).flatten())

    pairs = tables["composition"]
    assert len(pairs) == 3 * tiny.HEADS**2
    for row in pairs.iloc[::5].itertuples():
        sender, receiver = ((int(name[1]), int(name[-1])) for name in (row.sender, row.receiver))
        assert sender[0] < receiver[0]
        A, matrices = OV[sender], (QK[receiver], QK[receiver].T, OV[receiver])
        close([row.q, row.k, row.v], [(A @ B).norm() / A.norm() / B.norm() for B in matrices])


def test_the_baseline_is_the_composition_of_random_matrices():
    draws = torch.randn(4, 2000, tiny.WIDTH, 8, generator=torch.Generator().manual_seed(0))
    A, B, size = draws[0] @ draws[1].mT, draws[2] @ draws[3].mT, torch.linalg.matrix_norm
    scores = size(A @ B) / size(A) / size(B)
    assert head_weights.random_composition(tiny.WIDTH) == pytest.approx(scores.mean().item(), 0.01)


def test_a_silent_head_neither_copies_nor_suppresses_and_hooks_are_refused(folder):
    model = interp.load(folder())
    with torch.no_grad():
        model.blocks[1].attn.o.original_component.weight[:8] = 0
    result = analyses.weight_circuits(model, tokens=50)
    assert result.tables["heads"].query("layer == 1 and head == 0")[["copying", "suppression"]].sum(axis=None) == 0
    assert set(result.summary["n"]) == {50}
    for tokens, message in ((0, "at least 1"), ([tiny.VOCAB], "outside the model's vocabulary"), ([], "is empty")):
        with pytest.raises(interp.NormscopeError, match=message):
            analyses.weight_circuits(model, tokens=tokens)
    model.add_hook("blocks.1.hook_mlp_out", lambda x, hook: x)
    with pytest.raises(interp.NormscopeError, match="your hooks would be ignored"):
        analyses.weight_circuits(model)


def test_gpt2s_weight_circuits(gpt2):
    """From plain transformers in float64."""
    weights, ids = interp.weights(gpt2), torch.arange(0, 50257, 50)
    known = {(10, 7): [0, 0.817097], (9, 9): [0.812127, 0], (4, 11): [0.00298211, 0]}
    tables = analyses.weight_circuits(gpt2, tokens=ids).tables
    heads = tables["heads"].set_index(["layer", "head"])
    for head, shares in known.items():
        assert heads.loc[head, ["copying", "suppression"]].tolist() == pytest.approx(shares, abs=1e-5)
    pairs = tables["composition"].set_index(["receiver", "sender"]).sort_index()[[*"qkv"]]
    assert pairs.loc["a5.h5", "a4.h11"].tolist() == pytest.approx([0.0428466, 0.097189, 0.0586712], abs=1e-5)
    assert pairs.loc["a9.h9", "a8.h6"].tolist() == pytest.approx([0.0515358, 0.0310202, 0.0177935], abs=1e-5)
    assert pairs.loc["a5.h5", "k"].idxmax() == "a4.h11"
    assert weights.W_Q.shape == (12, 12, 768, 64)


def direct_logits(bridge, output, final):
    """[position, vocab]: an output through the model's own final norm and unembedding, with σ held."""
    model = Model(bridge)
    norm = model.final_norm
    logits = norm.centre(output) / sigma(model, "ln_final", final) * norm.gain @ model.unembed.weight
    return logits if model.architecture.logit_cap else logits - logits.mean(-1, keepdim=True)


def assert_lists_the_ends(rows, logits):
    order, top = logits.argsort(descending=True).tolist(), len(rows) // 2
    assert rows["token_id"].tolist() == order[:top] + order[-top:]
    close(rows["logit"], logits[rows["token_id"].tolist()])


def neurons_part(bridge, layer, neurons):
    """The MLP's output minus its output without these neurons. A norm after it keeps its σ."""
    model, seen = Model(bridge), activations(bridge, TOKENS, "mlp_post")["mlp_post"][layer]
    writer, after, without = model.block(layer).mlp_writer, f"blocks.{layer}.ln2_post", seen.clone()
    without[:, neurons] = 0
    gain = model.norms[after].gain if after in model.norms else 1
    return (writer(seen) - writer(without)) * gain / sigma(model, after, writer(seen))


@pytest.mark.parametrize("family", CAUSAL)
def test_writes_lists_the_ends_of_each_components_logits(bridge, family):
    model, (written, seen) = bridge(family), outputs(bridge(family), TOKENS)
    written["m1.n7"] = neurons_part(model, 1, 7)
    result = analyses.writes(model, TOKENS.tolist(), components=["L2H1", "m0", "m1.n7"], at=[2, -1], top=4, bos=False)
    assert result.tables["components"]["component"].tolist() == ["m0", "m1.n7", "a2.h1"]
    for name, rows in result.tables["tokens"].groupby("component"):
        assert_lists_the_ends(rows, direct_logits(model, written[name], seen["resid_post"][-1])[[2, -1]].mean(0))


def test_a_twins_added_neurons_are_shown_apart_and_marked(folder):
    model = interp.load(folder("gpt2-ln-free"), dtype="float64")
    as_twin(model, added_neurons={"first": 100, "count": 28})
    (written, seen), added = outputs(model, TOKENS), neurons_part(model, 1, slice(100, None))
    result = analyses.writes(model, TOKENS.tolist(), components=["m1.added", "m1.n99", "m1.n100"], bos=False)
    tokens = result.tables["tokens"].set_index("component")
    basis = {"m1": "measured", "m1.added": "built in", "m1.n99": "measured", "m1.n100": "built in"}
    assert tokens["basis"].to_dict() == basis
    for name, output in {"m1": written["m1"] - added, "m1.added": added}.items():
        assert_lists_the_ends(tokens.loc[name], direct_logits(model, output, seen["resid_post"][-1])[-1])
    assert sum("built in by the recipe" in note.text for note in result.plot().layout.annotations) == 2


def test_writes_chooses_each_levels_own_tokens_and_refuses_what_a_hook_cuts_off(folder):
    model, rows = interp.load(folder(), dtype="float64"), [row | {"half": i % 2} for i, row in enumerate(tiny.PAIRS)]
    split = analyses.writes(model, pairs=rows, components="a1.h0", by="half").tables["tokens"].query("half == 0")
    alone = analyses.writes(model, pairs=rows[::2], components="a1.h0").tables["tokens"]
    assert split["token"].tolist() == alone["token"].tolist()
    close(split["logit_low"], alone["logit_low"])
    with pytest.raises(interp.NormscopeError, match=r"no neuron m0\.n128"):
        analyses.writes(model, components="m0.n128")
    model.add_hook("blocks.1.hook_attn_out", lambda x, hook: x / 2)
    with pytest.raises(interp.NormscopeError, match="never arrived"):
        analyses.writes(model, pairs=rows, components="a1.h0")


def test_gpt2s_pronoun_head(gpt2):
    result = analyses.writes(gpt2, pairs=[{"clean": "Mary went home early because"}], components="10.9")
    assert {" her", " she"} <= set(result.tables["tokens"]["token"][:3])
