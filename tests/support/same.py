"""Compare two results, table by table."""

import pandas as pd


def assert_same(a, b, tolerance=1e-7):
    assert a.tables.keys() == b.tables.keys()
    pairs = [(a.summary, b.summary), (a.differences, b.differences), *((a.tables[k], b.tables[k]) for k in a.tables)]
    for ours, theirs in pairs:
        pd.testing.assert_frame_equal(ours, theirs, rtol=tolerance, atol=tolerance)
