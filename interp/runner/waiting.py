"""A running clock for a long stage whose steps cannot be counted."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from interp.progress import progress_bar

DELAY = 2.0  # seconds


@contextmanager
def waiting(title: str) -> Iterator[None]:
    """Shows nothing if the stage ends within `DELAY`."""
    done, started = threading.Event(), time.monotonic()

    def tick() -> None:
        if not done.wait(DELAY):
            with progress_bar(title, bar_format="{desc}", delay=0) as bar:
                while not done.wait(DELAY / 4):
                    bar.set_description_str(f"{title}: {time.monotonic() - started:.0f} s")

    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield
    finally:
        done.set()
        clock.join()
