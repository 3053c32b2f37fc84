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
SIZE = {"max_docs": 12, "max_tokens": 48}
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
            "--window-size=1100,1700",
        ]
        browser = Chromium.find_browser(skip_local=False)
        subprocess.run([browser, *flags, f"--screenshot={picture}", page.as_uri()], check=True, capture_output=True)


def draw(dla, confidence, sinks):
    parts = [
        (dla, "agreement", {"title": "Heads' direct effects"}),
        (confidence, "calibration", {"title": "Calibration"}),
        (dla, "layers", {"title": "DLA's error", "quantities": ["Heads"]}),
        (sinks, "layers", {"title": "Attention sinks", "quantities": ["sink_rate_per_query"]}),
    ]
    look = {"size": "two-columns", "names": NAMES}
    figures = {
        FOLDER / "overview.png": interp.compose(parts, **look),
        FOLDER / "sinks.png": sinks.plot(**look),
        FOLDER.parent / "direct-effect.svg": dla.plot("layers", **look),  # For the README.
    }
    write_figures(figures, "two-columns")


if __name__ == "__main__":
    models = {name: interp.load(name) for name in NAMES}
    dla = analyses.direct_effect(models, max_docs=16, max_tokens=64)
    draw(dla, analyses.confidence(models, **SIZE), analyses.attention_sinks(models, **SIZE))
    photograph(analyses.explore(models, PROMPT, answer=" Mary", wrong=" John"), FOLDER / "explore.png")
