"""A workload and its changes as the values of `--model`, `--config` and `--params`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raydlio.config.locations import checkpoint_location, data_location
from raydlio.config.masking import MASK, Hidden, has_secret_url
from raydlio.config.overrides import parse_params
from raydlio.config.parsing import keys
from raydlio.config.parsing.entries import read_entries
from raydlio.config.parsing.values import is_secret
from raydlio.config.spelling import spelt
from raydlio.config.workload import Workload
from raydlio.errors import UsageError

_PLACES = {
    "dataset.data_folder": data_location,
    "checkpoint.checkpoint_folder": checkpoint_location,
}


def param_words(params: Mapping[str, Any]) -> list[str | Hidden]:
    """Without the storage's keys, which a command takes from the environment, or ignored keys."""
    texts = {
        key: spelt(key, keys.to_plain(entry.value), {})
        for key, entry in read_entries(params).items()
        if key in keys.KINDS and not is_secret(keys.KINDS[key])
    }
    words: list[str | Hidden] = []
    for key, text in texts.items():
        if parse_params([word := f"{key}={text}"]) != {key: text}:
            raise UsageError(f"--params cannot give {key} this value")
        words.append(Hidden(key, before=f"{key}=") if has_secret_url(text) else word)
    return words


def named_by_flags(workload: Workload) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that name a workload which a script has made, and its changes to that."""
    own, changes = _flat(workload), _without_secrets(workload.overrides)
    for time in keys.TIMES:  # It may have been set several times, in ways that do not go together.
        if any(key.startswith(time) for key in changes):
            changes = {k: v for k, v in changes.items() if not k.startswith(time)}
            changes |= _spread({time: own[time]})
    if workload.preset_name:
        flags = {"model": workload.preset_name, "accelerator_type": workload.accelerator}
        named = Workload.preset(workload.preset_name, workload.accelerator)
    else:
        given = {key: own[key] for key in own if key in workload.given_keys} | _places(workload)
        changed = [*changes, *(t for t in keys.TIMES if any(k.startswith(t) for k in changes))]
        given = _differing(own, Workload(), beside=changed) | given
        given = _spread({key: value for key, value in given.items() if key not in changed})
        in_params = {key: given.pop(key) for key in list(given) if has_secret_url(str(given[key]))}
        flags, named = {"config": json.dumps(given)}, Workload.from_dict(given)
        changes = in_params | changes
    rest = _differing(own, named.override(changes), beside=list(_places(workload)))
    # What is left was set by `dataclasses.replace`, or is a spread that a bare time would keep.
    fixed = {f"{k}.stdev": 0 for k in keys.TIMES if isinstance(rest.get(k), int | float)}
    return flags, changes | _spread(rest) | fixed


def _flat(workload: Workload) -> dict[str, Any]:
    return _without_secrets(keys.flatten(workload.to_dict()))


def _without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys.KINDS and value != MASK}


def _differing(own: Mapping[str, Any], other: Workload, beside: list[str]) -> dict[str, Any]:
    theirs = _flat(other)
    return {key: value for key, value in own.items() if value != theirs[key] and key not in beside}


def _spread(values: Mapping[str, Any]) -> dict[str, Any]:
    """With a key for each parameter of a time's distribution."""
    spread: dict[str, Any] = {}
    for key, value in values.items():
        is_map = key in keys.TIMES and isinstance(value, Mapping)
        spread |= (
            {f"{key}.{name}": each for name, each in value.items()} if is_map else {key: value}
        )
    return spread


def _places(workload: Workload) -> dict[str, str]:
    """A relative path in a file starts at that file's folder, which the command does not name."""
    if workload.base_dir is None or workload.storage.storage_type not in (
        "local_fs",
        "parallel_fs",
    ):
        return {}
    found = {key: locate(workload) for key, locate in _PLACES.items() if key in workload.given_keys}
    plain = replace(workload, base_dir=None)
    return {key: place.uri for key, place in found.items() if place != _PLACES[key](plain)}
