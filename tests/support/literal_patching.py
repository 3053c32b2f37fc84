"""Patching as it is defined: one pair, one patch and one whole forward pass through the bridge at a time."""

import pandas as pd
import tiny
import torch

HOOKS = {
    "resid_pre": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
    **{site: f"attn.hook_{site}" for site in "zqkv"},
}
SITES = ["resid_mid", *HOOKS]
HOOKS["neurons"] = "mlp.out.hook_in"


def hook_name(model, site, layer):
    """Where a norm follows a branch, the branch's output is what that norm adds to the stream."""
    after = {"attn_out": "ln1_post", "mlp_out": "ln2_post"}.get(site, "")
    return f"blocks.{layer}." + (f"{after}.hook_out" if hasattr(model.blocks[0], after) else HOOKS[site])


def pair(clean, corrupt, **more):
    return {"clean": clean, "corrupt": corrupt, "answer": " Mary", "wrong": " John", **more}


#: Of different lengths, and with their differences in different places.
SHORT = [
    pair(" Mary and John. John to", " Mary and John. Mary to"),
    pair(" John the John a", " Mary the Mary a"),
    pair(" the John to", " the Mary to"),
]


def sites_of(family):
    return SITES[1:] if family == "neox" else SITES


def table(result, column="exact", **where):
    """One column of `effects`, by (layer, position, head), with -1 where an axis does not apply."""
    rows = result.tables["effects"]
    for key, value in where.items():
        rows = rows[rows[key] == value]
    return rows.fillna({"position": -1, "head": -1}).set_index(["layer", "position", "head"])[column]


class Literal:
    def __init__(self, model, pair, metric="logit_difference", reverse=False, bos=tiny.END):
        self.model, self.metric = model, metric
        prompts = [tiny.ids(bos + pair[key]) for key in ("clean", "corrupt")]
        self.source, self.base = prompts[::-1] if reverse else prompts
        self.answer, self.wrong = (tiny.ids(pair[key]).item() for key in ("answer", "wrong"))
        with torch.no_grad():
            logits, self.sources = model.run_with_cache(self.source)
            self.reference = logits[0, -1].log_softmax(-1)
            self.bases, self.unpatched = model.run_with_cache(self.base)[1], self.score()

    def score(self, hooks=(), tokens=None):
        logits = self.model.run_with_hooks(self.base if tokens is None else tokens, fwd_hooks=list(hooks))[0, -1]
        if self.metric == "kl":
            return (self.reference.exp() * (self.reference - logits.log_softmax(-1))).sum()
        if self.metric == "log_probability":
            return logits.log_softmax(-1)[self.answer]
        return logits[self.answer] - logits[self.wrong]

    def change(self, site, layer, position=-1, head=-1):
        """Where to add what. The bridge's own resid_mid feeds only the MLP, so the stream is reached at attn_out."""
        names = [
            hook_name(self.model, s, layer) for s in (["resid_pre", "attn_out"] if site == "resid_mid" else [site])
        ]
        whole = sum(self.sources[name] - self.bases[name] for name in names)
        cell = (0, slice(None) if position < 0 else position, slice(None) if head < 0 else head)
        change = torch.zeros_like(whole)
        change[cell] = whole[cell]
        return names[-1], change

    @torch.no_grad()
    def exact(self, site, layer, position=-1, head=-1, hooks=()):
        name, change = self.change(site, layer, position, head)
        return (self.score([(name, lambda x, hook: x + change), *hooks]) - self.unpatched).item()

    def gradient(self, site, layer, position=-1, head=-1, hooks=()):
        name, change = self.change(site, layer, position, head)
        size = torch.zeros((), dtype=change.dtype, requires_grad=True)
        score = self.score([*hooks, (name, lambda x, hook: x + size * change)])
        return torch.autograd.grad(score, size)[0].item()

    def check(self, found, method, site, cells=8, tolerance=1e-10, **options):
        """The largest cells of `found`, and as many others from a seeded draw."""
        chosen = pd.concat([found[found.abs().nlargest(cells // 2).index], found.sample(cells // 2, random_state=0)])
        expected = [method(site, *cell, **options) for cell in chosen.index]
        assert max(map(abs, expected)) > 10 * tolerance, "These cells would agree with anything."
        torch.testing.assert_close(chosen.tolist(), expected, rtol=0, atol=tolerance, msg=lambda m: f"{site}: {m}")
