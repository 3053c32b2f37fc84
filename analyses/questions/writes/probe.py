"""Each component's output in each input, and from their mean the tokens that it raises and lowers."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.components import Component, added_name
from interp.data.batches import Batch
from interp.data.positions import Places, positions_at
from interp.errors import NormscopeError
from interp.measures.written import added_neurons, extreme_tokens, neurons_output
from interp.models.architecture.block import Visitor
from interp.models.lens.folded_weights import require_described_blocks
from interp.models.lens.model import Activations, Tap, differ
from interp.models.lens.packed_blocks import blocks_of
from interp.results.intervals import UnitStatistics, ratio
from interp.results.marks import MARKS
from interp.results.ranges import NON_NEGATIVE
from interp.results.text.prose import visible
from interp.runner import Context, Probe, Rows

LENGTH = ratio("length", "count", 100, range=NON_NEGATIVE)
_MOST_PANELS, _MOST_BARS = 6, 8  # In the figure: components, and tokens at each end.
LEADING_ROWS = 6  # Printed before the summary, and shared among the components of the figure.
_BUILT_IN = "built in"


class WritesProbe(Probe):
    def __init__(self, context: Context, components: Sequence[Component] | None, at: Places, top: int) -> None:
        self.context, self.model, self.readout, self.top = context, context.model, context.model.readout, top
        self.positions = {unit.number: positions_at(unit, at) for unit in context.units}
        require_described_blocks(self.model)
        self.components = sorted(set(components or self._heads_and_mlps()))
        self.added, self.hooked = added_neurons(self.model.origin.twin), bool(self.model.hooked)
        self.basis: dict[str, str] = {}  # Of each output, in the order of `_outputs`.
        for component in self.components:
            self.basis[component.name] = _BUILT_IN if self._is_built_in(component) else "measured"
            if component.kind == "mlp" and self.added:
                self.basis[added_name(component.layer)] = _BUILT_IN
        self.layers = {site: self._layers_of(site) for site in ("z", "attn_out", "mlp_out", "mlp_post")}
        self.taps = {site: Tap(site, layers) for site, layers in self.layers.items()}
        self.taps |= {"final": Tap("resid_post", [self.model.n_layers - 1])}
        self._add_notes()

    def _heads_and_mlps(self) -> Iterator[Component]:
        for layer in range(self.model.n_layers):
            yield from (Component(layer, "head", head) for head in range(self.model.n_heads))
            yield Component(layer, "mlp")

    def _is_built_in(self, component: Component) -> bool:
        """Whether it is a neuron that a twin's recipe added or rewired."""
        rewired = (self.model.origin.twin or {}).get("reused_neurons", {}).get(str(component.layer), ())
        is_added = self.added is not None and self.added.start <= component.number < self.added.stop
        return component.kind == "neuron" and (is_added or component.number in rewired)

    def _layers_of(self, site: str) -> list[int]:
        """Under hooks, a branch's whole output is read too, to check that its parts still reach the stream."""
        kinds = {
            "z": ["head"],
            "attn_out": ["head"] * self.hooked,
            "mlp_out": ["mlp"] + ["neuron"] * self.hooked,
            "mlp_post": ["neuron"] + ["mlp"] * bool(self.added),
        }
        return sorted({component.layer for component in self.components if component.kind in kinds[site]})

    def _add_notes(self) -> None:
        if built := [name for name, basis in self.basis.items() if basis == _BUILT_IN]:
            names = ", ".join(built) if len(built) < 4 else f"{built[0]} and {len(built) - 1} more"
            self.context.notes.append(
                f"{MARKS[_BUILT_IN][0]} Built in by the twin's recipe, to do the norms' work: {names}. An MLP's own "
                "rows leave out its added neurons."
            )
        if self.readout.cap:
            self.context.notes.append(
                "This model soft-caps its logits. These are from before the cap, and not centred."
            )

    def _require_whole(self, own: Tensor, parts: Tensor, name: str) -> None:
        if differ(own, parts, own.dtype):
            raise NormscopeError(
                f"A hook changes the output of {name}'s layer after its parts are summed, so {name} would be credited "
                "with output that never arrived. Remove it, or move it to attn.hook_z or mlp.hook_post."
            )

    def _outputs(self, activations: Activations, where: Bool[Tensor, "row position"]) -> Iterator[Tensor]:
        def read(site: str) -> Tensor:
            return activations[site][self.layers[site].index(component.layer)][where]

        heads: dict[int, Tensor] = {}
        for component in self.components:
            block = blocks_of(self.model)[component.layer]
            if component.kind == "head":
                if block.layer not in heads:
                    z = read("z").reshape(-1, self.model.n_heads, self.model.architecture.d_head)
                    heads = {block.layer: block.head_outputs(z)}
                    if self.hooked:
                        parts = heads[block.layer].sum(1) + block.attention_bias(z)
                        self._require_whole(read("attn_out"), parts, component.name)
                yield heads[block.layer][:, component.number]
                continue
            if self.hooked and block.layer in self.layers["mlp_post"]:
                parts = block.norm("mlp", "after", block.mlp_writer(read("mlp_post")), Visitor())
                self._require_whole(read("mlp_out"), parts, component.name)
            if component.kind == "neuron":
                yield neurons_output(block, read("mlp_post"), slice(component.number, component.number + 1))
            elif self.added:
                added = neurons_output(block, read("mlp_post"), self.added)
                yield from (read("mlp_out") - added, added)
            else:
                yield read("mlp_out")

    def observe(self, batch: Batch, activations: Activations) -> Rows:
        where = torch.zeros(batch.tokens.shape, dtype=torch.bool)
        for row, unit in enumerate(batch.units):
            where[row, self.positions[unit.number]] = True
        where, norm = where.to(self.model.device), self.readout.norm
        final = activations["final"][0][where]
        factor, final_length = norm.factor(final), norm.centre(final).norm(dim=-1)
        written, lengths = [], []
        for output in self._outputs(activations, where):
            written.append(batch.sum_rows(output * factor, where).to(final.dtype))
            lengths.append(batch.sum_rows(norm.centre(output).norm(dim=-1) / final_length, where))
        for unit, vectors in zip(batch.units, torch.stack(written, 1), strict=True):
            self.context.spill.put((self.context.label, unit.number), written=vectors.clone())
        sums = {"length": torch.stack(lengths, 1), "count": where.sum(1, keepdim=True)}
        return {"components": batch.frame({"component": list(self.basis)}, sums)}

    def _written(self, unit: int) -> Float[Tensor, "component d_model"]:
        return self.context.spill.get((self.context.label, unit), self.model.device)["written"]

    def _tokens(self, sample: UnitStatistics) -> pd.DataFrame:
        """The tokens are chosen on the inputs' mean, and then read in each input for their intervals."""
        units = sample.hashes.index.tolist()
        total = sum(map(self._written, units[1:]), self._written(units[0]))
        ids, _ = extreme_tokens(self.readout, total, self.top)
        directions = self.readout.directions_of(ids)
        logits = torch.stack([(directions @ self._written(unit)[..., None]).flatten().cpu() for unit in units])
        each = pd.DataFrame(
            {
                "unit": np.repeat(units, ids.numel()),
                "cell": np.tile(np.arange(ids.numel()), len(units)),
                "logit": logits.flatten().double().numpy(),
                "count": np.repeat([float(len(self.positions[unit])) for unit in units], ids.numel()),
            }
        )
        means = sample.with_stats({"each": each}).table("each", ["cell"], logit=ratio("logit", "count"))
        names, flat = np.repeat(list(self.basis), ids.shape[1]), ids.flatten().tolist()
        table = pd.DataFrame({"component": names, "token": self.model.encoder.pieces(flat), "token_id": flat})
        return table.join(means.drop(columns="cell")).assign(basis=table["component"].map(self.basis))

    def _figure(self, tokens: pd.DataFrame) -> pd.DataFrame:
        """The components that move a logit most, each with the ends of its list."""
        reach = tokens["logit"].abs().groupby(tokens["component"], sort=False).max()
        rows = tokens[tokens["component"].isin(reach.nlargest(_MOST_PANELS).index)]
        groups = rows.groupby("component", sort=False)
        rows = rows[np.minimum(groups.cumcount(), groups.cumcount(ascending=False)) < _MOST_BARS]
        remarks = rows["basis"].map({_BUILT_IN: f"{MARKS[_BUILT_IN][0]} built in by the recipe", "measured": ""})
        rows = rows.assign(name=[f"“{visible(token)}”" for token in rows["token"]], remark=remarks)
        rows["leads"] = rows.groupby("component").cumcount() < max(1, LEADING_ROWS // groups.ngroups)
        return rows[["component", "name", "logit", "logit_low", "logit_high", "remark", "leads"]].reset_index(drop=True)

    def tables(self, sample: UnitStatistics) -> dict[str, pd.DataFrame]:
        tokens, lengths = self._tokens(sample), sample.table("components", ["component"], length=LENGTH)
        lengths = pd.DataFrame({"component": list(self.basis)}).merge(lengths)
        return {"tokens": tokens, "components": lengths, "largest": self._figure(tokens)}
