"""One object's upload in parts, several of them in flight."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

from raydlio.errors import StorageError
from raydlio.storage.objects.errors import NO_UPLOAD
from raydlio.storage.objects.requests import RequestError, Requests
from raydlio.storage.objects.xml_api import XmlApi
from raydlio.units import MIB

_BYTES_A_DEADLINE = 64 * MIB
_FINISH_ROUNDS = 3  # A store may take minutes to join many parts.
_WAIT_BEFORE_ABORT_S = 2.0


def rounds_for(part_bytes: int) -> int:
    """How many deadlines a part may take."""
    return max(1, math.ceil(part_bytes / _BYTES_A_DEADLINE))


class XmlUpload:
    """To S3 or Google. Each part is a request of its own, repeated and counted as any other."""

    def __init__(self, xml: XmlApi, requests: Requests, in_flight: int, uri: str) -> None:
        self._xml, self._uri, self._most_in_flight = xml, uri, in_flight
        self._send = functools.partial(requests.send, "write", uri)
        self._id: str = self._send(xml.begin_upload, uri)
        self._changed = threading.Condition()
        self._tags: list[str] = []
        self._in_flight = self._size_bytes = 0
        self._failure: BaseException | None = None
        self._is_aborted = False

    def add(self, part: bytearray) -> None:
        with self._changed:
            self._wait_for_fewer_than(self._most_in_flight)
            self._tags.append("")
            self._in_flight += 1
        self._size_bytes += len(part)
        threading.Thread(
            target=self._upload, args=(len(self._tags), part), name="object-part", daemon=True
        ).start()

    def finish(self) -> None:
        with self._changed:
            self._wait_for_fewer_than(1)
        attempts = 0

        def join() -> None:
            nonlocal attempts
            attempts += 1
            self._xml.finish_upload(self._uri, self._id, self._tags)

        try:
            self._send(join, rounds=_FINISH_ROUNDS)
        except RequestError as error:
            # An earlier attempt may have ended the upload, and only its answer been lost.
            may_be_done = error.cause is NO_UPLOAD and attempts > 1
            if not (may_be_done and self._send(self._xml.size, self._uri) == self._size_bytes):
                raise

    def abort(self) -> None:
        with self._changed:
            self._failure = self._failure or StorageError(f"{self._uri}: the upload was aborted")
            self._changed.wait_for(lambda: not self._in_flight, _WAIT_BEFORE_ABORT_S)
            self._is_aborted = True
        self._discard()

    def _wait_for_fewer_than(self, parts: int) -> None:
        self._changed.wait_for(lambda: self._failure or self._in_flight < parts)
        if self._failure:
            raise self._failure

    def _upload(self, number: int, part: bytearray) -> None:
        failure, rounds = None, rounds_for(len(part))
        try:
            self._tags[number - 1] = self._send(self._put, number, part, rounds=rounds)
        except BaseException as error:
            failure = error
        with self._changed:
            self._failure = self._failure or failure
            self._in_flight -= 1
            is_late = self._is_aborted
            self._changed.notify_all()
        if is_late:  # A store may keep a part that arrives after the abort.
            self._discard()

    def _put(self, number: int, part: bytearray) -> str:
        return "" if self._failure else self._xml.put_part(self._uri, self._id, number, part)

    def _discard(self) -> None:
        with contextlib.suppress(StorageError):  # The failure that led here says more.
            self._send(self._xml.abort, self._uri, self._id)


class AzureUpload:
    """Through obstore, which repeats each block itself and does not say how often."""

    def __init__(
        self,
        writer: Callable[[str, int, int], Any],
        requests: Requests,
        part_bytes: int,
        in_flight: int,
        uri: str,
    ) -> None:
        self._send = functools.partial(requests.send, "write", uri)
        self._writer = self._send(writer, uri, part_bytes, in_flight)
        self._rounds = rounds_for(part_bytes)

    def add(self, part: bytearray) -> None:
        self._send(self._writer.write, part, attempts=1, rounds=self._rounds)

    def finish(self) -> None:
        self._send(self._writer.close, attempts=1, rounds=self._rounds * _FINISH_ROUNDS)

    def abort(self) -> None:
        """Azure has no such request. It discards the blocks after a week."""
