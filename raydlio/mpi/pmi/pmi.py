"""The server side of PMI-1, which MPICH, Intel MPI and MVAPICH speak. It does no I/O itself.

A request is one line of `key=value` words. A host keeps its ranks' puts until all of them are in
the barrier, exchanges them once, and answers every get from its own copy.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

from raydlio.mpi.host.messages import Event, Fault, Fence, Finalized, Joined, World
from raydlio.units import MIB

PROTOCOL = "pmi"
MAX_LINE_BYTES = 4096
MAX_KEY_BYTES = 64
MAX_VALUE_BYTES = 1024
MAX_PUT_BYTES = 16 * MIB
"""The most that one rank may put between two barriers."""

_MAX_NAME_BYTES = 256
_MAX_MAPPING_BYTES = 900  # MPICH reads a whole reply into 1,024 bytes.
_UNSUPPORTED = {
    "publish_name": "publish_result",
    "unpublish_name": "unpublish_result",
    "lookup_name": "lookup_result",
}


class ProtocolError(Exception):
    """A rank sent a request that is invalid or not supported."""


class PmiServer:
    def __init__(
        self,
        world: World,
        ranks: Sequence[int],
        send: Callable[[int, bytes], None],
        emit: Callable[[Event], None],
    ) -> None:
        self._world, self._send, self._emit = world, send, emit
        self._unread = dict.fromkeys(ranks, b"")
        self._put_bytes = dict.fromkeys(ranks, 0)
        self._refused: set[int] = set()
        self._new: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        if mapping := process_mapping(world.host_of_rank):
            self._keys["PMI_process_mapping"] = mapping
        self.at_barrier: set[int] = set()

    def feed(self, rank: int, data: bytes) -> None:
        if rank in self._refused:
            return
        *lines, self._unread[rank] = (self._unread[rank] + data).split(b"\n")
        try:
            if max(map(len, (*lines, self._unread[rank]))) > MAX_LINE_BYTES:
                raise ProtocolError(f"sent a PMI request of over {MAX_LINE_BYTES:,} bytes")
            for line in filter(bytes.strip, lines):
                if reply := self._answer(rank, parse_request(line.decode("latin-1"))):
                    self._send(rank, f"cmd={reply}\n".encode("latin-1"))
        except ProtocolError as error:
            self._refused.add(rank)
            hint = "raydlio speaks PMI-1.1 and PMIx, and starts no processes after the launch."
            self._emit(Fault(rank, 1, str(error), hint))

    def release(self, fence: Fence) -> None:
        for line in fence.data.decode("latin-1").split("\n")[:-1]:
            key, _, self._keys[key] = line.partition(" ")
        waiting, self.at_barrier = self.at_barrier, set()
        for rank in waiting:
            self._send(rank, b"cmd=barrier_out rc=0\n")

    def _answer(self, rank: int, request: dict[str, str]) -> str | None:
        match command := request.get("cmd"):
            case "init":
                if (version := request.get("pmi_version", "1")) != "1":
                    raise ProtocolError(f"asked for PMI version {version[:20]!r}")
                self._emit(Joined(rank, PROTOCOL))
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case "get_maxes":
                return (
                    f"maxes kvsname_max={_MAX_NAME_BYTES} keylen_max={MAX_KEY_BYTES} "
                    f"vallen_max={MAX_VALUE_BYTES} rc=0"
                )
            case "get_appnum":
                return f"appnum appnum={self._world.program_of_rank[rank]} rc=0"
            case "get_universe_size":
                return f"universe_size size={self._world.size} rc=0"
            case "get_my_kvsname":
                return f"my_kvsname kvsname={self._world.name} rc=0"
            case "put":
                self._put(rank, request)
                return "put_result rc=0 msg=success"
            case "get":
                if (value := self._keys.get(request.get("key", ""))) is None:
                    return "get_result rc=-1 msg=key_not_found value=unknown"
                return f"get_result rc=0 msg=success value={value}"
            case "barrier_in":
                self._enter_barrier(rank)
                return None
            case "finalize":
                self._emit(Finalized(rank))
                return "finalize_ack rc=0"
            case "abort":
                code = request.get("exitcode", "")
                is_number = re.fullmatch(r"-?[0-9]{1,10}", code)  # A C int.
                self._emit(aborted(rank, int(code) if is_number else 1))
                return None
        if command in _UNSUPPORTED:
            return f"{_UNSUPPORTED[command]} rc=1 msg=not_supported"
        if request.get("mcmd") == "spawn":
            raise ProtocolError("called MPI_Comm_spawn")
        raise ProtocolError(f"sent the unknown PMI request {(command or '')[:40]!r}")

    def _put(self, rank: int, request: dict[str, str]) -> None:
        key, value = request.get("key"), request.get("value")
        if not key or value is None:
            raise ProtocolError("sent a PMI put without a key or a value")
        if len(key) > MAX_KEY_BYTES or len(value) > MAX_VALUE_BYTES:
            raise ProtocolError(
                f"put a PMI key of over {MAX_KEY_BYTES} bytes, "
                f"or a value of over {MAX_VALUE_BYTES:,}"
            )
        self._put_bytes[rank] += len(key) + len(value)
        if self._put_bytes[rank] > MAX_PUT_BYTES:
            raise ProtocolError(f"put over {MAX_PUT_BYTES // MIB} MiB of PMI keys before a barrier")
        self._keys[key] = self._new[key] = value

    def _enter_barrier(self, rank: int) -> None:
        if rank in self.at_barrier:
            raise ProtocolError("entered the PMI barrier twice at once")
        self.at_barrier.add(rank)
        self._put_bytes[rank] = 0
        if len(self.at_barrier) == len(self._unread):
            lines = "".join(f"{key} {value}\n" for key, value in self._new.items())
            self._new = {}
            self._emit(Fence(PROTOCOL, None, lines.encode("latin-1")))


def parse_request(line: str) -> dict[str, str]:
    """A value runs to the end of its line, and may hold spaces."""
    head, has_value, value = line.partition(" value=")
    words = (word.partition("=") for word in head.split(" ") if word)
    return {name: text for name, _, text in words} | ({"value": value} if has_value else {})


def aborted(rank: int, code: int) -> Fault:
    # An exit status has 8 bits, and a code such as 256 must not read as success.
    return Fault(rank, code % 256 or int(code != 0), f"called MPI_Abort with code {code}")


def process_mapping(host_of_rank: Sequence[int]) -> str | None:
    """Blocks of (first host, hosts, ranks on each), which a library repeats to the job's size.

    None if it would be too long. The ranks then compare their host names.
    """
    for hosts in (host_of_rank, host_of_rank[: _period(host_of_rank)]):
        blocks: list[list[int]] = []
        for host, run in itertools.groupby(hosts):
            ranks = len(list(run))
            if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (host, ranks):
                blocks[-1][1] += 1
            else:
                blocks.append([host, 1, ranks])
        text = f"(vector,{','.join('({},{},{})'.format(*block) for block in blocks)})"
        if len(text) <= _MAX_MAPPING_BYTES:
            return text
    return None


def _period(hosts: Sequence[int]) -> int:
    """The length of one pass over the hosts, if all later passes repeat it."""
    again = (i for i in range(1, len(hosts)) if hosts[i] == hosts[0] != hosts[i - 1])
    length = next(again, len(hosts))
    return length if hosts[length:] == hosts[: len(hosts) - length] else len(hosts)
