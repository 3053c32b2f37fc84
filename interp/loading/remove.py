"""`remove_norm` and `fold_norms`: a twin of the user's own checkpoint, on the user's own text."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import torch
from transformers import PreTrainedModel

from interp import processes
from interp.data.texts import FITTING, Texts, stream_texts
from interp.errors import NormscopeError
from interp.files import new_folder, staged
from interp.loading.checkpoints import Device, in_memory, locate, pick_device, resolve_tokenizer
from interp.models.architecture.description import Architecture
from interp.models.formats import checkpoint
from interp.models.formats.converted import write_converted
from interp.models.lens.bridge import NO_HEAD, TransformerBridge, unboot
from interp.models.lens.model import Model
from interp.removal.editable_model import EditableModel, check_editable
from interp.removal.fitting_text import batch_length
from interp.removal.fold import fold_away
from interp.removal.recipes import FineTune, recipe_named
from interp.removal.twin import CARD, CURVE, Original, check_removable, make_control, make_twin
from interp.validation import Count, NonNegative, Whole, validated

Folder = str | os.PathLike[str]


def _original(model: Folder | TransformerBridge, tokenizer: Any) -> Original:
    if isinstance(model, PreTrainedModel):
        model = in_memory(model, device=None, dtype=None, tokenizer=tokenizer, share_weights=True).open()
    if isinstance(model, TransformerBridge):
        view = Model(model)
        check_removable(view.config, view.origin.name)
        with view.evaluating():
            module = unboot(model)
        vocabulary = resolve_tokenizer(model.tokenizer if tokenizer is None else tokenizer)
        return Original(module, vocabulary, view.origin.name, view.origin.revision)
    located = locate(model, tokenizer=tokenizer)
    if located.name.recipe:
        raise NormscopeError(f"{model} already names a twin. Pass {located.name.base!r}.")
    check_removable(located.config, located.name.base)
    return located.original()


@validated
def remove_norm(
    model: Folder | TransformerBridge,
    texts: Texts | None = None,
    *,
    out: Folder,
    recipe: str = "ln-free",
    tokens: Count | None = None,
    accumulate: Count | None = None,
    precision: Literal["auto", "bfloat16", "float32"] = "auto",
    control: Folder | None = None,
    auxiliary: NonNegative | None = None,
    seed: Whole = 0,
    device: Device = None,
    tokenizer: Any = None,
) -> Path:
    """Write an LN-free twin of a GPT-2, GPT-NeoX, Llama, Mistral or Qwen2 model. An interrupted call resumes.

    Where gated MLPs would run away without their norms, as SmolLM2's do, the twin clamps what each block reads.

    Args:
        model: A name, a folder, a bridge or a transformers model. It is left unchanged.
        texts: Text like that which the twin will be studied on, read only as far as is needed. A part is held out for
            the fidelity card. By default, the model-written text that ships with normscope.
        out: A new or empty folder.
        recipe: `ln-free`, `careful`, `dyt`, `paper-small`, `paper-medium`, `paper-large`, `paper-xl`, or a versioned
            name such as `quick-4`.
        tokens: A budget, in place of the recipe's own.
        accumulate: Batches in each step, over all processes. By default the recipe's, and at least one for each.
        precision: "bfloat16" or "float32" for the matrix products. "auto" takes bfloat16 where the hardware has it and
            the original's predictions survive it.
        control: A new folder for a control that keeps its norms. Noise on its weights puts it as far from the original
            as the twin is. With a paper recipe it is their vanilla control, trained for the same steps.
        auxiliary: With a paper recipe, the weight λ of the auxiliary loss.
        seed: Chooses the held-out text and the order of the rest.
        device: By default CUDA if there is one, else the CPU.
        tokenizer: For a checkpoint that has no tokenizer files.

    Returns:
        The folder `out`, which `interp.load` and every analysis open.

    Example:
        >>> twin = interp.remove_norm("gpt2", out="my-twin", tokens=6144)
        >>> card = interp.describe(twin).fidelity
    """
    chosen, on = recipe_named(recipe), pick_device(device)
    if chosen.distils and auxiliary is not None:
        raise NormscopeError(f"auxiliary is for the paper's method, such as 'paper-small', not {recipe!r}.")
    if auxiliary is not None:
        chosen = replace(cast(FineTune, chosen), auxiliary=auxiliary)
    folder, vanilla = new_folder(out), None if control is None else new_folder(control)
    if vanilla and any(a.resolve().is_relative_to(b.resolve()) for a, b in ((folder, vanilla), (vanilla, folder))):
        raise NormscopeError("out and control must be two folders, and neither may be inside the other.")
    if texts is None and tokens is None and not chosen.distils:
        raise NormscopeError(f"The recipe {recipe} needs far more text than normscope ships. Give text of your own.")
    documents = stream_texts(FITTING if texts is None else texts, any_size=True)
    original = _original(model, tokenizer)
    length = batch_length(chosen, original.encoder)
    fitted = chosen.scaled(length, tokens, accumulate)
    if accumulate is None and fitted.accumulate < processes.count():
        fitted = chosen.scaled(length, tokens, processes.count())
    make_twin(original, fitted, documents, on, folder, seed, precision, None if chosen.distils else vanilla)
    if vanilla and chosen.distils:
        if processes.is_main():
            make_control(_original(model, tokenizer), folder, on, vanilla, seed)
        processes.wait()
    return folder


def fold_norms(model: Folder, *, out: Folder, tokenizer: Any = None) -> Path:
    """Write an LN-free checkpoint with its frozen norms folded into the matrices. It predicts the same.

    It has no norm layers at all, so it can run in float16. `interp.load` opens it, and stock loaders refuse it.

    Args:
        model: A name or a folder, of a twin or a published LN-free checkpoint.
        out: A new or empty folder.
        tokenizer: For a checkpoint that has no tokenizer files.

    Returns:
        The folder `out`.

    Example:
        >>> interp.describe(interp.fold_norms("gpt2:ln-free", out="folded")).norm_state
        'absent'
    """
    folder, located = new_folder(out), locate(model, tokenizer=tokenizer)
    source = located.weights_folder()
    config = checkpoint.read_config(source, str(model))
    architecture = Architecture(config)
    check_editable(architecture)
    if (checkpoint.read_manifest(source) or {}).get("clamped"):
        raise NormscopeError(f"{model} has clamps in its norms' places. They are not linear, so they cannot be folded.")
    if architecture.own_format or not architecture.ln_free:
        raise NormscopeError(f"{model} has no frozen norms to fold. remove_norm makes an LN-free twin, which has.")
    module, has_head = checkpoint.read_model(source, str(model), torch.float32)
    if not has_head:
        raise NormscopeError(f"{model} {NO_HEAD}.")
    fold_away(EditableModel(module.requires_grad_(False)))
    epsilon_field = architecture.family.epsilon_field
    setattr(module.config, epsilon_field, getattr(type(config)(), epsilon_field))
    with staged(folder) as scratch:
        write_converted(module, checkpoint.model_class(config), scratch)
        located.tokenizer.save_pretrained(scratch)
        for kept in filter(Path.exists, (source / name for name in (checkpoint.MANIFEST, CARD, CURVE))):
            (shutil.copytree if kept.is_dir() else shutil.copyfile)(kept, scratch / kept.name)
    return folder
