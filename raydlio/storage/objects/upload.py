"""Writing one object: a single PUT if it fits one part, and a streamed multipart upload if not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

from raydlio.errors import ConfigError, StorageError
from raydlio.storage.base import Chunk, StorageOptions, byte_view
from raydlio.storage.objects.requests import Requests
from raydlio.units import GIB, MIB, format_bytes

_MOST_HELD_BYTES = 2 * GIB
_STREAMING_MODES = (
    "Set S3DLIO_AZURE_CREDENTIAL to managed-identity, workload-identity, client-secret, cli or "
    "sas. Objects are then streamed."
)


class Uploader:
    def __init__(self, s3dlio: Any, requests: Requests, root: str, options: StorageOptions) -> None:
        self._s3dlio = s3dlio
        self._requests = requests
        self._begin: Callable[[str, int, int], Any] | None = None
        if hasattr(s3dlio, "writer"):
            self._begin = s3dlio.writer
        elif root.startswith("s3://"):
            self._begin = self._begin_on_s3
        else:  # s3dlio takes Azure's objects only whole.
            from raydlio.storage.objects.obstore_calls import azure_through_obstore

            if azure := azure_through_obstore(root, options):
                self._begin = azure.writer
        # S3 takes parts of 5 MiB to 5 GiB.
        self._part_bytes = _setting("S3DLIO_MULTIPART_PART_SIZE_MB", 16, 5, 5120) * MIB
        self._in_flight = _setting("S3DLIO_MULTIPART_MAX_IN_FLIGHT", 4, 1, 1024)

    def write(self, uri: str, chunks: Iterable[Chunk]) -> int:
        send = self._requests.send
        begin, settings = self._begin, (self._part_bytes, self._in_flight)
        writer, part, size_bytes = None, bytearray(), 0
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
                while begin and len(view) > (room := self._part_bytes - len(part)):
                    part += view[:room]
                    view = view[room:]
                    writer = writer or send("write", uri, begin, uri, *settings)
                    send("write", uri, writer.write, part, attempts=1)
                    part = bytearray()  # The writer keeps the last one until it is uploaded.
                part += view
            if writer is None:
                send("write", uri, self._s3dlio.put_bytes, uri, part)
            else:
                send("write", uri, writer.write, part, attempts=1)
                # The parts in flight, those queued behind them, and the request that joins them.
                send("write", uri, writer.close, attempts=1, rounds=3)
        except BaseException:
            if writer is not None:
                # If this fails too, s3dlio tries again when it drops the writer.
                with contextlib.suppress(StorageError):
                    send("abort", uri, writer.abort, attempts=1)
            raise
        return size_bytes

    def _begin_on_s3(self, uri: str, part_bytes: int, in_flight: int) -> Any:
        return self._s3dlio.MultipartUploadWriter.from_uri(
            uri, part_size=part_bytes, max_in_flight=in_flight, abort_on_drop=True
        )


def _setting(name: str, default: int, least: int, most: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise ConfigError(f"{name} is {text!r}", f"Use a whole number from {least} to {most}.")
    return int(text)
