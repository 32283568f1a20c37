"""Asking Ray's autoscaler for nodes, and what it tells of those that have yet to come."""

from __future__ import annotations

import contextlib
import math
import os
import re
import subprocess
import textwrap
import time
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import ray

from raydlio.launch.cluster.discovery import is_ray_client
from raydlio.launch.cluster.inventory import Node, usable_nodes
from raydlio.launch.cluster.node_spec import LOOPBACK, LOOPBACK_ONLY, OWN_HEAD_LABEL
from raydlio.launch.cluster.ray_start import ray_command
from raydlio.launch.cluster.reservations import CALL_CPUS, Survey, new_group
from raydlio.launch.options import Launch
from raydlio.launch.selector import describe, parse_selector

_STATUS_S = 3.0  # Between two runs of `ray status`, each of which costs a CPU-second.
_DAY_S = 86_400
_FAILURE = re.compile(r"^ (\S+): (\S+) \(latest_attempt: (\d+):(\d+):(\d+)\)(?: - (.*))?", re.M)


def may_grow(nodes: Sequence[Node]) -> bool:
    """False for a cluster that raydlio started. Any other may have an autoscaler, or nodes that
    are still joining, as under Slurm."""
    return not any(OWN_HEAD_LABEL in node.labels for node in nodes)


class Status(NamedTuple):
    """The text of `ray status -v`, from either version of the autoscaler. Empty if it failed."""

    text: str

    @property
    def has_no_autoscaler(self) -> bool:
        """Ray then makes up a type for each node."""
        types = self._types().values()
        return bool(types) and all(re.fullmatch(r"node_[0-9a-f]{56}", each) for each in types)

    @property
    def is_launching(self) -> bool:
        """Also if that is not known."""
        return "(no pending nodes)" not in self.text

    @property
    def has_waiting_tasks(self) -> bool:
        return "pending tasks/actors" in self.text or "from request_resources()" in self.text

    def failure(self, within_s: float, node_ids: Collection[str], has_rivals: bool) -> str:
        """A launch that failed so lately, and was for a call that these nodes would answer.

        Ray does not say whom a launch was for. Beside `rivals`, which wait for other nodes, it
        counts only if it was of the type of one of these.
        """
        now, types = datetime.now(), self._types()
        fitting = {types[node_id] for node_id in node_ids if node_id in types}
        for node_type, category, hours, minutes, seconds, cause in _FAILURE.findall(self.text):
            at = now.replace(hour=int(hours), minute=int(minutes), second=int(seconds))
            age_s = (now - at.replace(microsecond=0)).total_seconds() % _DAY_S
            is_for_us = node_type in fitting or not (has_rivals or node_type in types.values())
            if age_s <= within_s and is_for_us:
                cause = textwrap.shorten(cause or category, 300).rstrip(".: ")
                return f"The autoscaler could not launch a node of type {node_type}: {cause}."
        return ""

    def _types(self) -> dict[str, str]:
        """By node. Version 2 gives the id on a line of its own."""
        found = re.findall(r"^Node: (\S+) \((\S+)\)(?:\n Id: (\S+))?", self.text, re.M)
        return {node_id or name: node_type for name, node_type, node_id in found}


class Call(contextlib.ExitStack):
    """Pending placement groups that only more nodes can satisfy. They end with the block."""

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self._launch, self._selector = launch, parse_selector(launch.node_selector)
        self._groups: dict[int, contextlib.ExitStack] = {}
        self._began, self._asked_at, self._has_rivals = math.inf, -math.inf, False
        self.status, self.failure = Status(""), ""
        """`failure` is the first launch for this call that failed."""

    def ask_for(self, more: Iterable[int], now: Survey) -> None:
        """For each of these numbers of nodes, in place of what was asked before. The autoscaler
        launches all of a number or none. A group also spans the nodes that are there, or it would
        be satisfied by those that other drivers hold."""
        present = sum(map(now.can_answer_call, usable_nodes(self._launch, now.nodes)))
        sizes = {present + count for count in more if count > 0}
        for size in sizes - self._groups.keys():
            self._began = min(self._began, time.monotonic())
            self._groups[size] = stack = self.enter_context(contextlib.ExitStack())
            bundles = [{"CPU": CALL_CPUS}] * size
            new_group("call", bundles, [self._selector] * size, self._detail(), stack)
        for size in self._groups.keys() - sizes:
            self._groups.pop(size).close()

    def look(self, now: Survey, *, at_once: bool = False) -> bool:
        """Renews `status` and `failure` if that is due, and returns whether it did."""
        if is_ray_client() or not (at_once or time.monotonic() > self._asked_at + _STATUS_S):
            return False
        self.status, self._asked_at = _read_status(), time.monotonic()
        self._has_rivals |= self.status.has_waiting_tasks or any(
            each.detail != self._detail() if each.role == "call" else not each.role
            for each in now.reservations
            if not each.node_ids
        )
        fitting = [node.id for node in usable_nodes(self._launch, now.nodes)]
        within_s = time.monotonic() - self._began
        self.failure = self.failure or self.status.failure(within_s, fitting, self._has_rivals)
        return True

    def _detail(self) -> str:
        return f"for {describe(self._selector) or 'any node'}"


def _read_status() -> Status:
    address = ray.get_runtime_context().gcs_address
    command = ray_command("status", "-v", f"--address={address}")
    env = os.environ | (LOOPBACK_ONLY if address.startswith(f"{LOOPBACK}:") else {})
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=15)
    except (OSError, subprocess.TimeoutExpired):  # Each wait has its deadline without it.
        return Status("")
    return Status(done.stdout)
