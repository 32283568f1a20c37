"""The cluster's settings, as keywords for type checkers.

Written by scripts/generate.py. Change the source, and run that again.
"""

# ruff: noqa
# fmt: off
from collections.abc import Mapping
from collections.abc import Sequence
from os import PathLike
from raydlio.metrics.progress import Observer
from threading import Event
from typing import Literal
from typing import TypedDict


class LaunchKeywords(TypedDict, total=False):
    accelerators_per_host: int | None
    address: str | None
    bind_to: Literal["none", "core", "numa"] | None
    cancel: Event | None
    detach: bool | None
    env: Sequence[str] | Mapping[str, str] | None
    env_file: str | PathLike[str] | None
    hostfile: str | PathLike[str] | None
    hosts: str | Sequence[str] | None
    interface: str | None
    label: str | None
    meta: Sequence[str] | Mapping[str, str] | None
    node_selector: str | Sequence[str] | Mapping[str, str] | None
    num_client_hosts: int | None
    progress: bool | Observer | None
    queue_timeout: float | str | None
    retries: int | None
    share_hosts: bool | None
    skip_space_check: bool | None
    stall_timeout: float | str | None
    startup_timeout: float | str | None
    wheels: str | PathLike[str] | None
