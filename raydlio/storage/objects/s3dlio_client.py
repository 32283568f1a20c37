"""s3dlio, which has one client per process and takes its settings from the environment."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import AsyncGenerator
from datetime import datetime
from importlib import import_module
from typing import Any

from raydlio.errors import StorageError
from raydlio.imports import hidden_modules
from raydlio.storage.base import Chunk, FileStatus, StorageOptions
from raydlio.storage.objects.aws import KEYS
from raydlio.storage.objects.client import ListingPage, Marker
from raydlio.storage.objects.endpoints import endpoints
from raydlio.storage.objects.requests import MAX_ATTEMPTS

_lock = threading.Lock()
_loaded: tuple[Any, str] | None = None
"""The module, and the S3 endpoint that it was set up with."""


class S3dlioClient:
    page_attempts = MAX_ATTEMPTS
    page_deadlines = 120  # One call fetches all of a listing, with a timeout for each request.

    def __init__(self, root: str, endpoint: str, options: StorageOptions) -> None:
        """Sends nothing: s3dlio connects at the first request."""
        self._s3dlio, self.endpoint = _load_once(endpoint, options)
        if root.startswith("s3://") and self.endpoint not in (endpoint, *endpoints()):
            raise StorageError(
                f"{root}: this process already uses {self.endpoint or 'Amazon S3'}, "
                f"and s3dlio cannot change to {endpoint or 'Amazon S3'}",
                "Use a new process for each endpoint.",
            )

    def get(self, uri: str) -> memoryview:
        return memoryview(self._s3dlio.get(uri))

    def get_range(self, uri: str, offset: int, length: int) -> memoryview:
        return memoryview(self._s3dlio.get_range(uri, offset, length))

    async def body(self, uri: str, offset: int, length: int | None) -> AsyncGenerator[memoryview]:
        if length is None:
            yield memoryview(await self._s3dlio.get_async(uri))
        else:
            yield memoryview(await self._s3dlio.get_range_async(uri, offset, length))

    def size(self, uri: str) -> int:
        return int(self._s3dlio.stat(uri)["size"])

    def status(self, uri: str) -> FileStatus:
        found = self._s3dlio.stat(uri)
        return FileStatus(int(found["size"]), _unix_time(found["last_modified"]))

    def put(self, uri: str, content: Chunk) -> None:
        self._s3dlio.put_bytes(uri, content)

    def delete(self, uri: str) -> None:
        """On S3 this is a multi-object delete without Content-MD5, which some stores refuse."""
        self._s3dlio.delete(uri)

    def page(self, folder: str, recursive: bool, marker: Marker) -> ListingPage:
        """The whole listing as one page."""
        uris = self._s3dlio.list(folder, recursive)
        folders = [] if recursive else [uri for uri in uris if uri.endswith("/") and uri != folder]
        return ListingPage([(uri, None) for uri in uris if not uri.endswith("/")], folders)

    def try_listing(self, folder: str) -> None:
        self._s3dlio.list(folder)


def _load_once(endpoint: str, options: StorageOptions) -> tuple[Any, str]:
    global _loaded
    with _lock:
        if _loaded is None:
            for name, value in _settings(endpoint, options).items():
                os.putenv(name, value)  # `os.environ` stays the user's, to report and to forward.
            _loaded = _import_s3dlio(), endpoint
        return _loaded


def _import_s3dlio() -> Any:
    """Without its loaders, which import PyTorch where installed: seconds and hundreds of MB."""
    if "s3dlio" in sys.modules:
        return sys.modules["s3dlio"]
    with hidden_modules("s3dlio.torch", "s3dlio.jax_tf"):
        import_module("s3dlio")
    # A user's own import then gets the whole package, around the same native module.
    return sys.modules.pop("s3dlio")


def _settings(endpoint: str, options: StorageOptions) -> dict[str, str]:
    defaults = {
        # This leaves time for one more attempt.
        "S3DLIO_OPERATION_TIMEOUT_SECS": str(math.ceil(options.deadline_s / 2)),
        "S3DLIO_CONNECT_TIMEOUT_SECS": str(math.ceil(min(20, options.deadline_s / 3))),
        # Otherwise each GET follows a HEAD, and is split into ranges that nobody asked for.
        "S3DLIO_ENABLE_RANGE_OPTIMIZATION": "0",
    }
    if os.environ.get(KEYS[0], "").strip():
        # Otherwise an unset region is asked of a metadata address, which may never answer.
        defaults["AWS_EC2_METADATA_DISABLED"] = "true"
    if options.cores:  # Otherwise each rank starts threads for all of the host's cores.
        defaults["S3DLIO_RT_THREADS"] = str(options.cores)
        defaults["S3DLIO_RT_THREADS_UNSAFE"] = "1"  # Or s3dlio raises a number that it finds low.
    settings = {name: os.environ.get(name) or value for name, value in defaults.items()}
    settings["S3DLIO_MAX_RETRY_ATTEMPTS"] = "1"  # raydlio repeats requests, and counts them.
    settings["S3DLIO_LOAD_DOTENV"] = "0"  # A .env on this host plays no part.
    # A key that was pasted, or read from a file, often ends in a line break.
    # s3dlio wants both variables. If they are empty, its AWS SDK goes on to profiles and roles.
    settings |= {name: os.environ.get(name, "").strip() for name in KEYS}
    if token := os.environ.get("AWS_SESSION_TOKEN"):
        settings["AWS_SESSION_TOKEN"] = token.strip()
    if endpoint:
        # The bucket is appended as it is, so a path must end in a slash.
        settings["AWS_ENDPOINT_URL_S3"] = f"{endpoint}/"
    if os.environ.get("AWS_REGION") == "":  # A blank line of a .env template.
        settings["AWS_REGION"] = os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return settings


def _unix_time(stamp: str | None) -> float | None:
    if stamp and stamp.endswith(" +00:00:00"):  # On Azure, where the hour may have one digit.
        return datetime.strptime(stamp, "%Y-%m-%d %H:%M:%S.%f %z").timestamp()
    return datetime.fromisoformat(stamp).timestamp() if stamp else None
