"""The Ray actor of one rank, and the tasks that set it up."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle

from raydlio.collective.topology import Endpoint, Listener
from raydlio.collective.tree import Membership
from raydlio.config.environment import Environment
from raydlio.imports import hidden_modules
from raydlio.launch.cluster.ray_start import restore_home
from raydlio.launch.ranks import executor, neighbours
from raydlio.launch.ranks.failures import CONNECTING, stacks_of_process
from raydlio.rank.activity import stacks
from raydlio.rank.context import RankContext
from raydlio.rank.masked_output import mask_output
from raydlio.rank.process import barrier_address, spin_s, tune_process


class Rank:
    def __init__(self, group: str, **identity: Any) -> None:
        """`group` tells this group's ranks from others on the host. It is no secret."""
        own = executor.Executor(RankContext(**identity))
        self._neighbours = neighbours.Neighbours(own, group)
        if own.context.local_rank:
            neighbours.serve(own, group)

    def started(self, ranks: Sequence[int], wait_s: float) -> list[int]:
        return self._neighbours.started(ranks, wait_s)

    def exchange(self, message: bytes) -> bytes:
        """Takes requests for this rank and for others on its host, and returns their reports."""
        reports = self._neighbours.exchange(*pickle.loads(message))
        return pickle.dumps(reports, pickle.HIGHEST_PROTOCOL)

    def stacks(self, pid: int | None = None) -> str:
        """Its own, or those of a hung rank on its host."""
        if pid:
            return stacks_of_process(pid)
        return stacks(idle_in=(executor.__file__, neighbours.__file__))


def set_up_process(
    context: RankContext, environment: Environment, interface: str | None, bind_to: str
) -> tuple[Endpoint, int]:
    """A rank's first task.

    The environment may hold secrets, so it comes as a call's argument, which goes straight to the
    host. Ray's head would keep a constructor's arguments or a runtime_env.
    """
    set_up_without_barrier(context, environment, interface, bind_to)
    load_backend()  # Now, so that a slow import does not count against the barrier's deadline.
    context.state[Listener] = listener = Listener(context.address, context.spin_s)
    return listener.endpoint, os.getpid()


def set_up_without_barrier(
    context: RankContext, environment: Environment, interface: str | None, bind_to: str
) -> None:
    """The first task of a rank whose group needs no barrier."""
    restore_home()
    environment.apply()
    mask_output(environment)
    context.spin_s = spin_s(context)
    tune_process(bind_to, context.local_rank)
    context.address = barrier_address(interface, ray.util.get_node_ip_address())


def join(context: RankContext, name: str, membership: Membership, timeout_s: float) -> None:
    from raydlio.launch.ranks.backend import join_group

    context.activity.state = CONNECTING
    context.activity.rest(2 * timeout_s)
    listener = context.state.pop(Listener)
    group = join_group(name, context.ranks, membership, listener, timeout_s)
    context.barrier = group.barrier
    context.warm_barrier = group.tree.warm_up
    context.activity.state = ""


def load_backend() -> None:
    # Ray's built-in backends would load these where installed: seconds and hundreds of MB a rank.
    with hidden_modules("torch", "cupy"):
        import_module("raydlio.launch.ranks.backend")


def ship_by_value(module: ModuleType) -> None:
    """Ray tasks that this rank starts then carry the module's code, which their hosts may lack."""
    cloudpickle.register_pickle_by_value(module)
