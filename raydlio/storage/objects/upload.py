"""Writing one object: a single PUT if it fits one part, and a streamed multipart upload if not."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from raydlio.errors import ConfigError, StorageError
from raydlio.storage.base import Chunk, byte_view
from raydlio.storage.objects.client import Client
from raydlio.storage.objects.requests import Requests
from raydlio.units import GIB, MIB, format_bytes

FINISH_DEADLINES = 3  # A store may take minutes to join many parts.
_BYTES_PER_DEADLINE = 64 * MIB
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


class PartSettings(NamedTuple):
    first_bytes: int
    in_flight: int


def part_settings(largest_file_bytes: int) -> PartSettings:
    least_bytes = _setting("S3DLIO_MULTIPART_PART_SIZE_MB", 16, 5, 5120) * MIB
    in_flight = _setting("S3DLIO_MULTIPART_MAX_IN_FLIGHT", 4, 1, 1024)
    return PartSettings(first_part_bytes(least_bytes, largest_file_bytes), in_flight)


def write_object(
    client: Client, requests: Requests, parts: PartSettings, uri: str, chunks: Iterable[Chunk]
) -> int:
    match chunks:
        case (bytes() as only,) if len(only) <= MIB:  # Such objects come in very large numbers.
            requests.send("write", uri, client.objects.put, uri, only)
            return len(only)
    begin, upload = client.begin_upload, None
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
            while begin and len(view) > (room := part_bytes(parts.first_bytes, number) - len(part)):
                part += view[:room]
                view = view[room:]
                upload = upload or begin(uri)
                upload.add(part)
                part, number = bytearray(), number + 1
            part += view
        if begin and deadlines_for(len(part)) > 1:  # A PUT would not be given the time.
            upload = upload or begin(uri)
        if upload is None:
            requests.send("write", uri, client.objects.put, uri, part)
        else:
            upload.add(part)
            upload.finish()
    except BaseException:
        if upload is not None:
            upload.abort()
        raise
    return size_bytes


def deadlines_for(part_bytes: int) -> int:
    """How many deadlines a part may take."""
    return max(1, math.ceil(part_bytes / _BYTES_PER_DEADLINE))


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
