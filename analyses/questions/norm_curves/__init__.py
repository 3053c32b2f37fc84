"""Does a trained norm look like tanh?

Each element of a norm's input is set against the same element of its output, before the gain and the bias
(Zhu et al., arXiv 2503.10622). One token's points lie on a line of slope 1/σ. A token with an extreme channel has a
large σ and a shallow line, so the lines together can look like an S. The paper shows the likeness; here it is measured:

    y ≈ A·tanh(αx)    against    y ≈ bx + c        R² = 1 − Σ (y − fit)² / Σ (y − mean y)²

The tails are the 1% of the points with the largest |x|. They are scored under the curves fitted to all the points.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Unpack

from analyses.questions.norm_curves.probe import Curves
from interp.data.texts import Texts
from interp.errors import NormscopeError
from interp.results.presentation import Metric, Presentation, View
from interp.results.result import Result
from interp.runner import Context, Models, Options, Probe, Question, Settings, answer, documented

_LABELS = {
    "input": "Input",
    "output": "Output before gain and bias",
    "share_of_depth": "Share of the layers completed",
    "r2": "R²",
    "slope": "Slope Aα of the fitted tanh",
    "inverse_scale": "1/σ of a typical token",
}


@documented
def norm_curves(
    models: Models, texts: Texts | None = None, *, show: str | Iterable[str] | None = None, **options: Unpack[Options]
) -> Result:
    """Every norm's input against its output, and how well A·tanh(αx) fits it beside a straight line.

    Args:
        show: The norms to draw, by the names that `interp.describe` gives, or "all". By default four, from the first
            to the last. The tables hold every norm.

    Tables: `fits` (A, α, the slope and 1/σ), `scores` (R²), `channels` (the outliers) and `points` (a sample).
    """
    if isinstance(show, Iterable) and show != "all":
        show = [show] if isinstance(show, str) else list(show)
    if not (show in (None, "all") or (isinstance(show, list) and show and all(isinstance(x, str) for x in show))):
        raise NormscopeError(f"show takes 'all', or norms' names such as 'blocks.0.ln1', not {show!r}.")
    settings = Settings.of(options)
    return answer(NormCurves(show), models, settings.text(texts), settings)


@dataclass(frozen=True)
class NormCurves(Question):
    show: str | list[str] | None = None

    @property
    def presentation(self) -> Presentation:
        metrics = [
            Metric(
                f"{curve}_r2{part}{group}", f"Mean R² of {name}{where}{without}", "squares", curve + part,
                "total" + part, ["index"], "mean", {"positions": [positions]},
            )
            for group, positions, without in (("", "all", ""), ("_later", "later", ", without position 0"))
            for part, where in (("", ""), ("_tails", " on the tails"))
            for curve, name in (("tanh", "tanh"), ("line", "a line"))
        ]  # fmt: skip

        def cloud(name: str, title: str, series: str, later: bool = False) -> View:
            return View(
                name, "curves", "points", title, "input", "output", _LABELS,
                value=["height_later", "alpha_later"] if later else ["height", "alpha"], series=series, panel="norm",
                where={"shown": [True]} | ({"later": [True]} if later else {}), hover=["token", "position", "channel"],
            )  # fmt: skip

        def scores(name: str, title: str, tails: bool) -> View:
            return View(
                name, "line", "scores", title, "share_of_depth", "r2", _LABELS, colour="curve",
                series="positions_named", panel="checkpoint", where={"tails": [tails]}, hover=["norm"],
            )  # fmt: skip

        return Presentation(
            "norm_curves",
            "What the norms compute",
            "Each norm's output against its input, element by element, with a tanh and a straight line fitted to it.",
            "A norm is like tanh where tanh's R² is near 1 and the line's is not. A frozen norm is a straight line.",
            metrics=metrics,
            headline=["tanh_r2", "line_r2", "tanh_r2_later", "line_r2_later"],
            views=[
                cloud("tokens", "Each norm's input and output, by token", "named_token"),
                cloud("later_tokens", "Each norm's input and output, without position 0", "named_token", later=True),
                cloud("channels", "Each norm's input and output, by channel", "named_channel"),
                scores("fit", "How well each curve fits each norm", tails=False),
                scores("tails", "How well each curve fits the 1% of the points with the largest inputs", tails=True),
                View(
                    "slope", "scatter", "fits", "The tanh's slope at zero against the norm's own", "inverse_scale",
                    "slope", _LABELS, panel="positions_named", hover=["norm"], log=["inverse_scale", "slope"],
                    diagonal=True,
                ),
            ],
            published="Zhu et al. show straight lines in early layers and S shapes in deep ones, for vision, speech "
            "and diffusion models. They show no text model, and no figure for the fit.",
        )  # fmt: skip

    def probe(self, context: Context) -> Probe:
        return Curves(context, self.show)
