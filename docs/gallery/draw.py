"""Draw the gallery's pictures from GPT-2 and its twin, on the model-written sample.

python docs/gallery/draw.py
"""

import subprocess
import tempfile
from pathlib import Path

from choreographer.browsers import Chromium

import analyses
import interp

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


def draw(models):
    dla, sinks = analyses.direct_effect(models, **SIZE), analyses.attention_sinks(models, **SIZE)
    parts = [
        (dla, "agreement", {"title": "Heads' direct effects"}),
        (analyses.edge_patching(models, max_docs=16, drawn=24), "circuit", {"title": "Circuits for IOI"}),
        (dla, "layers", {"title": "DLA's error", "quantities": ["Heads"]}),
        (sinks, "layers", {"title": "Attention sinks", "quantities": ["sink_rate"]}),
    ]
    interp.export(interp.compose(parts, size="two-columns", names=NAMES), FOLDER / "overview.png")
    dla.export(FOLDER.parent / "direct-effect.svg", "layers", size="two-columns", names=NAMES)  # For the README.
    sinks.export(FOLDER / "sinks.png", size="two-columns", names=NAMES)


if __name__ == "__main__":
    models = {name: interp.load(name) for name in NAMES}
    draw(models)
    photograph(analyses.explore(models, PROMPT, answer=" Mary", wrong=" John"), FOLDER / "explore.png")
