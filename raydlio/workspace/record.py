"""The small file in which a job says who it is, and what it reads or writes in a folder.

Each version gets a new name, so no storage needs to rename or to overwrite, and no client can
answer from its attribute cache.
"""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import re
import secrets
import socket
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from raydlio.errors import NotFoundError, StorageError
from raydlio.storage.base import Storage, is_partial
from raydlio.storage.documents import require_known_version

FOLDER = ".raydlio"
FORMAT_VERSION = 1
RENEW_S = 10.0
TERM_S = 60.0
"""A record that is not renewed for this long no longer holds a lease."""
ALL = "all"
"""The `what` of a job that needs the whole folder to itself."""

_KEY = re.compile(rf"{re.escape(FOLDER)}/([0-9a-f]{{16}})-(\d+)\.json")

Use = Literal["reads", "writes", "ended"]


@dataclass(frozen=True, kw_only=True)
class Holder:
    """The job that holds a lease, identified by its driver's process."""

    command: str
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    user: str = field(default_factory=lambda: _user())
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    since: str = field(default_factory=lambda: f"{datetime.now().astimezone():%F %T %Z}")

    def __str__(self) -> str:
        return (
            f"`raydlio {self.command}` ({self.user} on {self.host}, process {self.pid}, "
            f"since {self.since})"
        )


@dataclass(frozen=True, kw_only=True)
class LeaseRecord:
    """Its times are Unix times by the storage's own clock."""

    format_version: int = FORMAT_VERSION
    what: str
    use: Use = "ended"
    holder: Holder | None = None
    process: str = ""
    """The process that renews the record."""
    recipe: dict[str, Any] | None = None
    began_at: float | None = None
    ended_at: float | None = None
    """On loading, a time that is not stated is that of the record's own file."""
    saved_at: float = field(default=0.0, compare=False)
    """By the holder's clock, which stands in on a storage that keeps no times."""
    finished: bool = False
    """Whether every write came to its end."""
    found_files: int = 0
    """How many of the files that the recipe names were there before, and are the user's."""
    deletes: bool = True
    """Whether the storage lets the record's files be deleted."""
    keys: tuple[str, ...] = field(default=(), compare=False)
    """The keys of its versions on the storage, oldest first."""

    def save(self, storage: Storage, key: str) -> None:
        content = asdict(replace(self, saved_at=time.time()))
        del content["keys"]
        text = json.dumps(content, separators=(",", ":")) + "\n"
        storage.write(key, [text.encode()], sync=self.recipe is not None)


def record_key(name: str, version: int) -> str:
    return f"{FOLDER}/{name}-{version}.json"


def folder_of_record(key: str) -> str | None:
    """The folder that this file describes, if it is a record or an unfinished one."""
    folder, _, name = key.rpartition("/")
    above, _, last = folder.rpartition("/")
    is_record = _KEY.fullmatch(f"{last}/{name}") or is_partial(name)
    return above if last == FOLDER and is_record else None


def load_records(storage: Storage) -> list[LeaseRecord]:
    """The folder's records. An unreadable or truncated one counts as a writer of `ALL`."""
    versions = _versions(storage)
    while True:
        records = [_latest(storage, keys) for keys in versions]
        # If a second listing is the same, it shows files that are gone, as some mounts' do.
        if all(records) or (again := _versions(storage)) == versions:
            return [record for record in records if record]
        versions = again


def _versions(storage: Storage) -> list[tuple[str, ...]]:
    """The keys of each record, the oldest first."""
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for key, _ in storage.walk(FOLDER):
        if match := _KEY.fullmatch(key):
            found[match[1]][int(match[2])] = key
    return sorted(tuple(key for _, key in sorted(each.items())) for each in found.values())


def _latest(storage: Storage, keys: tuple[str, ...]) -> LeaseRecord | None:
    """None if its files have gone since they were listed."""
    unreadable = None
    for key in reversed(keys):
        if not (status := storage.status(key)):
            continue
        at = status.modified_at
        try:
            record = _parsed(storage, key) if status.size_bytes else None
        except NotFoundError:
            continue
        except StorageError:  # Some mounts refuse to open a file while it is being written.
            if time.time() - (at or 0) > TERM_S / 2:
                raise
            record = None
        if record:
            at = at or record.saved_at
            began_at = at if record.began_at is None else record.began_at
            ended_at = at if record.ended_at is None else record.ended_at
            return replace(record, began_at=began_at, ended_at=ended_at, keys=keys)
        unreadable = unreadable or LeaseRecord(
            what=ALL, use="writes", began_at=at, ended_at=at, keys=keys
        )
    return unreadable


def _parsed(storage: Storage, key: str) -> LeaseRecord | None:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        content = json.loads(storage.read_bytes(key))
        require_known_version(content, FORMAT_VERSION, storage.uri(key))
        return LeaseRecord(
            **content | {"holder": content["holder"] and Holder(**content["holder"])}
        )
    return None


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"
