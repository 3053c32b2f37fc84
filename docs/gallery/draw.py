"""Draw the gallery's pictures from GPT-2 and its twin, on the model-written sample.

python docs/gallery/draw.py
"""

import subprocess
import tempfile
from pathlib import Path

from choreographer.browsers import Chromium

import analyses
import interp
from interp.results.figures.export import write_figures

FOLDER = Path(__file__).parent
SIZE = {"max_docs": 16, "max_tokens": 64}
NAMES = {"gpt2": "GPT-2", "gpt2:ln-free": "LN-free twin"}
PROMPT = "When Mary and John went to the store, John gave a drink to"


def photograph(result, picture):
    """The top of the explorer's page."""
    with tempfile.TemporaryDirectory() as folder:
        page = result.export(Path(folder) / "page.html")
        flags = [
            "--headless",
            "--no-sandbox",
            "--hide-scrollbars",
            f"--user-data-dir={folder}",
            "--window-size=1050,1075",
        ]
        browser = Chromium.find_browser(skip_local=False)
        subprocess.run([browser, *flags, f"--screenshot={picture}", page.as_uri()], check=True, capture_output=True)


def draw(confidence, dla, norms, sinks):
    parts = [
        (dla, "nmae"),
        (dla, "layers"),
        (norms, "norm"),
        (sinks, "layers", {"y_title": ["Sink rate", "Per query"]}),
    ]
    wide = {
        "overview": interp.compose(parts, size="two-columns", names=NAMES),
        "sinks": sinks.plot(size="two-columns", names=NAMES),
    }
    narrow = {
        "calibration": confidence.plot("calibration", size="column", names=NAMES),
        "heads": dla.plot("agreement", size="column", names=NAMES),
    }
    for figures, size in ((wide, "two-columns"), (narrow, "column")):
        write_figures({FOLDER / f"{name}.png": figure for name, figure in figures.items()}, size)


if __name__ == "__main__":
    models = {name: interp.load(name) for name in NAMES}
    questions = (analyses.confidence, analyses.direct_effect, analyses.first_token_norms, analyses.attention_sinks)
    draw(*(ask(models, **SIZE) for ask in questions))
    photograph(analyses.explore(models, PROMPT, answer=" Mary", wrong=" John"), FOLDER / "explore.png")
