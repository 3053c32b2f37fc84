"""Each layer's gradient in a loaded checkpoint. The weights' own `grad` is never touched.

As in the paper, a matrix's gradient G is averaged over all the text before its norm is taken. That norm is the sum
of each document's gradient projected on G/‖G‖, and those projections give the interval.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.questions.norm_placement.theory import PlacementOptions
from interp.data.batches import Batch, Source
from interp.errors import NormscopeError
from interp.layer_plans import running
from interp.models.architecture.norms import precise
from interp.models.toy.transformer import MLP_MATRICES
from interp.results import ranges
from interp.results.intervals import UnitStatistics, ratio
from interp.results.presentation import Metric, Presentation
from interp.results.views import Lines
from interp.runner import Context, Probe, Question, Rows

Matrix = tuple[int, str]  # A layer, and one of its two.
Factors = tuple[Float[Tensor, "row position inputs"], Float[Tensor, "row position outputs"]]


class LayerGradients(Question):
    options: PlacementOptions
    unsaved = ("init", "width", "depths", "seeds")

    def source(self) -> Source:
        if given := [name for name, value in self.own.items() if value is not None]:
            raise NormscopeError(f"{given[0]}= describes the untrained models. Leave it out, or the checkpoints.")
        return replace(self.options, max_tokens=self.options.max_tokens or 512).corpus()

    @property
    def presentation(self) -> Presentation:
        labels = {"gradient": "Gradient's Frobenius norm"}
        return Presentation(
            name="norm_placement",
            title="Gradients by layer",
            measures="The norm of the mean loss's gradient at each MLP's two matrices.",
            reading="A gradient's size depends on how the weights are scaled, so compare profiles, and not heights.",
            metrics=[
                Metric(
                    "last_gradient",
                    "Gradient of the last MLP's second matrix",
                    stats="ends",
                    top="last",
                    bottom="count",
                    range=ranges.NON_NEGATIVE,
                ),
                Metric(
                    "last_to_first",
                    "Last layer's gradient ÷ the first's",
                    stats="ends",
                    top="last",
                    bottom="first",
                    range=ranges.NON_NEGATIVE,
                ),
            ],
            headline=["last_to_first"],
            labels=labels,
            views=[
                Lines(
                    name="gradients",
                    title="Gradients by layer",
                    x="layer",
                    y="gradient",
                    panel="matrix",
                    log=["gradient"],
                )
            ],
            published="Xiong et al.'s theory is about initialisation, and makes no claim about trained checkpoints.",
        )

    def probe(self, context: Context) -> Probe:
        return _Gradients(context)


class _Gradients(Probe):
    def __init__(self, context: Context) -> None:
        self.context, self.model, self.runner = context, context.model, context.model.runner
        running.require_head(self.model)
        context.notes += running.masking_notes(self.model)
        context.notes.append(
            "Near a minimum the mean gradient is mostly noise, which shrinks as text is added. The intervals hold its "
            "direction fixed, and do not show that. Compare checkpoints on the same text."
        )

    def _factors(self, batch: Batch) -> tuple[dict[Matrix, Factors], Tensor]:
        """Each matrix's inputs, and the summed loss's gradient at its outputs. Also each row's count of targets."""
        tokens, where, targets = running.scored_tokens(self.model, batch, self.context.seed)
        inputs: dict[Matrix, Tensor] = {}
        handles: dict[Matrix, Tensor] = {}

        def read(key: Matrix, x: Tensor) -> None:
            inputs[key] = precise(x).clone()

        def handle(key: Matrix, x: Tensor) -> Tensor:
            handles[key] = torch.zeros_like(x, requires_grad=True)
            return x + handles[key]

        with torch.inference_mode(False), ExitStack() as hooks:
            for key in ((layer, matrix) for layer in range(self.model.n_layers) for matrix in MLP_MATRICES):
                hooks.enter_context(self.model.around_matrix(*key, partial(read, key), partial(handle, key)))
            with torch.no_grad():
                residual, attention = self.runner.embed(tokens.clone(), batch.real, token_type_ids=batch.token_types)
            with torch.enable_grad():
                for layer in range(self.model.n_layers):
                    residual = self.runner.block(layer, residual, attention)
                logits = self.runner.logits(residual[where.clone()][None])[0]
                wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
                loss = torch.nn.functional.cross_entropy(wide, targets.clone(), reduction="sum")
                gradients = torch.autograd.grad(loss, list(handles.values()))
        found = {key: (inputs[key], precise(gradient)) for key, gradient in zip(handles, gradients, strict=True)}
        return found, where.sum(1)

    def revisit(self) -> Iterator[Rows]:
        totals: dict[Matrix, Tensor] = {}
        for batch in self.context.batches("summing"):
            for key, (x, slope) in self._factors(batch)[0].items():
                totals[key] = x.flatten(0, 1).T @ slope.flatten(0, 1) + totals.get(key, 0)
        for total in totals.values():
            total /= total.norm().clamp(min=torch.finfo(total.dtype).tiny)
        layers = range(self.model.n_layers)
        for batch in self.context.batches("projecting"):
            factors, count = self._factors(batch)
            shares = {key: (x @ totals[key] * slope).sum((1, 2)) for key, (x, slope) in factors.items()}
            columns = {matrix: torch.stack([shares[layer, matrix] for layer in layers], 1) for matrix in MLP_MATRICES}
            ends = {"first": shares[0, "mlp_out"], "last": shares[layers[-1], "mlp_out"], "count": count}
            yield {
                "layers": batch.frame({"layer": layers}, columns | {"count": count[:, None]}, count > 0),
                "ends": batch.frame({}, ends, count > 0),
            }

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        tables = [
            sample.table("layers", ["layer"], gradient=ratio(matrix, "count", range=ranges.NON_NEGATIVE)).assign(
                matrix=name
            )
            for matrix, name in MLP_MATRICES.items()
        ]
        return {"gradients": pd.concat(tables, ignore_index=True)}
