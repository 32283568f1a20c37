"""Keeps a second job away from what a first one uses, on any storage and from any host.

Locks do not work on object stores and many mounts. So a job writes its record, and only then lists
the others'. Of two that do so at once, at least one sees the other.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from raydlio.errors import InUseError, StorageError
from raydlio.storage.base import Storage
from raydlio.workspace.recipe import Recipe
from raydlio.workspace.record import (
    ALL,
    FOLDER,
    RENEW_S,
    TERM_S,
    Holder,
    LeaseRecord,
    Use,
    load_records,
    record_key,
)

_TIE_S = 3.0  # For the later of two jobs that start together to give way.
_SAVE_ATTEMPTS = 3


class Lease:
    def __init__(self, storage: Storage, holder: Holder, what: str, use: Use) -> None:
        """Raises `InUseError` if a live job stands in the way."""
        self.storage, self._name, self._version = storage, secrets.token_hex(8), 0
        self._capabilities = storage.capabilities()
        self.record = LeaseRecord(
            what=what,
            use=use,
            holder=holder,
            process=_this_process(),
            deletes=self._capabilities.delete,
        )
        self.earlier: list[LeaseRecord] = []
        """The records of the files that jobs before this one left."""
        self._lock, self._released = threading.RLock(), threading.Event()
        self._renewed_at, self._is_lost = _clock(), False
        self._save()
        try:
            self._wait_for_turn()
        except BaseException:
            with contextlib.suppress(StorageError):
                self.release(finished=False)
            raise
        if self._capabilities.replaces:  # Or each renewal would leave a file for good.
            threading.Thread(target=self._renew_until_released, name="lease", daemon=True).start()

    def declare(self, recipe: Recipe, found_files: int = 0) -> None:
        """Call it before writing the recipe's files."""
        with self._lock:
            self.record = replace(self.record, recipe=asdict(recipe), found_files=found_files)
            self.renew()

    def adopt(self, records: Iterable[LeaseRecord]) -> None:
        """Store records that were recovered, since the files that they came from may go."""
        for record in records:
            key = record_key(secrets.token_hex(8), 0)
            (record := replace(record, deletes=self._capabilities.delete)).save(self.storage, key)
            self.earlier.append(replace(record, keys=(key,)))

    def records(self) -> list[LeaseRecord]:
        """The records of all files that the lease covers, including this job's."""
        return [*self.earlier, *([self.record] if self.record.recipe is not None else [])]

    def forget(self, records: Sequence[LeaseRecord]) -> None:
        """Delete these records, once their files are gone."""
        with self._lock:
            for record in records:
                if record in self.earlier:
                    self._delete(self.earlier.pop(self.earlier.index(record)).keys)
                elif record.keys and self._name in record.keys[0]:
                    self.record = replace(self.record, recipe=None)

    def renew(self) -> None:
        """Raises if the lease expired and another job has taken the folder since."""
        with self._lock:
            if self._may_have_lapsed() and self._capabilities.listing:
                last = self.record.keys[-1]
                self._save()
                records = load_records(self.storage)
                is_there = any(last in record.keys for record in records)
                self._is_lost |= bool(self._rivals(records)) or not is_there
            else:
                self._save()
            self._renewed_at = _clock()
            self.confirm()

    def confirm(self) -> None:
        """Call it before deleting a file. It costs nothing while the renewals are on time."""
        if self._is_lost:
            raise InUseError(
                f"another job took over {self.storage.root} while this one was stopped or cut off",
                "Run the command again once that job has ended.",
            )
        if self._may_have_lapsed():
            self.renew()

    def release(self, *, finished: bool) -> None:
        """End the lease. Its record is kept if the job wrote files."""
        self._released.set()
        with self._lock:
            if self.record.use == "ended":
                return
            self.record = replace(self.record, use="ended", finished=finished)
            if self._capabilities.delete and (self.record.recipe is None or self._is_lost):
                self._delete(self.record.keys)
                self.storage.remove_folder(FOLDER)
            else:
                self._save(keeping=1)

    def _may_have_lapsed(self) -> bool:
        return _clock() - self._renewed_at > TERM_S - RENEW_S

    def _renew_until_released(self) -> None:
        while not self._released.wait(RENEW_S) and not self._is_lost:
            # If the storage fails, the job's own reads and writes report that.
            with self._lock, contextlib.suppress(StorageError, InUseError):
                if not self._released.is_set():
                    self.renew()

    def _save(self, keeping: int = 2) -> None:
        """Two versions stay, so that a listing that runs meanwhile cannot miss both."""
        if self._capabilities.delete or not self._capabilities.overwrite:
            self._version += 1
        key = record_key(self._name, self._version)
        for tries_left in reversed(range(_SAVE_ATTEMPTS)):
            try:
                replace(self.record, ended_at=None).save(self.storage, key)
                break
            except StorageError:  # A job that ends may just have removed the empty folder.
                if self.record.keys or not tries_left or "://" in self.storage.root:
                    raise
        status = self.storage.status(key)
        now = (status and status.modified_at) or time.time()
        keys = tuple(dict.fromkeys((*self.record.keys, key)))
        began_at = self.record.began_at or now
        self.record = replace(self.record, began_at=began_at, ended_at=now, keys=keys[-keeping:])
        self._delete(keys[:-keeping])

    def _delete(self, keys: Iterable[str]) -> None:
        for key in keys if self._capabilities.delete else ():
            with contextlib.suppress(StorageError):  # It may be another user's. It does no harm.
                self.storage.delete(key)

    def _wait_for_turn(self) -> None:
        give_up_at, own = time.monotonic() + _TIE_S, self.record
        while rivals := self._rivals(records := self._others()):
            is_first = all(
                not rival.holder
                or (rival.recipe is None and _start_order(own) < _start_order(rival))
                for rival in rivals
            )
            if not is_first or time.monotonic() > give_up_at:
                raise in_use(self.storage.root, min(rivals, key=_start_order))
            time.sleep(0.1)
        for record in records:
            if own.what in (record.what, ALL) and record.recipe is not None:
                self.earlier.append(record)
            elif record.recipe is None and not is_live(record, own.ended_at):
                self._delete(record.keys)

    def _others(self) -> list[LeaseRecord]:
        records = load_records(self.storage) if self._capabilities.listing else []
        return [record for record in records if self._name not in record.keys[0]]

    def _rivals(self, records: Iterable[LeaseRecord]) -> list[LeaseRecord]:
        return rivals_of(self.record, records, self.record.ended_at)


def rivals_of(
    own: LeaseRecord, records: Iterable[LeaseRecord], now: float | None = None
) -> list[LeaseRecord]:
    """The live jobs that conflict with this one."""
    return [
        other
        for other in records
        if not (own.holder and other.holder and own.holder.id == other.holder.id)
        and "writes" in (own.use, other.use)
        and (own.what == other.what or ALL in (own.what, other.what))
        and is_live(other, now)
    ]


def is_live(record: LeaseRecord, now: float | None = None) -> bool:
    """`now` is by the storage's clock. Without it, this host's stands in."""
    if record.use == "ended":
        return False
    if (runs := is_running(record.process)) is not None:
        return runs
    return (now or time.time()) - (record.ended_at or 0) < TERM_S


def in_use(folder: str, rival: LeaseRecord) -> InUseError:
    doing = "" if rival.what == ALL else f", which {rival.use} the {rival.what} there"
    hint = "Wait for it to end, or stop it."
    if not is_running(rival.process):
        hint += f" If it was killed, its lease lapses within {TERM_S:.0f} s."
    return InUseError(
        f"{folder} is in use by {rival.holder or 'a job that is starting'}{doing}", hint
    )


def _start_order(record: LeaseRecord) -> tuple[float, str]:
    return record.began_at or 0.0, record.keys[-1]


def _clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It goes on while a laptop sleeps.


def _this_process() -> str:
    """A name by which another process on this machine can tell whether this one still runs."""
    return f"{_machine()} {os.getpid()} {_status(os.getpid())[1]}"


def is_running(process: str) -> bool | None:
    """None if that cannot be told from here."""
    machine, _, rest = process.partition(" ")
    pid, _, started = rest.partition(" ")
    if machine != _machine() or not pid.isdecimal():
        return None
    try:
        os.kill(int(pid), 0)
        state, its_start = _status(int(pid))
    except ProcessLookupError:
        return False
    except OSError:  # It is another user's, and may be hidden.
        return None
    return state != "Z" and its_start == started  # A later process may have got the number.


def _status(pid: int) -> tuple[str, str]:
    """The process's state, and its start in ticks since boot, which clock changes do not move."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]


def _machine() -> str:
    """An id of this boot and PID namespace, within which process ids can be compared."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{zlib.crc32((boot + os.readlink('/proc/self/ns/pid')).encode()):08x}"
