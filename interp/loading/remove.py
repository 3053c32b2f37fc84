"""`remove_norm` and `fold_norms`: a twin of the user's own checkpoint, on the user's own text."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from interp import processes
from interp.data.texts import FITTING, Texts, stream_texts
from interp.errors import NormscopeError, check_choice, check_count
from interp.files import new_folder, staged
from interp.loading.checkpoints import Device, locate, pick_device, resolve_tokenizer
from interp.models.architecture.families import family_of
from interp.models.architecture.norms import FROZEN_ABOVE
from interp.models.formats import checkpoint
from interp.models.formats.converted import write_converted
from interp.models.lens.bridge import NO_HEAD, TransformerBridge, unboot
from interp.models.lens.model import Model
from interp.removal.editable_model import EditableModel, anatomy_of
from interp.removal.fitting_text import batch_length
from interp.removal.fold import fold_away
from interp.removal.precision import PRECISIONS
from interp.removal.recipes import FineTune, Recipe, Refit, recipe_named, scaled
from interp.removal.twin import CARD, CURVE, Original, check_removable, make_twin

Folder = str | os.PathLike[str]


def _original(model: Folder | TransformerBridge, tokenizer: Any, recipe: Recipe) -> Original:
    if isinstance(model, TransformerBridge):
        view = Model(model)
        check_removable(view.config, view.origin.name, recipe)
        with view.evaluating():
            module = unboot(model)
        vocabulary = model.tokenizer if tokenizer is None else resolve_tokenizer(tokenizer)
        return Original(module, vocabulary, view.origin.name, view.origin.revision)
    located = locate(model, tokenizer=tokenizer)
    if located.name.recipe:
        raise NormscopeError(f"{model} already names a twin. Pass {located.name.base!r}.")
    check_removable(located.config, located.name.base, recipe)
    return located.original()


def _recipe(name: str, control: Folder | None, auxiliary: float | None) -> Recipe:
    recipe = recipe_named(name)
    if not isinstance(recipe, FineTune):
        if control is not None or auxiliary is not None:
            raise NormscopeError(
                f"control and auxiliary are for the paper's method, such as 'paper-small', not {name!r}."
            )
        return recipe
    if auxiliary is not None and not (isinstance(auxiliary, int | float) and 0 <= auxiliary < math.inf):
        raise NormscopeError(f"auxiliary must be a number of at least 0, not {auxiliary!r}.")
    return recipe if auxiliary is None else replace(recipe, auxiliary=auxiliary)


def remove_norm(
    model: Folder | TransformerBridge,
    texts: Texts | None = None,
    *,
    out: Folder,
    recipe: str = "ln-free",
    tokens: int | None = None,
    accumulate: int | None = None,
    precision: str = "auto",
    control: Folder | None = None,
    auxiliary: float | None = None,
    seed: int = 0,
    device: Device = None,
    tokenizer: Any = None,
) -> Path:
    """Write an LN-free twin of a GPT-2, GPT-NeoX or Llama model. After an interruption, the same call resumes.

    Where gated MLPs would run away without their norms, as SmolLM2's do, the twin clamps what each block reads.

    Args:
        model: A name, a folder or a bridge. It is left unchanged.
        texts: Text like that which the twin will be studied on, read only as far as is needed. A part is held out for
            the fidelity card. By default, the model-written text that ships with normscope.
        out: A new or empty folder. It is returned.
        recipe: `ln-free`, `careful`, `dyt`, `paper-small`, `paper-medium`, `paper-large`, `paper-xl`, or a versioned
            name such as `quick-2`.
        tokens: A budget, in place of the recipe's own.
        accumulate: Batches in each step, over all processes. By default the recipe's, and at least one for each.
        precision: "bfloat16" or "float32" for the matrix products. "auto" takes bfloat16 where the hardware has it and
            the original's predictions survive it.
        control: With a paper recipe, a new folder for the vanilla control: the same steps with the norms kept.
        auxiliary: With a paper recipe, the weight λ of the auxiliary loss.
        seed: Chooses the held-out text and the order of the rest.
        device: By default CUDA if there is one, else the CPU.
        tokenizer: For a checkpoint that has no tokenizer files.
    """
    chosen, on = _recipe(recipe, control, auxiliary), pick_device(device)
    check_choice("precision", precision, PRECISIONS)
    check_count("seed", seed, 0)
    for name, count in (("tokens", tokens), ("accumulate", accumulate)):
        if count is not None:
            check_count(name, count)
    folder, vanilla = new_folder(out), None if control is None else new_folder(control)
    if vanilla and any(a.resolve().is_relative_to(b.resolve()) for a, b in ((folder, vanilla), (vanilla, folder))):
        raise NormscopeError("out and control must be two folders, and neither may be inside the other.")
    if texts is None and tokens is None and isinstance(chosen, FineTune):
        raise NormscopeError(f"The recipe {recipe} needs far more text than normscope ships. Give text of your own.")
    documents = stream_texts(FITTING if texts is None else texts, any_size=True)
    original = _original(model, tokenizer, chosen)
    length = batch_length(chosen, original.encoder)
    fitted = scaled(chosen, length, tokens and int(tokens), accumulate and int(accumulate))
    if accumulate is None and not isinstance(fitted, Refit) and fitted.accumulate < processes.count():
        fitted = scaled(chosen, length, tokens and int(tokens), processes.count())
    make_twin(original, fitted, documents, on, folder, int(seed), precision, vanilla)
    return folder


def fold_norms(model: Folder, *, out: Folder, tokenizer: Any = None) -> Path:
    """Write an LN-free checkpoint with its frozen norms folded into the matrices. It predicts the same.

    It has no norm layers at all, so it can run in float16. `interp.load` opens it, and stock loaders refuse it.

    Args:
        model: A name or a folder, of a twin or a published LN-free checkpoint.
        out: A new or empty folder. It is returned.
        tokenizer: For a checkpoint that has no tokenizer files.
    """
    folder, located = new_folder(out), locate(model, tokenizer=tokenizer)
    source = located.weights_folder()
    config = checkpoint.read_config(source, str(model))
    family = family_of(config)
    anatomy_of(family)
    if (checkpoint.read_manifest(source) or {}).get("clamped"):
        raise NormscopeError(f"{model} has clamps in its norms' places. They are not linear, so they cannot be folded.")
    if family.custom or getattr(config, family.epsilon_field) <= FROZEN_ABOVE:
        raise NormscopeError(f"{model} has no frozen norms to fold. remove_norm makes an LN-free twin, which has.")
    module, has_head = checkpoint.read_model(source, str(model), torch.float32)
    if not has_head:
        raise NormscopeError(f"{model} {NO_HEAD}.")
    fold_away(EditableModel(module.requires_grad_(False)))
    setattr(module.config, family.epsilon_field, getattr(type(config)(), family.epsilon_field))
    with staged(folder) as scratch:
        write_converted(module, checkpoint.model_class(config), scratch)
        located.tokenizer.save_pretrained(scratch)
        for kept in filter(Path.exists, (source / name for name in (checkpoint.MANIFEST, CARD, CURVE))):
            (shutil.copytree if kept.is_dir() else shutil.copyfile)(kept, scratch / kept.name)
    return folder
