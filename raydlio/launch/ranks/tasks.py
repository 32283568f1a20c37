"""A task on its way to a rank, and its outcome on the way back."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ray import cloudpickle

from raydlio.errors import RaydlioError
from raydlio.launch.ranks.messages import Reply
from raydlio.rank.context import RankContext


def pack_task(task: Callable[..., Any], arguments: Sequence[Any]) -> bytes:
    packed: bytes = cloudpickle.dumps((task, arguments))
    return packed


def pack_arguments(arguments: Sequence[Any]) -> bytes:
    packed: bytes = cloudpickle.dumps(arguments) if arguments else b""
    return packed


def run_task(context: RankContext, packed: bytes, own_arguments: bytes) -> tuple[bytes, bool]:
    """Returns the pickled `Reply`, and whether the task failed."""
    reply = _outcome(context, packed, own_arguments)
    try:
        return cloudpickle.dumps(reply), reply.error is not None
    except Exception as error:
        message = f"it cannot send its answer: {error}"
        unsent = RaydlioError(message, "A task must return what pickle can save.")
        return pickle.dumps(Reply(error=unsent)), True


def unpack_reply(packed: bytes) -> Reply:
    try:
        reply: Reply = pickle.loads(packed)
    except Exception as error:
        hint = "A task must return what pickle can load on the driver's machine."
        return Reply(error=RaydlioError(f"its answer cannot be read: {error!r}", hint))
    return reply


def _outcome(context: RankContext, packed: bytes, own_arguments: bytes) -> Reply:
    try:
        task, arguments = pickle.loads(packed)
        own = pickle.loads(own_arguments) if own_arguments else ()
        function = getattr(task, "func", task)  # Of a partial.
        if not function.__module__.startswith("raydlio."):  # Those name their own phases.
            context.activity.begin(getattr(function, "__name__", "task"))
        return Reply(task(context, *arguments, *own))
    except RaydlioError as error:
        return Reply(error=error)
    except BaseException as error:  # `sys.exit` too, which would end only this thread.
        hint = f"This is a fault in raydlio or in a plug-in:\n{traceback.format_exc()}"
        return Reply(error=RaydlioError(repr(error), hint.rstrip()))
