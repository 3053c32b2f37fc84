"""Inside the heads at a few tokens of one prompt: what each writes, and the largest terms of its attention scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.components import added_name, head_name, mlp_name
from interp.measures.score_terms import OTHER, Senders, block_scores, gives_pattern, read_side, sender_names
from interp.measures.written import extreme_tokens
from interp.models.architecture.attention import AttentionInputs
from interp.models.architecture.block import Block
from interp.models.architecture.norms import Norm
from interp.models.architecture.readout import Readout
from interp.models.lens.prompt_pass import PromptPass

_TOKENS, _TERMS = 5, 5  # Tokens at each end of what a component writes, and terms of each score.
_EVERY_KEY_UP_TO, _STRONGEST_KEYS = 32, 3  # In a longer prompt, only each head's strongest keys are split.


def _largest_terms(terms: Float[Tensor, "cell u v"]) -> tuple[Int[Tensor, "cell term"], Tensor, Tensor]:
    """The senders and values of each cell's largest terms. Those lie in the rows that have the largest entries."""
    senders = terms.shape[-1]
    rows = torch.maximum(terms.amax(-1), -terms.amin(-1)).topk(min(_TERMS, senders)).indices
    candidates = terms.gather(1, rows[..., None].expand(-1, -1, senders)).flatten(1)
    best = candidates.abs().topk(min(_TERMS, candidates.shape[1])).indices
    return rows.gather(1, best // senders), best % senders, candidates.gather(1, best)


@dataclass(frozen=True)
class InsideHeads:
    blocks: list[Block]
    run: PromptPass
    inputs: AttentionInputs
    positions: list[int]
    notes: list[str]

    def writes(
        self, norm: Norm, added: Float[Tensor, "layer position d_model"] | None, spell: Callable[[Tensor], list[str]]
    ) -> pd.DataFrame:
        """`added` is the part of each MLP's output that comes from a twin's added neurons."""
        run, at, names, outputs = self.run, self.positions, [], []
        for layer, block in enumerate(self.blocks):
            names += [*(head_name(layer, head) for head in range(run.z.shape[2])), mlp_name(layer)]
            outputs += [block.head_outputs(run.z[layer, at]), run.mlp_outputs[layer, at, None]]
            if added is not None:
                names.append(added_name(layer))
                outputs[-1:] = [outputs[-1] - added[layer, at, None], added[layer, at, None]]
        written = torch.cat(outputs, 1) * norm.factor(run.residuals[-1, at])[:, None]
        ids, logits = extreme_tokens(Readout(norm, run.unembed), written.flatten(0, 1), _TOKENS)
        return pd.DataFrame(
            {
                "position": np.repeat(at, len(names) * ids.shape[1]),
                "component": np.tile(np.repeat(names, ids.shape[1]), len(at)),
                "token": spell(ids),
                "logit": logits.flatten().cpu().double().numpy(),
            }
        )

    def _plain_blocks(self) -> list[Block]:
        """The blocks whose attention is what their weights give, which a hook may have changed."""

        def is_plain(block: Block) -> bool:
            scores = block_scores(block, self.run.residuals[block.layer][None], self.inputs)[0]
            return gives_pattern(scores, self.run.patterns[block.layer])

        plain = [block for block in self.blocks if is_plain(block)]
        if changed := sorted(set(range(len(self.blocks))) - {block.layer for block in plain}):
            self.notes.append(
                f"The attention of layer {', '.join(map(str, changed))} is changed by a hook or a module of yours, so "
                "its scores are not split into terms."
            )
        return plain

    def _keys(self, block: Block, query: int) -> Int[Tensor, "head key"]:
        window = block.architecture.window(block.layer) or query + 1
        first, weights = max(0, query + 1 - window), self.run.patterns[block.layer][:, query]
        if weights.shape[1] <= _EVERY_KEY_UP_TO:
            return torch.arange(first, query + 1, device=weights.device).expand(len(weights), -1)
        return first + weights[:, first : query + 1].topk(min(_STRONGEST_KEYS, query + 1 - first)).indices.sort().values

    def _senders(self, positions: Int[Tensor, " token"]) -> Senders:
        run = self.run
        seen = {"resid_pre": run.residuals[:-1], "z": run.z, "mlp_out": run.mlp_outputs}
        activations = {site: list(x[:, None]) for site, x in seen.items()}
        return Senders.at(self.blocks, activations, self.inputs, 0 * positions, positions)

    def _layer_terms(self, block: Block, senders: Senders, read: Int[Tensor, " token"]) -> list[pd.DataFrame]:
        """`senders` are at the positions `read`, which are in order."""
        heads = torch.arange(block.architecture.n_heads, device=read.device)
        chosen = [self._keys(block, query) for query in self.positions]
        needed = torch.cat([keys.flatten() for keys in chosen]).unique()
        at_queries = senders.select(torch.searchsorted(read, read.new_tensor(self.positions)))
        queries = read_side(block, "q", heads.tolist(), at_queries).parts
        keys = read_side(block, "k", heads.tolist(), senders.select(torch.searchsorted(read, needed))).parts
        names, frames = np.array([*sender_names(block.layer, len(heads)), OTHER]), []
        scale = block.architecture.score_scale(block.layer)
        for query, own, parts in zip(self.positions, chosen, queries, strict=True):
            places = torch.searchsorted(needed, own.contiguous())
            theirs = keys[places, :, heads[:, None]]  # [head, key, sender, d_head]
            terms = (theirs.flatten(1, 2) @ (scale * parts).permute(1, 2, 0)).view(own.numel(), len(parts), -1)
            key_senders, query_senders, largest = _largest_terms(terms)
            rest = terms.sum((1, 2)) - largest.sum(1)
            values = torch.cat([largest, rest[:, None]], 1).cpu().double().numpy()
            cells = {"head": heads[:, None].expand_as(own), "key": own}
            columns = {name: x.flatten().cpu().numpy().repeat(values.shape[1]) for name, x in cells.items()}
            for name, index in (("query_sender", query_senders), ("key_sender", key_senders)):
                columns[name] = names[np.pad(index.cpu().numpy(), ((0, 0), (0, 1)), constant_values=-1).ravel()]
            frames.append(pd.DataFrame({"layer": block.layer, "query": query, **columns, "value": values.ravel()}))
        return frames

    def terms(self) -> pd.DataFrame:
        """Each score's largest terms, and then the sum of the others."""
        blocks, device = self._plain_blocks(), self.run.residuals.device
        keys: Sequence[Tensor] = [self._keys(block, query).flatten() for block in blocks for query in self.positions]
        read = torch.cat([torch.tensor(self.positions, device=device), *keys]).unique()
        if self.run.residuals.shape[1] > _EVERY_KEY_UP_TO:
            self.notes.append(
                f"The prompt is long, so scores are split into terms only for each head's {_STRONGEST_KEYS} strongest "
                "keys. analyses.attention_scores splits any other."
            )
        senders, columns = self._senders(read), ["layer", "head", "query", "key", "query_sender", "key_sender", "value"]
        frames = [frame for block in blocks for frame in self._layer_terms(block, senders, read)]
        return pd.concat(frames, ignore_index=True)[columns] if frames else pd.DataFrame(columns=columns)
