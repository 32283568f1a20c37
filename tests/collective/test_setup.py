import random
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest

from raydlio.collective import handshake
from raydlio.collective.handshake import dial
from raydlio.collective.topology import Listener
from raydlio.errors import BarrierError
from tests.collective.worlds import PATIENCE_S, TOKEN, drop_all_packets, errors_of, start


def call(endpoint):
    return socket.create_connection((endpoint.host, endpoint.port), PATIENCE_S)


def heard_on(sock):
    with suppress(ConnectionResetError):
        return sock.recv(1000)
    return b""


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "[::]"])
def test_a_wildcard_address_is_refused(address):
    with pytest.raises(BarrierError, match=r"(?s)cannot listen.*--interface"):
        Listener(address)


def test_the_listener_takes_one_address_and_closes_once_the_children_are_in(make_world):
    world = make_world([2])
    endpoint = world.members[0].me.endpoint
    assert world.listeners[0].sockets[0].getsockname() == ("127.0.0.1", endpoint.port)
    world.connect()
    assert [sock.fileno() for sock in world.listeners[0].sockets] == [-1, -1]


def test_the_token_is_hidden_and_cannot_be_empty(make_world):
    (member,) = make_world([1]).members
    assert TOKEN.decode() not in repr(member)
    with pytest.raises(ValueError, match="token"):
        replace(member, token=b"")


@pytest.mark.parametrize(
    ("shape", "changes", "family"),
    [
        ([2], {}, socket.AF_UNIX),
        ([2], {"unix_name": "raydlio-in-another-namespace"}, socket.AF_INET),
        ([1, 1], {}, socket.AF_INET),
    ],
)
def test_a_unix_socket_is_used_only_where_it_reaches(make_world, shape, changes, family):
    world = make_world(shape)
    joined = start(world.join, 0)
    member = world.members[1]
    parent = replace(member.parent, endpoint=replace(member.parent.endpoint, **changes))
    with dial(member, parent, time.monotonic() + PATIENCE_S) as sock:
        assert sock.family == family
        joined.result(PATIENCE_S)


def test_a_blocked_port_names_both_hosts_the_address_and_the_fix(make_world):
    world = make_world([2, 1])
    drop_all_packets(world.listeners[0].sockets[0])
    began = time.monotonic()
    parent, neighbour, child = [start(world.join, rank, 1) for rank in world.ranks]
    at_parent, at_child = errors_of([parent, child])
    assert time.monotonic() - began >= 1

    where = f"127.0.0.1:{world.members[0].me.endpoint.port}"
    assert f"rank 2 on host-1 cannot reach rank 0 on host-0 at {where}" in at_child.message
    assert "no answer" in at_child.message
    assert (at_parent.peer, at_child.peer) == (2, 0)
    neighbour.result(PATIENCE_S)
    for error in [at_parent, at_child, *errors_of(world.arrive([1]))]:
        for word in ("host-0", "host-1", where, "firewall", "--interface"):
            assert word in str(error)


def test_a_refused_connection_says_so(make_world):
    world = make_world([1, 1])
    with socket.socket() as bound:  # holds the port, and does not listen
        bound.bind(("127.0.0.1", 0))
        member = world.members[1]
        endpoint = replace(member.parent.endpoint, port=bound.getsockname()[1])
        world.members[1] = replace(member, parent=replace(member.parent, endpoint=endpoint))
        with pytest.raises(BarrierError, match=r"cannot reach rank 0 .*refused"):
            world.join(1, 0.1)


@pytest.mark.parametrize("wrong", ["token", "rank"])
def test_a_caller_with_the_wrong_token_or_rank_does_not_take_a_childs_place(make_world, wrong):
    world = make_world([1, 1])
    parent = start(world.join, 0)
    member = world.members[1]
    changes = {"token": b"another"} if wrong == "token" else {"me": replace(member.me, rank=7)}
    with pytest.raises(ConnectionError, match="token"):
        dial(replace(member, **changes), member.parent, time.monotonic() + 0.5)
    assert not parent.done()
    world.join(1)
    parent.result(PATIENCE_S)
    world.step()


def test_a_child_rejects_a_parent_that_lacks_the_token(make_world):
    member = make_world([1, 1]).members[1]
    with pytest.raises(handshake.Rejected):
        handshake.as_child(member, 0, lambda message, reply_bytes: bytes(reply_bytes))


def test_a_recorded_handshake_holds_no_token_and_admits_nobody(make_world):
    members = make_world([1, 1]).members
    parent, said = handshake.ParentSide(members[0]), []

    def ask(message, reply_bytes):
        said.extend([message, parent.answer(message)])
        return said[-1]

    handshake.as_child(members[1], 0, ask)
    assert (parent.rank, parent.needs_bytes) == (1, 0)
    assert TOKEN not in b"".join(said)

    hello, _, proof, _ = said
    again = handshake.ParentSide(members[0])
    again.answer(hello)
    with pytest.raises(handshake.Rejected):
        again.answer(proof)


def test_hundreds_of_strangers_neither_hold_up_the_setup_nor_learn_anything(make_world):
    world = make_world([2, 1, 1])
    endpoint = world.members[0].me.endpoint
    chance = random.Random(0)
    with ExitStack() as stack:
        strangers = []

        def crowd():
            for size_bytes in [0, 0, 1, 55, 56, 4000] * 40:
                strangers.append(stack.enter_context(call(endpoint)))
                with suppress(ConnectionError):
                    strangers[-1].sendall(chance.randbytes(size_bytes))
            call(endpoint).close()
            strangers.append(stack.enter_context(socket.socket(socket.AF_UNIX)))
            strangers[-1].connect(f"\0{endpoint.unix_name}")

        crowd()
        joined = [start(world.join, rank) for rank in (0, 1, 2)]
        crowd()
        assert heard_on(strangers[0]) == b""  # dropped to make room, while setup is under way
        assert not joined[0].done()
        world.join(3)
        for each in joined:
            each.result(PATIENCE_S)
        world.step()
        assert {heard_on(stranger) for stranger in strangers} == {b""}
