"""A proxy before the S3 server, whose `Behaviour` hits the reads and writes of every object.

with remote_proxy(s3_server, Behaviour()) as storage:
    [endpoint] = storage.addresses
    storage.behave(Behaviour(errors=Spell(at_s=1, for_s=3)))

It runs at high priority, so that busy clients do not slow it. A body is held back for as long as
its bytes would take, and then sent at once.
"""

import contextlib
import time
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.delays import Delays, answer, served
from tests.support.faulty_proxy import FaultyProxy, ProxyHandler
from tests.support.processes import holds_connection, raise_priority

_PIECE_BYTES = 128 << 10
_DROPPED_HEADERS = ("transfer-encoding", "connection", "content-length", "x-amz-checksum")


def remote_proxy(server, behaviour):
    return served(_serve, server, behaviour)


def _serve(pipe, server, behaviour):
    raise_priority()
    with FaultyProxy(server) as proxy:
        proxy.delays = Delays(behaviour, _PIECE_BYTES)
        proxy._listener.RequestHandlerClass = _Relay
        answer(pipe, [proxy.endpoint], proxy.delays)


class _Relay(ProxyHandler):
    _is_slow_hosts = None

    def _forward(self, path, body, fault, released):
        address, delays = urlsplit(path), self.proxy.delays
        name, query = unquote(address.path)[1:], parse_qs(address.query, keep_blank_values=True)
        key = name.partition("/")[2]
        moves_bytes = bool(key) and self.command in ("GET", "PUT")
        if moves_bytes:
            time.sleep(delays.behaviour.metadata_s)
        else:
            delays.look_up("stat", key)
        if moves_bytes and self.command == "PUT" and not self._moved(delays.write, key, 0, body):
            return
        self.upstream.request(self.command, path, body, dict(self.headers))
        response = self.upstream.getresponse()
        data = response.read()
        headers = [
            h for h in response.getheaders() if not h[0].lower().startswith(_DROPPED_HEADERS)
        ]
        if self.command == "HEAD":
            self._start(response.status, headers, response.getheader("Content-Length", 0))
            return
        if response.status < 300 and moves_bytes and self.command == "GET":
            offset, object_bytes = _place(response.getheader("Content-Range"), len(data))
            if not self._moved(delays.read, key, offset, data):
                return
            data = delays.damager.as_read(key, offset, data, object_bytes)
        elif (
            response.status < 300
            and key
            and self.command == ("POST" if "uploadId" in query else "PUT")
        ):
            self._perhaps_lose(name, key)
        self._answer(response.status, headers, data)

    def _moved(self, transfer, key, offset, data):
        """False if the request has been refused."""
        if (pid := self.proxy.delays.behaviour.slow_host_pid) and self._is_slow_hosts is None:
            ports = self.client_address[1], self.server.server_port
            self._is_slow_hosts = holds_connection(pid, *ports)
        with contextlib.suppress(OSError):
            transfer(key, offset, len(data), self.proxy.endpoint, self._is_slow_hosts)
            return True
        self._refuse(503, "ServiceUnavailable", "Please try again.")
        return False

    def _perhaps_lose(self, name, key):
        """The object is whole by now. The client signed its bytes, so the proxy acts afterwards."""
        damager, server = self.proxy.delays.damager, self.proxy.server
        size_bytes = len(server.request("GET", name)) if damager.damage else 0
        if damager.counts(size_bytes) and (loss := damager.loss()):
            server.request(
                *(("DELETE", name) if loss == "gone" else ("PUT", name, bytes(size_bytes)))
            )
            damager.note(key)


def _place(content_range, body_bytes):
    """Where an answer begins, and the size of its object."""
    if not content_range:
        return 0, body_bytes
    span, _, size = content_range.removeprefix("bytes ").partition("/")
    return int(span.partition("-")[0]), int(size)
