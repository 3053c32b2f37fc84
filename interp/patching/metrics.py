"""What an intervention is measured by: one number for each run, from the final norm's output.

With p(a) the probability of an answer, which for a phrase is the product over its tokens:

    logit_difference         mean of log p over the answers − mean of log p over the wrong ones
    probability_difference   p(any answer) − p(any wrong one)
    log_probability          log p(any answer)
    kl                       KL(reference ‖ run) at a prompt's last token, or its mean over a document
    loss                     a document's mean next-token loss

Between single tokens the softmax's normaliser cancels, so the first is a difference of logits.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from interp.data.batches import Unit
from interp.data.pairs import Pair, Pairs, Prompts
from interp.data.tasks.ioi import BuiltInPrompts, ioi
from interp.errors import NormscopeError
from interp.models.architecture.norms import precise
from interp.models.architecture.readout import Unembed, logit_rows
from interp.patching.layout import ANSWER_METRICS, Phrase, tail_of

Index = Int[Tensor, " row"]
RowLogits = Float[Tensor, "row vocab"]
Final = Float[Tensor, "row read d_model"]  # The final norm's output in the last `Layout.reads` columns.
#: (logits, answer ids, wrong ids) -> one number for each row.
MetricFunction = Callable[[RowLogits, Index, Index], Float[Tensor, " row"]]

#: For each metric, how figures name it and its unit.
METRIC_LABELS = {
    "logit_difference": ("logit difference", "logits"),
    "probability_difference": ("probability difference", "probability"),
    "log_probability": ("log-probability of the answer", "nats"),
    "kl": ("KL divergence", "nats"),
    "loss": ("loss", "nats"),
}


def label_of(metric: str | MetricFunction) -> tuple[str, str]:
    """A metric's name in words, and its unit."""
    return ("custom metric", "metric units") if callable(metric) else METRIC_LABELS[metric]


def saved_name(metric: str | MetricFunction) -> str:
    """A metric as a result records it. Two functions of one name differ, so `compare` does not take them for one."""
    if not callable(metric):
        return metric
    parts: list[Any] = [metric]
    if code := getattr(metric, "__code__", None):
        closure = [cell.cell_contents for cell in metric.__closure__ or ()]
        parts = [code.co_code, code.co_consts, code.co_names, metric.__defaults__, closure]
    name = getattr(metric, "__name__", type(metric).__name__)
    return f"{name} ({hashlib.sha256(repr(parts).encode()).hexdigest()[:8]})"


def prompts_or_ioi(pairs: Pairs | None, read: Callable[[Pairs], Prompts], seed: int) -> Prompts:
    """The user's pairs, or else IOI pairs under the same limits. `read` is `Options.prompts`."""
    if pairs is not None:
        return read(pairs)
    given = read(ioi(1))
    return BuiltInPrompts([], given.max_tokens, given.max_docs, given.bos, seed=seed)


def has_wrong(prompts: Prompts) -> bool:
    """Whether any pair has a wrong answer. The built-in pairs, which are made later, all have one."""
    return not prompts.pairs or any("wrong" in row or "wrong_id" in row for row in prompts.pairs)


def prompts_for(prompts: Prompts, metric: str | MetricFunction, *, corrupt: bool, any_length: bool = False) -> Prompts:
    """The same prompts, which tokenising will refuse if they lack what the metric reads or a needed corrupt prompt."""
    if metric == "loss":
        raise NormscopeError("metric='loss' is for plain text. For a pair's answer, use metric='log_probability'.")
    method = ("your metric" if callable(metric) else f"metric={metric!r}") + " with this ablation" * corrupt
    answer, single = metric != "kl", callable(metric)
    wrong = metric in ("logit_difference", "probability_difference")
    return prompts.needing(
        method,
        corrupt=corrupt,
        any_length=any_length,
        answer=answer,
        wrong=wrong,
        single_tokens=single,
        single_answers=single,
    )


def _single_tokens(pair: Pair) -> tuple[int, int]:
    """The ids for a user's metric. A missing `wrong` is out of any vocabulary's range, so reading it fails."""
    return pair.answer, pair.wrong if pair.wrongs else torch.iinfo(torch.int32).max


def scorable(units: Sequence[Unit]) -> list[Unit]:
    """The units that a metric has a value for: all pairs, and the documents in which a token is predicted."""
    return [unit for unit in units if isinstance(unit, Pair) or max(_predicted(unit), default=-1) >= 0]


def _predicted(document: Unit) -> list[int]:
    """A document's tokens after the first, with -1 for those whose prediction does not count."""
    return np.where(True if document.scored is None else document.scored, document.tokens, -1)[1:].tolist()


def _padded(rows: Sequence[Sequence[Sequence[int]]], device: torch.device) -> Int[Tensor, "row list entry"]:
    """Ragged lists of lists as one tensor, with -1 in the gaps."""
    shape = len(rows), max(1, *map(len, rows)), max((len(entries) for row in rows for entries in row), default=0) or 1
    table = np.full(shape, -1)
    for number, row in enumerate(rows):
        for index, entries in enumerate(row):
            table[number, index, : len(entries)] = entries
    return torch.as_tensor(table, device=device)


class _Answers:
    """Where each token of each pair's answers is predicted."""

    def __init__(self, pairs: Sequence[Pair], metric: str, device: torch.device) -> None:
        following, reads, slots, sides = [], [], [], []
        for pair in pairs:
            read: dict[Phrase, int] = {start: index for index, start in enumerate([(), *tail_of(pair, metric)])}
            own: list[dict[int, int]] = [{} for _ in read]
            steps = [[(read[x[:end]], x[end]) for end in range(len(x))] for x in pair.answers + pair.wrongs]
            reads.append([[at for at, _ in phrase] for phrase in steps])
            slots.append([[own[at].setdefault(token, len(own[at])) for at, token in phrase] for phrase in steps])
            following.append([list(tokens) for tokens in own])
            sides.append([[0] * len(pair.answers) + [1] * len(pair.wrongs)])
        #: The tokens whose log-probabilities are wanted at each read column.
        self.following = _padded(following, device)
        self.read, self.slot = _padded(reads, device), _padded(slots, device)
        self.sides: Bool[Tensor, "pair side phrase"] = _padded(sides, device) == torch.arange(2, device=device)[:, None]

    def total(self, values: Float[Tensor, "row read slot"], pair: Index) -> Float[Tensor, "row 1 phrase"]:
        """The sum of `values` over each phrase's tokens."""
        read, rows = self.read[pair], torch.arange(len(pair), device=pair.device)[:, None, None]
        return values[rows, read, self.slot[pair]].masked_fill(read < 0, 0).sum(-1)[:, None]


class Score:
    """A metric for the pairs, or the documents, of one `Layout`. `reference` is the run that `kl` is measured from."""

    def __init__(self, metric: str | MetricFunction, unembed: Unembed, units: Sequence[Unit], reference: Final) -> None:
        self.metric, self.unembed, self.reference = metric, unembed, reference.detach()
        self.pairs, device = [unit for unit in units if isinstance(unit, Pair)], reference.device
        self.following = torch.zeros(len(units), 1, 1, dtype=torch.long, device=device)
        if not self.pairs:
            reads, targets = reference.shape[1], [_predicted(unit) for unit in units]
            self.following = _padded([[[-1] * (reads - 1 - len(x)) + x + [-1]] for x in targets], device).mT
        elif callable(metric):
            self.ids = torch.tensor([_single_tokens(pair) for pair in self.pairs], device=device)
        elif metric in ANSWER_METRICS:
            self.answers = _Answers(self.pairs, metric, device)
            self.following = self.answers.following
        #: How many predictions each unit's value is the mean of: 1 for a pair.
        self.counts = torch.ones(len(units), device=device) if self.pairs else (self.following >= 0).sum((1, 2))

    @cached_property
    def linear(self) -> tuple[Float[Tensor, "pair d_model"], Float[Tensor, " pair"]] | None:
        """The direction and the bias of each pair's metric, if it is linear in the final norm's output."""
        if self.metric != "logit_difference" or self.following.shape[1] > 1 or self.unembed.cap:
            return None
        answers = self.answers
        tokens = answers.following[:, 0].gather(1, answers.slot[..., 0].clamp(min=0))
        weights, biases = precise(self.unembed.weight.T[tokens]), precise(self.unembed.bias[tokens])
        right, wrong = (answers.sides / answers.sides.sum(-1, keepdim=True).to(weights)).unbind(1)
        return ((right - wrong)[..., None] * weights).sum(1), ((right - wrong) * biases).sum(1)

    def __call__(self, final: Final, pair: Index) -> Float[Tensor, " row"]:
        """`pair` says which of the units each row of `final` is a run of."""
        if self.linear:
            return (final[:, 0] * self.linear[0][pair]).sum(-1) + self.linear[1][pair]
        if callable(self.metric):
            return self.over_vocabulary(self._custom, final, pair)[:, 0, 0]
        if self.metric in ("kl", "loss"):
            values = self.over_vocabulary(self._kl if self.metric == "kl" else self._log_probabilities, final, pair)
            return values.sum((1, 2)) / self.counts[pair].clamp(min=1) * (1 if self.metric == "kl" else -1)
        sides, phrases = self.answers.sides[pair], self._phrases(final, pair)
        if self.metric == "log_probability":
            return torch.where(sides, phrases, -torch.inf)[:, 0].logsumexp(-1)
        if self.metric == "logit_difference":
            by_side = torch.where(sides, phrases, 0).sum(-1) / sides.sum(-1)
        else:
            by_side = torch.where(sides, phrases.exp(), 0).sum(-1)
        return by_side[:, 0] - by_side[:, 1]

    def by_side(self, final: Final, pair: Index) -> Float[Tensor, "row side"]:
        """log p(any answer), and log p(any wrong one)."""
        return torch.where(self.answers.sides[pair], self._phrases(final, pair), -torch.inf).logsumexp(-1)

    def correct(self, final: Final, pair: Index) -> Float[Tensor, " row"]:
        """1 if the answers are likelier than the wrong ones or, with none of those, if greedy decoding gives one."""
        sides = self.answers.sides[pair]
        right, wrong = self.by_side(final, pair).unbind(1)
        contrasted, correct = sides[:, 1].any(-1), right > wrong
        if not contrasted.all():
            misses = self.answers.total(self.over_vocabulary(self._misses, final, pair), pair)
            correct = torch.where(contrasted, correct, ((misses == 0) & sides)[:, 0].any(-1))
        return correct.to(right).masked_fill(right.isnan(), torch.nan)

    def _phrases(self, final: Final, pair: Index) -> Float[Tensor, "row 1 phrase"]:
        return self.answers.total(self.over_vocabulary(self._log_probabilities, final, pair), pair)

    def over_vocabulary(
        self, measure: Callable[[RowLogits, Index, Index], Tensor], final: Final, pair: Index
    ) -> Float[Tensor, "row read slot"]:
        """Unembed the columns that predict something, a few at a time, and keep only `measure(logits, pair, read)`."""
        row, read = (self.following[pair, :, 0] >= 0).nonzero().T
        size = logit_rows(len(self.unembed.bias), final.device)
        project = self.unembed if final.requires_grad else self.unembed.without_gradient

        def piece(x: Tensor, pair: Index, read: Index) -> Tensor:
            return measure(project(x), pair, read)

        pieces = zip(*(x.split(size) for x in (final[row, read], pair[row], read)), strict=True)
        found = final.new_zeros(len(final), *self.following.shape[1:])
        if not len(row):
            return found + 0 * final[..., :1]
        recompute = final.requires_grad and len(row) > size  # The graph would otherwise keep every piece's logits.
        values = [checkpoint(piece, *x, use_reentrant=False) if recompute else piece(*x) for x in pieces]
        return found.index_put((row, read), torch.cat(values))

    def _log_probabilities(self, logits: RowLogits, pair: Index, read: Index) -> Float[Tensor, "row slot"]:
        return logits.log_softmax(-1).gather(1, self.following[pair, read].clamp(min=0))

    def _misses(self, logits: RowLogits, pair: Index, read: Index) -> Float[Tensor, "row slot"]:
        return (self.following[pair, read] != logits.argmax(-1, keepdim=True)).to(logits)

    @cached_property
    def _last_reference(self) -> RowLogits:
        return self.unembed(self.reference[:, 0]).log_softmax(-1)

    def _kl(self, logits: RowLogits, pair: Index, read: Index) -> Float[Tensor, "row 1"]:
        log_p = self._last_reference[pair] if self.pairs else self.unembed(self.reference[pair, read]).log_softmax(-1)
        return (log_p.exp() * (log_p - logits.log_softmax(-1))).sum(-1, keepdim=True)

    def _custom(self, logits: RowLogits, pair: Index, read: Index) -> Float[Tensor, "row 1"]:
        assert callable(self.metric)
        try:
            values = self.metric(logits, *self.ids[pair].unbind(1))
        except (IndexError, RuntimeError) as error:
            if (self.ids[pair] < logits.shape[1]).all():
                raise
            raise NormscopeError(f"Your metric failed, and a pair has no 'wrong': {error}") from error
        if not isinstance(values, Tensor) or values.shape != (len(logits),):
            found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise NormscopeError(
                f"Your metric must return a tensor with one number for each row. For logits of shape "
                f"{list(logits.shape)} it returned {found}."
            )
        if logits.requires_grad and not values.requires_grad:
            raise NormscopeError(
                "Your metric has no gradient, so nothing can be estimated. Write it with differentiable torch "
                "operations, or pass estimator=None for exact effects alone."
            )
        return values.to(logits.dtype)[:, None]

    def slope(self, final: Final) -> Final:
        """The metric's gradient at each unit's own row."""
        with torch.enable_grad():
            leaf = final.detach().clone().requires_grad_()
            return torch.autograd.grad(self(leaf, torch.arange(len(leaf), device=leaf.device)).sum(), leaf)[0]
