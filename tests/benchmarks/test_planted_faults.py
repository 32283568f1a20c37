"""The writable mount and the proxy plant what they are told. No test has an upper time limit."""

import dataclasses
import os
import time
from pathlib import Path

import pytest

from tests.benchmarks.test_slow_storage import Clock
from tests.support import delays
from tests.support.damage import Damage
from tests.support.delays import Behaviour, Delays, Spell
from tests.support.faulty_mount import behaviour_of, build_parser
from tests.support.remote_proxy import remote_proxy
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.slow_filesystem import require_fuse, slow_filesystem

THIRD = 30_000
A, B = b"a" * 3 * THIRD, b"b" * 3 * THIRD


@pytest.mark.parametrize("piece_bytes", [5, 10])
@pytest.mark.parametrize(
    ("settings", "expected_s"),
    [
        ({"bytes_per_s": 10}, [1, 1, 1]),
        ({"latency_s": 1, "outage": Spell(1.5, 4)}, [1, 4.5, 1]),
        ({"bytes_per_s": 10, "outage": Spell(1.5, 4)}, [1, 5, 1]),
        ({"bytes_per_s": 10, "slowdown": Spell(1.5, 4), "slowdown_bytes_per_s": 2}, [1, 3, 2.2]),
        ({"tail_every": 2, "tail_s": 3}, [0, 3, 0]),
        ({"slow_host_bytes_per_s": 5}, [0, 0, 2]),
    ],
)
def test_writes_take_as_long_as_the_fault_says(settings, expected_s, piece_bytes, monkeypatch):
    monkeypatch.setattr(delays, "time", clock := Clock())
    storage, took_s = Delays(Behaviour(), piece_bytes), []
    clock.sleep(50)
    storage.behave(Behaviour(**settings))
    for on_slow_host in (False, False, True):
        began = clock.now
        storage.write("a", 0, 10, 0, on_slow_host)
        took_s.append(clock.now - began)
    assert took_s == pytest.approx(expected_s, abs=0.11)


@pytest.fixture(params=["mount", "proxy"])
def rig(request, tmp_path):
    """The storage, and functions that write and read a file through it."""
    if request.param == "mount":
        require_fuse()
        with slow_filesystem(tmp_path, Behaviour(), writable=True) as storage:
            root = Path(storage.addresses[0])

            def write(key, data):
                (root / ".new").write_bytes(data)
                (root / ".new").rename(root / key)

            yield storage, write, lambda key: (root / key).read_bytes()
        return
    server = request.getfixturevalue("s3_server")
    bucket = server.new_bucket()
    with remote_proxy(server, Behaviour()) as storage:
        ask = dataclasses.replace(server, port=int(storage.addresses[0].split(":")[-1])).request
        yield (
            storage,
            lambda key, data: ask("PUT", f"{bucket}/{key}", data),
            lambda key: ask("GET", f"{bucket}/{key}"),
        )


def test_acknowledged_writes_are_lost(rig):
    storage, write, read = rig
    storage.behave(Behaviour(damage=Damage("zeros", share=0.5)))
    for key, data in {"first": A, "second": B, "small": b"record"}.items():
        write(key, data)
    assert [read(key) for key in ("first", "second", "small")] == [bytes(len(A)), B, b"record"]
    storage.behave(Behaviour(damage=Damage("gone")))
    write("third", A)
    with pytest.raises(OSError, match=r"404|No such file"):
        read("third")
    assert storage.harm().damaged == ["first", "third"]


def test_reads_get_wrong_bytes_or_fail(rig):
    storage, write, read = rig
    for key, data in {"a": A, "b": B, "c": A, "d": A}.items():
        write(key, data)
    storage.behave(Behaviour(damage=Damage("swapped")))
    assert [read("a"), read("b")] == [A, A]
    storage.behave(Behaviour(damage=Damage("hole")))
    assert read("c") == A[:THIRD] + bytes(THIRD) + A[:THIRD]
    storage.behave(Behaviour(errors=Spell(0)))
    with pytest.raises(OSError, match=r"503|Input/output error"):
        read("d")
    assert storage.harm().damaged == ["b", "c"] and storage.harm().failed_requests


def test_the_slow_host_is_told_by_its_process(rig):
    storage, write, _ = rig
    storage.behave(Behaviour(slow_host_pid=os.getpid(), slow_host_bytes_per_s=len(A) / 0.3))
    began = time.monotonic()
    write("a", A)
    assert time.monotonic() - began >= 0.3


def test_the_command_line_gives_the_behaviour():
    given = build_parser().parse_args(["a", "b", "--cap", "20MB", "--outage-at", "3"])
    found = behaviour_of(given)
    assert (found.bytes_per_s, found.outage, found.errors) == (20e6, Spell(3, 5), None)
