"""Make a twin from start to finish, and write it as a checkpoint."""

import copy
import hashlib
import json
import math
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from interp import processes
from interp.data.encoder import Encoder
from interp.errors import NormscopeError
from interp.files import is_vacant, staged
from interp.models.architecture.description import Architecture
from interp.models.formats.checkpoint import MANIFEST, MANIFEST_FORMAT, model_class, quiet, read_model
from interp.models.formats.converted import write_converted
from interp.models.lens.bridge import Origin, boot
from interp.models.lens.model import Model, encoder_for
from interp.models.weights_hash import weights_digest
from interp.removal.distil import rebuild_and_distil
from interp.removal.editable_model import EditableModel, check_editable
from interp.removal.fidelity.card import fidelity_card, training_curve
from interp.removal.fitting_text import Documents, FittingText
from interp.removal.paper_method import fine_tune
from interp.removal.precision import is_harmless, is_native, using_bfloat16
from interp.removal.recipes import FineTune, Recipe
from interp.removal.training_run import TrainedModel, TrainingRun, state_file
from interp.training.saving import Saving

#: The results that are saved inside a twin's folder.
CARD, CURVE = "fidelity", "training"
_SAVE_EVERY = 300.0  # seconds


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
        return encoder_for(Architecture(self.module.config), self.tokenizer)


def check_removable(config: Any, name: str) -> None:
    architecture = Architecture(config)
    check_editable(architecture)
    if architecture.own_format:
        raise NormscopeError(f"{name} is in a format of normscope's own. Twins are made of stock architectures only.")
    if architecture.ln_free:
        raise NormscopeError(f"{name} is already LN-free.")


def _train(
    original: Original, recipe: Recipe, run: TrainingRun, control: TrainingRun | None
) -> dict[str, TrainedModel]:
    """Afterwards the original's weights may be folded, but it predicts what it did."""
    if not isinstance(recipe, FineTune):
        return {"twin": rebuild_and_distil(EditableModel(original.module), recipe, run)}
    runs, made = ({"control": control} if control else {}) | {"twin": run}, {}
    for label, own in runs.items():
        model = EditableModel(copy.deepcopy(original.module))
        made[label] = fine_tune(model, recipe, own, original.encoder.separator, remove=own is run)
    return made


def _write(module: Any, tokenizer: Any, folder: Path) -> None:
    """In the stock format if that has a place for every weight: it has none for a DyT, a clamp or some biases."""
    with torch.device("meta"):
        stock = model_class(module.config).from_config(copy.deepcopy(module.config))
    with quiet():
        if module.state_dict().keys() - stock.state_dict().keys():
            write_converted(module.cpu(), model_class(module.config), folder)
        else:
            module.cpu().save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def _publish(
    original: Original,
    made: dict[str, TrainedModel],
    recipe: Recipe,
    run: TrainingRun,
    folders: dict[str, Path],
    manifest: dict[str, Any],
) -> None:
    """Write the models, measure them as they were written, and only then give the folders their names."""
    started, modules = time.monotonic(), {"original": original.module.cpu()}
    with ExitStack() as stack:
        scratch = {label: stack.enter_context(staged(folders[label])) for label in made}
        for label, model in made.items():
            _write(model.module, original.tokenizer, scratch[label])
            model.module.to("meta")
            modules[label] = read_model(scratch[label], label, torch.float32)[0]
        names = {label: str(folder) for label, folder in folders.items()} | {"original": original.name}
        models = {
            label: Model(boot(x, original.tokenizer, Origin(names[label]), run.device)) for label, x in modules.items()
        }
        card, record = fidelity_card(models, run, recipe.prompts)
        if not all(row["gap"] < math.log(original.module.config.vocab_size) for row in record["held_out"]):
            losses = " and ".join(f"{row['twin']:.3g}" for row in record["held_out"])
            raise NormscopeError(
                f"The twin of {original.name} is worse than a uniform guess, with held-out losses of {losses}. "
                "Its activations probably ran away. It was not written."
            )
        card.save(scratch["twin"] / CARD)
        if recipe.steps:
            training_curve({label: x.history for label, x in made.items()}, models, run).save(scratch["twin"] / CURVE)
        manifest |= record | {"seconds": round(manifest["seconds"] + time.monotonic() - started)}
        (scratch["twin"] / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        for folder in folders.values():
            if not is_vacant(folder):
                raise NormscopeError(f"Something was written to {folder} while the twin was made. It is left as it is.")


@torch.no_grad()
def make_twin(
    original: Original,
    recipe: Recipe,
    documents: Documents,
    device: torch.device,
    folder: Path,
    seed: int = 0,
    precision: str = "auto",
    control: Path | None = None,
) -> None:
    """A folder appears only when it is finished and measured. Until then, the same call resumes the training."""
    started, device = time.monotonic(), processes.own_device(device)
    text = FittingText(documents, original.encoder, recipe, seed)
    source = {"name": original.name, "revision": original.revision, "weights_hash": original.weights_hash}
    teacher, bfloat16 = EditableModel(original.module.to(device).requires_grad_(False)), precision == "bfloat16"
    if precision == "auto" and is_native(device):
        bfloat16 = is_harmless(teacher, text.batch(0, 4)[:1].to(device))
    bfloat16 = processes.gathered([bfloat16])[0]

    key = hashlib.sha256(json.dumps([original.weights_hash, asdict(recipe), text.digest, seed]).encode()).hexdigest()
    folders = {"twin": folder} | ({"control": control} if control else {})
    runs = {
        label: TrainingRun(text, device, seed, Saving(state_file(at), label + key, _SAVE_EVERY))
        for label, at in folders.items()
    }
    for label, run in runs.items():
        folders[label].parent.mkdir(parents=True, exist_ok=True)
        run.saving.history()  # Another run's state is refused before any work is done.
    with using_bfloat16(bfloat16), torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        made = _train(original, recipe, runs["twin"], runs.get("control"))
    if processes.is_main():
        manifest = {
            "format": MANIFEST_FORMAT,
            "source": source,
            "recipe": asdict(recipe),
            "seed": seed,
            "text": {"hash": text.digest, "tokens": len(text.stream), "held_out_tokens": len(text.held_out)},
            "tokens_read": made["twin"].tokens_read,
            **made["twin"].record,
            "device": device.type,
            "bfloat16": bfloat16,
            "seconds": time.monotonic() - started,
            "versions": {package: version(package) for package in ("normscope", "transformers", "torch")},
        }
        _publish(original, made, recipe, runs["twin"], folders, manifest)
        for run in runs.values():
            run.saving.file.unlink(missing_ok=True)
    processes.wait()
