"""Flattens one layer of settings (a file, a preset, a set of overrides) into checked keys."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from raydlio.config.distribution import Distribution
from raydlio.config.environment import OPTION_VARIABLES
from raydlio.config.origin import variable
from raydlio.config.parsing import keys
from raydlio.config.parsing.scalars import shown
from raydlio.config.parsing.values import BadValue, convert, is_secret
from raydlio.config.yamltext import DEEPEST, LocatedMap, parse_inline
from raydlio.errors import ConfigError

_VARIABLE = re.compile(r"\$\{(?:oc\.env:\s*(\w+)\s*(?:,([^${}]*))?|([A-Z_][A-Z0-9_]*))\}")


@dataclass(frozen=True)
class Entry:
    key: str
    """In its current spelling."""
    spelt: str
    value: Any
    where: str
    """The file and line, or empty."""

    def error(self, cause: str, hint: str = "") -> ConfigError:
        return ConfigError(f"{self.where}: {cause}" if self.where else cause, hint)


def read_entries(mapping: Mapping[str, Any]) -> dict[str, Entry]:
    if not isinstance(mapping, Mapping):
        raise ConfigError(
            f"A workload's settings must be a map, not {shown(mapping)}",
            'For example: {"dataset.num_files_train": 1000}.',
        )
    entries: dict[str, Entry] = {}
    for entry in map(_converted, _flatten(mapping, "")):
        first = entries.setdefault(entry.key, entry)
        if first.value != entry.value:
            place = f" ({first.where.rpartition(', ')[2]})" if first.where else ""
            raise entry.error(
                f"{entry.spelt} and {first.spelt}{place} are the same setting, and disagree",
                f"Keep one of them, as {entry.key}.",
            )
    return entries


def _flatten(mapping: Mapping[str, Any], prefix: str) -> Iterator[Entry]:
    for name, value in mapping.items():
        spelt = f"{prefix}{name}"
        key = keys.current_spelling(spelt)
        where = mapping.where[name] if isinstance(mapping, LocatedMap) else ""
        entry = Entry(key, spelt, value, where)
        if isinstance(value, Distribution):
            value = {"type": value.type, **value.parameters}
        is_section = key in keys.SECTIONS or not key
        if is_section and isinstance(value, str) and value.startswith("{"):
            value = parse_inline(value)
        if spelt.count(".") > DEEPEST:
            raise entry.error(f"{spelt[:80]}... is nested over {DEEPEST} deep")
        if isinstance(value, Mapping) and (is_section or keys.is_ignored(key)):
            yield from _flatten(value, f"{spelt}.")
        elif key in keys.KINDS or key in keys.NOT_FOLLOWED or keys.is_ignored(key):
            yield entry
        elif key == "model" and isinstance(value, str):
            yield Entry("model.name", spelt, value, where)
        elif key == "defaults":
            _check_composes_nothing(entry)
        elif not is_section:
            raise _unknown(entry)
        elif value is not None:
            raise entry.error(
                f"{spelt} is a section, and takes no value of its own",
                f"Set one of its keys: {', '.join(keys.keys_under(key))}.",
            )


def _check_composes_nothing(entry: Entry) -> None:
    """Hydra's `defaults` list brings in other files, whose keys would be silently missing."""
    items = entry.value if isinstance(entry.value, list) else [entry.value]
    if any(item != "_self_" and "hydra/" not in str(item) for item in items):
        raise entry.error(
            "defaults names other files, and raydlio reads only this one",
            "Put their keys in this file, or pass the config.yaml that Hydra saved for a run.",
        )


def _unknown(entry: Entry) -> ConfigError:
    nearest = keys.nearest_key(entry.key)
    section = entry.key.rpartition(".")[0]
    section = section if section in keys.SECTIONS else ""
    listed = f"{section or 'A workload'} has: {', '.join(keys.keys_under(section))}."
    # What follows a slip such as `key=value` in a file may be a secret.
    name = re.split(r"[=:]", entry.spelt)[0][:80]
    return entry.error(f"unknown key {name}", f"Did you mean {nearest}?" if nearest else listed)


def _converted(entry: Entry) -> Entry:
    if entry.key not in keys.KINDS:
        return entry
    try:
        value = _with_variables(entry.key, entry.value) if entry.where else entry.value
        return replace(entry, value=convert(keys.KINDS[entry.key], value))
    except BadValue as error:
        raise entry.error(f"{entry.spelt} {error}") from None


def _with_variables(key: str, value: Any) -> Any:
    """Fills in `${oc.env:NAME}`, `${oc.env:NAME,default}` and `${NAME}` in a file's value."""
    if isinstance(value, list):
        return [_with_variables(key, item) for item in value]
    if not isinstance(value, str) or "${" not in value:
        return value
    if whole := _VARIABLE.fullmatch(value):
        own = OPTION_VARIABLES.get(key.removeprefix("storage.storage_options."), ())
        if (whole[1] or whole[3]) in own[:1] and whole[2] is None:
            # An unset option means just this, and lets the variable come from the .env too.
            return None
    elif is_secret(keys.KINDS[key]):
        return value
    if "${" in _VARIABLE.sub("", value):
        raise BadValue("has a ${...} that is not ${oc.env:NAME}; write the value itself")
    return _VARIABLE.sub(_lookup, value)


def _lookup(reference: re.Match[str]) -> str:
    name, default = reference[1] or reference[3], reference[2]
    if (value := variable(name)) is not None:
        return value
    if default is None:
        raise BadValue(f"needs the variable {name}, which is not set")
    return default.strip().strip("'\"")
