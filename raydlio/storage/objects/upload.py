"""Writing one object: a single PUT if it fits one part, and a streamed multipart upload if not."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Protocol

from raydlio.errors import ConfigError, StorageError
from raydlio.storage.base import Chunk, StorageOptions, byte_view
from raydlio.storage.objects.multipart import AzureUpload, XmlUpload, rounds_for
from raydlio.storage.objects.requests import Requests
from raydlio.storage.objects.xml_api import XmlApi
from raydlio.units import GIB, MIB, format_bytes

# S3 and Google take 10,000 parts. Some stores want all of one size, so parts grow only once an
# object of unknown size has used half of them. The other half then reach past 5 TiB.
_EQUAL_PARTS = 5000
_PARTS_TO_DOUBLE = 500
_LARGEST_PART_BYTES = 4000 * MIB  # Azure's limit. S3's is 5 GiB.
_MOST_HELD_BYTES = 2 * GIB
_STREAMING_MODES = (
    "Set S3DLIO_AZURE_CREDENTIAL to managed-identity, workload-identity, client-secret, cli or "
    "sas. Objects are then streamed."
)


class Multipart(Protocol):
    """The object appears at `finish`, and never without it."""

    def add(self, part: bytearray) -> None:
        """Returns once there is room for another. The part must not be changed afterwards."""

    def finish(self) -> None: ...

    def abort(self) -> None: ...


class Uploader:
    def __init__(
        self,
        s3dlio: Any,
        xml: XmlApi | None,
        requests: Requests,
        root: str,
        options: StorageOptions,
    ) -> None:
        self._s3dlio = s3dlio
        self._requests = requests
        least_bytes = _setting("S3DLIO_MULTIPART_PART_SIZE_MB", 16, 5, 5120) * MIB
        self._part_bytes = first_part_bytes(least_bytes, options.largest_file_bytes)
        in_flight = _setting("S3DLIO_MULTIPART_MAX_IN_FLIGHT", 4, 1, 1024)
        self._begin: Callable[[str], Multipart] | None = None
        if xml:
            self._begin = functools.partial(XmlUpload, xml, requests, in_flight)
            if options.large_writes or options.largest_file_bytes > self._part_bytes:
                requests.prepare("write in", root, xml.connect)
        else:  # s3dlio takes Azure's objects only whole.
            from raydlio.storage.objects.obstore_calls import azure_through_obstore

            deadline_s = options.deadline_s * rounds_for(self._part_bytes)
            if azure := azure_through_obstore(root, replace(options, deadline_s=deadline_s)):
                settings = (azure.writer, requests, self._part_bytes, in_flight)
                self._begin = functools.partial(AzureUpload, *settings)

    def write(self, uri: str, chunks: Iterable[Chunk]) -> int:
        begin, upload = self._begin, None
        part, number, size_bytes = bytearray(), 1, 0
        try:
            for chunk in chunks:
                view = byte_view(chunk)
                size_bytes += len(view)
                if not begin and size_bytes > _MOST_HELD_BYTES:
                    raise StorageError(
                        f"cannot write {uri}: with these credentials an object is held in memory "
                        f"whole, and this one has over {format_bytes(_MOST_HELD_BYTES)}",
                        _STREAMING_MODES,
                    )
                while begin and len(view) > (
                    room := part_bytes(self._part_bytes, number) - len(part)
                ):
                    part += view[:room]
                    view = view[room:]
                    upload = upload or begin(uri)
                    upload.add(part)
                    part, number = bytearray(), number + 1
                part += view
            if begin and rounds_for(len(part)) > 1:  # A PUT would not be given the time.
                upload = upload or begin(uri)
            if upload is None:
                self._requests.send("write", uri, self._s3dlio.put_bytes, uri, part)
            else:
                upload.add(part)
                upload.finish()
        except BaseException:
            if upload is not None:
                upload.abort()
            raise
        return size_bytes


def first_part_bytes(least_bytes: int, largest_file_bytes: int) -> int:
    needed_bytes = math.ceil(largest_file_bytes / _EQUAL_PARTS / MIB) * MIB
    return max(least_bytes, min(needed_bytes, _LARGEST_PART_BYTES))


def part_bytes(first_bytes: int, number: int) -> int:
    """The size of a part, counting from 1."""
    doublings = max(0, math.ceil((number - _EQUAL_PARTS) / _PARTS_TO_DOUBLE))
    return max(first_bytes, min(first_bytes << doublings, _LARGEST_PART_BYTES))


def _setting(name: str, default: int, least: int, most: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise ConfigError(f"{name} is {text!r}", f"Use a whole number from {least} to {most}.")
    return int(text)
