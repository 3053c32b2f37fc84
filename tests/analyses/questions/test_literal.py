"""Each fast path against its literal definition, in float64 and plain transformers, one document at a time."""

import numpy as np
import pytest
import tiny
import torch
from tiny import HEADS, LAYERS, TEXTS, value
from torch.nn.functional import cross_entropy

import analyses

#: The blocks, the attention's output matrix, the MLP's output matrix and the final norm.
PATHS = {
    "gpt2": ("transformer.h", "attn.c_proj", "mlp.c_proj", "transformer.ln_f"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h", "gpt_neox.final_layer_norm"),
    "llama": ("model.layers", "self_attn.o_proj", "mlp.down_proj", "model.norm"),
}
PREDICTING = [text for text in TEXTS if tiny.ids(text).shape[1] > 1]


def close(found, expected):
    """Llama's norm and the rotary models' softmax round to float32 even in a float64 model."""
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=2e-5, atol=2e-6)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def at_scale_of(norm, true, x):
    """A norm's output for x, with the σ that it has for `true`."""
    layer_norm = isinstance(norm, torch.nn.LayerNorm)
    centre = (lambda x: x - x.mean(-1, keepdim=True)) if layer_norm else (lambda x: x)
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    scale = (centre(true).square().mean(-1, keepdim=True) + epsilon).sqrt()
    return centre(x) / scale * (norm.weight + ("Gemma" in type(norm).__name__)) + (norm.bias if layer_norm else 0)


class Literal:
    def __init__(self, family, text, seed=0):
        self.model, self.tokens = tiny.plain(family, seed).double(), tiny.ids(text)[0]
        blocks, attention, mlp, norm = PATHS.get(self.model.config.model_type, PATHS["llama"])
        self.norm = self.model.get_submodule(norm)
        self.writers = [
            (block.get_submodule(attention), block.get_submodule(mlp)) for block in self.model.get_submodule(blocks)
        ]
        self.cap = getattr(self.model.config, "final_logit_softcapping", None)
        self.after = {}  # The norm that follows a writer.
        for block, (attention, mlp) in zip(self.model.get_submodule(blocks), self.writers, strict=True):
            if hasattr(block, "post_feedforward_layernorm"):
                self.after |= {attention: block.post_attention_layernorm, mlp: block.post_feedforward_layernorm}
        self.inputs = {}
        watched = [self.norm, *(module for pair in self.writers for module in pair)]
        handles = [m.register_forward_pre_hook(lambda m, args: self.inputs.update({m: args[0][0]})) for m in watched]
        self.log_p = self.model(self.tokens[None]).logits[0].log_softmax(-1)
        for handle in handles:
            handle.remove()
        self.final = self.inputs[self.norm]

    def _read(self, normed, held=None):
        """Logits are centred unless they are soft-capped. The cap's factor is that of `held`, if it is given."""
        logits = self.model.get_output_embeddings()(normed)
        if not self.cap:
            return logits - logits.mean(-1, keepdim=True)
        held = logits if held is None else self.model.get_output_embeddings()(held)
        return logits * self.cap * torch.tanh(held / self.cap) / held

    def logits(self, residual):
        return self._read(self.norm(residual))

    def frozen_logits(self, residual):
        """With the scale of the true final residual."""
        return self._read(at_scale_of(self.norm, self.final, residual), at_scale_of(self.norm, self.final, self.final))

    def mlp(self, writer):
        return self.after.get(writer, lambda x: x)(writer(self.inputs[writer]))

    def head(self, layer, head):
        writer = self.writers[layer][0]
        z = self.inputs[writer]
        own = torch.arange(z.shape[1]) // (z.shape[1] // HEADS) == head
        output = writer(z * own) - writer(z * 0)
        return at_scale_of(self.after[writer], writer(z), output) if self.after else output

    def effects(self, output, pick):
        full, held = self.logits(self.final), self.frozen_logits(self.final)
        return pick(held - self.frozen_logits(self.final - output)), pick(full - self.logits(self.final - output))


@pytest.mark.parametrize(
    ("family", "target", "positions"),
    [
        *((family, "next", "all") for family in [*tiny.CAUSAL, "qwen3", "gemma2", "olmo2"]),
        *(("gpt2", *options) for options in [("current", "all"), ("next", "last"), ("current", "last")]),
    ],
)
def test_direct_effect(bridge, family, target, positions):
    heads, mlps, logits = [], [], []
    for text in PREDICTING if target == "next" else TEXTS:
        run = Literal(family, text)
        targets = run.tokens[1:] if target == "next" else run.tokens

        def pick(x, targets=targets):
            return x[range(len(targets)), targets][-1 if positions == "last" else 0 :]

        heads.append(np.array([run.effects(run.head(i // HEADS, i % HEADS), pick) for i in range(LAYERS * HEADS)]))
        mlps.append(np.array([run.effects(run.mlp(mlp), pick) for _, mlp in run.writers]))
        logits.append(pick(run.logits(run.final)))

    result = analyses.direct_effect(bridge(family), TEXTS, target=target, positions=positions, bos=False)
    for name, found in (("mlps", mlps), ("heads", heads)):
        dla, effect = np.concatenate(found, -1).swapaxes(0, 1)
        nmae = 100 * abs(dla - effect).sum(1) / abs(effect).sum(1)
        close(result.tables[name][["dla", "direct_effect"]].T, [dla.mean(1), effect.mean(1)])
        np.testing.assert_allclose(result.tables[name]["nmae"], nmae, atol=2e-3)
    assert value(result, "nmae") == pytest.approx(100 * abs(dla - effect).sum() / abs(effect).sum(), abs=1e-3)
    assert value(result, "nmae_head_mean") == pytest.approx(nmae.mean(), abs=1e-3)
    assert result.tables["parts"]["part"].tolist() == ["embedding", "heads", "mlps", "bias"]
    close([value(result, "logit"), result.tables["parts"]["dla"].sum()], [torch.cat(logits).mean()] * 2)
    assert (value(result, "nmae") < 1e-6) == (family == "gpt2-ln-free")


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_direct_effect_on_prompts(bridge, family):
    effects, differences = [], []
    for pair in tiny.PAIRS:
        run = Literal(family, tiny.END + pair["clean"])
        right, wrong = tiny.ids(pair["answer"]).item(), tiny.ids(pair["wrong"]).item()

        def pick(x, right=right, wrong=wrong):
            return x[-1, right] - x[-1, wrong]

        effects.append([run.effects(run.head(i // HEADS, i % HEADS), pick) for i in range(LAYERS * HEADS)])
        differences.append(pick(run.log_p).item())
    result = analyses.direct_effect(bridge(family), pairs=tiny.PAIRS)
    close(result.tables["heads"][["dla", "direct_effect"]], np.mean(effects, 0))
    close(value(result, "logit_difference"), np.mean(differences))
    assert value(result, "accuracy") == np.mean(np.array(differences) > 0)


@pytest.mark.parametrize("family", [*tiny.CAUSAL, "gemma2"])
def test_confidence(bridge, family):
    base, other = ([Literal(family, text, seed) for text in PREDICTING] for seed in (0, 1))
    log_p, log_q = (torch.cat([run.log_p[:-1] for run in runs]) for runs in (base, other))
    targets = torch.cat([run.tokens[1:] for run in base])
    p, q, losses = log_p.exp(), log_q.exp(), cross_entropy(log_q, targets, reduction="none")
    top, guess = q.max(-1)
    bins = [(top >= low / 10) & (top < (low + 1) / 10) for low in range(10)]
    middle = ((p + q) / 2).log()
    expected = {
        "loss": losses.mean(),
        "median_loss": np.median(losses),
        "entropy": -(q * log_q).sum(-1).mean(),
        "ece": sum(
            b.double().mean() * (top[b].mean() - (guess == targets)[b].double().mean()).abs() for b in bins if b.any()
        ),
        "kl": (p * (log_p - log_q)).sum(-1).mean(),
        "jsd": (p * (log_p - middle) + q * (log_q - middle)).sum(-1).mean() / 2,
    }
    result = analyses.confidence({"base": bridge(family), "other": bridge(family, 1)}, TEXTS, bos=False)
    close([value(result, name, "other") for name in expected], list(expected.values()))
    assert value(result, "loss", "other", "n") == len(PREDICTING)
    assert value(result, "kl", "base") == 0


@pytest.mark.parametrize("family", tiny.CAUSAL)
def test_entropy_neurons(bridge, family):
    runs, chosen = [Literal(family, text) for text in PREDICTING], [7, 2, 30]
    mean = torch.cat([run.inputs[run.writers[-1][1]][:-1] for run in runs]).mean(0)

    def measure(neurons, frozen=False):
        found = []
        for run in runs:
            writer = run.writers[-1][1]
            ablated = run.inputs[writer].clone()
            ablated[:, neurons] = mean[neurons]
            residual = run.final + writer(ablated) - writer(run.inputs[writer])
            log_p = (run.frozen_logits if frozen else run.logits)(residual)[:-1].log_softmax(-1)
            found.append(
                torch.stack([cross_entropy(log_p, run.tokens[1:], reduction="none"), -(log_p.exp() * log_p).sum(-1)])
            )
        return torch.cat(found, 1)

    tables = analyses.entropy_neurons(bridge(family), TEXTS, neurons=chosen, controls=2).tables
    base = measure([])
    assert tables["neurons"]["neuron"].tolist() == chosen
    assert len(set(tables["controls"]["neuron"]) - set(chosen)) == 2
    for row in [*tables["neurons"].itertuples(), *tables["controls"].itertuples()]:
        live, frozen = measure([row.neuron]) - base, measure([row.neuron], frozen=True) - base
        close([row.total_effect, row.entropy_effect], live.abs().mean(1))
        close([row.frozen_effect, row.frozen_entropy_effect], frozen.abs().mean(1))
        close([row.loss_change, row.entropy_change], live.mean(1))
        assert (row.total_effect == pytest.approx(row.frozen_effect, rel=1e-7)) == (family == "gpt2-ln-free")
    expected = [100 * (measure(chosen[:k]).mean(1) / base.mean(1) - 1) for k in (1, 2, 3)]
    np.testing.assert_allclose(
        tables["cumulative"][["loss_change_percent", "entropy_change_percent"]], expected, atol=1e-4
    )


def test_neuron_scores_and_the_spectrum(bridge):
    model = tiny.plain().double()
    unembed = model.lm_head.weight * model.transformer.ln_f.weight
    unembed = unembed - unembed.mean(1, keepdim=True)
    unembed = unembed - unembed.mean(0)
    w = model.transformer.h[-1].mlp.c_proj.weight
    w = w - w.mean(1, keepdim=True)
    score = w.norm(dim=1) / torch.cosine_similarity(w[:, None], unembed[None], dim=-1).var(1, correction=0)
    vectors, values, _ = torch.linalg.svd(unembed.T, full_matrices=False)

    tables = analyses.entropy_neurons(bridge(), TEXTS).tables
    close(tables["scores"]["score"], score)
    assert tables["neurons"]["neuron"].tolist() == score.topk(7).indices.tolist()
    close(tables["spectrum"]["singular_value"], values / values[0])
    close(
        tables["scores"]["null_share"],
        (w @ vectors[:, tables["spectrum"]["null"].tolist()]).norm(dim=1) / w.norm(dim=1),
    )


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gemma3"])
def test_attention_sinks(bridge, family):
    model = tiny.plain(family).double()
    outputs = [model(tiny.ids(text, family in tiny.MASKED), output_attentions=True) for text in TEXTS]
    first = [torch.cat(output.attentions)[..., 0].numpy() for output in outputs]
    result = analyses.attention_sinks(bridge(family), TEXTS, threshold=0.15, bos=False)
    # On a shorter input, a causal head passes the threshold through query 0 alone.
    rated = [a for a in first if family in tiny.MASKED or a.shape[-1] >= 1 / 0.15]
    close(value(result, "sink_rate"), np.mean([(a.mean(-1) > 0.15).mean() for a in rated]))
    close(value(result, "sink_rate_per_query"), np.mean([(a > 0.15).mean() for a in rated]))
    close(result.tables["heads"]["attention"], np.mean([a.mean(-1).flatten() for a in rated], 0))
    close(result.tables["layers"]["sink_rate"], np.mean([(a.mean(-1) > 0.15).mean(1) for a in rated], 0))
    close(result.tables["thresholds"].set_index("threshold").loc[0.15, "sink_rate"], value(result, "sink_rate"))


@pytest.mark.parametrize(
    ("family", "middle"),
    [
        ("gpt2", "ln_2"),
        ("neox", None),
        ("llama", "post_attention_layernorm"),
        ("bert", "intermediate"),
        ("gemma3", "pre_feedforward_layernorm"),
        ("olmo2", "mlp"),
    ],
)
def test_first_token_norms(bridge, family, middle):
    model, streams = tiny.plain(family).double(), []
    blocks = model.get_submodule(
        "bert.encoder.layer" if family == "bert" else PATHS.get(model.config.model_type, PATHS["llama"])[0]
    )
    blocks[0].register_forward_pre_hook(lambda _, args: streams.append([args[0][0]]))
    for block in blocks:
        if middle:
            block.get_submodule(middle).register_forward_pre_hook(lambda _, args: streams[-1].append(args[0][0]))
        block.register_forward_hook(lambda _, __, output: streams[-1].append(output[0]))
    for text in TEXTS:
        model(tiny.ids(text, family == "bert"))
    streams = [torch.stack(stream) for stream in streams]
    if family in ("gpt2", "neox"):
        streams = [x - x.mean(-1, keepdim=True) for x in streams]

    result = analyses.first_token_norms(bridge(family), TEXTS, bos=False)
    sites, norms = result.tables["sites"].query("kind != 'final norm'"), []
    for label, at in (("position 0", slice(1)), ("later positions", slice(1, None))):
        x, rows = torch.cat([stream[:, at] for stream in streams], 1), sites[sites["positions"] == label]
        norm = x.norm(dim=-1)
        close(rows[["norm", "norm_sd"]].T, [norm.mean(1), norm.std(1, correction=0)])
        close(rows["growth"][1:], (norm[1:] / norm[:-1]).mean(1))
        close(rows["cosine"][1:], torch.cosine_similarity(x[1:], x[:-1], dim=-1).mean(1))
        norms.append(norm.mean(1)[1:])
    close(
        [value(result, "first_norm_peak"), value(result, "first_to_rest_peak")],
        [norms[0].max(), (norms[0] / norms[1]).max()],
    )
