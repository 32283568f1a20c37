"""The calls that raydlio makes of s3dlio, made through obstore where s3dlio cannot.

s3dlio's wheels lack Google Cloud Storage. It signs every S3 request and puts the bucket in the
path, and it cannot stream to or from Azure.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from raydlio.storage.base import Chunk, FileStatus, StorageOptions
from raydlio.storage.objects.aws import obstore_settings
from raydlio.storage.objects.endpoints import endpoints_of
from raydlio.storage.objects.google import google_token, is_anonymous_on_google
from raydlio.storage.objects.requests import MAX_ATTEMPTS


class ObstoreCalls:
    def __init__(self, root: str, endpoint: str, options: StorageOptions) -> None:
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
        """Takes some tenths of a second, which the first request would otherwise."""
        with _as_s3dlios_errors(), self._lock:
            if self._scheme == "gs" and not is_anonymous_on_google():
                google_token()
            self._store = self._store or self._new_store()

    def get(self, uri: str) -> Any:
        with self._calling(uri) as key:
            return obstore.get(self._store, key).bytes()

    def get_range(self, uri: str, offset: int, length: int) -> Any:
        with self._calling(uri) as key:
            return (
                obstore.get_range(self._store, key, start=offset, length=length) if length else b""
            )

    def stat(self, uri: str) -> Any:
        with self._calling(uri) as key:
            return obstore.head(self._store, key)

    def put_bytes(self, uri: str, content: Chunk) -> None:
        with self._calling(uri) as key:
            obstore.put(self._store, key, bytes(content), use_multipart=False)

    def delete(self, uri: str) -> None:
        with self._calling(uri) as key:
            obstore.delete(self._store, key)

    def pages(self, uri: str) -> Iterator[list[tuple[str, FileStatus]]]:
        """obstore drops the final `/` of a folder's placeholder."""
        with self._calling(uri) as key:
            for page in obstore.list(self._store, key, chunk_size=1000):
                yield [
                    (
                        self._base + each["path"],
                        FileStatus(each["size"], each["last_modified"].timestamp()),
                    )
                    for each in page
                ]

    def writer(self, uri: str, part_bytes: int, in_flight: int) -> Writer:
        with self._calling(uri) as key:
            return Writer(
                obstore.open_writer(
                    self._store, key, buffer_size=part_bytes, max_concurrency=in_flight
                )
            )

    @contextlib.contextmanager
    def _calling(self, uri: str) -> Iterator[str]:
        if not self._store:
            self.connect()
        with _as_s3dlios_errors():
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


class Writer:
    """A multipart upload. The object appears at `close`, and never without it."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, part: Chunk) -> None:
        with _as_s3dlios_errors():
            self._file.write(part)

    def close(self) -> None:
        with _as_s3dlios_errors():
            self._file.close()


def azure_through_obstore(root: str, options: StorageOptions) -> ObstoreCalls | None:
    """For uploads and listings, which s3dlio holds in memory whole."""
    if azure_credentials() is None:
        return None
    return ObstoreCalls(root, "", options)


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
def _as_s3dlios_errors() -> Iterator[None]:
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
