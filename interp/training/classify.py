"""Fine-tune a copy of a model under a layer plan, step for step as the transformers `Trainer` does by default.

The Trainer itself moves every model to the first GPU.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.data import DataLoader

from interp.data.batches import pad
from interp.layer_plans.plan import Plan
from interp.layer_plans.running import final, overflowed
from interp.models.lens.model import Model
from interp.training.loop import seeded

Examples = Sequence[Mapping[str, Any]]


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
        residual = final(model, self.plan, *self.runner.embed(tokens, real, token_type_ids=token_type_ids))
        # The one position that has read the whole text: [CLS], or a causal model's last.
        pooled = residual[torch.arange(len(tokens)), real.sum(1) - 1 if model.architecture.causal else 0]
        logits = self.head(model.bridge.ln_final(pooled[None])[0] if not model.architecture.post_norm else pooled)
        logits = logits.masked_fill(overflowed(model, pooled)[:, None], torch.nan)
        if logits.shape[1] == 1:
            return {"loss": nn.functional.mse_loss(logits[:, 0], labels.to(logits)), "logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def collate(rows: Examples) -> dict[str, Tensor]:
    def padded(name: str) -> Tensor:
        return pad([np.array(row[name]) for row in rows], torch.device("cpu"))

    tokens, lengths = padded("tokens"), torch.tensor([len(row["tokens"]) for row in rows])
    real, labels = torch.arange(tokens.shape[1]) < lengths[:, None], torch.tensor([row["label"] for row in rows])
    segments = {} if rows[0]["segments"] is None else {"token_type_ids": padded("segments")}
    return {"tokens": tokens, "real": real, "labels": labels, **segments}


def _moved(batch: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in batch.items()}


def train_classifier(module: nn.Module, rows: Examples, schedule: Schedule, seed: int, device: torch.device) -> None:
    """AdamW with no weight decay, gradients clipped at 1, and a learning rate that falls linearly to 0."""
    parameters = [parameter for parameter in module.train().parameters() if parameter.requires_grad]
    # Not the fused kernel: it assumes dense weights, and the bridge's q, k and v are slices.
    optimizer = torch.optim.AdamW(parameters, schedule.learning_rate, weight_decay=0.0)
    steps = schedule.epochs * math.ceil(len(rows) / schedule.train_batch_size)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    with seeded(seed, device), torch.enable_grad():
        for epoch in range(schedule.epochs):
            order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed + epoch)).tolist()
            for batch in DataLoader(cast(Any, rows), schedule.train_batch_size, sampler=order, collate_fn=collate):
                module(**_moved(batch, device))["loss"].backward()
                nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                decay.step()


def fine_tuned_outputs(
    model: Model, plan: Plan, rows: Examples, held_out: Examples, outputs: int, schedule: Schedule, seed: int, size: int
) -> Float[Tensor, "example output"]:
    """The predictions for `held_out`, made `size` at a time. They are NaN if the plan or its training overflowed."""
    with seeded(seed, model.device):
        bridge = copy.deepcopy(model.bridge)
        if model.stored_dtype != model.dtype:  # In 16 bits most updates would round to nothing.
            bridge.to(model.dtype)
        classifier = Classifier(Model(bridge), plan, new_head(model.d_model, outputs, seed))
        for parameter in classifier.body.parameters():
            parameter.requires_grad_(not schedule.head_only)
        train_classifier(classifier, rows, schedule, seed, model.device)
    classifier.eval()
    found, longest = [], max(len(row["tokens"]) for row in held_out)
    size = 1 if model.architecture.has_long_angles(longest) else size
    with torch.no_grad():
        for start in range(0, len(held_out), size):
            batch = _moved(collate(held_out[start : start + size]), model.device)
            found.append(classifier(**batch)["logits"].cpu().double())
    return torch.cat(found)
