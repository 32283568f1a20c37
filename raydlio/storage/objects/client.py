"""Sets up s3dlio, which has one client per process and takes its settings from the environment."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from raydlio.errors import ConfigError, StorageError
from raydlio.imports import hidden_modules
from raydlio.storage.base import StorageOptions
from raydlio.storage.heap import reuse_large_buffers
from raydlio.storage.objects.aws import is_virtual_hosted
from raydlio.storage.objects.endpoints import choose_endpoint, endpoints, is_anonymous, proxy_for

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_lock = threading.Lock()
_first: Client | None = None


@dataclass(frozen=True)
class Client:
    s3dlio: Any
    """The module, or `ObstoreCalls` in its place."""
    endpoint: str
    """The S3 endpoint, or nothing for Amazon's own."""


def connect(root: str, options: StorageOptions) -> Client:
    """Sends nothing: s3dlio connects at the first request."""
    global _first
    is_s3 = root.startswith("s3://")
    if options.cores:  # A rank. Any other process may be a user's own.
        reuse_large_buffers()
    try:
        endpoint = choose_endpoint(options.rank)
    except ConfigError:
        if is_s3:
            raise
        endpoint = ""
    if is_s3:
        _require_both_keys_or_none(root)
    is_virtual = is_s3 and is_virtual_hosted(root.split("/")[2], endpoint)
    if root.startswith("gs://") or is_virtual or (is_s3 and is_anonymous()):
        from raydlio.storage.objects.obstore_calls import ObstoreCalls

        return Client(ObstoreCalls(root, endpoint, options), endpoint)
    with _lock:
        if _first is None:
            for name, value in _settings(endpoint, options).items():
                os.putenv(name, value)  # `os.environ` stays the user's, to report and to forward.
            _first = Client(_import_s3dlio(), endpoint)
    if is_s3 and endpoint != _first.endpoint and _first.endpoint not in endpoints():
        raise StorageError(
            f"{root}: this process already uses {_first.endpoint or 'Amazon S3'}, "
            f"and s3dlio cannot change to {endpoint or 'Amazon S3'}",
            "Use a new process for each endpoint.",
        )
    return _first


def _import_s3dlio() -> Any:
    """Without its loaders, which import PyTorch where installed: seconds and hundreds of MB."""
    if "s3dlio" in sys.modules:
        return sys.modules["s3dlio"]
    with hidden_modules("s3dlio.torch", "s3dlio.jax_tf"):
        import_module("s3dlio")
    # A user's own import then gets the whole package, around the same native module.
    return sys.modules.pop("s3dlio")


def s3_proxy(rank: int) -> str:
    """The proxy that this process would reach S3 through, if it is set up for S3 at all."""
    with contextlib.suppress(ConfigError):
        if all(map(os.environ.get, _KEYS)) or os.environ.get("AWS_PROFILE") or endpoints():
            return proxy_for(choose_endpoint(rank))
    return ""


def _require_both_keys_or_none(root: str) -> None:
    missing = [name for name in _KEYS if not os.environ.get(name, "").strip()]
    if len(missing) == 1 and not is_anonymous():
        raise StorageError(
            f"{root}: no credentials: {missing[0]} must be set",
            "Put both keys in the launching machine's .env, or export them there. "
            "To use a profile or a role, set neither.",
        )


def _settings(endpoint: str, options: StorageOptions) -> dict[str, str]:
    defaults = {
        # This leaves time for one more attempt.
        "S3DLIO_OPERATION_TIMEOUT_SECS": str(math.ceil(options.deadline_s / 2)),
        "S3DLIO_CONNECT_TIMEOUT_SECS": str(math.ceil(min(20, options.deadline_s / 3))),
        # Otherwise each GET follows a HEAD, and is split into ranges that nobody asked for.
        "S3DLIO_ENABLE_RANGE_OPTIMIZATION": "0",
    }
    if os.environ.get(_KEYS[0], "").strip():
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
    settings |= {name: os.environ.get(name, "").strip() for name in _KEYS}
    if token := os.environ.get("AWS_SESSION_TOKEN"):
        settings["AWS_SESSION_TOKEN"] = token.strip()
    if endpoint:
        # The bucket is appended as it is, so a path must end in a slash.
        settings["AWS_ENDPOINT_URL_S3"] = f"{endpoint}/"
    if os.environ.get("AWS_REGION") == "":  # A blank line of a .env template.
        settings["AWS_REGION"] = os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return settings
