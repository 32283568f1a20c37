"""Sets up s3dlio, which has one client per process and takes its settings from the environment."""

from __future__ import annotations

import math
import os
import threading
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from raydlio.errors import ConfigError, StorageError
from raydlio.storage.base import StorageOptions

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_PART_ATTEMPTS = 5
_lock = threading.Lock()
_first: Client | None = None


@dataclass(frozen=True)
class Client:
    s3dlio: Any
    endpoint: str
    """The S3 endpoint, or nothing for Amazon's own."""
    retries_itself: bool


def connect(root: str, options: StorageOptions) -> Client:
    """Sends nothing: s3dlio connects at the first request."""
    global _first
    is_s3 = root.startswith("s3://")
    endpoint = choose_endpoint(options.rank)
    if is_s3:
        _require_credentials(root)
    with _lock:
        if _first is None:
            for name, value in _settings(endpoint, options).items():
                os.putenv(name, value)  # `os.environ` stays the user's, to report and to forward.
            import s3dlio

            _first = Client(s3dlio, endpoint, options.large_writes)
    if is_s3 and endpoint != _first.endpoint and _first.endpoint not in _listed_endpoints():
        raise StorageError(
            f"{root}: this process already uses {_first.endpoint or 'Amazon S3'}, "
            f"and s3dlio cannot change to {endpoint or 'Amazon S3'}",
            "Use a new process for each endpoint.",
        )
    return _first


def choose_endpoint(rank: int) -> str:
    if listed := _listed_endpoints():
        return listed[rank % len(listed)]
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        if url := os.environ.get(name, "").strip():
            return _checked(name, url)
    return ""


def _listed_endpoints() -> list[str]:
    urls = os.environ.get("S3_ENDPOINT_URIS", "").replace(",", " ").split()
    return [_checked("S3_ENDPOINT_URIS", url) for url in urls]


def _checked(name: str, url: str) -> str:
    hint = "Write it as http://host:port or https://host:port, with a path if the server has one."
    if "@" in url or "?" in url:
        raise ConfigError(
            f"{name} holds a user name or a query, which S3 does not use",
            f"{hint} Keys belong in {' and '.join(_KEYS)}.",
        )
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/")
    except ValueError:
        pass
    raise ConfigError(f"{name}: {url!r} is not the URL of an endpoint", hint)


def _require_credentials(root: str) -> None:
    if missing := [name for name in _KEYS if not os.environ.get(name, "").strip()]:
        raise StorageError(
            f"{root}: no credentials: {' and '.join(missing)} must be set",
            "Put the keys in the launching machine's .env, or export them there. "
            "s3dlio uses neither profiles nor instance roles.",
        )


def _settings(endpoint: str, options: StorageOptions) -> dict[str, str]:
    # s3dlio's timeout spans its own retries. Without those, leave time for one more attempt.
    timeout_s = options.deadline_s + 1 if options.large_writes else options.deadline_s / 2
    defaults = {
        "S3DLIO_OPERATION_TIMEOUT_SECS": str(math.ceil(timeout_s)),
        "S3DLIO_CONNECT_TIMEOUT_SECS": str(math.ceil(min(20, options.deadline_s / 3))),
        # Otherwise each GET follows a HEAD, and is split into ranges that nobody asked for.
        "S3DLIO_ENABLE_RANGE_OPTIMIZATION": "0",
        # Otherwise an unset region is asked of a metadata address, which may never answer.
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    settings = {name: os.environ.get(name) or value for name, value in defaults.items()}
    settings["S3DLIO_MAX_RETRY_ATTEMPTS"] = str(_PART_ATTEMPTS if options.large_writes else 1)
    settings["S3DLIO_LOAD_DOTENV"] = "0"  # A .env on this host plays no part.
    if endpoint:
        # The bucket is appended as it is, so a path must end in a slash.
        settings["AWS_ENDPOINT_URL_S3"] = f"{endpoint}/"
    if os.environ.get("AWS_REGION") == "":  # A blank line of a .env template.
        settings["AWS_REGION"] = os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return settings
