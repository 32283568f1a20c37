"""The files of a command that is typed on one machine and carried out in a Ray job on another.

The command first starts where it was typed, which refuses what is wrong and notes the files that
it reads and the folders that it would write. In the job it starts again, and these functions lead
it to the copies. Anywhere else they change nothing.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, Any, TypeVar

PathT = TypeVar("PathT", bound=str | os.PathLike[str])


@dataclass
class Used:
    """What a command has used so far. Paths are absolute."""

    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    continued: list[str] = field(default_factory=list)
    """Files among the outputs that an earlier run wrote, and that this one reads and replaces."""
    variables: list[str] = field(default_factory=list)
    programs: list[str] | None = None
    """The files that the ranks' own command names. None if they have none."""
    stdin: IO[Any] | bytes | None = None
    notes: list[str] = field(default_factory=list)
    began: datetime = field(default_factory=datetime.now)


@dataclass(frozen=True)
class Mirror:
    """A job's stand-in for the machine that submitted it."""

    root: str
    """Each input is at its own absolute path below this, and so is the working directory."""
    home: str
    outputs: dict[str, str]
    """The place here of each of that machine's outputs."""
    inputs: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    """Those of the inputs that the ranks' own command names."""
    notes: tuple[str, ...] = ()
    """What that machine has said already."""
    began: datetime = field(default_factory=datetime.now)


mirror: Mirror | None = None
result_watchers: list[Callable[[str, str, bytes | None], None]] = []
"""For a job with no mirror. Each gets the parent of a result's local folder, the path of a file
in it, and that file's new content, or None if it was deleted."""
_used: ContextVar[Used | None] = ContextVar("used", default=None)


@contextlib.contextmanager
def noting() -> Iterator[Used]:
    token = _used.set(used := Used())
    try:
        yield used
    finally:
        _used.reset(token)


def used() -> Used:
    """Outside `noting`, one that nobody reads."""
    return _used.get() or Used()


def is_noting() -> bool:
    return _used.get() is not None


def input_file(path: str | os.PathLike[str]) -> str:
    """Where to read a file that the user named. A job takes the head's if none came with it."""
    here = os.path.expanduser(path)
    if mirror and os.path.exists(copy := mirror.root + at_origin(path)):
        return copy
    with contextlib.suppress(OSError, ValueError):  # The working directory may be gone.
        used().inputs.append(os.path.abspath(here))
    return here


def output_path(path: PathT) -> PathT | str:
    """Where to write what the user expects at this local path. In a job, a path that the command
    did not name at first stays as it is."""
    if not mirror:
        used().outputs.append(at_origin(path))
        return path
    wanted = at_origin(path)
    for theirs, ours in mirror.outputs.items():
        if f"{wanted}/".startswith(f"{theirs.rstrip('/')}/"):
            return ours + wanted[len(theirs.rstrip("/")) :]
    return path


def comes_back(path: str) -> bool:
    """Whether what is written at this `output_path` reaches the user's machine."""
    return not mirror or any(f"{path}/".startswith(f"{ours}/") for ours in mirror.outputs.values())


def began() -> datetime:
    """When the command was typed, by that machine's clock."""
    return (mirror or used()).began


def is_news(note: str) -> bool:
    used().notes.append(note)
    return not (mirror and note in mirror.notes)


def variable(name: str) -> str | None:
    """One that a file of the user's refers to."""
    used().variables.append(name)
    return os.environ.get(name)


def absolute_place(place: str | os.PathLike[str]) -> str:
    """A path as `at_origin` gives it, and a URI as it is."""
    text = os.fspath(place)
    return text if re.match(r"\s*([a-z][a-z0-9+.-]*://|null:)", text, re.I) else at_origin(text)


def at_origin(path: str | os.PathLike[str]) -> str:
    """The absolute path that this means on the machine where the command was typed."""
    text = os.fspath(path)
    if mirror and f"{text}/".startswith("~/"):
        text = mirror.home + text[1:]
    absolute = os.path.abspath(os.path.expanduser(text))
    return (absolute.removeprefix(mirror.root) or "/") if mirror else absolute
