"""A host's ranks and the sockets between them, as threads of this process."""

import os
import pickle
import secrets
import socket
import sys
import threading

import pytest

from raydlio.launch.ranks import neighbours
from raydlio.launch.ranks.executor import Executor
from raydlio.launch.ranks.messages import MOST_RELAYED_BYTES, Request
from raydlio.launch.ranks.tasks import pack_arguments, pack_task, unpack_reply
from raydlio.metrics.records import COLUMNS
from raydlio.rank.context import RankContext

PATIENT_S = 600  # A test that waited this out would be ended first.


class Host:
    def __init__(self, ranks):
        self.name = secrets.token_hex(8)
        self.executors = [Executor(RankContext(rank=rank)) for rank in range(ranks)]
        self.first = neighbours.Neighbours(self.executors[0], self.name)
        for executor in self.executors[1:]:
            neighbours.serve(executor, self.name)

    def ask(self, requests, wait_s=PATIENT_S):
        reports = self.first.exchange(requests, wait_s)
        return {rank: report and pickle.loads(report) for rank, report in reports.items()}

    def order(self, task, ranks, stage=1, wait_s=PATIENT_S, own=lambda rank: ()):
        packed = pack_task(task, ())
        orders = [Request(r, stage, 0, True, packed, pack_arguments(own(r))) for r in ranks]
        return self.ask(orders, wait_s)


def values(reports):
    return {rank: unpack_reply(report[3]).value for rank, report in reports.items()}


def step(context):
    context.steps.append([0.0] * len(COLUMNS))
    context.state[int] = context.state.get(int, 0) + 1
    return context.state[int]


@pytest.mark.parametrize("ranks", [[0], [2], [1, 2], [0, 1, 2]], ids=str)
def test_each_rank_gets_its_own_arguments_however_long(ranks):
    def measure(context, data):
        return context.rank, len(data)

    reports = Host(3).order(measure, ranks, own=lambda rank: [bytes(rank * 400_000)])
    assert values(reports) == {rank: (rank, rank * 400_000) for rank in ranks}


def test_a_repeated_order_runs_once_and_its_reply_and_records_come_again():
    host = Host(2)
    first, again = host.order(step, [0, 1]), host.order(step, [0, 1])
    assert values(first) == values(again) == {0: 1, 1: 1}
    assert first[1][2] == again[1][2] == [(1, bytes(8 * len(COLUMNS)), None)]
    assert host.ask([Request(1, stage=1, received=1)])[1][2:] == ([], None)


def test_an_order_that_was_overtaken_is_not_run():
    host = Host(2)
    host.order(step, [1], stage=5)
    host.order(step, [1], stage=4)
    assert values(host.order(step, [1], stage=6)) == {1: 2}


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_does_not_wait_for_the_others_who_can_still_clean_up(failing):
    host, release = Host(3), threading.Event()
    for executor in host.executors:
        executor.context.state[threading.Event] = release

    def task(context):
        return sys.exit(3) if context.rank == failing else context.state[threading.Event].wait()

    assert unpack_reply(host.order(task, range(3))[failing][3]).error.message == "SystemExit(3)"
    assert values(host.order(step, range(3), stage=2)) == {0: 1, 1: 1, 2: 1}
    release.set()


def test_a_silent_rank_is_left_out_and_one_that_is_gone_is_referred_to():
    host = Host(2)
    with socket.create_server(neighbours.socket_name(host.name, 2), family=socket.AF_UNIX):
        requests = [Request(rank, 1, 0) for rank in range(3)]
        requests[2] = requests[2]._replace(own_arguments=bytes(MOST_RELAYED_BYTES))
        assert sorted(host.ask(requests, wait_s=0)) == [0, 1]
    assert host.ask(requests)[2] is None
    assert host.first.started(range(3), wait_s=0) == [0, 1]


def test_a_large_reply_does_not_pass_through_the_first_rank():
    host = Host(2)
    assert host.order(lambda context: bytes(2 * MOST_RELAYED_BYTES), [1]) == {1: None}
    report, _ = host.executors[1].answer(Request(1, 1, 0, wants_reply=True), 0)
    assert len(unpack_reply(pickle.loads(report)[3]).value) == 2 * MOST_RELAYED_BYTES


def test_neither_side_talks_to_another_user(monkeypatch):
    host, other_user = Host(2), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    with socket.create_server(neighbours.socket_name(host.name, 2), family=socket.AF_UNIX) as own:
        assert host.order(step, [2]) == {2: None}
        with own.accept()[0] as connection:
            assert connection.recv(1) == b""
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.settimeout(30)
        stranger.connect(neighbours.socket_name(host.name, 1))
        assert stranger.recv(1) == b""


def test_a_task_inherits_neither_the_phase_nor_the_patience_of_the_last(tmp_path):
    def earlier(context):
        context.activity.begin("removing files")
        context.activity.rest(1000)

    def write_back(context):
        context.open_storage(str(tmp_path))

    def in_raydlio(context):
        pass

    in_raydlio.__module__ = "raydlio.rank"  # So it begins no phase of its own.
    host = Host(1)
    tasks = enumerate((earlier, in_raydlio, write_back), 1)
    resting, next_one, beat = (host.order(task, [0], stage)[0][1] for stage, task in tasks)
    assert resting.resting and not next_one.resting
    assert (beat.phase, beat.root) == ("write_back", str(tmp_path))


def test_an_answer_that_cannot_be_pickled_or_loaded_is_the_tasks_failure():
    class Unloadable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    host = Host(1)
    unsent = host.order(lambda context: threading.Lock(), [0])[0][3]
    assert "cannot send its answer: cannot pickle" in unpack_reply(unsent).error.message
    unread = host.order(lambda context: Unloadable(), [0], stage=2)[0][3]
    assert "No module named 'no_such_module'" in unpack_reply(unread).error.message
