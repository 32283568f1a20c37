"""Real actors, several on a host: the first speaks for all, and nobody is blamed for another."""

import ctypes
import os
import signal
import threading
import time

import psutil
import pytest
import ray

from raydlio.errors import RunError
from raydlio.launch.options import Launch
from raydlio.launch.ranks import startup
from raydlio.launch.ranks.failures import LostError
from raydlio.launch.ranks.messages import MOST_RELAYED_BYTES
from raydlio.metrics.records import COLUMNS
from raydlio.runner.session import session
from tests.support.command import eventually

ROW_BYTES = 8 * len(COLUMNS)


@pytest.fixture(scope="module")
def current(shared_cluster):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in shared_cluster.env.items():
            patch.setenv(name, value)
        with session(Launch(progress=False, hosts="h1:1,h2:3")) as connected:
            yield connected


@pytest.fixture
def group(current):
    """Rank 1 speaks for ranks 2 and 3."""
    with current.start_ranks(4, checked=False) as started:
        yield started
    eventually(lambda: not any(map(psutil.pid_exists, started.pids)))


def striking(victims, number):
    """A task in which every rank records a step, and the victims then send themselves a signal."""
    row = [0.0] * len(COLUMNS)

    def task(context):
        context.steps.append(row)
        context.meet()
        if context.rank in victims:
            signal.raise_signal(number)  # `os.kill` might return before it takes effect.
        context.meet()

    return task


def blamed(raised):
    return [culprit.rank for culprit in raised.value.culprits]


def test_the_driver_calls_only_each_hosts_first_rank_unless_the_data_is_large(group):
    called = set()

    class Spy:
        def __init__(self, rank, actor):
            self.rank, self.actor = rank, actor

        def __getattr__(self, name):
            called.add(self.rank)
            return getattr(self.actor, name)

    def echo(context, data, size):
        return len(data), bytes(size)

    actors = list(group.actors)
    group.actors[:] = [Spy(*each) for each in enumerate(actors)]
    try:
        assert group.all(lambda context: context.rank, ranks=[3, 0, 2]) == [3, 0, 2]
        group.collect()
        assert called == {0, 1}
        sizes = {2: (2 * MOST_RELAYED_BYTES, 5), 3: (5, 2 * MOST_RELAYED_BYTES)}
        echoes = group.all(
            echo, ranks=sizes, per_rank_args=lambda r: (bytes(sizes[r][0]), sizes[r][1])
        )
        assert [(length, len(data)) for length, data in echoes] == list(sizes.values())
        assert called == {0, 1, 2, 3}
    finally:
        group.actors[:] = actors


def test_a_first_rank_that_holds_the_gil_for_a_while_costs_no_reply_and_no_record(group):
    row = [0.0] * len(COLUMNS)

    def task(context):
        for number in range(40):
            context.steps.append([number, *row[1:]])
            time.sleep(0.1)
            if (context.rank, number) == (1, 3):
                ctypes.PyDLL(None).sleep(4)
        return context.rank

    assert group.all(task) == [0, 1, 2, 3]
    group.collect()
    for rows in group.step_rows:
        assert list(memoryview(rows).cast("d")[:: len(COLUMNS)]) == list(range(40))


@pytest.mark.parametrize("victim", [1, 2], ids=["the first", "another"])
def test_a_stopped_rank_alone_is_blamed_and_the_others_records_arrive(group, victim):
    group.watchdog.timeout_s = 4
    with pytest.raises(RunError, match=f"stalled: rank {victim} on h2 has not answered") as raised:
        group.all(striking([victim], signal.SIGSTOP))
    assert blamed(raised) == [victim] and not isinstance(raised.value, LostError)
    assert "waiting at the barrier: 3 other ranks" in raised.value.message
    assert f"Stacks of rank {victim}:" in raised.value.stacks
    assert [len(group.step_rows[rank]) for rank in {0, 1, 2, 3} - {victim}] == [ROW_BYTES] * 3


@pytest.mark.parametrize("victim", [1, 2], ids=["the first", "another"])
def test_a_killed_rank_alone_is_blamed_and_the_others_still_serve(group, victim):
    with pytest.raises(LostError, match=f"rank {victim} on h2 died") as raised:
        group.all(striking([victim], signal.SIGKILL))
    assert blamed(raised) == [victim]
    group.collect(30)
    assert [len(group.step_rows[rank]) for rank in {0, 1, 2, 3} - {victim}] == [ROW_BYTES] * 3
    assert group.all(lambda context: os.getpid(), ranks=[3]) == group.pids[3:]


def test_the_last_records_go_around_a_first_rank_that_has_just_stopped(group):
    row = [0.0] * len(COLUMNS)

    pid = group.pids[1]

    def record_later(context):
        def record():
            while psutil.Process(pid).status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
            context.steps.append(row)

        threading.Thread(target=record, daemon=True).start()

    group.all(record_later, ranks=[2, 3])
    os.kill(pid, signal.SIGSTOP)
    group.collect(3)
    assert [len(rows) for rows in group.step_rows] == [0, 0, ROW_BYTES, ROW_BYTES]


@pytest.mark.slow
def test_a_stopped_host_is_named_long_before_the_stall_timeout(group):
    with pytest.raises(LostError, match="nor has any other rank there") as raised:
        group.all(striking([1, 2, 3], signal.SIGSTOP))
    assert blamed(raised) == [1, 2, 3]
    assert raised.value.node_ids == {group.nodes[1].id}


def test_a_stalled_rank_behind_the_first_shows_only_its_tasks_stack(group):
    def stuck(context):
        return time.sleep(600) if context.rank == 3 else context.meet()

    group.watchdog.timeout_s = 2
    with pytest.raises(RunError, match="rank 3 on h2 has made no progress") as raised:
        group.all(stuck)
    assert blamed(raised) == [3]
    assert "in stuck" in raised.value.message and raised.value.stacks.count("Thread ") == 1


def test_a_rank_that_dies_as_it_starts_is_named(current, monkeypatch):
    create = startup._Starter._create

    def create_and_kill(starter, rank):
        create(starter, rank)
        if rank == 3:
            ray.kill(starter._group.actors[rank])
        return rank

    monkeypatch.setattr(startup._Starter, "_create", create_and_kill)
    monkeypatch.setattr(startup, "_UNSEEN_S", 0)
    with pytest.raises(LostError, match="rank 3 on h2 died"), current.start_ranks(4):
        pass


@pytest.mark.slow
def test_every_rank_gets_its_hosts_runtime_env(current, monkeypatch):
    envs = [None, {"env_vars": {"SUPPLIED": "yes"}}]
    monkeypatch.setattr(startup, "supply_hosts", lambda *_: envs)
    with current.start_ranks(4, checked=False) as group:
        assert group.all(lambda context: os.environ.get("SUPPLIED")) == [None, *["yes"] * 3]
