"""Google's application default credentials, for every request to gs://."""

from __future__ import annotations

import functools
import os
import threading
from datetime import UTC
from typing import Any

from raydlio.storage.objects.endpoints import is_on

GOOGLE = "https://storage.googleapis.com"
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
_lock = threading.Lock()


def is_anonymous_on_google() -> bool:
    """An emulator takes no credentials, in Google's own libraries too."""
    emulators = ("STORAGE_EMULATOR_HOST", "GCS_ENDPOINT_URL")
    return is_on("GOOGLE_SKIP_SIGNATURE") or any(map(os.environ.get, emulators))


def google_token() -> dict[str, Any]:
    """A valid access token, in the form that obstore takes."""
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.auth.transport.requests import Request

    try:
        with _lock:
            if not (credentials := _credentials()).valid:
                credentials.refresh(Request())
    except (GoogleAuthError, ValueError) as error:
        if isinstance(error, TransportError) or getattr(error, "retryable", False):
            raise RuntimeError(f"Google's token service failed: {error}") from None
        raise RuntimeError(f"Google's credentials: {error}") from None
    expiry = credentials.expiry
    return {"token": credentials.token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}


@functools.cache
def _credentials() -> Any:
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import GoogleAuthError

    path = os.environ.get(_FILE)
    if path and not os.path.exists(path):
        raise RuntimeError(f"Google's credentials file is not on this host: {_FILE}={path}")
    try:
        # Given the scopes here, it would ask another of Google's services for the project's name.
        credentials = google.auth.default()[0]
    except (GoogleAuthError, ValueError, TypeError, AttributeError, KeyError, OSError) as error:
        if path:  # A file of the wrong shape may raise any of these.
            raise RuntimeError(f"Google's credentials file {path} is unusable: {error}") from None
        raise
    return with_scopes_if_required(credentials, [_SCOPE])  # type: ignore[no-untyped-call]
