"""The variables that the driver sends to every rank, so that all ranks use the same storage."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from raydlio.config.host_variables import is_settled_by_host, settle
from raydlio.config.masking import MASK, strip_userinfo, userinfo_in
from raydlio.config.schema import WorkloadKeys
from raydlio.config.textfile import read_text
from raydlio.errors import ConfigError

STORAGE_PREFIXES = ("AWS_", "S3DLIO_", "S3_", "AZURE_", "GOOGLE_", "DLIO_")
STORAGE_NAMES = ("STORAGE_LIBRARY", "BUCKET")

# Each storage option's variable, then others that would outrank or contradict it.
OPTION_VARIABLES = {
    "endpoint_url": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "endpoint_uris": ("S3_ENDPOINT_URIS",),
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
}

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HARMLESS_NAME = re.compile(
    r"AWS_(DEFAULT_)?(REGION|PROFILE)|AWS_ENDPOINT_URL(_S3)?|AWS_(CA_BUNDLE|CONFIG_FILE)"
    r"|AWS_(S3_ADDRESSING_STYLE|SHARED_CREDENTIALS_FILE)|S3_ENDPOINT(_URIS|_TEMPLATE|_FILE)?"
    r"|AZURE_STORAGE_(ACCOUNT(_NAME)?|ENDPOINT)|GOOGLE_CLOUD_PROJECT|BUCKET|STORAGE_LIBRARY"
    r"|DLIO_(LOG_LEVEL|DATA_GEN|BUCKET|STORAGE_LIBRARY|STORAGE_TYPE|OUTPUT_FOLDER)"
    r"|(LD_LIBRARY_|PYTHON)?PATH|SSL_CERT_(FILE|DIR)|RUST_LOG|(?i:https?_proxy|no_proxy)"
)
_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASS|PWD|CREDENTIAL|SAS|AUTH|CONNECTION", re.I)
_PASSWORD_NAME = re.compile(r"SECRET|PASSW|PASSPHRASE|PWD", re.I)
_TUNING_VALUE = re.compile(r"[0-9]{1,6}|true|false|yes|no|on|off", re.I)
# Removing shorter text from a message would garble it: think of a value such as `1`.
_SHORTEST_SECRET = 4
_SHORTEST_UNKNOWN = 8


def is_storage_variable(name: str) -> bool:
    return name.startswith(STORAGE_PREFIXES) or name in STORAGE_NAMES


@dataclass(frozen=True, repr=False)
class Environment:
    values: Mapping[str, str] = field(default_factory=dict, hash=False)
    chosen: frozenset[str] = frozenset()
    """The names that the user gave for this job. The driver's process merely had the others."""
    withheld: frozenset[str] = frozenset()
    """Secrets that reach the ranks in another way, and that `redact` removes too."""

    def __repr__(self) -> str:
        return f"Environment({self.masked()})"

    def masked(self) -> dict[str, str]:
        """Every name, with its value only where that is known to be harmless."""
        return {
            name: re.sub(r"\?[^,]*", "", strip_userinfo(value))
            if _is_harmless(name, value)
            else MASK
            for name, value in sorted(self.values.items())
        }

    def redact(self, text: str) -> str:
        """The text without any secret value, plain or as URLs, JSON and `repr` escape it."""
        forms = {
            form
            for secret in self._secrets()
            if len(secret) >= _SHORTEST_SECRET
            for form in (
                secret,
                quote(secret, safe=""),
                json.dumps(secret)[1:-1],
                repr(secret)[1:-1],
            )
        }
        for form in sorted(forms, key=lambda form: (-len(form), form)):
            text = text.replace(form, MASK)
        return text

    def for_every_host(self) -> dict[str, str]:
        """Without those in whose place a host may keep its own."""
        return {name: value for name, value in self.values.items() if not is_settled_by_host(name)}

    def apply(self) -> None:
        """Make these the process's storage variables, beside those that a host may keep.

        Call it before importing s3dlio.
        """
        wanted = self.for_every_host() | settle(self.values, self.chosen, os.environ)
        for name in list(os.environ):
            if is_storage_variable(name) and name not in wanted:
                del os.environ[name]
        os.environ.update(wanted)

    def _secrets(self) -> Iterator[str]:
        yield from self.withheld
        for name, value in self.values.items():
            yield from _secrets_within(value)
            if _is_harmless(name, value):
                continue
            is_path = value.startswith(("/", "./", "~/"))
            if _SECRET_NAME.search(name) or (len(value) >= _SHORTEST_UNKNOWN and not is_path):
                yield value


def secrets_of_argument(name: str, value: str) -> Iterator[str]:
    """Unlike a variable's, an argument's value is shown unless it looks like a secret: `key=jpg`
    and `max_tokens=512` do not."""
    yield from filter(None, _secrets_within(value))
    is_named_so = _SECRET_NAME.search(re.sub(r"(?i)token(izer|s)", "", name))
    if _PASSWORD_NAME.search(name) or (is_named_so and len(value) >= _SHORTEST_UNKNOWN):
        yield value


def _secrets_within(value: str) -> Iterator[str]:
    for userinfo in userinfo_in(value):
        password = userinfo.partition(":")[2]
        yield from (userinfo, password, unquote(password))
    # Parts of a connection string or a signed URL turn up alone in error messages.
    yield from re.findall(r"(?i)(?:key|sig|signature|token)=([^;&,]+)", value)
    yield from re.findall(r"(?i)(?:password|passwd|pwd|secret)\s*[=:]\s*([^;&,\s]+)", value)
    yield from re.findall(r"(?i)\b(?:bearer|authorization:\s*basic)\s+(\S+)", value)


def _is_harmless(name: str, value: str) -> bool:
    if _HARMLESS_NAME.fullmatch(name):
        # Credentials that are not in a URL's usual place cannot be cut out.
        return "@" not in strip_userinfo(value)
    is_setting = is_storage_variable(name) and not _SECRET_NAME.search(name)
    return is_setting and bool(_TUNING_VALUE.fullmatch(value))


def collect_environment(
    *,
    exports: Sequence[str] | Mapping[str, str] = (),
    env_file: str | os.PathLike[str] | None = None,
    workload: WorkloadKeys | None = None,
) -> Environment:
    """Weakest first: the `.env`, this process's variables, `exports`, the storage options."""
    if env_file is None and os.path.isfile(".env"):
        env_file = ".env"
    values = {} if env_file is None else read_env_file(env_file)
    chosen = {name for name, value in values.items() if value}
    for name, value in os.environ.items():
        if is_storage_variable(name) or name in values:
            values[name] = value or values.get(name, "")
    exported = _exported(exports, {**os.environ, **values})
    values |= exported
    for option, (name, *rivals) in OPTION_VARIABLES.items():
        if given := workload and getattr(workload.storage.storage_options, option):
            text = given if isinstance(given, str) else ",".join(given)
            values |= dict.fromkeys([name, *(rival for rival in rivals if rival in values)], text)
    return Environment(dict(sorted(values.items())), frozenset(chosen | exported.keys()))


def read_env_file(path: str | os.PathLike[str]) -> dict[str, str]:
    """Values are literal: a secret may hold `${`."""
    from dotenv.parser import parse_stream

    values = {}
    for binding in parse_stream(io.StringIO(read_text(path, "environment file"))):
        source = binding.original.string
        if binding.key and binding.value is not None and _NAME.fullmatch(binding.key):
            values[binding.key] = binding.value
        elif binding.error or (binding.key and source.split() != ["export", binding.key]):
            line = binding.original.line + source.removesuffix(source.lstrip()).count("\n")
            raise ConfigError(
                f"{path}, line {line}: not NAME=value",
                "Check the name and that each quote is closed. A comment begins with #.",
            )
    return values


def _exported(
    exports: Sequence[str] | Mapping[str, str], known: Mapping[str, str]
) -> dict[str, str]:
    if isinstance(exports, Mapping):
        exports = [f"{name}={value}" for name, value in exports.items()]
    values = {}
    for position, word in enumerate([exports] if isinstance(exports, str) else exports, 1):
        name, has_value, value = word.partition("=")
        if not _NAME.fullmatch(name) or "\0" in value:
            raise ConfigError(
                f"-x number {position} is not NAME or NAME=VALUE",
                "A name has only letters, digits and _. Give one -x for each variable.",
            )
        if not has_value and name not in known:
            # `-x $SECRET` in place of `-x SECRET` puts the value where the name should be.
            shown = Environment({k: v for k, v in known.items() if v == name}).redact(name)
            raise ConfigError(
                f"-x {shown}: no such variable is set", f"Export it, or write -x {shown}=VALUE."
            )
        values[name] = value if has_value else known[name]
    return values
