"""lm-eval under layer plans, against lm-eval's own transformers adapter on a rebuilt model."""

import json

import datasets
import numpy as np
import pytest
import tiny
import torch
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from rebuilt import rebuilt
from tiny_tasks import BENCHMARKS

import analyses
import interp
from analyses.cli import main
from interp import NormscopeError, Plan
from interp.data.tasks.benchmarks import Suite
from interp.layer_plans.lm_eval_model import LmEvalModel
from interp.models.lens.model import Model

pytestmark = pytest.mark.slow

LAMBADA = {"lambada": BENCHMARKS["lambada"]}


@pytest.mark.parametrize("name", BENCHMARKS)
@torch.no_grad()
def test_every_response_equals_that_of_lm_evals_own_adapter(bridge, name):
    steps, plain = [0, [1, 2], 1], tiny.plain("llama").double()
    task = Suite.load({name: BENCHMARKS[name]}, int(name == "gsm8k"), 0, {"max_docs": 3}, None).tasks[name]
    if name == "gsm8k":  # transformers' cache cannot repeat a layer.
        steps = [2, 0, 1]
        task.config.generation_kwargs |= {"max_gen_toks": 8, "until": ["e"]}
    plans = [Plan(range(3)), Plan(steps)]
    ours = LmEvalModel(Model(bridge("llama")), plans, tiny.CONTEXT, False, None, "").score(task, plans[1], 3, 0)
    task.set_fewshot_seed(0)
    peer = HFLM(rebuilt(plain, steps), tokenizer=tiny.tokenizer(), backend="causal", softmax_dtype="float64")
    theirs = evaluate(peer, {"tasks": {name: task}}, limit=3, bootstrap_iters=0)["samples"][name]
    for a, b in zip(ours, theirs, strict=True):
        assert a["arguments"] == b["arguments"]
        if name == "gsm8k":
            assert a["resps"] == b["resps"]
        else:
            np.testing.assert_allclose(a["resps"], b["resps"], atol=1e-4)


@torch.no_grad()
def answerable(model):
    """Three tasks that are rewritten so that the unmodified model is right on each item."""
    plain, words = tiny.plain(model).double(), [f"{a} {b}" for a in tiny.P.split() for b in ("to", "the", "John")]
    tasks = {"arc_challenge": [], "winogrande": [], "hellaswag": []}
    for word in words[:12]:
        tasks["arc_challenge"].append(BENCHMARKS["arc_challenge"][0] | {"question": word})
        tasks["winogrande"].append(BENCHMARKS["winogrande"][0] | {"sentence": f"{word} _ waved."})
        tasks["hellaswag"].append(BENCHMARKS["hellaswag"][0] | {"ctx": word})
    suite, peer = Suite.load(tasks, None, 0, {"max_docs": None}, None), HFLM(plain, tokenizer=tiny.tokenizer())
    found = evaluate(peer, {"tasks": suite.tasks}, bootstrap_iters=0)["samples"]
    for name, column, keys in (
        ("arc_challenge", "answerKey", "ABCD"),
        ("winogrande", "answer", "12"),
        ("hellaswag", "label", range(4)),
    ):
        for row, item in zip(tasks[name], found[name], strict=True):
            lengths = [len(answer) - 1 for _, answer in item["arguments"]]
            row[column] = keys[np.argmax(np.array(item["filtered_resps"])[:, 0] / lengths)]
    return tasks


def test_the_normalised_median_leaves_out_and_names_a_task_near_chance(bridge):
    result = analyses.benchmarks(bridge(), answerable("gpt2") | LAMBADA, variants=["skip"], plans=[[2, 1], [0, 1, 2]])
    tasks, scores = result.tables["tasks"].set_index("task"), result.tables["scores"]
    assert tasks["score"].to_dict() == {"lambada": 0, "hellaswag": 1, "arc_challenge": 1, "winogrande": 1}
    assert tasks["chance"].tolist() == [0, 0.25, 0.25, 0.5]
    assert tasks["near_chance"].tolist() == [True, False, False, False]
    assert any("near chance on lambada" in note for note in result.notes)
    changed = scores[scores["plan"] == "[2, 1]"].set_index("task")["score"]
    literal = ((changed - tasks["chance"]) / (1 - tasks["chance"])).drop("lambada").median()
    assert literal < 1
    assert tiny.value(result, "plan_1_normalised") == pytest.approx(literal)
    assert result.tables["variants"]["normalised_median"].tolist()[1:] == pytest.approx([literal, 1])
    assert all(result.plot(view).data for view in ("curves", "custom", "tasks"))


@torch.no_grad()
def test_the_command_gives_lm_evals_perplexity_from_a_file(folder, tmp_path):
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, LAMBADA["lambada"])))
    arguments = ["--tasks", f"lambada={tmp_path / 'items.jsonl'}", "--out", str(tmp_path / "out")]
    assert main(["benchmarks", str(folder()), *arguments]) == 0
    tasks = Suite.load(LAMBADA, None, 0, {"max_docs": None}, None).tasks
    theirs = evaluate(HFLM(tiny.plain(), tokenizer=tiny.tokenizer()), {"tasks": tasks}, bootstrap_iters=0)["results"]
    found = tiny.value(interp.load_result(tmp_path / "out"), "lambada_perplexity")
    assert found == pytest.approx(theirs["lambada"]["perplexity,none"], rel=1e-4)


def test_an_overflow_is_not_scored_as_a_guess(folder):
    model = interp.load(folder())
    model.add_hook("blocks.1.hook_resid_post", lambda tensor, hook: tensor * 1e9)
    tasks = {name: BENCHMARKS[name] for name in ("arc_challenge", "gsm8k")}
    result = analyses.benchmarks(model, tasks, plans=[1, 1, 1], shots=0, max_docs=1, max_tokens=16)
    scores = result.tables["scores"]
    assert scores["status"].tolist() == ["ok", "ok", "overflow", "overflow"]
    assert scores["score"].isna().tolist() == [False, False, True, True]
    assert any("lost their start" in note for note in result.notes)


def test_a_named_task_is_read_from_the_hub_and_a_failure_says_what_to_do(bridge, monkeypatch):
    def load_dataset(path, name):
        if path != "EleutherAI/lambada_openai":
            raise ConnectionError
        return datasets.DatasetDict(test=datasets.Dataset.from_list(LAMBADA["lambada"]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert analyses.benchmarks(bridge(), "lambada").summary.equals(analyses.benchmarks(bridge(), LAMBADA).summary)
    with pytest.raises(NormscopeError, match="--tasks gsm8k="):
        analyses.benchmarks(bridge(), ["gsm8k"])


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (["mmlu"], "'lambada', 'hellaswag'"),
        ([], "at least one"),
        ({"lambada": "missing.jsonl"}, "no file"),
        ({"lambada": [{"text": "word"}]}, "last word"),
        ({"winogrande": BENCHMARKS["gsm8k"]}, "item 0: no value for sentence"),
        ({"gsm8k": BENCHMARKS["gsm8k"]}, "Lower shots"),
        ({"arc_challenge": [BENCHMARKS["arc_challenge"][0] | {"answerKey": "E"}]}, "not in the format"),
        ({"hellaswag": [BENCHMARKS["hellaswag"][0] | {"label": k} for k in (0, 4)]}, "not one of its 4 choices"),
    ],
)
def test_bad_tasks_are_refused(bridge, tasks, message):
    with pytest.raises(NormscopeError, match=message):
        analyses.benchmarks(bridge(), tasks)
