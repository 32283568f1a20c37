"""What befell a run's I/O: when it stopped, when it slowed down, and which requests failed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from raydlio.metrics.health import named
from raydlio.units import counted, format_rate, format_seconds


@dataclass(frozen=True, kw_only=True)
class Incident:
    start_s: float
    """Since the result's `timed_from`."""
    duration_s: float
    at: str
    """When it began, by the driver's clock: ISO 8601, with the time zone."""
    hosts: tuple[str, ...]

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s

    def since(self, origin: datetime) -> Self:
        """With `start_s` counted from that moment."""
        return replace(
            self, start_s=datetime.fromisoformat(self.at).timestamp() - origin.timestamp()
        )

    def when_and_where(self) -> str:
        clock = datetime.fromisoformat(self.at).strftime("%H:%M:%S")
        return (
            f"for {format_seconds(self.duration_s)} from {clock} ({format_seconds(self.start_s)} "
            f"into the run), on {named(self.hosts)}"
        )


@dataclass(frozen=True, kw_only=True)
class Outage(Incident):
    """Requests were waiting, and none was answered."""

    requests: int
    """How many were waiting."""
    clients_paused: bool = False
    """Whether the ranks' own processes stood still, so that the storage is not to blame."""

    def __str__(self) -> str:
        if self.clients_paused:
            return f"The ranks' own processes stood still {self.when_and_where()}"
        waiting = f", with {counted(self.requests, 'request')} waiting" * bool(self.requests)
        return f"No data moved {self.when_and_where()}{waiting}"


@dataclass(frozen=True, kw_only=True)
class Slowdown(Incident):
    """Requests were waiting all the time, and got half of the usual rate or less."""

    phase: str
    bytes_per_s: float
    usual_bytes_per_s: float
    """Of the same phase at other times, while any request was waiting. A lower bound."""

    def __str__(self) -> str:
        return (
            f"The storage gave only {format_rate(self.bytes_per_s)} {self.when_and_where()}; at "
            f"other times it answered at {format_rate(self.usual_bytes_per_s)} when asked"
        )


@dataclass(frozen=True, kw_only=True)
class FailedRequests(Incident):
    """Those that `--on-error continue` went past. The time is from the first to the last."""

    count: int
    skipped_samples: int
    """Never read, since their file kept failing."""
    messages: tuple[str, ...]
    """The first few that differ."""

    def __str__(self) -> str:
        skipped = f", and {counted(self.skipped_samples, 'sample')} went unread"
        return (
            f"{counted(self.count, 'request')} failed {self.when_and_where()}"
            f"{skipped * bool(self.skipped_samples)}. The first: {self.messages[0]}"
        )
