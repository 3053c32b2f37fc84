"""`explore`, `logit_lens` and `head_behaviour`, against plain transformers in float64."""

import numpy as np
import pytest
import tiny
import torch
from literal_heads import CAUSAL

import analyses
import interp
from analyses.questions.explore import inside, probe
from interp.measures import one_prompt
from interp.models.lens.model import Model
from interp.results import explorer

FAMILIES = ["gpt2", "gpt2-ln-free", "neox", "qwen3", "gemma2", "olmo2"]
ANSWERS = {"answer": " Mary", "wrong": " John"}
MARY, JOHN = (tiny.ids(word).item() for word in ANSWERS.values())
TOKENS = torch.cat([torch.zeros(1, 1, dtype=torch.long), tiny.ids(tiny.P)], 1)


def blocks_of(model):
    return getattr(model.base_model, "h", None) or model.base_model.layers


@torch.no_grad()
def literal_lens(family, tokens):
    """[depth, position, vocab]: the model's own logits when each depth's residual replaces the last block's output."""
    model, residuals = tiny.plain(family).double(), []
    blocks = blocks_of(model)
    hooks = [blocks[0].register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0]))]
    hooks += [block.register_forward_hook(lambda _, __, output: residuals.append(output)) for block in blocks]
    model(tokens)
    for hook in hooks:
        hook.remove()
    logits = []
    for residual in residuals:
        with blocks[-1].register_forward_hook(lambda *_, x=residual: x):
            logits.append(model(tokens).logits[0])
    return torch.stack(logits), torch.cat(residuals)


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float).ravel(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_explore_gives_the_models_own_numbers_and_its_shares_add_up(bridge, family, monkeypatch):
    monkeypatch.setattr(one_prompt, "_TILE", 1)
    monkeypatch.setattr(one_prompt, "_LEAST_WIDTH", 128)
    tables = analyses.explore(bridge(family), tiny.P, lens="all", **ANSWERS).tables
    logits, residuals = literal_lens(family, TOKENS)
    everything, targets = logits.log_softmax(-1), torch.cat([TOKENS[0, 1:], torch.tensor([MARY])])
    losses = -everything[:, torch.arange(len(targets)), targets]
    close(tables["tokens"]["loss"][1:], losses[-1, :-1])
    close(tables["tokens"]["entropy"], -(everything[-1].exp() * everything[-1]).sum(-1))
    close(tables["lens"]["next_loss"], losses)
    close(tables["lens"]["probability"], everything.exp().amax(-1))
    spelled = Model(bridge(family)).encoder.pieces
    assert tables["lens"]["prediction"].tolist() == [spelled([x])[0] for x in logits.argmax(-1).ravel().tolist()]
    close(tables["norms"]["norm"], residuals.norm(dim=-1))
    close([tables["contributions"]["value"].sum()], logits[-1, -1, MARY] - logits[-1, -1, JOHN])

    candidates = tables["predictions"]
    assert candidates.query("rank == 1")["token_id"].tolist() == logits[-1].argmax(-1).tolist()
    assert candidates.query("role != ''")["token_id"].tolist()[: len(targets) - 1] == targets[:-1].tolist()
    totals = tables["shares"].groupby(["position", "token_id"], sort=False)["value"].sum()
    close(totals, logits[-1][candidates["position"].tolist(), candidates["token_id"].tolist()])

    dla = analyses.direct_effect(bridge(family), pairs=[{"clean": tiny.P, **ANSWERS}]).tables["heads"]["dla"]
    close(tables["contributions"].query("kind == 'head'")["value"], dla)


def test_without_an_answer_the_top_prediction_is_explained_in_one_pass(folder):
    model, calls = interp.load(folder(), dtype="float64"), []
    with model.blocks[0].register_forward_hook(lambda *_: calls.append(1)):
        parts = analyses.explore(model, tiny.P).tables["contributions"]
    assert calls == [1]
    with torch.no_grad():
        logits = model(TOKENS)[0, -1]
    close([parts["value"].sum(), *parts.query("kind == 'vocabulary mean'")["value"]], [logits.max(), logits.mean()])


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_weighted_attention_is_the_length_of_what_a_key_adds(bridge, family):
    """With every other key's weight and every other head at zero, the head's output is that one key's part."""
    model = bridge(family)
    cell = analyses.explore(model, tiny.P).tables["attention"].query("layer == 1 and head == 3 and query == 5").iloc[-2]
    names = ["blocks.1.attn.hook_pattern", "blocks.1.attn.v.hook_out", "blocks.1.attn.o.hook_out"]
    with torch.no_grad():
        pattern, values, output = map(model.run_with_cache(TOKENS, names_filter=names)[1].__getitem__, names)
    weight, W_O = pattern[0, 3, 5, cell["key"]], model.blocks[1].attn.W_O.detach()[3]
    part = weight * values[0, cell["key"]].reshape(-1, len(W_O))[-1] @ W_O
    if family == "gemma2":
        gain = 1 + blocks_of(tiny.plain(family))[1].post_attention_layernorm.weight.detach()
        part = part * gain / (output[0, 5].square().mean() + 1e-6).sqrt()
    close([cell["weight"], cell["weighted_norm"]], [weight, part.norm()])


def test_what_a_hook_writes_into_the_stream_has_its_own_share(folder):
    model = interp.load(folder(), dtype="float64")
    model.add_hook("blocks.1.hook_resid_post", lambda x, hook: x + torch.arange(tiny.WIDTH))
    result = analyses.explore(model, tiny.P, **ANSWERS)
    parts = result.tables["contributions"].set_index("component")["value"]
    assert abs(parts["your hooks"]) > 0.01
    assert parts.sum() == pytest.approx(tiny.value(result, "logit_difference"))


def test_a_long_prompt_or_a_large_vocabulary_is_thinned_and_says_so(bridge, monkeypatch):
    whole = analyses.explore(bridge(), tiny.P, lens="all").tables
    monkeypatch.setattr(probe, "_ATTENTION_CELLS", 1)
    monkeypatch.setattr(probe, "_LEAST_KEYS", 2)
    monkeypatch.setattr(probe, "_LENS_PASSES", 0.8)
    result = analyses.explore(bridge(), tiny.P)
    assert len(result.notes) == 2
    assert result.tables["attention"].groupby(["layer", "head", "query"]).size().max() == 2
    assert len(result.tables["attention"].merge(whole["attention"])) == len(result.tables["attention"])
    close(result.tables["lens"]["probability"], whole["lens"].query("depth in (0, 2, 3)")["probability"])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (["a", "b"], {}, "takes one prompt"),
        ("", {}, "is empty"),
        ("a", {"wrong": " John"}, "give an answer too"),
        ("a", {"answer": " Mary went"}, "must be one token"),
        ("a b c d e", {"max_tokens": 3}, "never cut"),
    ],
)
def test_a_mistaken_prompt_is_named(bridge, prompt, options, message):
    with pytest.raises(interp.NormscopeError, match=message):
        analyses.explore(bridge(), prompt, **options)


def test_one_token_is_enough(bridge):
    result = analyses.explore(bridge(), "a", bos=False)
    assert result.summary["metric"].tolist() == ["entropy"]
    assert "<main>" in explorer.page(result)
    assert all(result.plot(view).data for view in result.views)


@pytest.mark.parametrize("family", CAUSAL)
def test_what_it_shows_inside_a_head_is_what_writes_and_attention_scores_give(bridge, family):
    model, asked = bridge(family), {"texts": TOKENS.tolist(), "bos": False}
    tables = analyses.explore(model, TOKENS[0].tolist(), bos=False, at=[4, -1]).tables
    shown = tables["writes"].query("position == 4 and component in ('m0', 'a2.h1')")
    written = analyses.writes(model, **asked, components=["m0", "a2.h1"], at=4, top=5).tables["tokens"]
    assert shown["token"].tolist() == written["token"].tolist()
    close(shown["logit"], written["logit"])
    shown = tables["terms"].query("layer == 2 and head == 3 and query == 4 and key == 3")
    terms = analyses.attention_scores(model, **asked, heads=(2, 3), query=4, key=3, top=5).tables["terms"]
    senders = ["query_sender", "key_sender"]
    assert shown[senders].to_numpy().tolist() == terms[senders].to_numpy().tolist()
    close(shown["value"], terms["value"])


def test_a_long_prompt_splits_only_each_heads_strongest_keys_and_says_so(bridge, monkeypatch):
    whole = analyses.explore(bridge(), tiny.P).tables
    monkeypatch.setattr(inside, "_EVERY_KEY_UP_TO", 4)
    result, cell = analyses.explore(bridge(), tiny.P), ["layer", "head", "query", "key"]
    last = whole["attention"].query("query == query.max()")
    strongest = last.sort_values("weight").groupby(["layer", "head"]).tail(3)[cell]
    close(result.tables["terms"]["value"], whole["terms"].merge(strongest)["value"])
    assert any("3 strongest keys" in note for note in result.notes)


def test_only_a_layer_whose_attention_a_hook_changes_is_left_unsplit(folder):
    model = interp.load(folder())
    with torch.no_grad():  # Scores as large as Pythia's, whose rounding moves the attention.
        for part in (model.blocks[2].attn.q, model.blocks[2].attn.k):
            part.bias += 150
    model.add_hook("blocks.1.attn.hook_pattern", lambda x, hook: x / 2)
    result = analyses.explore(model, tiny.P)
    assert set(result.tables["terms"]["layer"]) == {0, 2}
    assert any("attention of layer 1 is changed" in note for note in result.notes)


def test_every_checkpoint_explains_the_baselines_top_prediction(bridge):
    tables = analyses.explore({"a": bridge(), "b": bridge(seed=1)}, tiny.P).tables
    tops = tables["predictions"].query("position == position.max() and rank == 1")["token_id"].tolist()
    assert tops[0] != tops[1]
    assert tables["contributions"]["target"].nunique() == 1
    with torch.no_grad():
        logits = bridge(seed=1)(TOKENS)[0, -1]
    close([tables["contributions"].query("checkpoint == 'b'")["value"].sum()], logits[tops[0]])
    row = tables["predictions"].query(f"checkpoint == 'b' and token_id == {tops[0]}").iloc[-1]
    close([row["centred_logit"], row["probability"]], [logits[tops[0]] - logits.mean(), logits.softmax(0)[tops[0]]])


@pytest.mark.parametrize("family", ["gpt2", "gpt2-ln-free", "gemma2"])
def test_the_logit_lens_equals_ending_the_model_at_each_depth(bridge, family):
    texts = tiny.TEXTS[:2]
    result = analyses.logit_lens(bridge(family), [*texts, "a"], bos=False)
    own = torch.cat([literal_lens(family, tiny.ids(text))[0][:, :-1] for text in texts], 1).log_softmax(-1)
    targets, depths = torch.cat([tiny.ids(text)[0, 1:] for text in texts]), result.tables["depths"]
    close(depths["loss"], -own[:, torch.arange(len(targets)), targets].mean(1))
    close(depths["kl"], (own[-1].exp() * (own[-1] - own)).sum(-1).mean(1))
    close(depths["accuracy"], 100 * (own.argmax(-1) == targets).double().mean(1))
    settles = [min(d for d in range(len(tops)) if len(set(tops[d:])) == 1) for tops in own.argmax(-1).T.tolist()]
    assert tiny.value(result, "settling_depth") == pytest.approx(np.mean(settles))


def test_the_logit_lens_scores_a_set_of_answers_at_the_last_token(bridge):
    depths = analyses.logit_lens(bridge(), pairs=[{"clean": tiny.P, "answer_id": [MARY, 9], "wrong": " John"}]).tables[
        "depths"
    ]
    own = literal_lens("gpt2", TOKENS)[0][:, -1].log_softmax(-1)
    close(depths["loss"], -own[:, [MARY, 9]].logsumexp(-1))
    close(depths["logit_difference"], own[:, [MARY, 9]].mean(-1) - own[:, JOHN])


def test_gpt2s_logit_lens(gpt2):
    text = "The harbour was quiet that morning, and the fishing boats lay still against the old stone wall."
    expected = [48.1634, 11.0199, 9.9804, 9.23245, 8.38749, 7.68781, 7.31008, 7.38086, 7.14569, 6.3136, 5.93429]
    expected += [5.11685, 4.05834]
    assert analyses.logit_lens(gpt2, [text]).tables["depths"]["loss"].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("bos", [True, False])
def test_heads_are_labelled_by_where_they_look(folder, bos):
    model, copy = interp.load(folder()), 10

    def look(pattern, hook):
        queries = torch.arange(pattern.shape[-1])
        keys = torch.stack([queries - 1, queries - copy, queries - copy + 1, 0 * queries]).clamp(min=0)
        return torch.nn.functional.one_hot(keys, len(queries)).to(pattern).expand_as(pattern)

    model.add_hook("blocks.1.attn.hook_pattern", look)
    labels = analyses.head_behaviour(model, max_tokens=2 * copy + 1, bos=bos, max_docs=2, threshold=0.9)
    heads = labels.tables["heads"]
    assert (
        heads["behaviour"].tolist() == [""] * 4 + ["previous token", "duplicate token", "induction", "sink"] + [""] * 4
    )
    assert heads["score"][4:8].tolist() == [1, 1, 1, 1]
    figure = analyses.attention_sinks({"renamed": model}, tiny.TEXTS).plot(head_labels=labels)
    assert [(trace.y, trace.text) for trace in figure.data if trace.text] == [((1,) * 4, tuple("PDIS"))]
    with pytest.raises(interp.NormscopeError, match="no checkpoint in this figure has those weights"):
        analyses.attention_sinks(interp.load(folder(seed=1)), tiny.TEXTS).plot(head_labels=labels)


def test_gpt2s_known_heads_get_their_labels(gpt2):
    """From Wang et al., arXiv 2211.00593."""
    heads = analyses.head_behaviour(gpt2, max_docs=1, max_tokens=61).tables["heads"].set_index(["layer", "head"])
    known = {(4, 11): "previous token", (2, 2): "previous token", (3, 0): "duplicate token"}
    known |= {(5, 5): "induction", (6, 9): "induction"}
    assert {head: heads["behaviour"][head] for head in known} == known
