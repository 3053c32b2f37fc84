"""Measure how faithful a finished twin is, on held-out text and on IOI, as the analyses will see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.data.batches import Batch, Unit
from interp.data.pairs import Pair, Prompts
from interp.data.tasks.ioi import ioi
from interp.errors import NormscopeError
from interp.models.lens.model import Model, Tap
from interp.patching.metrics import Score
from interp.patching.partial_passes import PartialPasses
from interp.patching.sites import SITES, Patches

_SHORT_ROWS = 8


def rows_of(held_out: Int[Tensor, " token"], length: int, model: Model) -> list[list[Unit]]:
    """Batches of short rows and then of full ones, each over all of the held-out text.

    A twin is shared more freely than the text that it was fitted on, so the units carry no passage of it.
    """
    batches: list[list[Unit]] = []
    encoder = model.encoder
    for size in (max(2, length // _SHORT_ROWS), length):
        for tokens in held_out.split(length):
            rows, first = tokens[: length // size * size].view(-1, size), sum(map(len, batches))
            batches.append([
                Unit(first + n, encoder.digest(row.tolist()), "held-out text", row.numpy())
                for n, row in enumerate(rows)
            ])  # fmt: skip
    return batches


def _log_probabilities(model: Model, batch: Batch) -> Iterator[Float[Tensor, "token vocab"]]:
    final = model.capture(batch, [{"final": Tap("resid_post", [model.n_layers - 1])}])[0]["final"][0]
    return (model.readout.logits(x).log_softmax(-1) for x in final[batch.predicting].split(128))


def predictions(
    models: Mapping[str, Model], batches: Sequence[Sequence[Unit]], on_batch: Callable[[], object]
) -> dict[str, pd.DataFrame]:
    """A row for each predicted token. The first model is the original, and a batch's units are numbered in turn."""
    found: dict[str, list[pd.DataFrame]] = {label: [] for label in models}
    for units in batches:
        batch = Batch.of(units, next(iter(models.values())).device)
        targets, (row, position) = batch.next_tokens[batch.predicting], batch.predicting.nonzero().T.cpu()
        parts: dict[str, list[Tensor]] = {label: [] for label in models}
        chunks = [_log_probabilities(model, batch) for model in models.values()]
        for wanted, *logs in zip(targets.split(128), *chunks, strict=True):
            p, best = logs[0].exp(), logs[0].argmax(-1)
            for label, log in zip(models, logs, strict=True):
                loss, kl = -log.gather(1, wanted[:, None])[:, 0], (p * (logs[0] - log)).sum(-1)
                parts[label].append(torch.stack([loss, -(log.exp() * log).sum(-1), kl, log.argmax(-1) == best], 1))
        where = {"unit": (row + units[0].number).numpy(), "length": batch.tokens.shape[1], "position": position.numpy()}
        for label, values in parts.items():
            table = pd.DataFrame(torch.cat(values).cpu().double().numpy(), columns=["loss", "entropy", "kl", "agree"])
            found[label].append(table.assign(**where))
        on_batch()
    return {label: pd.concat(tables, ignore_index=True) for label, tables in found.items()}


def prompts(model: Model, count: int, first_number: int) -> list[Pair]:
    """IOI pairs, or none if this model cannot read them."""
    try:
        pairs = ioi(count, tokenizer=model.encoder.tokenizer)
        units = Prompts(pairs, model.encoder.context, None, bos=True).tokenise(model.encoder).units
    except NormscopeError:
        return []
    return [replace(unit, number=first_number + unit.number) for unit in units]  # type: ignore[misc]


def head_effects(model: Model, pairs: Sequence[Pair]) -> dict[str, pd.DataFrame]:
    """The logit difference, and what is lost of it when one head's output comes from the corrupt prompt: exactly."""
    passes, device = PartialPasses(model, pairs), model.device
    clean, corrupt = (passes.run(passes.embedded[name], ["z"]) for name in ("clean", "corrupt"))
    score = Score("logit_difference", model.unembed, pairs, clean.final)
    base = score(clean.final, torch.arange(len(pairs), device=device))
    pair, layer, head = torch.cartesian_prod(*map(torch.arange, (len(pairs), model.n_layers, model.n_heads))).T
    patches, effects = Patches.of_cells(SITES["z"], pair.to(device), -1, layer.to(device), head.to(device)), base[pair]
    for rows, final in passes.patched(clean, corrupt, patches):
        effects[rows] -= score(final, patches.pair[rows])
    numbers = torch.tensor([unit.number for unit in pairs])
    heads = {"unit": numbers[pair], "layer": layer, "head": head, "effect": effects.cpu().double()}
    tables = {"ioi": {"unit": numbers, "logit_diff": base.cpu().double()}, "heads": heads}
    return {name: pd.DataFrame({k: x.cpu().numpy() for k, x in columns.items()}) for name, columns in tables.items()}
