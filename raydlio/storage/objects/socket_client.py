"""GETs from S3 or Google on raydlio's own connections, which hold nothing of an answer."""

from __future__ import annotations

import asyncio
import re
import ssl
import threading
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import quote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials

from raydlio.storage.base import KEPT_OF_OBJECT_BYTES, StorageOptions
from raydlio.storage.objects.aws import obstore_settings
from raydlio.storage.objects.connection import Connection
from raydlio.storage.objects.endpoints import endpoints_of, is_on, proxy_for
from raydlio.storage.objects.google import GOOGLE, google_token, is_anonymous_on_google
from raydlio.storage.objects.transport import in_s3dlios_words, tls_context
from raydlio.units import KIB

_SCRATCH_BYTES = 512 * KIB  # It stays in the CPU's cache.
_MOST_HELPERS = 4  # Each needs the GIL between two reads.
_MOST_ERROR_BYTES = 16 * KIB


class _OfLoop(threading.local):
    def __init__(self) -> None:
        self.scratch = memoryview(bytearray(_SCRATCH_BYTES))
        self.idle: list[Connection] = []


class SocketClient:
    kept_bytes = KEPT_OF_OBJECT_BYTES

    def __init__(self, root: str, endpoint: str, options: StorageOptions) -> None:
        scheme, _, path = root.partition("://")
        self._bucket, self._endpoint = path.partition("/")[0], endpoint
        self._base, self._is_google = f"{scheme}://{self._bucket}/", scheme == "gs"
        self._connect_s = options.deadline_s / 3
        self._own, cores = _OfLoop(), options.cores or 1
        self.helpers = min(cores, _MOST_HELPERS) if cores > 1 else 0
        self._s3: dict[str, Any] = {}
        self.tls: ssl.SSLContext | None = None

    def connect(self) -> None:
        """Finds the address and the keys. Sends nothing to the store."""
        if self._is_google:
            url = f"{''.join(endpoints_of('gs')) or GOOGLE}/{self._bucket}"
        else:
            self._s3 = obstore_settings(self._bucket, self._endpoint)
            in_path = "" if self._s3["virtual_hosted_style_request"] else f"/{self._bucket}"
            url = self._s3["aws_endpoint_url_s3"] + in_path
        self._url = urlsplit(url)
        self.tls = tls_context() if self._url.scheme == "https" else None
        self._request("", {})

    def is_direct(self) -> bool:
        """It knows neither proxies nor redirects."""
        return not (proxy_for(self._url.geturl()) or is_on("S3DLIO_FOLLOW_REDIRECTS"))

    async def body(self, uri: str, offset: int, length: int | None) -> AsyncGenerator[memoryview]:
        span = {} if length is None else {"Range": f"bytes={offset}-{offset + length - 1}"}
        request = self._request(uri.removeprefix(self._base), span)
        connection, problem, is_kept = await self._connection(), "dispatch failure", False
        try:
            status, headers = await connection.ask(request)
            problem, text = "error in the response body", b""
            async for piece in connection.body(headers):
                if status in (200, 206):
                    yield piece
                else:
                    text = (text + piece)[:_MOST_ERROR_BYTES]
            is_kept = headers.get("connection", "").lower() != "close"
        except (OSError, ValueError) as error:
            words = error if isinstance(error, OSError) else "the answer is not HTTP"
            raise RuntimeError(f"{problem}: {words}") from None
        finally:
            if is_kept:
                self._own.idle.append(connection)
            else:
                connection.close()
        if status not in (200, 206):
            code, message = (_field(text, name) for name in (b"Code", b"Message"))
            raise RuntimeError(f"service error: {code} ({message}) HTTP {status}")

    async def _connection(self) -> Connection:
        while self._own.idle:
            if (connection := self._own.idle.pop()).is_usable():
                return connection
            connection.close()
        host, port = self._url.hostname or "", self._url.port or (443 if self.tls else 80)
        try:
            async with asyncio.timeout(self._connect_s):
                return await Connection.open(host, port, self.tls, self._own.scratch)
        except ssl.SSLError as error:
            raise RuntimeError(in_s3dlios_words(error)) from None
        except OSError as error:
            raise RuntimeError(f"client error (Connect): {str(error) or 'no answer'}") from None

    def _request(self, key: str, headers: dict[str, str]) -> bytes:
        path = f"{self._url.path}/{quote(key, errors='surrogateescape')}"
        headers = {"Host": self._url.netloc, **headers}
        if self._is_google and not is_anonymous_on_google():
            headers["Authorization"] = f"Bearer {google_token()['token']}"
        elif not (self._is_google or self._s3["skip_signature"]):
            keys = self._s3["credential_provider"]()
            identity = (keys["access_key_id"], keys["secret_access_key"], keys["token"])
            request = AWSRequest("GET", self._url._replace(path=path).geturl(), headers)
            S3SigV4Auth(ReadOnlyCredentials(*identity), "s3", self._s3["region"]).add_auth(request)
            headers = dict(request.headers)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"GET {path} HTTP/1.1\r\nUser-Agent: raydlio\r\n{lines}\r\n".encode()


def _field(text: bytes, name: bytes) -> str:
    found = re.search(b"<%s>([^<]*)" % name, text)
    return found[1].decode(errors="replace") if found else ""
