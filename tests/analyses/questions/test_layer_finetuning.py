"""Fine-tuning under a plan, against the same training of a plain transformers model that was rebuilt."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from rebuilt import rebuilt
from tiny_tasks import TRAIN, VALIDATION

import analyses
import interp
from analyses.cli import main
from interp import NormscopeError, Plan
from interp.data.tasks.glue import LabelledTask
from interp.models.lens.model import Model
from interp.training.classify import Schedule, collate, fine_tuned_outputs, new_head, train_classifier

pytestmark = pytest.mark.slow

NO_DROPOUT = {
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


class Literal(torch.nn.Module):
    def __init__(self, plain, causal):
        super().__init__()
        self.body, self.head, self.causal = plain.base_model, new_head(tiny.WIDTH, 2, 0).double(), causal

    def forward(self, tokens, real, labels, **segments):
        states = self.body(tokens, attention_mask=real.long(), **segments).last_hidden_state
        logits = self.head(states[range(len(tokens)), real.sum(1) - 1] if self.causal else states[:, 0])
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize(
    ("family", "head_only"),
    [("bert", False), ("bert", True), ("roberta", False), ("gpt2", False), ("neox", False), ("llama", False)],
)
def test_training_equals_that_of_a_rebuilt_model(bridge, family, head_only):
    steps, changes = [0, [1, 2], 1], NO_DROPOUT.get(family.replace("roberta", "bert"), {})
    model, schedule = Model(bridge(family, **changes)), Schedule(head_only, 1, 3e-3, 8)
    task = LabelledTask.read(TRAIN, VALIDATION, 64, None, False)
    rows = task.features(task.train, model.encoder)
    if family == "bert":
        rows = [row | {"segments": [int(k > 3) for k in range(len(row["tokens"]))]} for row in rows]
    found = fine_tuned_outputs(model, Plan(steps), rows, rows, 2, schedule, 0, 5)
    literal = Literal(rebuilt(tiny.plain(family, **changes).double(), steps), model.architecture.causal)
    literal.body.requires_grad_(not head_only)
    train_classifier(literal, rows, schedule, 0, torch.device("cpu"))
    torch.testing.assert_close(found, literal.eval()(**collate(rows))["logits"].detach(), rtol=0, atol=1e-5)


def test_training_equals_the_trainers_with_dropout_over_two_epochs(bridge, tmp_path):
    task = LabelledTask.read(TRAIN[:14], VALIDATION, 64, None, False)
    rows = task.features(task.train, Model(bridge("bert")).encoder)
    ours, theirs = (Literal(tiny.plain("bert").double(), causal=False) for _ in range(2))
    train_classifier(ours, rows, Schedule(False, 2, 3e-3, 4), 5, torch.device("cpu"))
    options = {"num_train_epochs": 2, "learning_rate": 3e-3, "per_device_train_batch_size": 4, "seed": 5}
    quiet = {"use_cpu": True, "remove_unused_columns": False, "save_strategy": "no", "report_to": "none"}
    transformers.Trainer(theirs, transformers.TrainingArguments(tmp_path, **options, **quiet), collate, rows).train()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)


def test_the_task_is_learnt_and_the_model_and_the_random_state_are_left_alone(bridge):
    model = bridge("bert", initializer_range=0.05)
    before, state = model(tiny.ids(tiny.P, masked=True)), torch.get_rng_state()
    options = {"epochs": 10, "learning_rate": 5e-3, "train_batch_size": 8}
    result = analyses.layer_finetuning(model, TRAIN, VALIDATION, plans=[0, 2], **options)
    table = result.tables["variants"]
    assert result.plot().data[0].y == (table["accuracy"][1],)
    assert table["plan"].tolist() == ["[0, 1, 2]", "[0, 2]"]
    assert table["accuracy"].min() > 0.9
    assert torch.equal(model(tiny.ids(tiny.P, masked=True)), before)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_command_fits_scores_to_pairs_and_gives_pearsons_correlation(folder, tmp_path):
    for name, rows in (("train", TRAIN), ("dev", VALIDATION)):
        table = pd.DataFrame(rows).rename(columns={"sentence": "sentence1"})
        table.assign(sentence2="Who?", label=table["label"] + 0.5).to_csv(tmp_path / f"{name}.csv")
    files = ["--train", tmp_path / "train.csv", "--validation", tmp_path / "dev.csv", "--out", tmp_path / "out"]
    assert main(["layer-finetuning", *map(str, [folder("bert"), *files]), "--head-only"]) == 0
    result, examples = interp.load_result(tmp_path / "out"), pd.read_parquet(tmp_path / "out/stats.examples.parquet")
    assert (result.options["learning_rate"], result.options["max_tokens"]) == (3e-2, 128)
    assert tiny.value(result, "loss") == pytest.approx(((examples["x"] - examples["y"]) ** 2).mean())
    correlation = np.corrcoef(examples["x"], examples["y"])[0, 1]
    assert result.tables["variants"]["correlation"].item() == pytest.approx(correlation)


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ([{"words": "a", "label": 0}], "Columns found: words"),
        ([{"sentence": "a", "label": -1}], "unlabelled"),
        ([{"sentence": "a", "label": 2}], "no training example has the label 2"),
        ([{"sentence": "", "label": 0}], "empty"),
        ([{"premise": "a", "hypothesis": "b", "label": 0}], "pairs"),
        ([], "not one validation example"),
    ],
)
def test_a_bad_task_is_refused(bridge, validation, message):
    with pytest.raises(NormscopeError, match=message):
        analyses.layer_finetuning(bridge("bert"), TRAIN, validation)
