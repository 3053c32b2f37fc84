"""What `writes` reads, and how its result is presented."""

from dataclasses import replace
from typing import Any

from analyses.questions.writes.probe import LEADING_ROWS, LENGTH, WritesProbe
from interp.components import Component, require_components
from interp.data.batches import Source
from interp.data.positions import Places
from interp.errors import NormscopeError
from interp.models.architecture.description import Architecture
from interp.results.presentation import Leading, Presentation
from interp.results.views import NamedBars
from interp.runner import Context, Options, Probe, Question


class WritesOptions(Options):
    components: list[Component] | None
    at: Places
    top: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.components == []:
            raise NormscopeError("components is empty. Give at least one, or None for every head and MLP.")


class Writes(Question):
    options: WritesOptions

    @property
    def own(self) -> dict[str, Any]:
        components = self.options.components
        return super().own | {"components": [component.name for component in components] if components else None}

    def source(self) -> Source:
        options = self.options
        return options.corpus() if options.pairs is None else options.prompts(options.pairs).needing("writes")

    @property
    def presentation(self) -> Presentation:
        label = "Mean length of an output, as a share of the final residual's"
        length = replace(LENGTH, name="length", label=label, stats="components", unit="%")
        return Presentation(
            name="writes",
            title="What components write",
            measures="Each component's output is sent straight through the final norm, with its σ held, and the "
            "unembedding, which gives what it adds to every token's logit.",
            reading="This is the direct path alone: an early component may matter through later layers, and write "
            "nothing readable itself.",
            metrics=[length],
            headline=["length"],
            leading=[
                Leading(
                    title="The tokens raised most, and what is added to each one's logit",
                    table="largest",
                    names=["component", "name"],
                    value="logit",
                    rows=3 * LEADING_ROWS,  # Each checkpoint has its own tokens.
                    where={"leads": [True]},
                )
            ],
            components=[replace(length, label="Length of each output", by=["component"])],
            views=[
                NamedBars(
                    name="largest",
                    title="The tokens that each component raises and lowers most",
                    x="logit",
                    y="name",
                    panel="component",
                    remark="remark",
                    labels={"logit": "Added to the centred logit"},
                )
            ],
        )

    def check(self, architecture: Architecture) -> None:
        architecture.require_summed_stream("Reading what a component writes")
        require_components(self.options.components or (), architecture)

    def probe(self, context: Context) -> Probe:
        return WritesProbe(context, self.options.components, self.options.at, self.options.top)
