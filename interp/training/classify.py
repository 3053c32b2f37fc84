"""Fine-tune a copy of a model under a layer plan, with the transformers `Trainer`."""

import copy
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.data.batches import pad
from interp.layer_plans.plan import Plan
from interp.layer_plans.running import final, overflowed
from interp.models.formats.checkpoint import quiet
from interp.models.lens.model import Model

Features = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Schedule:
    head_only: bool
    epochs: int
    learning_rate: float
    train_batch_size: int


def new_head(width: int, outputs: int, seed: int) -> nn.Module:
    """The shape of BERT's pooler and classifier, and its initialisation."""
    head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in head.named_parameters():
        nn.init.normal_(parameter, std=0.02 if name.endswith("weight") else 0, generator=generator)
    return head


class Classifier(nn.Module):
    """A layer that a plan runs twice has one set of weights. One output means regression."""

    def __init__(self, model: Model, plan: Plan, head: nn.Module) -> None:
        super().__init__()
        self.model, self.runner, self.plan = model, model.runner, plan
        self.body = nn.ModuleList([model.bridge, model.bridge.original_model])  # Neither holds every module.
        self.head = head.to(model.device, model.dtype)

    def forward(
        self,
        tokens: Int[Tensor, "row position"],
        real: Bool[Tensor, "row position"],
        labels: Tensor,
        token_type_ids: Int[Tensor, "row position"] | None = None,
    ) -> dict[str, Tensor]:
        model = self.model
        residual = final(self.model, self.plan, *self.runner.embed(tokens, real, token_type_ids=token_type_ids))
        # The one position that has read the whole text: [CLS], or a causal model's last.
        pooled = residual[torch.arange(len(tokens)), real.sum(1) - 1 if model.architecture.causal else 0]
        logits = self.head(model.bridge.ln_final(pooled[None])[0] if not model.architecture.post_norm else pooled)
        logits = logits.masked_fill(overflowed(model, pooled)[:, None], torch.nan)
        if logits.shape[1] == 1:
            return {"loss": nn.functional.mse_loss(logits[:, 0], labels.to(logits)), "logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def collate(rows: Features) -> dict[str, Tensor]:
    def padded(name: str) -> Tensor:
        return pad([np.array(row[name]) for row in rows], torch.device("cpu"))

    tokens, lengths = padded("tokens"), torch.tensor([len(row["tokens"]) for row in rows])
    real, labels = torch.arange(tokens.shape[1]) < lengths[:, None], torch.tensor([row["label"] for row in rows])
    segments = {} if rows[0]["segments"] is None else {"token_type_ids": padded("segments")}
    return {"tokens": tokens, "real": real, "labels": labels, **segments}


@contextmanager
def _own_random_state(device: torch.device) -> Iterator[None]:
    """The Trainer seeds every global generator."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def train(module: nn.Module, rows: Features, schedule: Schedule, seed: int, device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as folder, quiet(), torch.enable_grad():
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=schedule.epochs,
            learning_rate=schedule.learning_rate,
            per_device_train_batch_size=schedule.train_batch_size,
            optim="adamw_torch",  # The fused kernel assumes dense weights, and the bridge's q, k and v are slices.
            seed=seed,
            use_cpu=device.type == "cpu",
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel cannot copy a bridge.
        trainer = transformers.Trainer(module, arguments, collate, rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def fine_tuned_outputs(
    model: Model, plan: Plan, rows: Features, held_out: Features, outputs: int, schedule: Schedule, seed: int, size: int
) -> Float[Tensor, "example output"]:
    """The predictions for `held_out`, made `size` at a time. They are NaN if the plan or its training overflowed."""
    with _own_random_state(model.device):
        classifier = Classifier(Model(copy.deepcopy(model.bridge)), plan, new_head(model.d_model, outputs, seed))
        for parameter in classifier.body.parameters():
            parameter.requires_grad_(not schedule.head_only)
        train(classifier, rows, schedule, seed, model.device)
    classifier.eval()
    found = []
    with torch.no_grad():
        for start in range(0, len(held_out), size):
            batch = {name: tensor.to(model.device) for name, tensor in collate(held_out[start : start + size]).items()}
            found.append(classifier(**batch)["logits"].cpu().double())
    return torch.cat(found)
