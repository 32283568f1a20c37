import dataclasses
import pickle
import signal
import subprocess
import sys
import time

import pytest

from raydlio.collective.handshake import dial
from tests.collective.worlds import PATIENCE_S, drop_all_packets, errors_of, start, wait_until

RANK_PROGRAM = """
import pickle, sys
from raydlio.collective.topology import Listener
from raydlio.collective.tree import SocketTree
listener = Listener("127.0.0.1")
pickle.dump(listener.endpoint, sys.stdout.buffer)
sys.stdout.flush()
tree = SocketTree(pickle.load(sys.stdin.buffer), listener, connect_timeout_s=30)
while sys.stdin.buffer.read(1):
    tree.barrier()
"""


@pytest.fixture
def in_a_process():
    """Connects a world with one rank in a process, which takes a step for each byte it is sent."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", RANK_PROGRAM], **pipes) as process:

        def connect(world, rank):
            endpoint = pickle.load(process.stdout)

            def moved(peer):
                is_it = peer is not None and peer.rank == rank
                return dataclasses.replace(peer, endpoint=endpoint) if is_it else peer

            world.members = [
                dataclasses.replace(member, me=moved(member.me), parent=moved(member.parent))
                for member in world.members
            ]
            pickle.dump(world.members[rank], process.stdin)
            others = [other for other in world.ranks if other != rank]
            world.connect(others)
            process.stdin.write(b".")
            for passed in world.arrive(others):
                passed.result(PATIENCE_S)
            return process

        yield connect
        process.kill()


@pytest.mark.parametrize("victim", [0, 2, 5, 8])
@pytest.mark.parametrize("had_arrived", [False, True])
def test_a_killed_rank_is_named_by_all_while_another_is_still_late(
    make_world, in_a_process, victim, had_arrived
):
    world = make_world([5, 4], fan_out=2)
    process = in_a_process(world, victim)
    late = 1
    waiting = world.arrive(rank for rank in world.trees if rank != late)
    if had_arrived:
        process.stdin.write(b".")
        if victim:
            wait_until(lambda: world.trees[0].waiting_for == (late,))
    process.kill()
    for error in errors_of(waiting) + errors_of(world.arrive([late])):
        assert error.peer == victim
        assert f"lost rank {victim} on host-{victim // 5}" in error.message


def test_a_vanished_host_is_lost_and_a_stopped_rank_is_not(make_world, in_a_process):
    # One test, so that the suite waits out the keepalive only once.
    patient = make_world([1, 1])
    stopped = in_a_process(patient, 1)
    stopped.send_signal(signal.SIGSTOP)
    (waiting,) = patient.arrive([0])

    socks, failing = [], []
    for shape in ([1, 1], [2, 1]):  # a frame goes unanswered; only probes do, as rank 1 is late
        world = make_world(shape)
        *others, gone = world.ranks
        joined = start(world.connect, others)
        member = world.members[gone]
        socks.append(dial(member, member.parent, time.monotonic() + PATIENCE_S))
        joined.result(PATIENCE_S)
        drop_all_packets(socks[-1])
        failing += world.arrive([0])
    for gone, error in enumerate(errors_of(failing), start=1):
        assert f"lost rank {gone} on host-1: it stopped answering rank 0 on host-0" in error.message
    for sock in socks:
        sock.close()

    time.sleep(1.5)
    assert not waiting.done()
    stopped.send_signal(signal.SIGCONT)
    stopped.stdin.write(b".")
    waiting.result(PATIENCE_S)
