"""The exact effect of a patch, and four estimates of it, for one group of pairs.

With a the activation at a site, f the metric, and Δ = a(source) − a(base):

    exact        f(base with a + Δ) − f(base)
    gradient     Δ · ∂f/∂a, at the base run
    integrated   Δ · the mean of ∂f/∂a along the line between the two prompts' embeddings (EAP-IG, arXiv 2403.17806)
    relp         Δ · ∂f/∂a, by the rules of layer-wise relevance propagation (RelP, arXiv 2508.21258)
    atp_star     for q and k, the true change in z · ∂f/∂z; elsewhere the gradient (AtP*, arXiv 2403.00745)
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.models.architecture.block import Residual
from interp.models.architecture.changed_norms import Key
from interp.models.architecture.norms import precise
from interp.patching.metrics import MetricFunction, Score
from interp.patching.partial_passes import PartialPasses
from interp.patching.passes import Passes, Recording
from interp.patching.replacement import ABLATIONS
from interp.patching.sites import SITES, Patches, Site

#: The source of the activations, and the base run that they are put into.
DIRECTIONS = {"clean_to_corrupt": ("clean", "corrupt"), "corrupt_to_clean": ("corrupt", "clean")}
#: Any other replacement goes into the clean run. "corrupt" then names the replacement.
DIRECTIONS |= {f"{ablation}_to_clean": ("corrupt", "clean") for ablation in ABLATIONS}

#: One value for each cell. A site by head alone has one column, and a site by position alone has one part.
CellValues = Float[Tensor, "pair layer column part"]


@dataclass(frozen=True)
class PatchingSetup:
    sites: Sequence[str]
    directions: Sequence[str]
    metric: str | MetricFunction
    by_position: bool = False
    estimators: Sequence[str] = ()
    steps: int = 5
    linearised: bool = False
    on_text: bool = False
    #: Sites that only one checkpoint has, by name. They are measured beside `sites`.
    own_sites: Mapping[str, Site] = field(default_factory=dict)

    @property
    def measured(self) -> dict[str, Site]:
        return {name: SITES[name] for name in self.sites} | dict(self.own_sites)

    def has_positions(self, site: str) -> bool:
        """Whether a site is patched one position at a time. Documents' positions do not line up, so on text none is."""
        return self.by_position or not (self.measured[site].part or self.on_text)


class PairedRuns:
    """Both prompts are run once, and serve every site, direction and estimator."""

    def __init__(self, passes: Passes, setup: PatchingSetup) -> None:
        self.passes, self.setup, self.layers = passes, setup, range(passes.model.n_layers)
        self.pairs = passes.pairs
        self.sites = {site.name for site in setup.measured.values()}
        self.sites |= {"q", "z"} if "atp_star" in setup.estimators else set()
        plain = bool({"gradient", "atp_star"} & {*setup.estimators})
        bases = {DIRECTIONS[direction][1] for direction in setup.directions}
        self.runs: dict[str, Recording] = {}
        for name in ("clean", "corrupt") if passes.replacement.from_prompt else ("clean",):
            own, embedded = passes.of_prompt(name)
            with torch.set_grad_enabled(plain and name in bases):
                self.runs[name] = own.run(embedded, self.sites, steps=setup.linearised and name in bases)
        scored = dict(self.runs)
        self._sources = {direction: self._source(direction) for direction in setup.directions}
        if passes.replacement.ablation != "corrupt":
            scored = {"clean": scored["clean"]}
        self.scores = {}
        for direction in setup.directions:
            # KL is measured from the source run, if that is the task's own: about the base run its gradient is zero.
            reference = scored.get(DIRECTIONS[direction][0], scored["clean"]).final
            self.scores[direction] = Score(setup.metric, passes.model.unembed, passes.pairs, reference)
        everyone = torch.arange(len(passes.pairs), device=passes.model.device)
        #: The metric of the unpatched runs, by direction and then by prompt.
        self.values = {
            direction: {name: score(run.final.detach(), everyone) for name, run in scored.items()}
            for direction, score in self.scores.items()
        }

    def base_passes(self, direction: str) -> Passes:
        """The passes of the run that is patched. Cells and patches are in their columns."""
        return self.passes.of_prompt(DIRECTIONS[direction][1])[0]

    def columns(self, direction: str) -> Int[np.ndarray, "pair position"]:
        """The column in which each position of the clean prompts is patched, or -1 if a patch there is no change."""
        passes, base = self.passes, self.base_passes(direction)
        positions = [np.arange(len(pair.tokens)) for pair in self.pairs] if base is passes else passes.partners
        table = np.full((len(self.pairs), passes.layout.prompt), -1)
        for row, columns in zip(table, base.columns_of(positions), strict=True):
            row[: len(columns)] = columns
        return table

    def _source(self, direction: str) -> Recording:
        source, base = DIRECTIONS[direction]
        if source not in self.runs:
            return self.passes.replacing(self.runs[base], self.sites)
        return self.base_passes(direction).aligned(self.runs[source], self.passes.of_prompt(source)[0], self.runs[base])

    def _runs(self, direction: str) -> tuple[Recording, Recording]:
        return self._sources[direction], self.runs[DIRECTIONS[direction][1]]

    def _by_part(self, site: str, x: Float[Tensor, "pair column width"]) -> Float[Tensor, "pair column part d"]:
        return self.setup.measured[site].by_part(x, self.passes.model.architecture)

    def differs(self, direction: str, site: str) -> Bool[Tensor, "pair layer column part"]:
        """The cells in which the two runs differ. Elsewhere a patch does nothing."""
        (source, base), passes = self._runs(direction), self.base_passes(direction)
        keys = [(self.setup.measured[site].name, layer) for layer in self.layers]
        unequal = [self._by_part(site, source.sites[key] != base.sites[key]).any(-1) for key in keys]
        after = torch.arange(passes.width, device=passes.first.device) >= passes.first[:, None]
        cells = torch.stack(unequal, 1) & after[:, None, :, None]
        return cells if self.setup.has_positions(site) else cells.any(2, keepdim=True)

    def _gradients(self, run: Recording, score: Score) -> dict[Key, Tensor]:
        """The metric's gradient at each of a run's sites. This frees the run's graph."""
        keys, slope = list(run.handles), score.slope(run.final)
        handles = [run.handles.pop(key) for key in keys]
        if not run.final.requires_grad:  # A hook has replaced everything that the answer depends on.
            return dict(zip(keys, map(torch.zeros_like, handles), strict=True))
        gradients = torch.autograd.grad(run.final, handles, slope, materialize_grads=True)
        run.final = run.final.detach()
        return dict(zip(keys, gradients, strict=True))

    def _products(self, direction: str, gradients: dict[Key, Tensor]) -> dict[str, CellValues]:
        source, base = self._runs(direction)

        def product(site: str, layer: int) -> Float[Tensor, "pair column part"]:
            key = self.setup.measured[site].name, layer
            change = precise(source.sites[key]) - precise(base.sites[key])
            cells = (self._by_part(site, change) * self._by_part(site, gradients[key])).sum(-1)
            return cells if self.setup.has_positions(site) else cells.sum(1, keepdim=True)

        return {site: torch.stack([product(site, layer) for layer in self.layers], 1) for site in self.setup.measured}

    def _source_embedding(self, direction: str) -> Residual:
        """The embeddings at which the line of `integrated` ends, in the base's columns."""
        key, (source, base) = ("resid_pre", 0), DIRECTIONS[direction]
        passes, own = self.passes.of_prompt(base)
        if source not in self.runs:
            return passes.replacing(Recording({key: own}), ["resid_pre"]).sites[key]
        others, embedded = self.passes.of_prompt(source)
        return passes.aligned(Recording({key: embedded}), others, Recording({key: own})).sites[key]

    def _rerun(self, direction: str, along: float, relevance: bool = False) -> dict[str, CellValues]:
        """Estimates from the gradient of a new pass, `along` the way from the base's embeddings to the source's."""
        base = DIRECTIONS[direction][1]
        passes, x = self.passes.of_prompt(base)
        x = x.lerp(self._source_embedding(direction), along) if along else x
        with torch.enable_grad():
            run = passes.run(x, self.sites, relevance=relevance, untouched=self.runs[base])
        return self._products(direction, self._gradients(run, self.scores[direction]))

    def estimates(self, direction: str) -> dict[str, dict[str, CellValues]]:
        """Every cell's estimated effect, by estimator and then by site. Ask once for each direction."""
        setup, (source, base), found = self.setup, self._runs(direction), {}
        if base.handles:
            gradients = self._gradients(base, self.scores[direction])
            found["gradient"] = self._products(direction, gradients)
        if "atp_star" in setup.estimators:
            passes = self.base_passes(direction)
            assert isinstance(passes, PartialPasses)
            through = passes.through_softmax
            found["atp_star"] = found["gradient"] | {
                site: torch.stack(
                    [through(base, source, site, n, gradients["z", n], setup.by_position) for n in self.layers], 1
                )
                for site in ("q", "k")
                if site in setup.sites
            }
        if "relp" in setup.estimators:
            found["relp"] = self._rerun(direction, 0, relevance=True)
        if "integrated" in setup.estimators:
            midpoints = [self._rerun(direction, (step + 0.5) / setup.steps) for step in range(setup.steps)]
            found["integrated"] = {site: torch.stack([x[site] for x in midpoints]).mean(0) for site in setup.measured}
        return {name: found[name] for name in setup.estimators}

    def rounding(self) -> float:
        """The largest effect of patching a run with its own activations, in a few pairs. It is all rounding."""
        model, site, direction = self.passes.model, SITES[self.setup.sites[0]], self.setup.directions[0]
        name, pair = DIRECTIONS[direction][1], torch.arange(min(4, len(self.passes.pairs)), device=model.device)
        part = torch.arange(site.parts(model.architecture), device=model.device).expand(len(pair), -1)
        passes = self.base_passes(direction).patched(
            self.runs[name], self.runs[name], Patches(site, pair, 0 * pair - 1, 0 * part, part)
        )
        effects = [self.scores[direction](final, rows) - self.values[direction][name][rows] for rows, final in passes]
        return float(torch.cat(effects).abs().nan_to_num(0).max())

    def exact(self, direction: str, patches: Patches, linear: Collection[str] = ()) -> Float[Tensor, " row"]:
        """Each patch's effect. `linear` names what becomes its tangent: norms, attention, activation or metric."""
        (source, base), score = self._runs(direction), self.scores[direction]
        unpatched = self.values[direction][DIRECTIONS[direction][1]]
        effects = unpatched.new_zeros(len(patches.pair))
        slope = score.slope(base.final) if "metric" in linear else None
        for rows, final in self.base_passes(direction).patched(base, source, patches, linear):
            pair = patches.pair[rows]
            if slope is None:
                effects[rows] = score(final, pair) - unpatched[pair]
            else:
                effects[rows] = (precise(final - base.final[pair]) * slope[pair]).sum((1, 2))
        return effects
