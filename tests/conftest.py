import functools
import gc
import os

import pytest
import tiny
import torch
import transformers
from browser import needs_browser
from hypothesis import settings

import interp

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
THREADS = torch.get_num_threads()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make quick` leaves out the real GPT-2, the browser, and every family but GPT-2's."""
    for item in items:
        family = getattr(getattr(item, "callspec", None), "params", {}).get("family", "gpt2")
        if "_gpt2" in item.fixturenames or needs_browser.mark in item.own_markers or family != "gpt2":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Twins go to a cache of their own. Tiny models run faster on one thread."""
    gc.freeze()  # The collector would otherwise walk all that the libraries imported, after each checkpoint.
    os.environ["NORMSCOPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """folder(family, seed=0, **config) is a saved tiny checkpoint. Do not write to it."""

    @functools.cache
    def saved(family="gpt2", seed=0, **changes):
        return tiny.save(tiny.plain(family, seed, **changes), tmp_path_factory.mktemp(family))

    return saved


@pytest.fixture(scope="session")
def bridge(folder):
    """bridge(family, seed=0, dtype="float64", **config) is a shared bridge. Leave it as you found it."""

    @functools.cache
    def loaded(family="gpt2", seed=0, dtype="float64", **changes):
        return interp.load(folder(family, seed, **changes), dtype=dtype, device="cpu")

    return loaded


@pytest.fixture(scope="session")
def _gpt2():
    return interp.load("gpt2", device="cpu")


@pytest.fixture
def gpt2(_gpt2):
    """The real GPT-2, on every core."""
    torch.set_num_threads(THREADS)
    yield _gpt2
    torch.set_num_threads(1)
