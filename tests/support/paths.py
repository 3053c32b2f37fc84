"""Where the repository and the tests' saved files are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FORMATS, SUPPORT = ROOT / "tests" / "formats", Path(__file__).parent
