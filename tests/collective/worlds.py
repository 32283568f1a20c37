"""Whole barriers in one process, on real loopback sockets, with a thread for each waiting rank."""

import ctypes
import itertools
import socket
import struct
import threading
import time
from concurrent.futures import Future

from raydlio.collective.topology import Listener, tree_links
from raydlio.collective.tree import Membership, Peer, SocketTree
from raydlio.errors import BarrierError

TOKEN = b"the token of this test run"
PATIENCE_S = 30


def start(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


class World:
    def __init__(self, ranks_per_host, fan_out=8, address="127.0.0.1", spin_s=0.0):
        """`spin_s` is one value, or one for each rank in turn."""
        hosts = [f"host-{i}" for i, count in enumerate(ranks_per_host) for _ in range(count)]
        spins = itertools.cycle(spin_s if isinstance(spin_s, tuple) else [spin_s])
        self.ranks = range(len(hosts))
        self.listeners = [Listener(address, spin) for _, spin in zip(hosts, spins, strict=False)]
        peers = [Peer(rank, hosts[rank], self.listeners[rank].endpoint) for rank in self.ranks]
        self.members = [
            Membership(
                me,
                None if links.parent is None else peers[links.parent],
                tuple(peers[child] for child in links.children),
                TOKEN,
            )
            for me, links in zip(peers, tree_links(ranks_per_host, fan_out), strict=True)
        ]
        self.trees = {}

    def join(self, rank, timeout_s=PATIENCE_S):
        self.trees[rank] = SocketTree(
            self.members[rank], self.listeners[rank], connect_timeout_s=timeout_s
        )

    def connect(self, ranks=None):
        for joined in [start(self.join, rank) for rank in ranks or self.ranks]:
            joined.result(PATIENCE_S)
        return self

    def arrive(self, ranks):
        return [start(self.trees[rank].barrier) for rank in ranks]

    def step(self):
        for passed in self.arrive(self.ranks):
            passed.result(PATIENCE_S)

    def close(self):
        for each in [*self.trees.values(), *self.listeners]:
            each.close()


def drop_all_packets(sock):
    """What a firewall or a dead host does, for this one socket and with no privileges."""
    so_attach_filter = 26
    return_zero = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(return_zero))
    sock.setsockopt(socket.SOL_SOCKET, so_attach_filter, program)


def errors_of(futures):
    errors = [future.exception(PATIENCE_S) for future in futures]
    assert all(isinstance(error, BarrierError) for error in errors), errors
    return errors
