"""What the runner does for every question: frozen norms, choices made once, manifests, and taking turns."""

import threading
import time

import pandas as pd
import pytest
import tiny
from same import assert_same

import analyses
import interp
from interp.results.presentation import Depends, Metric, Presentation
from interp.runner import Options, Probe, Question, answer, answer_all
from interp.runner.store import Store
from interp.runner.waiting import waiting


class Echo(Question, Probe):
    """Reports what the runner told it. It chooses the number that comes with the checkpoint's label."""

    reads_manifests = True
    presentation = Presentation(
        name="echo",
        title="Echo",
        measures="",
        reading="",
        metrics=[
            Metric("frozen", "Frozen", stats="rows", top="frozen"),
            Metric("chosen", "Chosen", stats="rows", top="chosen", depends=Depends(choice="heads")),
        ],
        views=[],
    )

    def __init__(self, models, **options):
        super().__init__(Options(models=models, texts=tiny.TEXTS, **options), {})
        self.contexts = []

    def probe(self, context):
        self.contexts.append(context)
        return self

    def revisit(self):
        context = self.contexts[-1]
        row = {
            "frozen": float(context.norms == "frozen"),
            "chosen": context.choose("heads", lambda: len(context.label)),
        }
        return [{"rows": pd.DataFrame({"unit": [unit.number for unit in context.units], **row})}]

    def tables(self, sample):
        return {}


def values(result, metric):
    return result.summary.query("metric == @metric").set_index("checkpoint")["value"].to_dict()


def test_a_checkpoint_with_live_norms_is_run_as_asked(bridge, tmp_path):
    models = {"a": bridge(), "free": bridge("gpt2-ln-free")}
    both, live, frozen = (answer(Echo(models, norms=norms)) for norms in ("both", "live", "frozen"))
    assert values(both, "frozen") == {"a": 0, "a (frozen norms)": 1, "free": 0}
    assert values(frozen, "frozen") == {"a (frozen norms)": 1, "free": 0}
    assert tiny.value(both, "chosen", "a (frozen norms)") == 1
    assert list(both.differences["checkpoint"].unique()) == ["a (frozen norms)", "free"]
    joined = interp.compare(live, frozen)
    assert (set(joined.provenance), joined.options["norms"]) == (set(both.provenance), "both")

    answer_all([Echo(models, norms="both")], store=Store(tmp_path))
    again = Echo(models, norms="both")
    assert_same(answer_all([again], store=Store(tmp_path))[0][0], both, 0)
    assert not again.contexts


def test_a_choice_is_the_baselines_and_another_shape_gets_no_difference(bridge):
    asked = Echo({"a": bridge(), "same": bridge(seed=1), "deeper": bridge(num_hidden_layers=4)})
    result = answer(asked)
    assert values(result, "chosen") == {"a": 1, "same": 1, "deeper": 6}
    assert result.differences[["checkpoint", "metric"]].values.tolist() == [
        ["same", "frozen"],
        ["same", "chosen"],
        ["deeper", "frozen"],
    ]
    assert any("each chose their own heads" in note for note in result.notes)
    assert asked.contexts[0].manifests == {"a": None, "same": None, "deeper": None}
    apart = interp.compare(answer(Echo({"a": bridge()})), answer(Echo({"same": bridge(seed=1)})))
    assert apart.differences["metric"].tolist() == ["frozen"]


def test_two_threads_on_one_model_take_turns(folder):
    model, found = interp.load(folder()), {}
    texts = {"first": tiny.TEXTS[:2], "second": tiny.TEXTS[2:]}
    alone = {name: analyses.attention_sinks(model, own) for name, own in texts.items()}
    second = threading.Thread(target=lambda: found.update(second=analyses.attention_sinks(model, texts["second"])))

    def let_the_other_in(tensor, hook):
        if second.ident is None and tensor.shape[0] == 2:
            second.start()
            second.join(0.5)
            assert second.is_alive()

    model.add_hook("blocks.1.hook_mlp_out", let_the_other_in)
    found["first"] = analyses.attention_sinks(model, texts["first"])
    second.join()
    for name in texts:
        pd.testing.assert_frame_equal(found[name].summary, alone[name].summary)


def test_only_a_long_stage_shows_a_clock(monkeypatch, capsys):
    with waiting("Brief"):
        pass
    monkeypatch.setattr("interp.runner.waiting.DELAY", 0.01)
    shown = ""
    with waiting("Long"):
        for _ in range(1000):
            if "Long" in (shown := shown + capsys.readouterr().err):
                break
            time.sleep(0.01)
    assert "Long" in shown
    assert "Brief" not in shown


@pytest.mark.parametrize("by", [3, ""])
def test_by_must_be_a_name(bridge, by):
    with pytest.raises(interp.NormscopeError, match="by must be the name of one extra column"):
        analyses.confidence(bridge(), tiny.TEXTS, by=by)
