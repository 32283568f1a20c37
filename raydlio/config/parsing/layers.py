"""Applies a file, a preset or a set of overrides to a workload."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar

from raydlio.config.distribution import PARAMETERS, Distribution
from raydlio.config.masking import MASK
from raydlio.config.origin import at_origin
from raydlio.config.parsing import keys
from raydlio.config.parsing.entries import Entry, read_entries
from raydlio.config.parsing.values import is_secret
from raydlio.config.schema import WorkloadKeys
from raydlio.config.textfile import read_text
from raydlio.config.yamltext import parse_yaml
from raydlio.errors import ConfigError

WorkloadT = TypeVar("WorkloadT", bound=WorkloadKeys)

_IGNORED_NOTE = "These DLIO keys have no meaning here and are ignored: "


def from_file(base: WorkloadT, path: str | os.PathLike[str]) -> WorkloadT:
    document = parse_yaml(read_text(path, "workload file"), str(path))
    if not isinstance(document, Mapping) or not document:
        raise ConfigError(
            f"{path} holds no workload",
            "A workload file is YAML with sections such as `dataset:`, `reader:` and `train:`.",
        )
    base_dir = os.path.dirname(at_origin(path))
    return apply(replace(base, base_dir=base_dir), document)


def apply(base: WorkloadT, mapping: Mapping[str, Any], *, is_override: bool = False) -> WorkloadT:
    entries = read_entries(mapping)
    workload = base
    for key, entry in entries.items():
        if key in keys.KINDS and not key.startswith(keys.TIMES):
            workload = _with(workload, key, entry.value)
    given_keys = base.given_keys | entries.keys()
    for time in keys.TIMES:
        if given := [entry for key, entry in entries.items() if key.startswith(time)]:
            current = attrgetter(time)(base)
            keeps_spread = f"{time}_stdev" in base.given_keys
            workload = _with(workload, time, _merge_time(time, current, given, keeps_spread))
    _check_dataset(workload, entries)
    overrides = {key: _recorded(entry) for key, entry in entries.items()} if is_override else {}
    return replace(
        workload,
        given_keys=given_keys,
        notes=_notes(base.notes, given_keys, entries),
        overrides={**base.overrides, **overrides},
    )


def _with(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return replace(section, **{name: _with(getattr(section, name), rest, value) if rest else value})


def _recorded(entry: Entry) -> Any:
    return MASK if is_secret(keys.KINDS.get(entry.key)) else keys.to_plain(entry.value)


def _merge_time(
    time: str, current: Distribution, entries: list[Entry], keeps_spread: bool
) -> Distribution:
    """A bare number replaces a map; as in DLIO, it leaves a sibling `_stdev` key in force."""
    given: dict[str, Any] = {}
    for entry in entries:
        name = entry.key.removeprefix(time)[1:] or "mean"
        if given.setdefault(name, entry.value) != entry.value:
            raise entry.error(f"the {name} of {time} is given twice, differently", "Keep one.")
    if any(entry.key == time for entry in entries):
        current = Distribution(stdev=current.stdev if keeps_spread else 0.0)
    kind = given.pop("type", current.type)
    wanted = PARAMETERS[kind]
    hint = f"The type {kind} takes {' and '.join(wanted)}; {time}.type chooses another."
    if foreign := [name for name, value in given.items() if name not in wanted and value]:
        raise entries[0].error(f"{time} is {kind}, which has no {foreign[0]}", hint)
    inherited = current.parameters if kind == current.type else {}
    known: dict[str, Any] = {"stdev": 0.0, **inherited, **given}
    if missing := [name for name in wanted if name not in known]:
        raise entries[0].error(f"{time} lacks its {missing[0]}", hint)
    merged = Distribution(type=kind, **{name: known[name] for name in wanted})
    if merged.min > merged.max:
        raise entries[0].error(f"{time} has a min above its max", "Swap them.")
    if kind == "normal" and merged.stdev and not merged.mean and "mean" not in given:
        raise entries[0].error(f"{time} has a stdev and no mean", hint)
    return merged


def _check_dataset(workload: WorkloadKeys, entries: Mapping[str, Entry]) -> None:
    def error(cause: str, hint: str, *involved: str) -> ConfigError:
        found = [entries[key] for key in involved if key in entries]
        return found[0].error(cause, hint) if found else ConfigError(cause, hint)

    dataset = workload.dataset
    dims, stdev = "dataset.record_dims", "dataset.record_length_bytes_stdev"
    if dataset.record_dims and dataset.record_length_bytes_stdev:
        cause = f"{dims} fixes the size of a sample, and {stdev} varies it"
        raise error(cause, f"Set {stdev}=0, or drop {dims}.", dims, stdev)
    names = Counter(column.name for column in dataset.parquet.columns)
    if repeated := [name for name, count in names.items() if count > 1]:
        columns = "dataset.parquet.columns"
        raise error(f"{columns} has {repeated[0]!r} twice", "Give each its own name.", columns)


def _notes(
    earlier: tuple[str, ...], given_keys: frozenset[str], entries: Mapping[str, Entry]
) -> tuple[str, ...]:
    notes = [note for note in earlier if not note.startswith(_IGNORED_NOTE)]
    for key, instead in keys.NOT_FOLLOWED.items():
        if key in entries and str(entries[key].value).lower() not in ("none", "false", ""):
            notes.append(f"{key} is not followed, so results may differ from DLIO's: {instead}.")
    columns = entries.get("dataset.parquet.columns")
    if columns and not all(column.read for column in columns.value):
        notes.append(
            "Parquet columns with `read: false` are read, since DLIO reads them too. "
            "storage.storage_options.columns chooses columns."
        )
    if ignored := sorted(filter(keys.is_ignored, given_keys)):
        notes.append(f"{_IGNORED_NOTE}{', '.join(ignored)}.")
    return tuple(dict.fromkeys(notes))
