"""Telling a stalled rank from a slow one, and from those that only wait for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from raydlio.rank.activity import AT_BARRIER, Beat

# A heartbeat's thread answers whatever the storage does, so a whole host that is silent for this
# long is gone. Ray itself takes a minute to say so.
HOST_SILENCE_S = 10.0


@dataclass
class Pulse:
    """What the driver knows of one rank. Times are the driver's own."""

    host: str
    beat: Beat = field(default_factory=Beat)
    moved_at: float = 0.0
    heard_at: float = 0.0
    asked_at: float | None = None
    """When the heartbeat that is still unanswered was asked for."""


@dataclass(frozen=True)
class Stall:
    causes: dict[int, str]
    """The stalled ranks, each with what is wrong."""
    hint: str
    host_is_silent: bool = False


class Watchdog:
    def __init__(self, host_of_rank: Sequence[str], timeout_s: float) -> None:
        self.pulses = [Pulse(host) for host in host_of_rank]
        self._timeout_s = timeout_s

    def restart(self, now: float) -> None:
        """Time before a task, or while the driver itself was stopped, is nobody's stall."""
        for pulse in self.pulses:
            pulse.moved_at = now
            if pulse.asked_at is not None:
                pulse.asked_at = now

    def hear(self, rank: int, beat: Beat, now: float) -> None:
        pulse = self.pulses[rank]
        if beat.resting or (beat.ticks, beat.state) != (pulse.beat.ticks, pulse.beat.state):
            pulse.moved_at = now
        pulse.beat, pulse.heard_at = beat, now

    def stall(self, working: Collection[int], now: float) -> Stall | None:
        return self._silent(now) or self._stuck(working) or self._barrier(working)

    def _silent(self, now: float) -> Stall | None:
        silence_s = [0.0 if p.asked_at is None else now - p.asked_at for p in self.pulses]
        heard = {p.host for p, s in zip(self.pulses, silence_s, strict=True) if s < HOST_SILENCE_S}
        causes = {
            rank: f"has not answered for {s:.0f} s"
            + ("" if pulse.host in heard else ", nor has any other rank there")
            for rank, (pulse, s) in enumerate(zip(self.pulses, silence_s, strict=True))
            if s > max(self._timeout_s, 2) or pulse.host not in heard
        }
        hint = "Check that the host is up and reachable, and its processes not stopped or swapping."
        host_is_silent = any(self.pulses[rank].host not in heard for rank in causes)
        return Stall(causes, hint, host_is_silent) if causes else None

    def _stuck(self, working: Collection[int]) -> Stall | None:
        causes = {}
        for rank in working:
            pulse = self.pulses[rank]
            if pulse.beat.file_age_s > self._timeout_s:
                causes[rank] = f"has waited {pulse.beat.file_age_s:.0f} s for storage"
            elif self._is_idle(pulse) and pulse.beat.state != AT_BARRIER:
                causes[rank] = f"has made no progress for {pulse.heard_at - pulse.moved_at:.0f} s"
        hint = "Check the storage from that host. If it is only slow, raise --stall-timeout."
        return Stall(causes, hint) if causes else None

    def _barrier(self, working: Collection[int]) -> Stall | None:
        if not working or not all(self._is_idle(self.pulses[rank]) for rank in working):
            return None
        cause = f"has waited over {self._timeout_s:g} s at the barrier, as has every other rank"
        hint = "Check the network between the hosts, or choose another with --interface."
        return Stall(dict.fromkeys(working, cause), hint)

    def _is_idle(self, pulse: Pulse) -> bool:
        return pulse.heard_at - pulse.moved_at > self._timeout_s
