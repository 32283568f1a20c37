"""`--on-error continue` on the driver."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from raydlio.config.settings import option
from raydlio.rank.patience import PATIENCE

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

OnError = Literal["stop", "continue"]


def on_error_option() -> Any:
    return option(
        "continue counts and times the storage's errors and stalls, and goes on", default="stop"
    )


@contextlib.contextmanager
def patiently(group: RankGroup, goes_on: bool) -> Iterator[None]:
    timeout_s = group.watchdog.timeout_s
    group.watchdog.timeout_s *= PATIENCE if goes_on else 1
    try:
        yield
    finally:
        group.watchdog.timeout_s = timeout_s
