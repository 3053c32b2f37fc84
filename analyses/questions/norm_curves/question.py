"""How `norm_curves` is measured and presented."""

from analyses.questions.norm_curves.probe import Curves
from interp.results import ranges
from interp.results.presentation import Metric, Presentation
from interp.results.views import Lines, NormCloud, Scatter, View
from interp.runner import Context, Options, Probe, Question

_LABELS = {
    "input": "Input",
    "output": "Output before gain and bias",
    "share_of_depth": "Share of the layers completed",
    "r2": "R²",
    "slope": "Slope Aα of the fitted tanh",
    "inverse_scale": "1/σ of a typical token",
}


class CurveOptions(Options):
    show: list[str] | None


class NormCurves(Question):
    options: CurveOptions

    @property
    def presentation(self) -> Presentation:
        metrics = [
            Metric(
                f"{curve}_r2{part}{group}",
                f"Mean R² of {name}{where}{without}",
                stats="squares",
                top=curve + part,
                bottom="total" + part,
                by=["index"],
                across="mean",
                range=ranges.AT_MOST_ONE,
                where={"positions": [positions]},
            )
            for group, positions, without in (("", "all", ""), ("_later", "later", ", without position 0"))
            for part, where in (("", ""), ("_tails", " on the tails"))
            for curve, name in (("tanh", "tanh"), ("line", "a line"))
        ]

        def cloud(name: str, title: str, series: str, later: bool = False) -> View:
            return NormCloud(
                name=name,
                table="points",
                title=title,
                x="input",
                y="output",
                value=["height_later", "alpha_later"] if later else ["height", "alpha"],
                series=series,
                panel="norm",
                where={"shown": [True]} | ({"later": [True]} if later else {}),
                hover=["token", "position", "channel"],
            )

        def scores(name: str, title: str, tails: bool) -> View:
            return Lines(
                name=name,
                table="scores",
                title=title,
                x="share_of_depth",
                y="r2",
                colour="curve",
                series="positions_named",
                panel="checkpoint",
                where={"tails": [tails]},
                hover=["norm"],
            )

        return Presentation(
            name="norm_curves",
            title="What the norms compute",
            measures="Each norm's output against its input, element by element, with a tanh and a straight line fitted "
            "to it.",
            reading="A norm is like tanh where tanh's R² is near 1 and the line's is not. A constant norm is a "
            "straight line.",
            metrics=metrics,
            headline=["tanh_r2", "line_r2", "tanh_r2_later", "line_r2_later"],
            labels=_LABELS,
            views=[
                cloud("tokens", "Each norm's input and output, by token", "named_token"),
                cloud("later_tokens", "Each norm's input and output, without position 0", "named_token", later=True),
                cloud("channels", "Each norm's input and output, by channel", "named_channel"),
                scores("fit", "How well each curve fits each norm", tails=False),
                scores("tails", "How well each curve fits the 1% of the points with the largest inputs", tails=True),
                Scatter(
                    name="slope",
                    table="fits",
                    title="The tanh's slope at zero against the norm's own",
                    x="inverse_scale",
                    y="slope",
                    panel="positions_named",
                    hover=["norm"],
                    log=["inverse_scale", "slope"],
                    diagonal=True,
                ),
            ],
            published="Zhu et al. show straight lines in early layers and S shapes in deep ones, for vision, speech "
            "and diffusion models. They show no text model, and no figure for the fit.",
        )

    def probe(self, context: Context) -> Probe:
        return Curves(context, self.options.show)
