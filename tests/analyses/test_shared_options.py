"""`by=` and `norms=` mean the same in every analysis that takes them."""

import numpy as np
import pytest
import tiny
from contract import PARAMETERS, ask, main_input

pytestmark = pytest.mark.slow

#: A screen and a mean are taken over all the inputs, so these options leave them out.
ROW_BY_ROW = {"edge_patching": {"screen": None}}
#: These take a mean, a quantile or a fit over all the inputs, so only their unsplit summary can be compared.
POOLED = {"entropy_neurons", "norm_curves", "self_repair", "sink_causes"}


def taking(option):
    return pytest.mark.parametrize("name", [name for name, parameters in PARAMETERS.items() if option in parameters])


def values(summary, **where):
    for column, value in where.items():
        summary = summary[summary[column] == value]
    assert len(summary)
    return summary["value"].to_numpy()


@taking("by")
def test_a_level_of_a_split_is_a_call_on_its_rows(bridge, name):
    key = main_input(name)
    rows = [{"text": text} for text in tiny.TEXTS] if key == "texts" else tiny.PAIRS
    rows = [row | {"half": "ab"[index % 2]} for index, row in enumerate(rows)]
    options = ROW_BY_ROW.get(name, {}) | ({"ablation": "zero"} if "ablation" in PARAMETERS[name] else {})
    split = ask(name, bridge(), by="half", **{key: rows}, **options)
    whole = name in POOLED
    alone = ask(name, bridge(), **{key: rows if whole else rows[::2]}, **options)
    ours = values(split.tables["overall"]) if whole else values(split.summary, half="a")
    np.testing.assert_allclose(ours, values(alone.summary), rtol=1e-6, atol=1e-10)


@taking("norms")
def test_frozen_norms_are_another_checkpoint_and_change_nothing_without_live_norms(bridge, name):
    result = ask(name, {"a": bridge()}, norms="both")
    both = result.summary
    assert list(both["checkpoint"].unique()) == ["a", "a (frozen norms)"]
    np.testing.assert_allclose(values(both, checkpoint="a"), values(ask(name, bridge()).summary), atol=1e-10)
    numbers = [
        [rows.select_dtypes("float") for _, rows in table.groupby("checkpoint")] for table in result.tables.values()
    ]
    assert any(not np.allclose(*pair, equal_nan=True) for pair in numbers if len(pair) == 2)
    live, frozen = (ask(name, bridge("gpt2-ln-free"), norms=norms).summary for norms in ("live", "frozen"))
    np.testing.assert_allclose(values(live), values(frozen), atol=1e-10)
