"""Makes many calls to Ray's actors and waits for them, in a way that can be interrupted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from raydlio.launch.cluster.monitor import CALL_TIMEOUT_S, ask_ray, while_connected

Item = TypeVar("Item")

_SLOWEST_SEND_S = 0.01


def send(items: Sequence[Item], call: Callable[[Item], Any]) -> dict[Any, Item]:
    """Make a call for each item. Returns each call's item."""
    if not items:
        return {}
    timeout_s = CALL_TIMEOUT_S + len(items) * _SLOWEST_SEND_S
    return ask_ray(lambda: {call(item): item for item in while_connected(items)}, timeout_s)


def answers(
    calls: dict[Any, Item], timeout_s: float, fetch_s: float, awaited: Collection[Any] = ()
) -> list[tuple[Item, Any]]:
    """Pop the calls that have ended. Returns their items, with values or Ray's errors.

    It waits up to `timeout_s` for the `awaited` calls, by default all, and then up to `fetch_s`
    for a large value to arrive.
    """

    def fetch() -> list[tuple[Any, Any]]:
        ended = []
        for some, wait_s in while_connected([(first, timeout_s), (others, 0)]):
            ended += ray.wait(some, num_returns=len(some), timeout=wait_s)[0] if some else []
        try:
            for _ in while_connected(ended[:1]):
                return list(zip(ended, ray.get(ended, timeout=fetch_s), strict=True))
        except RayError:
            pass  # It tells of only one call.
        return [(call, _value_or_error(call, fetch_s)) for call in while_connected(ended)]

    first = list(awaited or calls)
    others = [call for call in calls if call not in awaited] if awaited else []
    done = ask_ray(fetch, timeout_s + 3 * fetch_s + 60) if calls else ()
    return [(calls.pop(call), value) for call, value in done]


def _value_or_error(call: Any, timeout_s: float) -> Any:
    try:
        return ray.get(call, timeout=timeout_s)
    except RayError as error:
        return error
