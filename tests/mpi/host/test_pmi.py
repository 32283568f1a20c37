"""PMI-1's requests, and the text that tells a library which ranks share a host."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydlio.mpi.host.messages import Fault, Fence, World
from raydlio.mpi.pmi import pmi
from tests.support.fuzzing import capped, mangled


class Host:
    def __init__(self, ranks):
        world = World(name="j", hostnames="ab", host_of_rank=[0, 0, 1], program_of_rank=[0, 0, 1])
        self.replies, self.events = [], []
        self.server = pmi.PmiServer(
            world, ranks, lambda *reply: self.replies.append(reply), self.events.append
        )

    def ask(self, rank, line):
        self.replies.clear()
        for start in range(0, len(line) + 1, 7):
            self.server.feed(rank, (line + b"\n")[start : start + 7])
        return [text for _, text in self.replies]


def test_a_host_sends_its_puts_once_and_answers_gets_from_its_copy():
    a, b = Host([0, 1]), Host([2])
    a.ask(0, b"cmd=put kvsname=j key=card value=x=1 y \xff")
    assert a.ask(0, b"cmd=barrier_in") == b.ask(2, b"cmd=barrier_in") == a.events == []
    a.ask(1, b"cmd=barrier_in")
    joined = Fence("pmi", None, b"".join(fence.data for fence in a.events + b.events))
    for host in (a, b):
        host.server.release(joined)
    assert sorted(a.replies) == [(rank, b"cmd=barrier_out rc=0\n") for rank in (0, 1)]
    assert b.ask(2, b"cmd=get kvsname=j key=card")[0].endswith(b" value=x=1 y \xff\n")
    assert b" rc=-1 " in b.ask(2, b"cmd=get kvsname=j key=other")[0]
    for rank in (0, 1):
        a.ask(rank, b"cmd=barrier_in")
    assert a.events[-1].data == b""


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"x" * 4097, "request of over 4,096 bytes"),
        (b"cmd=put key=" + b"k" * 65 + b" value=1\n", "key of over 64 bytes"),
        (b"cmd=put key=k value=" + b"v" * 1025 + b"\n", "value of over 1,024"),
        ((b"cmd=put key=k value=" + b"v" * 1023 + b"\n") * 16385, "over 16 MiB"),
        (b"cmd=put key=k\n", "without a key or a value"),
        (b"cmd=init pmi_version=2\n", "PMI version '2'"),
        (b"mcmd=spawn\nnprocs=2\nendcmd\n", "MPI_Comm_spawn"),
        (b"cmd=barrier_in\n" * 2, "twice"),
        (b"hello\n", "unknown PMI request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_ends_the_job(data, cause):
    host = Host([0, 1])
    host.server.feed(1, data)
    (fault,) = host.events
    assert (type(fault), fault.rank, fault.status) == (Fault, 1, 1)
    assert cause in fault.cause


@pytest.mark.parametrize(
    ("code", "status"), [("42", 42), ("-1", 255), ("256", 1), ("0", 0), ("²", 1), ("7" * 11, 1)]
)
def test_an_aborts_code_becomes_the_status(code, status):
    host = Host([2])
    host.ask(2, f"cmd=abort exitcode={code}".encode("latin-1"))
    assert host.events[0].status == status


COMMANDS = [
    "init",
    "put",
    "put",
    "get",
    "barrier_in",
    "abort",
    "finalize",
    "get_appnum",
    "get_maxes",
    "lookup_name",
]
WORDS = st.tuples(
    st.sampled_from([b"key", b"value", b"exitcode", b"pmi_version", b"mcmd"]),
    st.sampled_from([b"1", b"-", b"k", b"9" * 4000, b"x" * 5000]) | st.binary(max_size=4),
).map(b"=".join)
LINES = st.builds(
    lambda command, words: b" ".join([f"cmd={command}".encode(), *words]) + b"\n",
    st.sampled_from(COMMANDS),
    st.just([b"key=k", b"value=v"]) | st.lists(WORDS, max_size=3),
)


@given(st.lists(st.tuples(st.integers(0, 1), mangled(LINES)), max_size=12))
def test_any_bytes_get_whole_replies_or_a_short_fault(requests):
    host = Host([0, 1])
    with capped():
        for rank, data in requests:
            seen = len(host.events)
            host.server.feed(rank, data)
            for fence in (each for each in host.events[seen:] if isinstance(each, Fence)):
                host.server.release(fence)
    assert all(re.fullmatch(rb"cmd=[^\n]{1,1100}\n", reply) for _, reply in host.replies)
    faults = [each for each in host.events if isinstance(each, Fault)]
    assert all(0 <= fault.status < 256 and len(fault.cause) < 400 for fault in faults)


def expanded(text, size):
    blocks = [map(int, block) for block in re.findall(r"\((\d+),(\d+),(\d+)\)", text)]
    hosts = [h for first, n, each in blocks for h in range(first, first + n) for _ in range(each)]
    return list(itertools.islice(itertools.cycle(hosts), size))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60))
def test_the_mapping_gives_back_each_ranks_host(hosts):
    assert expanded(pmi.process_mapping(hosts), len(hosts)) == hosts


def test_large_jobs_have_short_mappings_or_none():
    uneven = [host for host, ranks in enumerate([34, 34, 33, 33, 33, 33]) for _ in range(ranks)]
    assert pmi.process_mapping(uneven) == "(vector,(0,2,34),(2,4,33))"
    assert pmi.process_mapping([rank % 6 for rank in range(1024)]) == "(vector,(0,6,1))"
    assert pmi.process_mapping([host for host in range(300) for _ in range(1 + host % 2)]) is None
