"""Make a twin from start to finish, and write it as a checkpoint."""

import copy
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from tqdm.auto import tqdm

from interp.data.encoder import Encoder
from interp.errors import NormscopeError
from interp.files import is_vacant, staged
from interp.models.checkpoint import MANIFEST, MANIFEST_FORMAT, quiet
from interp.models.families import family_of
from interp.models.model import encoder_for, weights_digest
from interp.models.norms import FROZEN_ABOVE
from interp.models.plain import PlainModel, anatomy_of
from interp.removal.distil import distil
from interp.removal.fold import attach, centre_writers, fold
from interp.removal.precision import has_fast_bfloat16
from interp.removal.recipes import Recipe
from interp.removal.refit import refit
from interp.removal.text import FittingText

#: The time of each piece of work, in steps of distillation, so that the bar's time left holds across stages.
_REFIT_BATCH, _MEASURED_BATCH = 1.4, 0.7
_SHORT_ROWS = 8


@dataclass(frozen=True)
class Original:
    """A plain float32 model on the CPU. Making its twin uses it up."""

    module: Any
    tokenizer: Any
    name: str
    revision: str | None

    @cached_property
    def weights_hash(self) -> str:
        return weights_digest(tensor for _, tensor in sorted(self.module.state_dict().items()))

    @cached_property
    def encoder(self) -> Encoder:
        return encoder_for(self.module.config, self.tokenizer)


def check_removable(config: Any, name: str) -> None:
    family = family_of(config)
    anatomy_of(family)
    if family.custom:
        raise NormscopeError(f"{name} is in a format of normscope's own. Twins are made of stock architectures only.")
    if getattr(config, family.epsilon_field) > FROZEN_ABOVE:
        raise NormscopeError(f"{name} is already LN-free.")


@torch.no_grad()
def _held_out_losses(module: Any, text: FittingText, on_batch: Callable[[], object]) -> dict[int, float]:
    """The mean loss by row length, from the model exactly as transformers runs it."""
    losses = {}
    for length in (max(2, text.length // _SHORT_ROWS), text.length):
        found = []
        for tokens in text.held_out.split(text.length):
            rows: Int[Tensor, "row position"] = (
                tokens[: len(tokens) // length * length].view(-1, length).to(module.device)
            )
            logits = module(rows, use_cache=False).logits[:, :-1]
            found.append(torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item())
            on_batch()
        losses[length] = sum(found) / len(found)
    return losses


def make_twin(
    original: Original, recipe: Recipe, documents: Mapping[int, str], device: torch.device, folder: Path, seed: int = 0
) -> None:
    """Nothing is written until the twin is finished and has been measured."""
    started = time.monotonic()
    text = FittingText(documents, original.encoder, recipe, seed)
    source = {"name": original.name, "revision": original.revision, "weights_hash": original.weights_hash}
    calibration = [tokens.to(device) for tokens in (text.first_tokens(), *map(text.batch, recipe.refit_rows))]
    steps = [text.batch(recipe.step_rows[step % len(recipe.step_rows)]).to(device) for step in range(recipe.steps)]
    teacher = PlainModel(original.module.to(device).requires_grad_(False))
    folder.parent.mkdir(parents=True, exist_ok=True)

    refitting, measuring = _REFIT_BATCH * len(calibration), _MEASURED_BATCH * 4 * len(text.held_out) / text.length
    shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
    with tqdm(total=refitting + len(steps) + measuring + 1e-6, bar_format=shape, smoothing=0.1, mininterval=1) as bar:
        bar.set_description_str("Measuring the original")
        before = _held_out_losses(teacher.module, text, lambda: bar.update(_MEASURED_BATCH))
        bar.set_description_str("Refitting")
        head = fold(teacher)
        student = PlainModel(copy.deepcopy(teacher.module))
        last = refit(
            teacher, student, calibration, recipe.ridge, lambda: bar.update(refitting / len(student.sublayers))
        )
        bar.set_description_str("Distilling")
        head = distil(teacher, student, last, head, steps, recipe, lambda _: bar.update())
        centre_writers(student)
        attach(student, head)
        bar.set_description_str("Measuring the twin")
        after = _held_out_losses(student.module, text, lambda: bar.update(_MEASURED_BATCH))
    if not all(map(math.isfinite, after.values())):
        raise NormscopeError(f"The twin of {original.name} has a loss that is not finite, so it was not written.")

    manifest = {
        "format": MANIFEST_FORMAT,
        "source": source,
        "recipe": asdict(recipe),
        "seed": seed,
        "text": {"hash": text.digest, "tokens": len(text.stream), "held_out_tokens": len(text.held_out)},
        "tokens_read": sum(tokens.numel() for tokens in calibration + steps),
        "held_out": [
            {"length": length, "original": before[length], "twin": after[length], "gap": after[length] - before[length]}
            for length in before
        ],
        "device": device.type,
        "bfloat16": has_fast_bfloat16(device),
        "seconds": round(time.monotonic() - started),
        "versions": {package: version(package) for package in ("normscope", "transformers", "torch")},
    }
    with staged(folder) as scratch, quiet():
        student.module.cpu().save_pretrained(scratch)
        original.tokenizer.save_pretrained(scratch)
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        if not is_vacant(folder):
            raise NormscopeError(f"Something was written to {folder} while the twin was made. It is left as it is.")
