"""The AWS settings that all client libraries follow: the form of addresses, and the keys."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import re
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from raydlio.errors import ConfigError, StorageError
from raydlio.storage.objects.endpoints import choose_endpoint, endpoints, is_anonymous, proxy_for

_STYLE = "AWS_S3_ADDRESSING_STYLE"
KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
# obstore asks again five minutes before the end, and botocore renews keys ten before theirs.
_KEYS_LAST = timedelta(minutes=6)


def require_both_keys_or_none(root: str) -> None:
    missing = [name for name in KEYS if not os.environ.get(name, "").strip()]
    if len(missing) == 1 and not is_anonymous():
        raise StorageError(
            f"{root}: no credentials: {missing[0]} must be set",
            "Put both keys in the launching machine's .env, or export them there. "
            "To use a profile or a role, set neither.",
        )


def s3_proxy(rank: int) -> str:
    """The proxy that this process would reach S3 through, if it is set up for S3 at all."""
    with contextlib.suppress(ConfigError):
        if all(map(os.environ.get, KEYS)) or os.environ.get("AWS_PROFILE") or endpoints():
            return proxy_for(choose_endpoint(rank))
    return ""


def is_virtual_hosted(bucket: str, endpoint: str) -> bool:
    """Whether the settings ask for `bucket.host`, and that is a name that can work."""
    name, style = _STYLE, os.environ.get(_STYLE, "").strip().lower()
    if not style:
        name, style = "the AWS profile's s3.addressing_style", _style_of_profile()
    if style not in ("auto", "path", "virtual"):
        raise ConfigError(f"{name} is {style!r}", "Use virtual, path or auto.")
    parts = urlsplit(endpoint)
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(parts.hostname or "")
        return False
    # A certificate for `*.host` covers no name with a dot.
    label = r"[a-z0-9.-]+" if parts.scheme == "http" else r"[a-z0-9-]+"
    is_express = bucket.endswith("--x-s3")  # The SDKs find such a bucket's address themselves.
    return style == "virtual" and bool(re.fullmatch(label, bucket)) and not is_express


def _style_of_profile() -> str:
    path = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config")
    if not os.path.isfile(path):
        return "auto"
    from botocore.configloader import load_config
    from botocore.exceptions import ConfigParseError

    try:
        profiles = load_config(path)["profiles"]
    except ConfigParseError as error:
        raise ConfigError(str(error), "Correct it, or name another in AWS_CONFIG_FILE.") from None
    s3 = profiles.get(os.environ.get("AWS_PROFILE") or "default", {}).get("s3")
    return str(s3.get("addressing_style", "auto")) if isinstance(s3, dict) else "auto"


def aws_session(*, signed: bool) -> Any:
    """A botocore session. It follows the same chain of credentials as s3dlio's AWS SDK."""
    from botocore.session import Session

    # Without keys to find, a profile that this host lacks must not be an error.
    session = Session(None if signed else {"profile": (None, None, None, None)})
    session.register_component("data_loader", _data_loader())
    # A key that was pasted, or read from a file, often ends in a line break.
    names = (*KEYS, "AWS_SESSION_TOKEN")
    key, secret, token = (os.environ.get(name, "").strip() or None for name in names)
    if key and secret:
        session.set_credentials(key, secret, token)
    if region := os.environ.get("AWS_REGION"):
        session.set_config_variable("region", region)
    return session


@functools.cache
def _data_loader() -> Any:
    """Reading botocore's description of S3 takes a fifth of a second, so all sessions share it."""
    from botocore.loaders import create_loader

    return create_loader()


def obstore_settings(bucket: str, endpoint: str) -> dict[str, Any]:
    """The address and the keys that the SDK would use. obstore itself knows no profiles."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError
    from botocore.utils import IMDSRegionProvider

    session = aws_session(signed=not is_anonymous())
    try:
        region = session.get_config_variable("region")
        if not (region or endpoint or is_anonymous() or os.environ.get(KEYS[0], "").strip()):
            region = IMDSRegionProvider(session).provide()  # As s3dlio's SDK does for a role.
            session.set_config_variable("region", region)
        region = region or "us-east-1"
        if not endpoint:
            client = session.create_client("s3", config=Config(signature_version=UNSIGNED))
            endpoint = client.meta.endpoint_url.rstrip("/")
    except BotoCoreError as error:
        raise RuntimeError(f"credentials: {error}") from None
    if is_virtual := is_virtual_hosted(bucket, endpoint):
        endpoint = endpoint.replace("://", f"://{bucket}.", 1)
    return {
        # Under any other name, it would lose to the variable of this one.
        "aws_endpoint_url_s3": endpoint,
        "virtual_hosted_style_request": is_virtual,
        "region": region,
        "skip_signature": is_anonymous(),
        "credential_provider": functools.partial(_current_keys, session),
    }


def _current_keys(session: Any) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        if not (credentials := session.get_credentials()):
            raise RuntimeError("Unable to locate credentials")
        keys = credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise RuntimeError(f"credentials: {error}") from None
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + _KEYS_LAST,
    }
