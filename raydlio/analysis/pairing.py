"""Several systems' results, paired like with like."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from raydlio.analysis.contrast import PLACES, Contrast, Standing, compare
from raydlio.analysis.ratios import Ratio
from raydlio.results.summary import Score, Summary, summaries_of
from raydlio.results.view import View


@dataclass(frozen=True, kw_only=True)
class SystemRatio(Ratio):
    """One figure of one system, against the same of the baseline."""

    system: int
    baseline: int
    """Both are places in the list of systems. The baseline is the first that has the workload."""


@dataclass(frozen=True, kw_only=True)
class Pairing:
    """One workload."""

    name: str
    summaries: tuple[Summary | None, ...]
    """One for each system. None if it did not run this workload."""
    standings: tuple[Standing | None, ...]
    """One for each system. None for the baseline, and for one that did not complete this."""
    contrasts: tuple[SystemRatio, ...]
    settings: dict[str, tuple[Any, ...]]
    """Those that differ, with each system's value."""
    against_first: dict[int, Contrast] = field(repr=False, metadata={"json": False})
    """By system. Empty unless the first of all systems is the baseline."""

    def score(self, system: int, key: str) -> Score | None:
        summary = self.summaries[system]
        return summary.score(key) if summary else None


def pair(views: Sequence[View], tolerance_percent: float, *, anyhow: bool = False) -> list[Pairing]:
    """Suites' parts are alike by name, and other results by workload. `anyhow` pairs any two."""
    groups: list[dict[int, Summary]] = []
    for system, view in enumerate(views):
        for summary in summaries_of(view):
            free = (group for group in groups if system not in group)
            group = next((g for g in free if anyhow or _alike(summary, next(iter(g.values())))), {})
            if not group:
                groups.append(group)
            group[system] = summary
    return [_pairing(group, len(views), tolerance_percent) for group in groups]


def _alike(a: Summary, b: Summary) -> bool:
    if a.name and b.name:
        # A search that did not complete is a "find-max", whatever it searched.
        is_known = a.status == b.status == "completed"
        return a.name.lower() == b.name.lower() and (a.kind == b.kind or not is_known)
    # DLIO's series is "DLIO" and the model, without an accelerator.
    if "dlio" in (a.kind, b.kind) and a.kind != b.kind:
        shared = {score.key for score in a.scores} & {score.key for score in b.scores}
        return bool(shared) and a.settings.get("model.name") == b.settings.get("model.name")
    return (a.kind, a.series) == (b.kind, b.series)


def _pairing(group: dict[int, Summary], systems: int, tolerance_percent: float) -> Pairing:
    done = {system: each for system, each in group.items() if each.status == "completed"}
    first = next(iter((done or group).values()))
    known = [each.settings for each in done.values()]
    is_partial = len({each.kind for each in done.values()}) > 1
    keys = [
        key
        for key in dict.fromkeys(key for settings in known for key in settings)
        if key not in PLACES
        and not (is_partial and any(key not in settings for settings in known))
        and any(settings.get(key) != known[0].get(key) for settings in known)
    ]
    baseline = next(iter(done), 0)
    found = {
        n: compare(first, each, tolerance_percent) for n, each in done.items() if n != baseline
    }
    return Pairing(
        name=next((each.name for each in group.values() if each.name), first.series or first.title),
        summaries=tuple(map(group.get, range(systems))),
        standings=tuple(found[n].standing if n in found else None for n in range(systems)),
        contrasts=tuple(
            SystemRatio(**asdict(ratio), system=system, baseline=baseline)
            for system, contrast in found.items()
            for ratio in contrast.ratios
        ),
        against_first={} if baseline else found,
        settings={
            key: tuple(done[n].settings.get(key) if n in done else None for n in range(systems))
            for key in keys
        },
    )
