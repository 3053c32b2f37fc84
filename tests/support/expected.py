"""The right answers on GPT-2 small, and the tolerance that a float32 run must meet."""

import json
from pathlib import Path

import numpy as np

EXPECTED = json.loads(Path(__file__).with_name("gpt2-expected.json").read_text())
TEXTS = EXPECTED["texts"]


def assert_matches(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=max(1e-3 * np.abs(expected).max(), 1e-5))
