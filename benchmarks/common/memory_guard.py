"""Stops a benchmark before it runs the machine out of memory."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def memory_guard(limit_percent: float = 75.0, interval_s: float = 0.1) -> Iterator[None]:
    """Past the limit of the machine's memory, kill this process's descendants and exit with 1."""
    done = threading.Event()

    def check() -> None:
        used_percent = psutil.virtual_memory().percent
        if used_percent > limit_percent:
            _stop(f"{used_percent:g}% of memory is in use, and the limit is {limit_percent:g}%")

    def watch() -> None:
        while not done.wait(interval_s):
            check()

    check()
    watcher = threading.Thread(target=watch, name="memory-guard", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _stop(reason: str) -> None:
    try:
        os.write(2, f"Stopping the benchmark: {reason}.\n".encode())
    finally:
        killed: set[psutil.Process] = set()
        # The benchmark may be starting more of them meanwhile.
        while fresh := set(psutil.Process().children(recursive=True)) - killed:
            for process in fresh:
                with suppress(psutil.Error):
                    process.kill()
            killed |= fresh
        # An exception would have to wait for the main thread, which may be deep in native code.
        os._exit(1)
