"""The storage variables that a host may keep: who it is, its region, and whom it trusts.

None of them chooses the storage. Endpoints come from the driver alone, and so do S3's keys, which
belong to an endpoint, and AWS profiles, which may name one.
"""

import os
from collections.abc import Mapping, Set
from dataclasses import dataclass

_FILES = (
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_CLIENT_CERTIFICATE_PATH",
    "AZURE_FEDERATED_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "S3_ENDPOINT_FILE",
)


@dataclass(frozen=True)
class _Group:
    """Variables that work together. A rank gets all from the driver, or all from its host."""

    portable: tuple[str, ...] = ()
    """With one of these, what the driver has works on any host, given the file that it names."""
    local: tuple[str, ...] = ()
    """A platform gives each pod or machine its own. A token's file has the same path in every pod,
    but the token in it is good only for that pod's role."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.portable, *self.local)


_GROUPS = (
    # Keys outrank these in every SDK, and a profile may need them as its source.
    _Group(
        local=(
            "AWS_ROLE_ARN",
            "AWS_ROLE_SESSION_NAME",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        ),
    ),
    _Group(
        portable=("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH"),
        local=(
            "AZURE_AUTHORITY_HOST",
            "AZURE_CLIENT_CERTIFICATE_PASSWORD",
            "AZURE_CLIENT_ID",
            "AZURE_FEDERATED_TOKEN_FILE",
            "AZURE_TENANT_ID",
        ),
    ),
    _Group(("GOOGLE_APPLICATION_CREDENTIALS",)),
    _Group(("GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES",)),
    _Group(("AWS_REGION", "AWS_DEFAULT_REGION")),
    _Group(("AWS_CA_BUNDLE",)),
    _Group(("AWS_EC2_METADATA_DISABLED",)),
    _Group(("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE")),
    _Group(("AWS_ENDPOINT_URL_STS", "AWS_STS_REGIONAL_ENDPOINTS")),
)


def is_settled_by_host(name: str) -> bool:
    return any(name in group.names for group in _GROUPS)


def settle(sent: Mapping[str, str], chosen: Set[str], own: Mapping[str, str]) -> dict[str, str]:
    """The values for this host, of those that the driver `sent` and its `own`."""
    settled: dict[str, str] = {}
    for group in _GROUPS:
        drivers, hosts = _given(sent, group.names), _given(own, group.names)
        usable = drivers.keys() - missing_files(drivers).keys()
        insists = drivers.keys() & chosen or usable & {*group.portable}
        settled |= drivers if insists or not hosts else hosts
    return settled


def missing_files(variables: Mapping[str, str]) -> dict[str, str]:
    named = _given(variables, _FILES).items()
    return {name: path for name, path in named if not os.path.exists(os.path.expanduser(path))}


def _given(variables: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    """A blank value, as in a template of a .env, says nothing."""
    return {name: variables[name] for name in names if variables.get(name, "").strip()}
