"""The hosts of a run, from `--hosts` or a hostfile of Open MPI or Hydra."""

import ipaddress
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from raydlio.config.textfile import read_text
from raydlio.errors import ConfigError

AUTO = "auto"

# Names reach ssh's command line, so nothing here may read as an option or as shell.
_WORD = r"\w[\w.-]*"
_HOST = re.compile(
    rf"(?:(?P<label>\w[\w./-]*={_WORD})"
    rf"|(?P<ssh>ssh://)?(?P<user>{_WORD}@)?(?:(?P<name>{_WORD})|\[(?P<address>[\w:.%]+)\])"
    r"(?(ssh):(?P<port>[^:]*)))"
    r"(?::(?P<slots>[^:]*))?",
    re.ASCII,
)
_COMMENT = re.compile(r"(#|(?<!ssh:)//).*|/\*(?s:.*?)(?P<end>\*/|\Z)")
_SLOTS = ("slots", "cpu", "count")
_KEYS = {
    **dict.fromkeys(_SLOTS, "slots"),
    **{key: "max_slots" for word in _SLOTS for key in (f"max_{word}", f"{word}_max")},
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    "port": "port",
}
_REFUSED_KEYS = {
    "binding": "choose the CPUs with --bind-to and --map-by",
    "ifhn": "choose the network with --interface",
    "boards sockets cores sockets_per_board cores_per_socket": "each host finds its own CPUs",
}
_HOSTS_HINT = "Write a,b or a:5,b:4; a host is a name, user@name, [an IPv6 address] or label=value."
_HOSTFILE_HINT = (
    "Write one host a line: `name`, `name:4` or `name slots=4`. "
    "max_slots=, user= and port= may follow."
)


@dataclass(frozen=True)
class HostSlots:
    name: str
    """A name, an address without brackets, `user@host`, or a `key=value` label selector."""
    slots: int | None = None
    """Its ranks; None leaves the number to the plan."""
    port: int | None = None
    """That of its ssh server."""

    @property
    def is_label(self) -> bool:
        """A label selector stands for any number of hosts."""
        return "=" in self.name

    @property
    def login(self) -> str:
        """The host as `--hosts` takes it, without a count."""
        if self.port is None:
            return self.name
        user, at, host = self.name.rpartition("@")
        return f"ssh://{user}{at}{f'[{host}]' if ':' in host else host}:{self.port}"


@dataclass(frozen=True)
class HostEntry(HostSlots):
    """One mention of a host, with all that an MPI launcher reads from it."""

    max_slots: int | None = None
    """The most ranks that it takes, even if oversubscribed."""
    slot_per: str | None = None
    """In place of `slots`: one for each CPU (`AUTO`), or for each object such as `socket`."""


def parse_hosts(hosts: str | Sequence[str]) -> tuple[HostSlots, ...]:
    return _with_numbers(list_entries(hosts))


def read_hostfile(path: str | os.PathLike[str]) -> tuple[HostSlots, ...]:
    return _with_numbers(file_entries(path))


def list_entries(hosts: str | Sequence[str]) -> tuple[HostEntry, ...]:
    """In the order given, repeats included. A host with no slots is left out."""
    text = hosts if isinstance(hosts, str) else ",".join(hosts)
    words = text.replace(",", " ").split()
    try:
        entries = tuple(entry for entry in map(_host, words) if entry.slots != 0)
    except ValueError as error:
        raise ConfigError(str(error), _HOSTS_HINT) from None
    if not entries and (isinstance(hosts, str) or hosts):
        fault = "has no host with a slot" if words else "is empty"
        raise ConfigError(f"The list of hosts {fault}", _HOSTS_HINT)
    return entries


def file_entries(path: str | os.PathLike[str]) -> tuple[HostEntry, ...]:
    """As `list_entries`, from a hostfile."""

    def line_ends(comment: re.Match[str]) -> str:
        if comment["end"] == "":
            number = comment.string.count("\n", 0, comment.start()) + 1
            raise ConfigError(f"{path}, line {number}: a comment never ends", "Close it with */.")
        return " " + "\n" * comment[0].count("\n")

    entries, text = [], _COMMENT.sub(line_ends, read_text(path, "hostfile"))
    for number, line in enumerate(text.split("\n"), 1):
        words = re.sub(r"(?<!\s)\s*=\s*", "=", line).split()
        try:
            entries += [_hostfile_line(*words)] if words else []
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}", _HOSTFILE_HINT) from None
    if not (usable := tuple(entry for entry in entries if entry.slots != 0)):
        raise ConfigError(f"{path} names no host{' with a slot' * bool(entries)}", _HOSTFILE_HINT)
    return usable


def merged(entries: Iterable[HostEntry]) -> tuple[HostEntry, ...]:
    """Each host once. As in Open MPI, each mention of a host adds its slots, or one."""
    hosts: dict[str, HostEntry] = {}
    for entry in entries:
        identity = entry.name if entry.is_label else entry.name.lower()
        if earlier := hosts.get(identity):
            if entry.port and earlier.port not in (None, entry.port):
                hint = "Give each machine a name of its own, such as an alias in ~/.ssh/config."
                raise ConfigError(f"{entry.name} has two different ports", hint)
            slot_per = earlier.slot_per or entry.slot_per
            entry = HostEntry(
                earlier.name,
                slots=None if slot_per else (earlier.slots or 1) + (entry.slots or 1),
                port=earlier.port or entry.port,
                max_slots=max(earlier.max_slots or 0, entry.max_slots or 0) or None,
                slot_per=slot_per,
            )
        hosts[identity] = entry
    return tuple(hosts.values())


def _with_numbers(entries: Sequence[HostEntry]) -> tuple[HostSlots, ...]:
    if entry := next((entry for entry in entries if entry.slot_per), None):
        raise ConfigError(
            f"{entry.name} has `auto` slots, which only mpirun and exec count",
            f"Give the number of its ranks, such as {entry.name}:8, or no count.",
        )
    return tuple(HostSlots(host.name, host.slots, host.port) for host in merged(entries))


def _hostfile_line(first: str, *settings: str) -> HostEntry:
    if first.lower() == "rank" and settings and re.match(r"\d+=", settings[0]):
        raise ValueError("this is a rankfile; place ranks with --map-by, --rank-by and --bind-to")
    host = _host(first)
    user, _, name = host.name.rpartition("@")
    inline = {"slots": host.slot_per or host.slots, "user": user or None, "port": host.port}
    values = {key: str(value) for key, value in inline.items() if value is not None}
    for setting in settings:
        typed, _, value = setting.partition("=")
        key = _key(typed, host.name)
        if values.setdefault(key, value) != value:
            raise ValueError(f"{host.name} has two different values of {key}")
    if host.is_label and values.keys() & {"user", "port"}:
        raise ValueError(f"{host.name} is a label, which has no user or port")
    if "user" in values:
        if not re.fullmatch(_WORD, values["user"], re.ASCII):
            raise ValueError(f"the user of {name} is not a login name")
        name = f"{values['user']}@{name}"
    most = _count(values["max_slots"], name) if "max_slots" in values else None
    entry = _entry(name, values.get("slots", values.get("max_slots")), values.get("port"))
    if most is not None and (entry.slots or 0) > most:
        raise ValueError(f"{host.name} has more slots than its max_slots")
    return replace(entry, max_slots=most)


def _key(typed: str, host: str) -> str:
    key = typed.lower().replace("-", "_")
    for refused, reason in _REFUSED_KEYS.items():
        if key in refused.split():
            raise ValueError(f"raydlio cannot honour {typed}= after {host}: {reason}")
    if key not in _KEYS:
        raise ValueError(f"{typed[:80]!r} after {host} is not a key of a hostfile")
    return _KEYS[key]


def _host(word: str) -> HostEntry:
    user, at, rest = word.rpartition("@")
    if ":" in user.removeprefix("ssh://"):
        raise ValueError("a host has a password in it; ssh must work with a key")
    if re.match(r"\+[ne]|!?\^", word, re.IGNORECASE):
        raise ValueError(f"{word[:80]!r} picks from another list of hosts; name those to use")
    match = _HOST.fullmatch(f"{user}{at}[{rest}]" if _is_ipv6(rest) else word)
    if not match or (match["address"] and not _is_ipv6(match["address"])):
        raise ValueError(f"{word[:80]!r} is not a host")
    if word.partition("=")[0].lower() in ("slots", "max_slots") and match["label"]:
        raise ValueError(f"{word[:80]!r} is a number of slots, where a host should be")
    name = match["label"] or (match["user"] or "") + (match["name"] or match["address"])
    return _entry(name, match["slots"], match["port"])


def _entry(name: str, slots: str | None, port: str | None) -> HostEntry:
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"the port of {name} must be from 1 to 65535, not {port[:80]!r}")
    entry = HostEntry(name, port=None if port is None else int(port))
    if slots is None:
        return entry
    if slots.lower() in (AUTO, "*"):
        return replace(entry, slot_per=AUTO)
    return replace(entry, slots=_count(slots, name))


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _count(text: str, host: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError(f"the slots of {host} must be a whole number, not {text[:80]!r}")
    return int(text)
