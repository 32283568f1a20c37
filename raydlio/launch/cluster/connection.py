"""Connecting this process to Ray, and leaving its environment and logging as they were."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping

from raydlio.errors import ClusterError
from raydlio.launch.cluster import monitor
from raydlio.launch.cluster.node_spec import LOOPBACK_ONLY, NO_TASK_EVENTS, amd_gpu_variables
from raydlio.launch.cluster.supervisor import Supervisor
from raydlio.launch.ray_private import driver

_AT_IMPORT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` would build an environment for each rank.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would abort 3 s after SIGTERM, saved or not.
}


@contextlib.contextmanager
def connection(
    find_address: Callable[[], str],
    *,
    timeout_s: float,
    loopback_only: bool = False,
    token: str | None = None,
    supervisor: Supervisor | None = None,
) -> Iterator[None]:
    """`token` is for a cluster of raydlio's own. Any other is joined through Ray's public API."""
    is_too_late = loopback_only and "ray" in sys.modules  # For the variable to have any effect.
    variables = (
        {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, **NO_TASK_EVENTS} if token else {}
    )
    with contextlib.ExitStack() as stack:
        if token or is_too_late:
            stack.callback(_forget_cluster)
        stack.enter_context(_environment(variables | amd_gpu_variables()))
        with _environment(_AT_IMPORT | (LOOPBACK_ONLY if loopback_only else {})):
            import ray  # Slow, so it overlaps the start of a new cluster.
        address = find_address()
        if token or is_too_late:
            stack.enter_context(driver.adjusted(loopback_only))
        stack.enter_context(monitor.watching(address, supervisor))
        stack.callback(monitor.disconnect)
        try:
            with _quiet_log():
                monitor.ask_ray(
                    lambda: ray.init(address, log_to_driver=False, configure_logging=False),
                    timeout_s,
                )
        except ClusterError:
            raise
        except Exception as error:
            raise ClusterError(
                f"cannot connect to Ray at {address}: {error}",
                "This machine must be a node of that cluster, with the same versions of Ray and "
                "Python, and have its token. From elsewhere, use --address http://HEAD:8265.",
            ) from None
        yield


def _forget_cluster() -> None:
    driver.allow_other_hosts()
    if not monitor.is_stuck():  # A call that is still under way would abort without its token.
        driver.reload_settings()


@contextlib.contextmanager
def _quiet_log() -> Iterator[None]:
    logger = logging.getLogger("ray")
    handlers, level = logger.handlers[:], logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.handlers[:] = handlers
        logger.setLevel(level)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
