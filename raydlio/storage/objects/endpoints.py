"""Which S3 endpoint a rank uses, and through which proxy, by the variables of its process."""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import math
import os
import re
from urllib.parse import urlsplit

from raydlio.config.masking import strip_userinfo
from raydlio.config.textfile import read_text
from raydlio.errors import ConfigError

_AMAZON = "https://s3.amazonaws.com"
_RANGE = re.compile(r"\{([0-9]{1,9})\.\.\.([0-9]{1,9})\}")
_MAX_ENDPOINTS = 65_536
_VARIABLES = {
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_BLOB_ENDPOINT_URL"),
    "gs": ("GOOGLE_BASE_URL", "GCS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"),
}


def choose_endpoint(rank: int) -> str:
    """This rank's S3 endpoint. Empty for Amazon's own."""
    urls = endpoints()
    return urls[rank % len(urls)] if urls else ""


def endpoints() -> list[str]:
    """The S3 endpoints in the first variable that names any.

    The last three variables are mlpstorage's. Ignoring them would send the requests to Amazon.
    """
    for name, parse in (
        ("S3_ENDPOINT_URIS", _listed),
        ("AWS_ENDPOINT_URL_S3", _single),
        ("AWS_ENDPOINT_URL", _single),
        ("S3_ENDPOINT_TEMPLATE", _expanded),
        ("S3_ENDPOINT_FILE", _in_file),
        ("S3_ENDPOINT", _single),
    ):
        if (text := os.environ.get(name, "").strip()) and (urls := parse(text)):
            return [_checked(name, url) for url in urls]
    return []


def proxy_for(endpoint: str) -> str:
    """The proxy, without its password, that s3dlio sends this endpoint's requests through."""
    return strip_userinfo(proxy_with_password(endpoint or _AMAZON))


def proxy_with_password(url: str) -> str:
    parts = urlsplit(url)
    proxy = _either_case(f"{parts.scheme}_proxy") or _either_case("all_proxy")
    exempt = _listed(_either_case("no_proxy").lower())
    if not proxy or any(_covers(entry, parts.hostname or "") for entry in exempt):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _either_case(name: str) -> str:
    return os.environ.get(name.upper(), os.environ.get(name, "")).strip()


def _covers(entry: str, host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        with contextlib.suppress(ValueError):
            return address in ipaddress.ip_network(entry, strict=False)
        return False  # Not even `*` exempts an address.
    return entry == "*" or f".{host}".endswith(f".{entry.removeprefix('.')}")


def _single(text: str) -> list[str]:
    return [text]


def _listed(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _expanded(template: str) -> list[str]:
    """`http://node{01...12}:9000`"""
    bounds = _RANGE.findall(template)
    ranges = [range(int(first), int(last) + 1) for first, last in bounds]
    has_stray_brace = re.search("[{}]", _RANGE.sub("", template))
    if has_stray_brace or not 0 < math.prod(map(len, ranges)) <= _MAX_ENDPOINTS:
        raise ConfigError(
            f"S3_ENDPOINT_TEMPLATE does not stand for 1 to {_MAX_ENDPOINTS:,} endpoints",
            "Write a range with three dots, lowest first: http://10.0.0.{1...8}:9000.",
        )
    pattern = _RANGE.sub(lambda found: f"{{:0{len(found[1])}}}", template)
    return [pattern.format(*numbers) for numbers in itertools.product(*ranges)]


def _in_file(path: str) -> list[str]:
    lines = read_text(path, "S3_ENDPOINT_FILE").splitlines()
    if urls := [url for line in lines for url in _listed(line.partition("#")[0])]:
        return urls
    raise ConfigError(f"S3_ENDPOINT_FILE {path} names no endpoint", "Write one URL a line.")


def _checked(name: str, url: str) -> str:
    hint = "Write it as http://host:port or https://host:port, with a path if the server has one."
    if "@" in url or "?" in url:
        raise ConfigError(
            f"{name} holds a user name or a query, which S3 does not use",
            f"{hint} Keys belong in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/")
    except ValueError:
        pass
    raise ConfigError(f"{name}: {url!r} is not the URL of an endpoint", hint)


def endpoints_of(scheme: str) -> tuple[str, ...]:
    """The servers that the variables name for this store, without any password or token."""
    if scheme == "s3":
        return tuple(endpoints())
    urls = (os.environ.get(name, "").strip() for name in _VARIABLES.get(scheme, ()))
    return tuple(strip_userinfo(url).partition("?")[0].rstrip("/") for url in urls if url)[:1]


def is_anonymous() -> bool:
    """Whether S3 requests go unsigned. The variable is GDAL's, since the AWS SDKs have none."""
    return is_on("AWS_NO_SIGN_REQUEST")


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "y", "on")
