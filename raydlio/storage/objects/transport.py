"""Sends botocore's requests as s3dlio sends its own: same certificates, proxies and redirects."""

from __future__ import annotations

import io
import os
import ssl
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from botocore.awsrequest import AWSResponse
from urllib3.exceptions import HTTPError, NewConnectionError

from raydlio.storage.objects.endpoints import is_on, proxy_with_password
from raydlio.units import MIB

_KEPT_CONNECTIONS = 1024
_MAX_REDIRECTS = 5


def tls_context() -> ssl.SSLContext:
    tls = ssl.create_default_context()
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # It refuses many a private CA.
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        try:
            tls.load_verify_locations(bundle)
        except OSError as error:
            raise RuntimeError(f"CA bundle {bundle}: {error}") from None
    return tls


class Transport:
    def __init__(self, deadline_s: float) -> None:
        self._settings: dict[str, Any] = {
            "ssl_context": tls_context(),
            "maxsize": _KEPT_CONNECTIONS,
            "timeout": deadline_s / 2,
        }
        self._pools: dict[str, urllib3.PoolManager] = {}
        self._follows = is_on("S3DLIO_FOLLOW_REDIRECTS")

    def send(self, request: Any, **_: Any) -> Any:
        body = request.body
        if isinstance(body, bytearray):  # The timeout is for each piece.
            body = [memoryview(body)[at : at + MIB] for at in range(0, len(body), MIB)]
        try:
            answer = self._pool(proxy_with_password(request.url)).urlopen(
                request.method,
                request.url,
                body=body,
                headers=dict(request.headers),
                redirect=self._follows,
                retries=urllib3.Retry(
                    None, 0, 0, _MAX_REDIRECTS, other=0, respect_retry_after_header=False
                ),
            )
        except HTTPError as error:
            raise RuntimeError(in_s3dlios_words(getattr(error, "reason", error))) from None
        content = urllib3.HTTPResponse(io.BytesIO(answer.data), preload_content=False)
        return AWSResponse(request.url, answer.status, answer.headers, content)

    def _pool(self, proxy: str) -> urllib3.PoolManager:
        if proxy not in self._pools:
            self._pools[proxy] = (
                urllib3.ProxyManager(proxy, proxy_headers=_login(proxy), **self._settings)
                if proxy
                else urllib3.PoolManager(**self._settings)
            )
        return self._pools[proxy]


def _login(proxy: str) -> dict[str, str]:
    login = unquote(urlsplit(proxy).netloc.rpartition("@")[0])
    return urllib3.make_headers(proxy_basic_auth=login or None)


def in_s3dlios_words(error: BaseException) -> str:
    error = getattr(error, "original_error", error)  # Of a proxy.
    if isinstance(error, NewConnectionError):
        return f"client error (Connect): {error}"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"invalid peer certificate: {error}"
    if "WRONG_VERSION_NUMBER" in str(error):
        return f"corrupt message: {error}"
    return f"dispatch failure: {error}"
