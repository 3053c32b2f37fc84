"""From one prompt's forward pass to the tables that the explorer shows."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from analyses.questions.explore.baseline import baseline_predictions
from analyses.questions.explore.inside import InsideHeads
from interp.components import added_name, head_name, mlp_name
from interp.data.batches import Batch
from interp.data.pairs import Pair
from interp.data.positions import Places, positions_at
from interp.measures.one_prompt import (
    Predictions,
    Shares,
    final_predictions,
    lens_predictions,
    logit_shares,
    weighted_attention,
)
from interp.measures.written import added_neurons, neurons_output
from interp.models.architecture.block import Block, Normalise
from interp.models.architecture.norms import precise
from interp.models.lens.block_runner import BlockRunner
from interp.models.lens.prompt_pass import PromptPass, run_prompt
from interp.results.intervals import UnitStatistics
from interp.runner import Context, Probe, Rows
from interp.runner.twin_gap import loss_record

_TOP = 5  # Predictions at each position.
_LENS_PASSES = 4.1  # The most arithmetic for the lens, in forward passes. All of GPT-2's depths fit in it.
_ATTENTION_CELLS = 1_000_000  # Past this, each query keeps only its strongest keys.
_LEAST_KEYS = 8


def _numbers(x: Tensor) -> np.ndarray:
    return x.flatten().cpu().double().numpy()


def _index(**axes: Sequence[int]) -> pd.DataFrame:
    """A row for each cell of the axes, with the last axis running fastest."""
    grids = np.meshgrid(*axes.values(), indexing="ij")
    return pd.DataFrame({name: grid.ravel() for name, grid in zip(axes, grids, strict=True)})


def _components(shares: Shares) -> tuple[pd.DataFrame, Float[Tensor, "position token component"]]:
    """The components in the order of the stream, and their shares side by side."""
    layers, heads = shares.heads.shape[2:]
    rows: list[tuple[Any, ...]] = [("embedding", "embedding", None, None)]
    for layer in range(layers):
        rows += [(head_name(layer, head), "head", layer, head) for head in range(heads)]
        rows.append((mlp_name(layer), "mlp", layer, None))
        rows += [] if shares.added is None else [(added_name(layer), "added neurons", layer, None)]
    mlps = [x[..., None] for x in (shares.mlps, shares.added) if x is not None]
    columns = [shares.embedding[..., None], torch.cat([shares.heads, *mlps], 3).flatten(2)]
    for name, share in {
        "your hooks": shares.hooks,
        "bias": shares.bias,
        "vocabulary mean": shares.vocabulary_mean,
    }.items():
        if share is not None:
            rows.append((name, name, None, None))
            columns.append(share[..., None])
    table = pd.DataFrame(rows, columns=["component", "kind", "layer", "head"])
    return table.astype({"layer": "Int64", "head": "Int64"}), torch.cat(columns, 2)


def _is_part(components: pd.DataFrame) -> list[bool]:
    """Which rows add up to the centred logit."""
    return (components["kind"] != "vocabulary mean").tolist()


class PromptProbe(Probe):
    def __init__(self, context: Context, prompt: Any, every_depth: bool, at: Places) -> None:
        self.context, self.model, self.every_depth = context, context.model, every_depth
        self.positions = positions_at(context.units[0], at)
        self.found = {"prompt": pd.DataFrame({"text": [repr(prompt)]})}  # For the call that the page prints.

    def _spelled(self, ids: Int[Tensor, "*shape"]) -> list[str]:
        distinct, places = ids.flatten().unique(return_inverse=True)
        pieces = [self.model.encoder.pieces([token])[0] for token in distinct.tolist()]
        return [pieces[place] for place in places.tolist()]

    def _run(
        self, blocks: list[Block], tokens: Int[Tensor, " position"]
    ) -> tuple[PromptPass, Float[Tensor, "layer position d_model"] | None]:
        """The one forward pass, and in a twin what the added neurons write in it."""
        added, activations = added_neurons(self.model.origin.twin), []
        with ExitStack() as hooks:
            for layer in range(self.model.n_layers if added else 0):
                hooks.enter_context(self.model.hook("mlp_post", layer, lambda x: activations.append(precise(x)[0])))
            run = run_prompt(self.model, tokens)
        if not added:
            return run, None
        return run, torch.stack([neurons_output(*each, added) for each in zip(blocks, activations, strict=True)])

    def revisit(self) -> Iterable[Rows]:
        model, (pair,) = self.model, self.context.units
        assert isinstance(pair, Pair)
        batch = Batch.of([pair], model.device)
        tokens = batch.tokens[0]
        blocks = [model.block(layer) for layer in range(model.n_layers)]
        run, self.added = self._run(blocks, tokens)
        self.words = model.encoder.pieces(tokens.tolist())

        # Each position is asked about its next token. The last is asked about the answer and the wrong answer.
        given = [phrases[0][0] for phrases in (pair.answers, pair.wrongs) if phrases]
        asked = tokens.roll(-1)[:, None].repeat(1, 2)
        asked[-1, : len(given)] = tokens.new_tensor(given)
        roles = np.full(asked.shape, "", object)
        roles[:-1, 0], roles[-1, : len(given)] = "next", ["answer", "wrong"][: len(given)]
        final, entropy = final_predictions(model.final_norm, run.unembed, run.residuals[-1], asked, _TOP)

        losses = -_numbers(final.log_probabilities[:-1, 0])
        self.found["tokens"] = pd.DataFrame(
            {
                "position": range(len(tokens)),
                "token": self.words,
                "token_id": tokens.tolist(),
                "loss": [np.nan, *losses],
                "prediction": self._spelled(final.top[:, 0]),
                "probability": _numbers(final.top_log_probabilities[:, 0].exp()),
                "entropy": _numbers(entropy),
            }
        )
        self._add_shares(run, blocks, final, asked, roles)
        self._add_lens(run, blocks, final, asked[:, :1], roles[:, 0] != "")
        self._add_norms(run)
        self._add_attention(run, blocks)
        _, inputs = BlockRunner(model.bridge, model.architecture).embed(batch.tokens)
        inside = InsideHeads(blocks, run, inputs, self.positions, self.context.notes)
        self.found |= {"writes": inside.writes(model.final_norm, self.added, self._spelled), "terms": inside.terms()}
        answer, wrong = final.log_probabilities[-1:].unbind(1)
        totals = {"loss": torch.tensor(losses.sum()), "predicted": torch.tensor(len(losses))}
        totals |= {"entropy": entropy[-1:]} | ({"probability": answer.exp()} if given else {})
        totals |= {"logit_difference": answer - wrong} if given[1:] else {}
        if given:  # So that a twin's note gives its gap on the answer.
            self.context.provenance["input_loss"] = loss_record([pair], -answer.item(), 1, whole=True, of="answers")
        return [{"prompt": batch.frame({}, totals)}]

    def _add_shares(
        self,
        run: PromptPass,
        blocks: list[Block],
        final: Predictions,
        asked: Int[Tensor, "position 2"],
        roles: np.ndarray,
    ) -> None:
        """Each position's candidates (its top predictions, those asked about and the baseline's) and their shares."""
        theirs = baseline_predictions(self.context, self.words, final.top.tolist(), self._spelled(final.top))
        borrowed = final.top.new_tensor([[token or 0 for token in row] for row in theirs])
        is_borrowed = np.array([[token is not None for token in row] for row in theirs], bool)
        candidates = torch.cat([final.top, asked, borrowed], 1)
        components, shares = _components(logit_shares(self.model, blocks, run, candidates, self.added))
        logits = run.unembed.at(Normalise(self.model.final_norm)(run.residuals[-1])[:, None], candidates)
        logs = (logits - logits[:, :1] + final.top_log_probabilities[:, :1])[:, _TOP + 2 :]
        table = _index(position=range(len(asked)), rank=range(1, candidates.shape[1] + 1)).assign(
            token=self._spelled(candidates),
            token_id=candidates.flatten().tolist(),
            probability=_numbers(torch.cat([final.top_log_probabilities, final.log_probabilities, logs], 1).exp()),
            logit=_numbers(shares.cpu().double().sum(-1)),
            centred_logit=_numbers(shares.cpu().double()[..., _is_part(components)].sum(-1)),
            role=np.hstack([np.full(final.top.shape, ""), roles, np.full(borrowed.shape, "")]).ravel().tolist(),
        )
        table = table[np.hstack([np.ones(final.top.shape, bool), roles != "", is_borrowed]).ravel()]
        # A token that was asked about and is also a top prediction keeps its rank, and takes the role.
        table["role"] = table.groupby(["position", "token_id"])["role"].transform("max")
        table = table.drop_duplicates(["position", "token_id"])
        table["rank"] = table["rank"].where(table["rank"] <= _TOP).astype("Int64")
        kept = shares.flatten(0, 1).cpu()[table.index.tolist()]
        self.found["predictions"] = table.reset_index(drop=True)
        each = _index(row=range(len(table)), part=range(len(components)))
        self.found["shares"] = table[["position", "token_id"]].take(each["row"]).reset_index(drop=True)
        self.found["shares"] = self.found["shares"].assign(
            component=components["component"].array.take(each["part"]), value=_numbers(kept)
        )

        given = int((roles[-1] != "").sum())
        top = _TOP + 2 if is_borrowed[-1, :1].any() else 0  # The baseline's top prediction.
        chosen = slice(_TOP, _TOP + given) if given else slice(top, top + 1)
        first, *second = shares[-1, chosen].cpu().double()
        target = "logit of " + " minus ".join(map(repr, self._spelled(candidates[-1, chosen])))
        parts = components.assign(value=_numbers(first - sum(second)), target=target)
        self.found["contributions"] = parts[_is_part(parts)] if second else parts

    def _depths(self, run: PromptPass, blocks: list[Block]) -> list[int]:
        """The depths at which to read the lens, without the last. Each costs one product with the unembedding."""
        layers, unembedding = self.model.n_layers, run.unembed.weight.numel()
        maps = [
            x for block in blocks for x in (block.q, block.k, block.v, block.o, *block.mlp_readers, block.mlp_writer)
        ]
        count = int(_LENS_PASSES * (1 + sum(x.weight.numel() for x in maps) / unembedding))
        if self.every_depth or count > layers:
            return list(range(layers))
        self.context.notes.append(
            f"The logit lens is read at {count} of {layers + 1} depths, because this vocabulary makes each one costly. "
            'lens="all" reads them all.'
        )
        return np.linspace(0, layers, count).round().astype(int).tolist()[:-1]

    def _add_lens(
        self,
        run: PromptPass,
        blocks: list[Block],
        final: Predictions,
        targets: Int[Tensor, "position 1"],
        has_target: np.ndarray,
    ) -> None:
        depths, model = self._depths(run, blocks), self.model
        residuals = run.residuals[depths].flatten(0, 1)
        early = lens_predictions(model.final_norm, run.unembed, residuals, targets.repeat(len(depths), 1))
        table = _index(depth=[*depths, model.n_layers], position=range(len(targets)))
        losses = -_numbers(torch.cat([early.log_probabilities, final.log_probabilities[:, :1]]))
        self.found["lens"] = table.assign(
            read=[f"after L{depth - 1}" if depth else "embedding" for depth in table["depth"]],
            token=self.words * (len(depths) + 1),
            prediction=self._spelled(torch.cat([early.top, final.top[:, :1]])),
            probability=_numbers(torch.cat([early.top_log_probabilities, final.top_log_probabilities[:, :1]]).exp()),
            next_loss=np.where(has_target[table["position"]], losses, np.nan),
        )

    def _add_norms(self, run: PromptPass) -> None:
        depths, positions = run.residuals.shape[:2]
        places = ["First token", *["Between"] * (positions - 2), "Last token"][-positions:]
        table = _index(depth=range(depths), position=range(positions))
        self.found["norms"] = table.assign(place=places * depths, norm=_numbers(run.residuals.norm(dim=-1)))

    def _add_attention(self, run: PromptPass, blocks: list[Block]) -> None:
        """Cells that no query can see are left out, and in a long prompt so are each query's weakest."""
        layers, positions, heads = run.z.shape[:3]
        most = max(_LEAST_KEYS, _ATTENTION_CELLS // (layers * heads * positions))
        columns: list[list[Tensor]] = []
        for block, pattern in zip(blocks, run.patterns, strict=True):
            weighted, keep = weighted_attention(block, run), pattern.tril() != 0
            if positions > 2 * most:
                strength = torch.maximum(pattern, weighted / weighted.sum(-1, keepdim=True))
                keep &= torch.zeros_like(keep).scatter_(2, strength.topk(most, sorted=False).indices, True)
            cells = keep.nonzero(as_tuple=True)
            places = [axis.short() for axis in cells]
            columns.append([torch.full_like(places[0], block.layer), *places, pattern[cells], weighted[cells]])
        if positions > 2 * most:
            self.context.notes.append(
                f"The prompt is long, so the table `attention` and the view keep each query's {most} strongest keys."
            )
        names = ["layer", "head", "query", "key", "weight", "weighted_norm"]
        joined = (torch.cat(parts).cpu().numpy() for parts in zip(*columns, strict=True))
        self.found["attention"] = pd.DataFrame(dict(zip(names, joined, strict=True)))

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        return self.found
