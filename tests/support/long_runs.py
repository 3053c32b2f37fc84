"""Runs that `test_long_runs.py` repeats: in its own process, in two, and in one that is killed."""

import os
import signal
import sys
from pathlib import Path

import torch

import interp
from interp.removal import twin
from interp.training.saving import Saving

RECIPES = ("ln-free", "paper-small")


def run(models, out, recipe):
    model = Path(models, recipe)
    return interp.remove_norm(model, out=out, recipe=recipe, tokens=64 * 22, accumulate=2, precision="float32")


def die_after_step_five():
    write, twin._SAVE_EVERY = Saving.write, 0

    def write_then_die(self, task, optimizer, history):
        write(self, task, optimizer, history)
        if len(history) == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    Saving.write = write_then_die


if __name__ == "__main__":
    torch.set_num_threads(1)
    mode, models, out = sys.argv[1:]
    for recipe in RECIPES:
        if mode == "together":
            run(models, Path(out, recipe), recipe)
        elif child := os.fork():  # So that one import of torch serves both.
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        else:
            die_after_step_five()
            run(models, Path(out, recipe), recipe)
