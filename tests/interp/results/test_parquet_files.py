"""Damage to a saved table is an error, and never another number."""

import contextlib
import shutil

import pandas as pd
import pytest
from paths import FORMATS

import interp
from interp.results.parquet_files import read_table, write_pieces, write_table

TABLE = pd.DataFrame({"layer": [0, 0, 1, 1], "value": [0.5, -1.25, 3e-9, float("nan")], "name": list("abca")})


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ (1 << place % 8)]) + content[place + 1 :]


def test_any_reader_opens_the_file(tmp_path):
    write_pieces(tmp_path / "t", [TABLE[:1], TABLE[1:]])
    for read in (read_table, pd.read_parquet):
        pd.testing.assert_frame_equal(read(tmp_path / "t"), TABLE)
    write_table(tmp_path / "t", TABLE[:0])
    assert read_table(tmp_path / "t").columns.tolist() == list(TABLE)


def test_a_flipped_bit_is_an_error_or_changes_nothing(tmp_path):
    write_table(path := tmp_path / "t", TABLE)
    content, unnoticed = path.read_bytes(), 0
    with path.open("r+b", buffering=0) as file:
        for place in range(0, len(content), 3):
            file.seek(0)
            file.write(flipped(content, place))
            with contextlib.suppress(OSError):
                pd.testing.assert_frame_equal(read_table(path), TABLE, check_exact=True)
                unnoticed += 1
    assert unnoticed < 8  # A flip in the checksum's own name hides it, and harms no number.


@pytest.mark.parametrize("kept", [0, 3, 200, -1])
def test_a_file_that_was_cut_short_is_named(tmp_path, kept):
    write_table(path := tmp_path / "cut", TABLE)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OSError, match="cut cannot be read"):
        read_table(path)


def test_a_format_3_result_opens_and_its_damage_is_named(tmp_path):
    folder = shutil.copytree(FORMATS / "result-3", tmp_path / "copy")
    result = interp.load_result(folder)
    assert result.summary["metric"].unique().tolist() == ["loss", "median_loss", "entropy", "ece", "kl", "jsd"]
    pd.testing.assert_frame_equal(interp.compare(result).summary, result.summary)
    assert all(result.plot(view).data for view in result.views)
    path = folder / "summary.parquet"
    path.write_bytes(flipped(path.read_bytes(), 100))
    with pytest.raises(interp.NormscopeError, match=r"damaged.*summary\.parquet.*checksum"):
        interp.load_result(folder)
