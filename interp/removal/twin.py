"""Make a twin from start to finish, and write it as a checkpoint."""

import copy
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
from interp.data.texts import SAMPLE, load_texts
from interp.errors import NormscopeError
from interp.files import is_vacant, public_name, staged
from interp.keys import key_of
from interp.models.architecture.description import Architecture
from interp.models.formats.checkpoint import MANIFEST, MANIFEST_FORMAT, model_class, quiet, read_manifest, read_model
from interp.models.formats.converted import write_converted
from interp.models.lens.bridge import Origin, boot
from interp.models.lens.model import Model, encoder_for
from interp.models.weights_hash import weights_digest
from interp.progress import say
from interp.removal.control import add_matched_noise
from interp.removal.distil import rebuild_and_distil
from interp.removal.duration import expected_seconds, in_words
from interp.removal.editable_model import EditableModel, check_editable
from interp.removal.fidelity.card import fidelity_card, training_curve
from interp.removal.fitting_text import Documents, FittingText
from interp.removal.paper_method import fine_tune
from interp.removal.precision import is_harmless, is_native, using_bfloat16
from interp.removal.recipes import CONTROL, Control, FineTune, Recipe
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
    prompts: int,
    run: TrainingRun,
    folders: dict[str, Path],
    manifest: dict[str, Any],
) -> None:
    """Write the models, measure them as they were written, and only then give the folders their names.

    The last of `made` gets the card and the manifest.
    """
    subject = list(made)[-1]
    started, modules = time.monotonic(), {"original": original.module.cpu()}
    with ExitStack() as stack:
        scratch = {label: stack.enter_context(staged(folders[label])) for label in made}
        for label, model in made.items():
            _write(model.module, original.tokenizer, scratch[label])
            model.module.to("meta")
            modules[label] = read_model(scratch[label], label, torch.float32)[0]
        names = {label: str(folder) for label, folder in folders.items()} | {"original": original.name}
        models = {
            label: Model(boot(x, original.tokenizer, Origin(public_name(names[label])), run.device))
            for label, x in modules.items()
        }
        card, record = fidelity_card(models, run, prompts)
        if not all(row["gap"] < math.log(original.module.config.vocab_size) for row in record["held_out"]):
            losses = " and ".join(f"{row['twin']:.3g}" for row in record["held_out"])
            raise NormscopeError(
                f"The twin of {original.name} is worse than a uniform guess, with held-out losses of {losses}. "
                "Its activations probably ran away. It was not written."
            )
        card.save(scratch[subject] / CARD)
        if made[subject].history:
            training_curve({label: x.history for label, x in made.items()}, models, run).save(scratch[subject] / CURVE)
        manifest |= record | {"seconds": round(manifest["seconds"] + time.monotonic() - started)}
        (scratch[subject] / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
        for folder in folders.values():
            if not is_vacant(folder):
                raise NormscopeError(f"Something was written to {folder} while the twin was made. It is left as it is.")


def _manifest(original: Original, recipe: Recipe | Control, seed: int, device: torch.device) -> dict[str, Any]:
    return {
        "format": MANIFEST_FORMAT,
        "source": {
            "name": public_name(original.name),
            "revision": original.revision,
            "weights_hash": original.weights_hash,
        },
        "recipe": asdict(recipe),
        "seed": seed,
        "device": device.type,
        "versions": {package: version(package) for package in ("normscope", "transformers", "torch")},
    }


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
    manifest = _manifest(original, recipe, seed, device)  # Before the original is folded.
    teacher, bfloat16 = EditableModel(original.module.to(device).requires_grad_(False)), precision == "bfloat16"
    if precision == "auto" and is_native(device):
        bfloat16 = is_harmless(teacher, text.batch(0, 4)[:1].to(device))
    bfloat16 = processes.gathered([bfloat16])[0]

    key = key_of(original.weights_hash, asdict(recipe), text.digest, seed)
    folders = {"twin": folder} | ({"control": control} if control else {})
    runs = {
        label: TrainingRun(text, device, seed, Saving(state_file(at), label + key, _SAVE_EVERY))
        for label, at in folders.items()
    }
    for label, run in runs.items():
        folders[label].parent.mkdir(parents=True, exist_ok=True)
        run.saving.history()  # Another run's state is refused before any work is done.
    with using_bfloat16(bfloat16), torch.random.fork_rng([device] if device.type == "cuda" else []):
        steps = sum(recipe.steps - len(run.saving.history() or ()) for run in runs.values())
        seconds = expected_seconds(teacher, text.batch(0, 4).to(device), recipe, steps)
        say(f"This twin will take {in_words(seconds)} here.")
        torch.manual_seed(seed)
        made = _train(original, recipe, runs["twin"], runs.get("control"))
    if processes.is_main():
        record = made["twin"].record
        manifest |= {
            "text": {"hash": text.digest, "tokens": len(text.stream), "held_out_tokens": len(text.held_out)},
            "tokens_read": made["twin"].tokens_read,
            **record,
            "marks": [asdict(mark) for mark in recipe.marks(linear=not record.get("clamped"))],
            "bfloat16": bfloat16,
            "seconds": time.monotonic() - started,
        }
        _publish(original, made, recipe.prompts, runs["twin"], folders, manifest)
        for run in runs.values():
            run.saving.file.unlink(missing_ok=True)
    processes.wait()


@torch.no_grad()
def make_control(original: Original, twin: Path, device: torch.device, folder: Path, seed: int = 0) -> None:
    """Write the control for the twin in the folder `twin`, with a fidelity card of its own."""
    started, device, matched = time.monotonic(), processes.own_device(device), read_manifest(twin) or {}
    manifest = _manifest(original, CONTROL, seed, device) | {
        "recipe": {"name": CONTROL.name, "twin": matched["recipe"]}
    }
    model = EditableModel(copy.deepcopy(original.module).to(device).requires_grad_(False))
    noise = add_matched_noise(model, original.encoder, matched["probes"]["twin"]["sample_kl"], seed)
    manifest |= {
        "control": {"twin": matched["recipe"]["name"], **noise},
        "tokens_read": 0,
        "marks": [asdict(mark) for mark in CONTROL.marks()],
        "seconds": time.monotonic() - started,
    }
    text = FittingText(load_texts(SAMPLE).items(), original.encoder, CONTROL.twin, seed)  # Only for the card's rows.
    run = TrainingRun(text, device, seed, Saving(state_file(folder), "", _SAVE_EVERY))
    made = {"control": TrainedModel(model.module, [], 0)}
    _publish(original, made, matched["recipe"]["prompts"], run, {"control": folder}, manifest)
