"""Bringing a job's results to this machine. No file here is replaced but the job's own."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from raydlio.errors import ClusterError, RunError, UsageError
from raydlio.launch.jobs.following import Follower
from raydlio.launch.jobs.outbox import OUTPUTS, PLACE_SUFFIX, SEALED_SUFFIX
from raydlio.metrics.progress import Observer, Progress

if TYPE_CHECKING:
    from raydlio.launch.jobs.sealing import Seal

_AT_ONCE = 8
_TEXT = (".yaml", ".log")


@dataclass
class Places:
    """Where a job's outputs go here, and so what the paths that it spells become."""

    wanted: Sequence[str]
    """For each output. The last is also for any further ones."""
    continued: Mapping[str, bytes] = field(default_factory=dict)
    """The files that went with the job, for it to replace."""
    seal: Seal | None = None
    local: dict[str, str] = field(default_factory=dict)
    """By the job's paths."""

    def wanted_for(self, number: int) -> str:
        return self.wanted[min(number, len(self.wanted) - 1)]

    def localized(self, text: str, spelt: Callable[[str], str] = str) -> str:
        for theirs in sorted(self.local, key=len, reverse=True):
            text = text.replace(spelt(theirs), spelt(self.local[theirs]))
        return text


def require_writable(path: str) -> None:
    """Before the job, so that a slip costs no run."""
    nearest = next(each for each in (Path(path), *Path(path).parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        message = f"cannot write results in {path}: {error.strerror}"
        raise UsageError(message, "Name a folder that you can write.") from None


def download(follower: Follower, places: Places, observer: Observer) -> list[str]:
    """Returns the paths of the job's files here."""
    dashboard, below = follower.dashboard, f"{follower.folder}/{OUTPUTS}"
    if not (node_id := follower.record.node_id) or not places.wanted:
        return []

    def listed(node_id: str) -> list[str]:
        return [name[len(below) + 1 :] for name in dashboard.list_files(node_id, f"{below}/**/*")]

    def read(name: str) -> bytes | None:
        return follower.patiently(partial(dashboard.read_file, node_id, f"{below}/{name}"))

    try:
        names = listed(node_id)
    except ClusterError:  # A driver on a worker leaves a copy on the head.
        names = follower.patiently(
            partial(listed, node_id := follower.patiently(dashboard.head_id))
        )
    contents: dict[str, bytes] = {}
    with ThreadPoolExecutor(_AT_ONCE, "download") as pool:
        for name, content in zip(names, pool.map(read, names), strict=True):
            observer.progress(Progress("fetching the results", len(contents), len(names), "files"))
            if content is not None:
                contents[name] = content
    for name in [name for name in contents if name.endswith(SEALED_SUFFIX)]:
        sealed = contents.pop(name)
        if places.seal:
            contents[name.removesuffix(SEALED_SUFFIX)] = places.seal.open(sealed)
    written = []
    for name in (name for name in contents if name.endswith(PLACE_SUFFIX) and "/" not in name):
        number, theirs = name.removesuffix(PLACE_SUFFIX), os.fsdecode(contents[name])
        files = {n: content for n, content in contents.items() if n.startswith(f"{number}/")}
        written += _place(files, theirs, places.wanted_for(int(number)), places, follower.record.id)
    return written


def _place(
    files: Mapping[str, bytes], theirs: str, wanted: str, places: Places, job: str
) -> list[str]:
    """If a file there is in the way, all go to a folder that is named after the job."""
    is_one_file = [name.count("/") for name in files] == [1]
    if is_one_file and os.path.basename(wanted) != os.path.basename(
        theirs
    ):  # A folder, from `fetch`.
        wanted = os.path.join(wanted, os.path.basename(theirs))
    own_name = job.replace("/", "_")
    aside = f"{wanted}.{own_name}" if is_one_file else os.path.join(wanted, own_name)
    for place in (wanted, aside):
        places.local[theirs] = place
        due = {_below(place, name): _localized(name, c, places) for name, c in files.items()}
        try:
            if all(_may_write(path, content, places) for path, content in due.items()):
                # A result's JSON file comes last, since it says that the rest is there.
                for path in sorted(due, key=lambda path: path.suffix == ".json"):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    _write(path, due[path])
                return list(map(str, due))
        except OSError as error:
            raise RunError(f"cannot write the job's results in {place}: {error.strerror}") from None
    raise RunError(f"other files are in the way of the job's results, in {wanted} and in {aside}")


def _below(place: str, name: str) -> Path:
    if ".." in (parts := PurePosixPath(name).parts[2:]):
        raise ClusterError(f"the job's results name a file outside their folder: {name[:200]}")
    return Path(place, *parts)


def _localized(name: str, content: bytes, places: Places) -> bytes:
    if name.endswith(".json"):
        text = places.localized(os.fsdecode(content), lambda path: json.dumps(path)[1:-1])
        return os.fsencode(text)
    return os.fsencode(places.localized(os.fsdecode(content))) if name.endswith(_TEXT) else content


def _may_write(path: Path, content: bytes, places: Places) -> bool:
    if not os.path.lexists(path):
        return True
    return path.is_file() and path.read_bytes() in (content, places.continued.get(str(path)))


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all, so that a fetch that was cut short can be repeated."""
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        staged.write_bytes(content)
        staged.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            staged.unlink()
