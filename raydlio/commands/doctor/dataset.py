"""Whether every host sees the same dataset, host by host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from raydlio.config.workload import Workload
from raydlio.dataset import manifest
from raydlio.dataset.files import find_files
from raydlio.dataset.keys import spaced
from raydlio.errors import RaydlioError, UsageError
from raydlio.metrics.health import Finding, named
from raydlio.metrics.progress import Progress
from raydlio.rank.context import RankContext
from raydlio.rank.storage import MISSING, fingerprint

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

SAMPLE_FILES = 16
_MAX_KEYS = 4 * SAMPLE_FILES


def compare_datasets(
    group: RankGroup, location: str, workload: Workload | None
) -> tuple[dict[str, str], list[Finding]]:
    """Each host's status, and the problems. The group has one rank a host."""
    stage, names = Progress("checking the dataset"), [host.name for host in group.hosts]
    problems: list[Finding] = []
    listed = dict(zip(names, group.all(some_keys, location, stage=stage), strict=True))
    keys = [key for each in listed.values() if isinstance(each, list) for key in each]
    if workload and isinstance(listed[names[0]], list):
        try:
            files = find_files(group, workload, location, "train")
            keys = [*map(files.key, spaced(files.files, SAMPLE_FILES)), *keys]
        except UsageError as error:
            problems.append(_failure(error.message, error.hint))
    keys = list(dict.fromkeys(keys))[:_MAX_KEYS]

    words: dict[str, str] = {}
    views: dict[str, dict[str, str]] = {}
    errors: dict[tuple[str, str], list[str]] = {}
    seen = group.all(_fingerprint, location, keys, stage=stage)
    for name, view in zip(names, seen, strict=True):
        listing = listed[name]
        outcome = listing if isinstance(listing, RaydlioError) else view
        if isinstance(outcome, RaydlioError):
            words[name] = "unreadable"
            errors.setdefault((outcome.message, outcome.hint), []).append(name)
        else:
            views[name] = outcome
    redact = group.environment.redact
    problems += [
        _failure(redact(f"on {named(hosts)}: {message}"), redact(hint))
        for (message, hint), hosts in errors.items()
    ]
    if views:
        usual = _reference_view(views.values())
        agreeing = [name for name, view in views.items() if view == usual]
        words |= {name: "same" if name in agreeing else "differs" for name in views}
        problems += _differences(location, views, usual, agreeing)
    return words, problems


def _reference_view(views: Iterable[dict[str, str]]) -> dict[str, str]:
    """The view with the most files. Among equals, the one that most hosts have."""
    counts = Counter(tuple(view.items()) for view in views)
    return dict(max(counts, key=lambda view: (sum(v != MISSING for _, v in view), counts[view])))


def _differences(
    location: str, views: dict[str, dict[str, str]], usual: dict[str, str], agreeing: list[str]
) -> Iterable[Finding]:
    differing: dict[tuple[str, str], list[str]] = {}
    for name, view in views.items():
        if key := next((key for key in usual if view[key] != usual[key]), None):
            differing.setdefault((key, view[key]), []).append(name)
    for (key, theirs), hosts in differing.items():
        yield _failure(
            f"the hosts see different datasets at {location}: {key} is {usual[key]} on "
            f"{named(agreeing)}, and {theirs} on {named(hosts)}",
            "Mount the same storage at that path on every host.",
        )
    absent = next((key for key, each in usual.items() if each == MISSING), None)
    if not differing and (absent or not usual):
        yield _failure(
            f"{location} lacks {absent}" if absent else f"{location} holds no files",
            "Check --data-dir, or run `raydlio datagen`.",
        )


def _failure(message: str, hint: str) -> Finding:
    return Finding("failure", "dataset", message, hint)


def some_keys(context: RankContext, location: str) -> list[str] | RaydlioError:
    """An error is returned, not raised, so that one host's does not hide the others'."""
    try:
        context.activity.begin("storage check")
        storage = context.open_storage(location)
        storage.check(writing=False)
        if found := manifest.load_manifest(storage):
            names = found.names("train")
            return [manifest.KEY, *map(names.key, spaced(names.count, SAMPLE_FILES))]
        return sorted(islice(storage.list(), SAMPLE_FILES))
    except RaydlioError as error:
        return error


def _fingerprint(
    context: RankContext, location: str, keys: list[str]
) -> dict[str, str] | RaydlioError:
    try:
        return fingerprint(context, location, keys)
    except RaydlioError as error:
        return error
