"""obstore, for the stores and requests that s3dlio cannot serve."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import AsyncGenerator, Iterator
from datetime import timedelta
from typing import Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from raydlio.storage.base import Chunk, FileStatus, StorageOptions
from raydlio.storage.objects.aws import obstore_settings
from raydlio.storage.objects.client import ListingPage, Marker
from raydlio.storage.objects.endpoints import endpoints_of
from raydlio.storage.objects.google import google_token, is_anonymous_on_google
from raydlio.storage.objects.requests import MAX_ATTEMPTS, Requests
from raydlio.storage.objects.upload import FINISH_DEADLINES, PartSettings, deadlines_for
from raydlio.units import KIB

_LEAST_PIECE_BYTES = 128 * KIB


class ObstoreClient:
    page_attempts = 1  # obstore repeats a page itself. Once it gives up, the listing cannot go on.
    page_deadlines = 1
    kept_bytes = 1536 * KIB
    helpers = 0

    def __init__(
        self, root: str, endpoint: str, options: StorageOptions, for_bodies: bool = False
    ) -> None:
        """A client `for_bodies` leaves all timeouts and retries to its caller."""
        self._for_bodies = for_bodies
        self._scheme, _, path = root.partition("://")
        self._names = path.split("/")[: 2 if self._scheme == "az" else 1]
        self._base = f"{self._scheme}://{'/'.join(self._names)}/"
        self._endpoint = endpoint if self._scheme == "s3" else "".join(endpoints_of(self._scheme))
        self._options = options
        self._store: Any = None
        self._lock = threading.Lock()
        if options.cores and "TOKIO_WORKER_THREADS" not in os.environ:
            os.putenv("TOKIO_WORKER_THREADS", str(options.cores))

    def connect(self) -> None:
        """Takes some tenths of a second, which would otherwise count in the first request."""
        with _plain_errors(), self._lock:
            if self._scheme == "gs" and not is_anonymous_on_google():
                google_token()
            self._store = self._store or self._new_store()

    def get(self, uri: str) -> memoryview:
        with self._calling(uri) as key:
            return memoryview(obstore.get(self._store, key).bytes())

    def get_range(self, uri: str, offset: int, length: int) -> memoryview:
        if not length:
            return memoryview(b"")
        with self._calling(uri) as key:
            return memoryview(obstore.get_range(self._store, key, start=offset, length=length))

    async def body(self, uri: str, offset: int, length: int | None) -> AsyncGenerator[memoryview]:
        span: Any = {} if length is None else {"range": (offset, offset + length)}
        with self._calling(uri) as key:
            answer = await obstore.get_async(self._store, key, options=span)
            pieces, left_bytes = answer.stream(_LEAST_PIECE_BYTES), len(range(*answer.range))
            async for piece in pieces:
                left_bytes -= len(piece)
                yield memoryview(piece)
                del piece  # Or it would be kept until the next has arrived.
        if left_bytes:
            raise RuntimeError(f"the response body lacks {left_bytes:,} bytes")

    def size(self, uri: str) -> int:
        return self.status(uri).size_bytes

    def status(self, uri: str) -> FileStatus:
        with self._calling(uri) as key:
            found = obstore.head(self._store, key)
        # obstore gives 1970 where the server gives no time.
        return FileStatus(found["size"], found["last_modified"].timestamp() or None)

    def put(self, uri: str, content: Chunk) -> None:
        with self._calling(uri) as key:
            obstore.put(self._store, key, bytes(content), use_multipart=False)

    def delete(self, uri: str) -> None:
        with self._calling(uri) as key:
            obstore.delete(self._store, key)

    def page(self, folder: str, recursive: bool, marker: Marker) -> ListingPage:
        """Always recursive. The marker is obstore's stream of pages."""
        with self._calling(folder) as key:
            stream = obstore.list(self._store, key, chunk_size=1000) if marker is None else marker
            found = next(stream, ())
        objects: list[tuple[str, FileStatus | None]] = [
            (self._base + each["path"], FileStatus(each["size"], each["last_modified"].timestamp()))
            for each in found
        ]
        return ListingPage(objects, [], stream if objects else None, may_hold_folders=True)

    def open_writer(self, uri: str, parts: PartSettings) -> Any:
        with self._calling(uri) as key:
            return obstore.open_writer(
                self._store, key, buffer_size=parts.first_bytes, max_concurrency=parts.in_flight
            )

    @contextlib.contextmanager
    def _calling(self, uri: str) -> Iterator[str]:
        if not self._store:
            self.connect()
        with _plain_errors():
            yield uri.removeprefix(self._base)

    def _new_store(self) -> Any:
        deadline_s, is_azure = self._options.deadline_s, self._scheme == "az"
        settings: dict[str, Any] = {
            "client_options": {
                "allow_http": self._endpoint.startswith("http://"),
                "timeout": timedelta(seconds=deadline_s / 2),
            },
            # raydlio repeats and counts requests itself, but cannot reach Azure's blocks and pages.
            "retry_config": {
                "max_retries": MAX_ATTEMPTS - 1 if is_azure else 0,
                "retry_timeout": timedelta(seconds=deadline_s),
            },
        }
        if self._for_bodies:
            settings["client_options"]["timeout"] = timedelta(days=1)
            settings["client_options"]["connect_timeout"] = timedelta(seconds=deadline_s / 3)
            settings["retry_config"]["max_retries"] = 0
        if self._scheme == "s3" and (bundle := os.environ.get("AWS_CA_BUNDLE")):
            with open(bundle, "rb") as file:
                settings["client_options"]["root_certificate"] = file.read()
        if self._scheme == "s3":
            settings |= obstore_settings(self._names[0], self._endpoint)
            is_plain = settings["aws_endpoint_url_s3"].startswith("http://")
            settings["client_options"]["allow_http"] = is_plain
            return S3Store(self._names[0], **settings)
        if self._scheme == "gs":
            if self._endpoint:
                settings["base_url"] = self._endpoint
            settings["credential_provider"] = google_token
            if is_anonymous_on_google():
                # Unsigned or not, obstore wants a token for a write, and asks the metadata address.
                settings |= {"skip_signature": True, "credential_provider": _no_token}
            return GCSStore(self._names[0], **settings)
        account, container = self._names
        if self._endpoint:  # As s3dlio does.
            settings["endpoint"] = f"{self._endpoint}/{account}"
        return AzureStore(container, account_name=account, **settings, **azure_credentials() or {})


class AzureUpload:
    """obstore repeats each block itself, and does not say how often."""

    def __init__(
        self, client: ObstoreClient, requests: Requests, parts: PartSettings, uri: str
    ) -> None:
        self._send = functools.partial(requests.send, "write", uri)
        self._writer = self._send(client.open_writer, uri, parts)
        self._deadlines = deadlines_for(parts.first_bytes)

    def add(self, part: bytearray) -> None:
        write = _plain_errors()(self._writer.write)
        self._send(write, part, attempts=1, deadlines=self._deadlines)

    def finish(self) -> None:
        close = _plain_errors()(self._writer.close)
        self._send(close, attempts=1, deadlines=self._deadlines * FINISH_DEADLINES)

    def abort(self) -> None:
        """Azure has no such request. It discards the blocks after a week."""


def azure_credentials() -> dict[str, Any] | None:
    """obstore's settings for the identity that s3dlio uses. None if it cannot be sure of that."""
    mode = os.environ.get("S3DLIO_AZURE_CREDENTIAL", "").strip().lower() or "auto"
    has_principal = any(map(os.environ.get, ("AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_SECRET")))
    modes: dict[str, dict[str, Any] | None] = {
        "sas": {"sas_key": os.environ.get("S3DLIO_AZURE_SAS_TOKEN", "").strip().lstrip("?")},
        "none": {"skip_signature": True},
        "cli": {"use_azure_cli": True},
        "auto": {} if has_principal else None,
        **{name: {} for name in ("workload-identity", "client-secret", "managed-identity")},
    }
    return modes.get(mode)


def _no_token() -> dict[str, Any]:
    return {"token": "anonymous", "expires_at": None}


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Words obstore's errors as `errors.diagnose` expects them."""
    try:
        yield
    except (BaseError, OSError) as error:
        words, _, debug = str(error).partition("\n\nDebug source:")
        words = re.sub(r"(?s)Object at location .*? not found: |for path .*?: (?=Error)", "", words)
        words = re.sub(r"(?s)Error performing \w+ \S+ in .*? - ", "", words)
        if isinstance(error, FileNotFoundError) and "status code: 404" in words:
            words = f"Object not found: {words}"
        elif "ConnectionRefused" in debug or "dns error" in debug:
            words += ": client error (Connect)"
        raise RuntimeError(re.sub(r"status code: (?=\d{3})", "HTTP ", words)) from None
