import functools
import os
import random
import signal
import socket
import threading
import time

import pytest

from raydlio.collective import link
from raydlio.collective.handshake import dial
from tests.collective.worlds import PATIENCE_S, errors_of, start, wait_until

SHAPES = [[2], [1, 1], [3], [5, 4], [1, 7, 2, 1, 3]]


@pytest.fixture(params=[0.0, 50e-6, (50e-6, 50e-6, 0.0)], ids=["blocking", "polling", "mixed"])
def make_world(make_world, request):
    return functools.partial(make_world, spin_s=request.param)


def test_one_rank_passes_alone_without_a_thread_or_an_open_file(make_world):
    files, threads = set(os.listdir("/proc/self/fd")), set(threading.enumerate())
    world = make_world([1])
    world.join(0)
    world.trees[0].barrier()
    assert world.trees[0].waiting_for == ()
    assert set(os.listdir("/proc/self/fd")) <= files
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_nobody_passes_before_all_arrive_and_leaving_afterwards_harms_nobody(make_world, shape):
    world = make_world(shape, fan_out=2).connect()
    reached = [0 for _ in world.ranks]

    def run(rank):
        chance = random.Random(rank)
        for step in range(1, 201):
            if chance.random() < 0.05:
                time.sleep(0.001)
            world.trees[rank].warm_up()
            reached[rank] = step
            world.trees[rank].barrier()
            assert min(reached) >= step
        world.trees[rank].close()

    for done in [start(run, rank) for rank in world.ranks]:
        done.result(PATIENCE_S)


@pytest.mark.parametrize("late", range(9))
def test_waiting_for_leads_every_rank_to_the_late_one(make_world, late):
    world = make_world([5, 4], fan_out=2).connect()
    others = [rank for rank in world.ranks if rank != late]
    waiting = world.arrive(others)

    def leads_to_late(rank):
        for _ in world.ranks:
            if len(awaited := world.trees[rank].waiting_for) == 1:
                (rank,) = awaited
        return rank == late

    wait_until(lambda: all(map(leads_to_late, others)))
    assert not any(future.done() for future in waiting)
    for passed in world.arrive([late]) + waiting:
        passed.result(PATIENCE_S)
    assert {tree.waiting_for for tree in world.trees.values()} == {()}


def test_ipv6_carries_the_barrier(make_world):
    world = make_world([2, 1], address="::1").connect()
    world.step()
    assert str(world.members[0].me.endpoint).startswith("[::1]:")


def test_a_default_socket_timeout_does_not_limit_the_wait(make_world):
    socket.setdefaulttimeout(0.01)
    try:
        world = make_world([1, 1]).connect()
    finally:
        socket.setdefaulttimeout(None)
    waiting = world.arrive([1])
    time.sleep(0.1)
    for passed in world.arrive([0]) + waiting:
        passed.result(PATIENCE_S)


@pytest.mark.parametrize("aborter", [0, 1, 8])
def test_abort_wakes_its_own_rank_and_fails_every_other(make_world, aborter):
    world = make_world([5, 4], fan_out=2).connect()
    waiting = world.arrive(rank for rank in world.ranks if rank != 4)
    wait_until(lambda: world.trees[aborter].waiting_for)
    world.trees[aborter].abort()
    errors = errors_of(waiting)
    for error in errors + errors_of(world.arrive(world.ranks)):
        assert error.peer == aborter
        assert f"aborted by rank {aborter} on host-{aborter // 5}" in error.message


def test_a_failure_passes_through_ranks_that_are_busy_elsewhere(make_world):
    world = make_world([5, 4], fan_out=2).connect()
    waiting = world.arrive([3])  # 3 - 1 - 0 - 5 - 6 - 8
    world.trees[8].close()
    (error,) = errors_of(waiting)
    assert error.peer == 8
    assert "lost rank 8 on host-1" in error.message


def test_close_wakes_a_blocked_rank_and_frees_everything(make_world):
    files, threads = set(os.listdir("/proc/self/fd")), set(threading.enumerate())
    world = make_world([3, 2]).connect()
    waiting = world.arrive([0])
    wait_until(lambda: world.trees[0].waiting_for == (1, 2, 3))
    world.close()
    errors_of(waiting)
    world.trees[0].abort()
    assert set(os.listdir("/proc/self/fd")) <= files
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_an_interrupted_step_fails_the_others(make_world):
    world = make_world([3]).connect()
    waiting = world.arrive([1])

    def interrupt():
        wait_until(lambda: world.trees[0].waiting_for == (2,))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        start(interrupt)
        with pytest.raises(KeyboardInterrupt):
            world.trees[0].barrier()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert errors_of(waiting)[0].peer == 0


@pytest.mark.parametrize("shape", [[1, 1], [2, 1]], ids=str)
@pytest.mark.parametrize(
    "frame", [link.arrival(2), b"\xff" * link.SIZE_BYTES], ids=["early", "junk"]
)
def test_a_frame_that_is_not_due_is_an_error(make_world, shape, frame):
    world = make_world(shape)
    *others, odd = world.ranks
    joined = start(world.connect, others)
    member = world.members[odd]
    with dial(member, member.parent, time.monotonic() + PATIENCE_S) as sock:
        joined.result(PATIENCE_S)
        sock.sendall(frame)
        for error in errors_of(world.arrive(others)):
            assert error.peer == odd
            assert "out of step" in error.message


def test_a_very_long_host_name_still_fits_a_frame():
    frame = link.BarrierFailure(link.FailureCause.GONE, 99_999, "lost " + "é" * 500).frame()
    assert len(frame) == link.SIZE_BYTES
    error = link.read_failure(frame).error()
    assert (error.peer, error.message[:8]) == (99_999, "lost ééé")
