"""The size of a batch, what follows an out-of-memory error, and when a model is freed."""

import gc
import weakref

import pytest
import tiny
import torch
import transformers

import analyses
import interp
from interp.loading import checkpoints
from interp.models import memory
from interp.models.architecture.description import Architecture

GPU = torch.device("cuda:0")


def test_the_budget_follows_the_model_and_the_free_memory(monkeypatch):
    small, large = Architecture(transformers.GPT2Config()), Architecture(transformers.LlamaConfig())

    def budget(architecture, gigabytes, length=128, device=GPU):
        monkeypatch.setattr(memory, "free_bytes", lambda _: gigabytes * 2**30)
        return memory.token_budget(architecture, device, length)

    assert (budget(small, 40), budget(small, 40, device=torch.device("cpu"))) == (8192, 1024)
    assert budget(large, 8) == 2 * budget(large, 4) < budget(small, 4)
    assert budget(large, 8, length=4096) < budget(large, 8)
    assert budget(large, 0) == 1


def test_work_is_tried_again_with_half_the_budget_until_one_row_is_left():
    architecture, tried = Architecture(tiny.config("gpt2")), []

    def work(fits):
        tried.append(memory.token_budget(architecture, torch.device("cpu")))
        if tried[-1] > fits:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return "done"

    assert memory.halving_batches(lambda: work(300), "m", 64) == "done"
    assert tried == [1024, 512, 256]
    with pytest.raises(interp.NormscopeError, match=r"m ran out of memory\. Lower max_tokens"):
        memory.halving_batches(lambda: work(0), "m", 200)
    assert tried[3:] == [1024, 512, 256, 128]
    with pytest.raises(RuntimeError, match="must match"):
        memory.halving_batches(lambda: torch.ones(2) + torch.ones(3), "m", 1)


def test_an_earlier_calls_model_is_freed_before_the_next_is_read(folder, monkeypatch):
    read, alive, weights = checkpoints.checkpoint.read_model, [], []

    def read_model(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        module, has_head = read(*arguments)
        weights.append(weakref.ref(module.get_input_embeddings().weight))
        return module, has_head

    monkeypatch.setattr(checkpoints, "_LARGE", 0)
    monkeypatch.setattr(checkpoints.checkpoint, "read_model", read_model)
    gc.disable()
    try:
        analyses.confidence([folder(), folder(seed=1)], tiny.TEXTS)
        analyses.patching(folder(), tiny.PAIRS)
        interp.load(folder())
    finally:
        gc.enable()
    assert alive == [0, 0, 0, 0]
