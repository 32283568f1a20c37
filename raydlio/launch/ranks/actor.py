"""The Ray actor of one rank. It runs the driver's tasks on one thread and answers on another."""

from __future__ import annotations

import os
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle

from raydlio.collective.topology import Endpoint, Listener
from raydlio.collective.tree import Membership
from raydlio.config.environment import Environment
from raydlio.errors import RaydlioError
from raydlio.imports import hidden_modules
from raydlio.launch.cluster.ray_start import restore_home
from raydlio.launch.ranks.failures import CONNECTING
from raydlio.metrics.operations import Recorded
from raydlio.rank.activity import Heartbeat, stacks
from raydlio.rank.context import RankContext
from raydlio.rank.process import barrier_address, spin_s, tune_process


@dataclass(frozen=True)
class Reply:
    beat: Heartbeat
    value: Any = None
    error: RaydlioError | None = None


class PickledTask:
    """A task with the arguments that all ranks share, pickled once and not once a rank."""

    def __init__(self, task: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._pickled = cloudpickle.dumps((task, arguments))

    def __call__(self, context: RankContext, *own: Any) -> Any:
        task, arguments = pickle.loads(self._pickled)
        function = getattr(task, "func", task)  # Of a partial.
        if not function.__module__.startswith("raydlio."):  # Those name their own phases.
            context.activity.begin(getattr(function, "__name__", "task"))
        return task(context, *arguments, *own)


class Rank:
    def __init__(self, **identity: Any) -> None:
        self._context = RankContext(**identity)
        self._call = 0

    def call(self, number: int, task: Callable[..., Any], *arguments: Any) -> Reply:
        activity = self._context.activity
        activity.done, activity.rest_until = 0, 0.0  # The last task's patience ends with it.
        self._call = number
        try:
            value = task(self._context, *arguments)
        except RaydlioError as error:
            return Reply(activity.beat(), error=error)
        except Exception as error:
            hint = f"This is a fault in raydlio or in a plug-in:\n{traceback.format_exc()}"
            return Reply(activity.beat(), error=RaydlioError(repr(error), hint.rstrip()))
        return Reply(activity.beat(), value)

    def heartbeat(self) -> tuple[int, Heartbeat, bytes, Recorded | None]:
        """The current call's number, the heartbeat, and the new records of steps and operations."""
        context, call, beat = self._context, self._call, self._context.activity.beat()
        if not (recorder := context.recorder):
            return call, beat, context.steps.take(), None
        return (
            call,
            replace(beat, silent_s=recorder.silent_s()),
            context.steps.take(),
            recorder.take(),
        )

    def stacks(self) -> str:
        return stacks()


def set_up_process(
    context: RankContext, environment: Environment, interface: str | None, bind_to: str
) -> tuple[Endpoint, int]:
    """A rank's first task.

    The environment may hold secrets, so it comes as a call's argument, which goes straight to the
    actor. Ray's head would keep a constructor's arguments or a runtime_env.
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
