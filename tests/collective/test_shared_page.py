"""Ranks of one host that poll meet through memory."""

import os
import socket

import pytest

from raydlio.collective import tree
from raydlio.collective.link import ASLEEP
from tests.collective.worlds import PATIENCE_S, errors_of, wait_until


@pytest.fixture
def sent(monkeypatch):
    frames, send = [], socket.socket.send
    monkeypatch.setattr(
        socket.socket, "send", lambda *given: (frames.append(given[1]), send(*given))[1]
    )
    return frames


def test_ranks_that_poll_send_no_frame(make_world, sent, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.
    world = make_world([3], spin_s=PATIENCE_S).connect()
    sent.clear()
    for _ in range(3):
        world.step()
        world.trees[0].warm_up()
    assert sent == []


def test_a_rank_that_has_stopped_polling_is_woken(make_world, monkeypatch):
    monkeypatch.setattr(tree, "_LOOK_AGAIN_MS", -1)
    world = make_world([2], spin_s=1e-6).connect()
    (link,) = world.trees[1]._links.values()
    for step in (1, 2, 3):
        waiting = world.arrive([0])
        wait_until(lambda step=step: link.theirs[ASLEEP] == step)
        world.trees[1].warm_up()
        assert not waiting[0].done()
        for passed in world.arrive([1]) + waiting:
            passed.result(PATIENCE_S)


def test_a_rank_that_polls_still_learns_that_its_peer_is_gone(make_world):
    world = make_world([2], spin_s=10 * PATIENCE_S).connect()
    waiting = world.arrive([0])
    world.trees[1].close()
    assert errors_of(waiting)[0].peer == 1


def test_without_shared_memory_frames_do_the_work(make_world, monkeypatch, sent):
    def forbidden(*_):
        raise PermissionError

    monkeypatch.setattr("raydlio.collective.link.memory_file", forbidden)
    world = make_world([2], spin_s=PATIENCE_S).connect()
    sent.clear()
    world.step()
    assert len(sent) == 2


@pytest.mark.parametrize("late", [0, 1])
def test_a_peer_may_pass_and_leave_before_the_frame_that_was_to_wake_it(
    make_world, monkeypatch, late
):
    monkeypatch.setattr(tree, "_LOOK_AGAIN_MS", 1)
    world = make_world([3], spin_s=1e-6).connect()
    early = [rank for rank in world.ranks if rank != late]
    links = {link.sock: link for link in world.trees[late]._links.values()}
    waiting = dict(zip(early, world.arrive(early), strict=True))
    wait_until(lambda: all(link.theirs[ASLEEP] for link in links.values()))
    send = socket.socket.send

    def send_late(sock, *given):
        if link := links.pop(sock, None):
            waiting[link.peer.rank].result(PATIENCE_S)
            world.trees[link.peer.rank].close()
        return send(sock, *given)

    monkeypatch.setattr(socket.socket, "send", send_late)
    for passed in [*world.arrive([late]), *waiting.values()]:
        passed.result(PATIENCE_S)
