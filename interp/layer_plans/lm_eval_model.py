"""A model under layer plans, as lm-eval sees one. lm-eval writes the prompts and scores the answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate

from interp.data.batches import Batch, Unit
from interp.data.tasks.benchmarks import hushed
from interp.errors import NormscopeError
from interp.layer_plans.generation import Opening, continuations
from interp.layer_plans.plan import Plan
from interp.layer_plans.running import finals, log_probs, spans
from interp.models.architecture.kernels import FastProducts
from interp.models.lens.model import Model
from interp.models.memory import token_budget
from interp.progress import progress_bar

#: The tokens that the model reads, and those that its last positions are scored on.
Request = tuple[tuple[int, ...], tuple[int, ...]]
_NEW_TOKENS = 256  # lm-eval's default


class LmEvalModel(TemplateLM):
    """The first plan that is asked about a request computes it for all the plans, so that they share their prefixes."""

    def __init__(
        self, model: Model, plans: Sequence[Plan], length: int, bos: bool | None, batch_size: int | None, label: str
    ) -> None:
        super().__init__()
        self.model, self.runner, self.plans, self.plan = model, model.runner, plans, plans[0]
        self.length, self.rows, self.before = length, batch_size, model.encoder.frame(bos)[0]
        self.label = label
        self.scores: dict[Plan, dict[Request, tuple[float, bool]]] = defaultdict(dict)
        self.encoded: dict[str, list[int]] = {}
        self.cut: set[object] = set()
        self.overflowed: set[int] = set()

    def score(self, task: Any, plan: Plan, limit: int | None, seed: int) -> list[dict[str, Any]]:
        """lm-eval's record of each item, and whether the plan overflowed on it, which lm-eval scores as a guess."""
        self.plan, self.overflowed = plan, set()
        task.set_fewshot_seed(seed)
        if "perplexity" in task.aggregation():  # It raises on a very large loss, and only the items' records are used.
            task.aggregation()["perplexity"] = np.mean
        with hushed():
            found = evaluate(self, {"tasks": {task.config.task: task}}, limit=limit, bootstrap_iters=0)
        return [item | {"overflowed": item["doc_id"] in self.overflowed} for item in found["samples"][task.config.task]]

    @property
    def eot_token_id(self) -> int:
        return self.model.encoder.tokenizer.eos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if string not in self.encoded:
            self.encoded[string] = self.model.encoder.encode(string)
        ids = self.encoded[string]
        return ids if add_special_tokens is False or ids[:1] == self.before else self.before + ids

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        scores = super().loglikelihood(requests, disable_tqdm)
        self.overflowed |= {r.doc_id for r, (score, _) in zip(requests, scores, strict=True) if not np.isfinite(score)}
        return scores

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        keys = [self._request(*request) for request in requests]
        targets = defaultdict(list)
        for key in dict.fromkeys(keys):
            if key not in self.scores[self.plan]:
                targets[key[0]].append(key)
        units = [Unit(number, "", "", np.array(tokens)) for number, tokens in enumerate(targets)]
        budget = token_budget(self.model.architecture, self.model.device, max(map(len, targets), default=0))
        with progress_bar(self.label, total=sum(map(len, targets)), unit=" tokens") as bar, FastProducts():
            for batch in self.model.batches(units, self.rows, budget):
                self._read(batch, targets)
                bar.update(int(batch.lengths.sum()))
        return [self.scores[self.plan][key] for key in keys]

    def _request(self, texts: tuple[str, str], context: list[int], target: list[int]) -> Request:
        if not 0 < len(target) <= self.length:
            raise NormscopeError(f"The answer {texts[1][:60]!r} has {len(target)} tokens. 1 to {self.length} fit.")
        tokens = (context + target)[:-1]
        if len(tokens) > self.length:
            self.cut.add(texts)
        return tuple(tokens[-self.length :]), tuple(target)

    def _read(self, batch: Batch, by_tokens: Mapping[tuple[int, ...], list[Request]]) -> None:
        """Logits are made only at the positions that are scored."""
        asked = [(row, key) for row, unit in enumerate(batch.units) for key in by_tokens[tuple(unit.tokens.tolist())]]
        places = [
            (row, len(read) - len(target) + k, token) for row, (read, target) in asked for k, token in enumerate(target)
        ]
        rows, positions, wanted = torch.tensor(places, device=self.model.device).T
        sizes = [len(target) for _, (_, target) in asked]
        for plan, residual in finals(self.model, self.plans, *self.runner.embed(batch.tokens)):
            scores, greedy = [], []
            for at in spans(self.model, len(wanted)):
                log_p = log_probs(self.model, residual[rows[at], positions[at]])
                scores.append(log_p.gather(1, wanted[at, None])[:, 0].cpu().double())
                greedy.append((log_p.argmax(-1) == wanted[at]).cpu())
            each = zip(asked, torch.cat(scores).split(sizes), torch.cat(greedy).split(sizes), strict=True)
            self.scores[plan] |= {key: (score.sum().item(), bool(hits.all())) for (_, key), score, hits in each}

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        prompts, texts = [self._prompt(*request.args) for request in requests], [""] * len(requests)
        written = continuations(self.model, self.plan, prompts, self.eot_token_id, rows=self.rows)
        for index, continuation in progress_bar(self.label, written, total=len(requests), unit=" items"):
            texts[index] = continuation.text
            if continuation.overflowed:
                self.overflowed.add(requests[index].doc_id)
        return texts

    def _prompt(self, text: str, options: Mapping[str, Any]) -> Opening:
        most = min(options.get("max_gen_toks", _NEW_TOKENS), self.length // 2)
        tokens, room = self.tok_encode(text), self.length - most
        if len(tokens) > room:
            self.cut.add(text)
        return Opening(tokens[-room:], most, options["until"])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        raise NormscopeError("None of the five tasks scores whole documents. For that, use analyses.layer_order.")
