"""A host's PMIx server, for Open MPI: the server half of the program's own libpmix.

The library starts threads and can crash, so `serve` runs in a process of its own. Its callbacks
become events on a channel to the supervisor, and the driver's answers come back the same way.

The few types and constants of its ABI that a server needs come first. They hold from version 3 on.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_int,
    c_size_t,
    c_uint16,
    c_uint32,
    c_void_p,
)
from typing import Any

from raydlio.mpi.host.messages import (
    Channel,
    Fence,
    Finalized,
    HostJob,
    Joined,
    Logged,
    Lookup,
)
from raydlio.mpi.pmi.pmi import aborted

SUCCESS, DONE_AT_ONCE, NOT_FOUND = 0, -157, -46
FIRST_SPECIAL_RANK = 2**32 - 51  # From here on, a rank stands for several, as the wildcard does.

# Each type's number, and its member of the union.
BOOL, STRING, UINT16, UINT32 = (1, "flag"), (3, "string"), (13, "uint16"), (14, "uint32")
RANK, ARRAY = (40, "uint32"), (39, "pointer")
_INFO = 24

Entry = tuple[str, tuple[int, str], Any]
"""A key, a type and a value. The value of an ARRAY is a list of entries."""


class Proc(ctypes.Structure):
    _fields_ = (("nspace", c_char * 256), ("rank", c_uint32))


class _Data(ctypes.Union):
    _fields_ = (
        ("flag", c_bool),
        ("string", c_char_p),
        ("uint16", c_uint16),
        ("uint32", c_uint32),
        ("pointer", c_void_p),
        ("widest", c_void_p * 3),
    )


class _Value(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("data", _Data))


class _Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", _Value))


class _Array(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("array", c_void_p))


Release = CFUNCTYPE(None, c_void_p)
GiveKeys = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, Release, c_void_p)
TakeKeys = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)
OnClient = CFUNCTYPE(c_int, POINTER(Proc), c_void_p, c_void_p, c_void_p)
OnAbort = CFUNCTYPE(
    c_int, POINTER(Proc), c_void_p, c_int, c_char_p, c_void_p, c_size_t, c_void_p, c_void_p
)
OnFence = CFUNCTYPE(
    c_int, POINTER(Proc), c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p
)
OnLog = CFUNCTYPE(
    None, POINTER(Proc), POINTER(_Info), c_size_t, c_void_p, c_size_t, c_void_p, c_void_p
)
Done = CFUNCTYPE(None, c_int, c_void_p)
OnLookup = CFUNCTYPE(c_int, POINTER(Proc), c_void_p, c_size_t, c_void_p, c_void_p)


class Callbacks(ctypes.Structure):
    """The start of pmix_server_module_t. The library refuses the calls that are left null."""

    _fields_ = (
        ("client_connected", OnClient),
        ("client_finalized", OnClient),
        ("abort", OnAbort),
        ("fence_nb", OnFence),
        ("direct_modex", OnLookup),
        ("from_publish_to_tool_connected", c_void_p * 12),
        ("log", OnLog),
        ("later_ones", c_void_p * 64),
    )


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # Its plug-ins need its symbols.
        self._library.PMIx_Error_string.restype = c_char_p
        self._kept: list[object] = []

    def call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status not in (SUCCESS, DONE_AT_ONCE):
            raise OSError(f"{name} failed: {self._library.PMIx_Error_string(status).decode()}")

    def encoded(self, function: str, text: str) -> bytes | None:
        """A list of hosts or ranks, in the library's own notation."""
        result = c_char_p()
        self.call(function, text.encode(), ctypes.byref(result))
        return result.value

    def infos(self, entries: Sequence[Entry]) -> tuple[ctypes.Array[_Info], c_size_t]:
        """An array of pmix_info_t and its length. It lives as long as this object."""
        infos = (_Info * len(entries))()
        for info, (key, kind, value) in zip(infos, entries, strict=True):
            if kind == ARRAY:
                inner, size = self.infos(value)
                self._kept.append(array := _Array(_INFO, size, ctypes.addressof(inner)))
                value = ctypes.addressof(array)
            elif kind == STRING:
                value = os.fsencode(value)
            info.key, info.value.type = key.encode(), kind[0]
            setattr(info.value.data, kind[1], value)
        self._kept.append(infos)
        return infos, c_size_t(len(entries))


PROTOCOL = "pmix"
SETTINGS = {
    # The store in shared memory takes a fixed room for each rank, and fails with hundreds.
    "PMIX_MCA_gds": "hash",
}

_Pending = tuple[int, int]  # A callback of the library's, and its argument.


def serve(job: HostJob, folder: str, channel: Channel) -> None:
    """First sends each rank's variables, or why it cannot start. Ends when the channel closes."""
    assert job.libpmix
    variables = job.commands[0].variables
    os.environ.update({k: v for k, v in variables.items() if k.startswith("PMIX_")} | SETTINGS)
    os.environ.update(PMIX_MCA_preg="^compress")  # A compressed list of hosts is not a string.
    try:
        server = _PmixServer(job, folder, channel)
        channel.send({rank: server.admit(rank) for rank in job.world.ranks_by_host()[job.host]})
    except (OSError, AttributeError) as error:
        channel.send(str(error))
        return
    while True:
        try:
            server.deliver(channel.receive())
        except EOFError:
            return


class _PmixServer:
    def __init__(self, job: HostJob, folder: str, channel: Channel) -> None:
        self._job, self._channel = job, channel
        self._library = library = Library(job.libpmix or "")
        self._name = job.world.name.encode()
        self._fences: dict[tuple[int, ...] | None, deque[_Pending]] = defaultdict(deque)
        self._lookups: dict[int, _Pending] = {}
        self._asked: dict[int, Lookup] = {}
        self._lent: dict[int, bytes] = {}
        self._logged: set[bytes] = set()
        self._numbers = itertools.count(1)
        self._release = Release(lambda number: self._lent.pop(number))
        self._take_keys = TakeKeys(self._on_keys)
        self._callbacks = Callbacks(
            OnClient(lambda proc, *_: self._tell(Joined(proc[0].rank, PROTOCOL))),
            OnClient(lambda proc, *_: self._tell(Finalized(proc[0].rank))),
            OnAbort(self._on_abort),
            OnFence(self._on_fence),
            OnLookup(self._on_lookup),
            log=OnLog(self._on_log),
        )
        own: list[Entry] = [
            ("pmix.srvr.tmpdir", STRING, folder),
            ("pmix.sys.tmpdir", STRING, folder),
            ("pmix.srv.nspace", STRING, f"{job.world.name}-servers"),
            ("pmix.srv.rank", RANK, job.host),
            ("pmix.hname", STRING, job.world.hostnames[job.host]),
            ("pmix.nodeid", UINT32, job.host),
        ]
        library.call("PMIx_server_init", ctypes.byref(self._callbacks), *library.infos(own))
        ranks = job.world.host_of_rank.count(job.host)
        facts = library.infos([*self._job_facts(folder), *self._rank_facts()])
        library.call("PMIx_server_register_nspace", self._name, ranks, *facts, None, None)

    def admit(self, rank: int) -> dict[str, str]:
        """The variables with which this rank finds the server."""
        proc, call = ctypes.byref(Proc(self._name, rank)), self._library.call
        call("PMIx_server_register_client", proc, os.getuid(), os.getgid(), None, None, None)
        entries = ctypes.POINTER(ctypes.c_char_p)()
        call("PMIx_server_setup_fork", proc, ctypes.byref(entries))
        texts = itertools.takewhile(bool, (entries[i] for i in itertools.count()))
        return dict(os.fsdecode(text).split("=", 1) for text in texts) | SETTINGS

    def deliver(self, message: Fence | Lookup) -> None:
        if isinstance(message, Fence):
            self._give(self._fences[message.ranks].popleft(), SUCCESS, message.data)
        elif message.data is not None:
            self._give(self._lookups.pop(message.number), message.status, message.data)
        else:
            self._asked[number := next(self._numbers)] = message
            proc = ctypes.byref(Proc(self._name, message.rank))
            self._library.call(
                "PMIx_server_dmodex_request", proc, self._take_keys, ctypes.c_void_p(number)
            )

    def _give(self, pending: _Pending, status: int, data: bytes) -> None:
        self._lent[number := next(self._numbers)] = data  # The library reads it later.
        GiveKeys(pending[0])(status, data, len(data), pending[1], self._release, number)

    def _tell(self, event: object) -> int:
        self._channel.send(event)
        return DONE_AT_ONCE

    def _on_abort(self, proc: Any, _: int, code: int, *unused: object) -> int:
        return self._tell(aborted(proc[0].rank, code))

    def _on_log(self, proc: Any, infos: Any, count: int, *rest: Any) -> None:
        for value in (infos[i].value for i in range(count)):
            if value.type == STRING[0] and (text := value.data.string) and text not in self._logged:
                self._logged.add(text)  # Every rank logs the same message.
                self._channel.send(Logged(proc[0].rank, text))
        if callback := rest[2]:
            # Not on this thread, where the library holds a lock that the callback takes.
            threading.Thread(target=Done(callback), args=(SUCCESS, rest[3])).start()

    def _on_fence(self, procs: Any, count: int, *rest: Any) -> int:
        _, _, data, size, callback, argument = rest
        named = sorted({procs[i].rank for i in range(count)})
        ranks = tuple(named) if named and named[-1] < FIRST_SPECIAL_RANK else None
        self._fences[ranks].append((callback, argument))
        self._channel.send(Fence(PROTOCOL, ranks, ctypes.string_at(data, size) if size else b""))
        return SUCCESS

    def _on_lookup(self, proc: Any, _: int, __: int, callback: int, argument: int) -> int:
        if proc[0].nspace != self._name or proc[0].rank >= self._job.world.size:
            return NOT_FOUND
        self._lookups[number := next(self._numbers)] = (callback, argument)
        self._channel.send(Lookup(proc[0].rank, self._job.host, number))
        return SUCCESS

    def _on_keys(self, status: int, data: int, size: int, number: int) -> None:
        asked, keys = self._asked.pop(number), ctypes.string_at(data, size) if size else b""
        self._channel.send(Lookup(asked.rank, asked.asking_host, asked.number, status, keys))

    def _job_facts(self, folder: str) -> list[Entry]:
        world, encoded = self._job.world, self._library.encoded
        by_host = world.ranks_by_host()
        lists = [",".join(map(str, ranks)) for ranks in by_host]
        local = by_host[self._job.host]
        programs = [
            [
                ("pmix.appnum", UINT32, number),
                ("pmix.app.size", UINT32, size),
                ("pmix.aldr", RANK, world.program_of_rank.index(number)),
            ]
            for number, size in Counter(world.program_of_rank).items()
        ]
        return [
            ("pmix.jobid", STRING, world.name),
            ("pmix.univ.size", UINT32, world.size),
            ("pmix.job.size", UINT32, world.size),
            ("pmix.max.size", UINT32, world.size),
            ("pmix.job.napps", UINT32, len(programs)),
            ("pmix.num.nodes", UINT32, len(by_host)),
            ("pmix.nmap", STRING, encoded("PMIx_generate_regex", ",".join(world.hostnames))),
            ("pmix.pmap", STRING, encoded("PMIx_generate_ppn", ";".join(lists))),
            ("pmix.local.size", UINT32, len(local)),
            ("pmix.node.size", UINT32, len(local)),
            ("pmix.lpeers", STRING, lists[self._job.host]),
            ("pmix.lldr", RANK, local[0]),
            ("pmix.tmpdir", STRING, folder),
            ("pmix.nsdir", STRING, folder),
            ("pmix.tdir.rmclean", BOOL, True),
            *(("pmix.app.arr", ARRAY, program) for program in programs),
        ]

    def _rank_facts(self) -> list[Entry]:
        world, seen = self._job.world, Counter[int]()
        facts: list[Entry] = []
        for rank, host in enumerate(world.host_of_rank):
            program = world.program_of_rank[rank]
            entries = [
                ("pmix.rank", RANK, rank),
                ("pmix.grank", RANK, rank),
                ("pmix.lrank", UINT16, seen[host]),
                ("pmix.nrank", UINT16, seen[host]),
                ("pmix.nodeid", UINT32, host),
                ("pmix.hname", STRING, world.hostnames[host]),
                ("pmix.appnum", UINT32, program),
            ]
            facts.append(("pmix.pdata", ARRAY, entries))
            seen[host] += 1
        return facts
