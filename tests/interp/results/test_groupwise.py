import numpy as np
import pandas as pd

from interp.results.groupwise import keeping_nan


def test_a_group_with_a_nan_has_no_value_and_the_others_keep_theirs():
    rows = pd.DataFrame({"key": [0, 0, 1, 1], "x": [1, np.nan, 3, 4], "n": [1, 2, 3, 4], "name": list("abcd")})
    expected = pd.DataFrame({"key": [0, 1], "x": [np.nan, 7], "n": [3, 7]}).set_index("key")
    pd.testing.assert_frame_equal(keeping_nan(rows.groupby("key"), "sum", numeric_only=True), expected)
    pd.testing.assert_series_equal(keeping_nan(rows.groupby("key")["x"], "mean"), expected["x"] / 2)
