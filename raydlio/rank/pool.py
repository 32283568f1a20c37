"""A small thread pool whose reads the watchdog can see."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from raydlio.rank.activity import Activity
from raydlio.storage.base import Lane

Item = TypeVar("Item")


def for_each(
    items: Iterable[Item],
    work: Callable[[Item, Lane], None],
    activity: Activity,
    at_exit: Callable[[], None] = lambda: None,
) -> None:
    """One thread for each of the activity's lanes. The first error stops all, and is raised."""
    pending = iter(items)
    lock = threading.Lock()
    over = threading.Event()
    errors: list[BaseException] = []
    live = len(activity.lanes)

    def drain(lane: Lane) -> None:
        nonlocal live
        try:
            while not errors:
                with lock:
                    try:
                        item = next(pending)
                    except StopIteration:
                        break
                work(item, lane)
                with lock:
                    activity.done += 1
        except BaseException as error:
            with lock:
                errors.append(error)
                activity.failed_key = activity.failed_key or lane.key
        at_exit()
        with lock:
            live -= 1
            if errors or not live:
                over.set()

    for index, lane in enumerate(activity.lanes):
        threading.Thread(target=drain, args=(lane,), name=f"worker {index}", daemon=True).start()
    over.wait()
    if errors:
        raise errors[0]
