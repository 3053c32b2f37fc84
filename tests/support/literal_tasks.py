"""Any answer, replacement and frozen norms as defined: one whole pass through the bridge for each phrase."""

import tiny
import torch
from literal_patching import hook_name


class LiteralTask:
    """One pair or document. `source` is a prompt, or a function (hook name, positions) -> activations."""

    def __init__(self, model, base, source, metric, answers=(), wrongs=(), frozen=False):
        self.model, self.base, self.source, self.metric, self.frozen = model, base, source, metric, frozen
        self.sides = [[tiny.ids(text) for text in texts] for texts in (answers, wrongs)]

    def _log_probabilities(self, phrase, edits):
        """`edits` has (site, layer, position, head, size). Position and head are -1 for all."""
        tokens = torch.cat([self.base, phrase], 1)
        with torch.no_grad():
            untouched = self.model.run_with_cache(tokens)[1]
            if not callable(self.source):
                other = self.model.run_with_cache(torch.cat([self.source, phrase], 1))[1]
        scales = [name for name in untouched if name.endswith("hook_scale") and self.frozen]
        hooks = [(name, lambda x, hook: untouched[hook.name]) for name in scales]
        for site, layer, position, head, size in edits:
            name = hook_name(self.model, site, layer)
            new = self.source(name, tokens.shape[1]) if callable(self.source) else other[name]
            where = torch.zeros_like(untouched[name])
            where[0, slice(None) if position < 0 else position, slice(None) if head < 0 else head] = 1
            hooks.append((name, lambda x, hook, new=new, by=where * size: x + by * (new - x)))
        return self.model.run_with_hooks(tokens, fwd_hooks=hooks)[0].log_softmax(-1)

    def score(self, edits=()):
        nothing, last = self.base[:, :0], self.base.shape[1] - 1
        if self.metric == "loss":
            return -self._log_probabilities(nothing, edits)[:-1].gather(1, self.base[0, 1:, None]).mean()
        if self.metric == "kl":
            p, q = self._log_probabilities(nothing, ()), self._log_probabilities(nothing, edits)
            return (p.exp() * (p - q)).sum(-1)[:-1].mean()
        right, wrong = (
            [self._log_probabilities(x[:, :-1], edits)[last:].gather(1, x.T).sum() for x in side] for side in self.sides
        )
        if self.metric == "logit_difference":
            return sum(right) / len(right) - sum(wrong) / len(wrong)
        if self.metric == "log_probability":
            return torch.stack(right).logsumexp(0)
        return sum(x.exp() for x in right) - sum(x.exp() for x in wrong)

    @torch.no_grad()
    def exact(self, *cells):
        return (self.score([(*cell, 1) for cell in cells]) - self.score()).item()

    def gradient(self, cell):
        size = torch.zeros((), dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(self.score([(*cell, size)]), size)[0].item()


def means(model, prompts):
    """The source for mean ablation: one mean for the first token, and one for all the others."""
    with torch.no_grad():
        caches = [model.run_with_cache(tokens)[1] for tokens in prompts]

    def source(name, length):
        first, later = (
            torch.cat([cache[name][0, part] for cache in caches]).mean(0) for part in (slice(1), slice(1, None))
        )
        return torch.stack([first, *[later] * (length - 1)])[None]

    return source


def zeros(name, length):
    return 0
