"""Proxies before the S3 server, with the delays that a `Behaviour` sets.

with slow_proxy(s3_server, sizes, Behaviour(latency_s=0.01), clients=2) as storage:
    first, second = storage.addresses

The endpoints share one storage, and each counts as one client. `sizes` has each object's size by
its key in the bucket; requests for anything else pass at once. With a `folder` that holds the same
files, GETs are answered from there, which takes little CPU time and memory.

For faults that hit every object, and writes too, see `remote_proxy.py`.
"""

import contextlib
import re
from urllib.parse import unquote, urlsplit

from tests.support.delays import Delays, answer, served
from tests.support.faulty_proxy import FaultyProxy


def slow_proxy(server, sizes, behaviour, clients=1, folder=None):
    return served(_serve, server, sizes, behaviour, clients, folder)


def _serve(pipe, server, sizes, behaviour, clients, folder):
    delays = Delays(behaviour)
    with contextlib.ExitStack() as stack:
        proxies = [
            stack.enter_context(_Proxy(server, sizes, delays, folder)) for _ in range(clients)
        ]
        answer(pipe, [proxy.endpoint for proxy in proxies], delays)


class _Proxy(FaultyProxy):
    def __init__(self, server, sizes, delays, folder):
        super().__init__(server)
        self._sizes, self._delays, self._folder = sizes, delays, folder

    def _local_span(self, path, byte_range):
        if self._folder and (key := _key(path)) in self._sizes:
            return self._folder / key, *offset_and_length(byte_range, self._sizes[key])
        return None

    def _admit(self, method, path, byte_range):
        key = _key(path)
        if key in self._sizes and method == "HEAD":
            self._delays.look_up("stat", key)
        elif key in self._sizes and method == "GET":
            self._delays.read(
                key, *offset_and_length(byte_range, self._sizes[key]), client=self.endpoint
            )
        return super()._admit(method, path, byte_range)


def _key(path):
    return unquote(urlsplit(path).path).split("/", 2)[-1]


def offset_and_length(byte_range, size_bytes):
    """The offset and the length that a Range header asks for."""
    first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", byte_range or "bytes=0-").groups()
    start = int(first) if first else max(size_bytes - int(last), 0)
    stop = min(int(last) + 1, size_bytes) if first and last else size_bytes
    return start, max(stop - start, 0)
