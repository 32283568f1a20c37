"""Telling a stalled rank from a slow one, and from those that only wait for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from raydlio.launch.waits import NOTICE_S
from raydlio.rank.activity import AT_BARRIER, Heartbeat

# A heartbeat's thread answers whatever the storage does, so a whole host that is silent for this
# long is gone. Ray itself takes a minute to say so.
HOST_SILENCE_S = 10.0
_LEAST_SILENCE_S = 2.0


@dataclass
class RankStatus:
    """What the driver knows of one rank. Times are the driver's own."""

    host: str
    beat: Heartbeat = field(default_factory=Heartbeat)
    moved_at: float = 0.0
    """When it last made progress, or slept as planned."""
    rested_at: float = 0.0
    """When it was last inside a wait that it had announced."""
    heard_at: float = 0.0
    asked_at: float | None = None
    """When the answer that it still owes was due. While it works, that may lie ahead."""

    def silent_s(self, now: float) -> float:
        return 0.0 if self.asked_at is None else now - self.asked_at

    def idle_s(self) -> float:
        return self.heard_at - self.moved_at

    def stalled_s(self) -> float:
        """The part of `idle_s` that counts against the stall timeout."""
        return self.heard_at - max(self.moved_at, self.rested_at)


@dataclass(frozen=True)
class Stall:
    causes: dict[int, str]
    """The stalled ranks, each with what is wrong."""
    hint: str
    host_is_silent: bool = False


class Watchdog:
    def __init__(self, host_of_rank: Sequence[str], timeout_s: float) -> None:
        self.statuses = [RankStatus(host) for host in host_of_rank]
        self.timeout_s = timeout_s

    @property
    def most_silence_s(self) -> float:
        """For how long one rank may fail to answer."""
        return max(self.timeout_s, _LEAST_SILENCE_S)

    def restart(self, now: float) -> None:
        """Reset the timers as a task starts, so that idle time before it is no stall."""
        for status in self.statuses:
            status.moved_at = now
            if status.asked_at is not None:
                status.asked_at = now

    def discount_pause(self, pause_s: float, now: float) -> None:
        """Do not count the time for which the driver itself was suspended."""
        for status in self.statuses:
            status.moved_at = min(now, status.moved_at + pause_s)
            status.rested_at = min(now, status.rested_at + pause_s)
            status.heard_at = min(now, status.heard_at + pause_s)
            if status.asked_at is not None:
                status.asked_at = min(now, status.asked_at + pause_s)

    def hear(self, rank: int, beat: Heartbeat, now: float) -> None:
        status = self.statuses[rank]
        if beat.sleeping or (beat.ticks, beat.state) != (status.beat.ticks, status.beat.state):
            status.moved_at = now
        if beat.resting:
            status.rested_at = now
        status.beat, status.heard_at = beat, now

    def stall(self, working: Collection[int], now: float) -> Stall | None:
        return self._unresponsive(now) or self._not_progressing(
            working, self.timeout_s, RankStatus.stalled_s
        )

    def waits(self, working: Collection[int], now: float) -> dict[int, str]:
        """The ranks that hold the job up, each with what it waits for and how long it has."""
        silent = {
            rank: f"has not answered for {now - status.asked_at:.0f} s"
            for rank, status in enumerate(self.statuses)
            if status.asked_at is not None and now - status.asked_at > NOTICE_S
        }
        held = None if silent else self._not_progressing(working, NOTICE_S, RankStatus.idle_s)
        return held.causes if held else silent

    def _unresponsive(self, now: float) -> Stall | None:
        silence_s = [status.silent_s(now) for status in self.statuses]
        if max(silence_s) <= _LEAST_SILENCE_S:
            return None
        heard = {
            p.host for p, s in zip(self.statuses, silence_s, strict=True) if s < HOST_SILENCE_S
        }
        causes = {
            rank: f"has not answered for {s:.0f} s"
            + ("" if status.host in heard else ", nor has any other rank there")
            for rank, (status, s) in enumerate(zip(self.statuses, silence_s, strict=True))
            if s > self.most_silence_s or status.host not in heard
        }
        hint = "Check that the host is up and reachable, and its processes not stopped or swapping."
        host_is_silent = any(self.statuses[rank].host not in heard for rank in causes)
        return Stall(causes, hint, host_is_silent) if causes else None

    def _not_progressing(
        self, working: Collection[int], limit_s: float, still_s: Callable[[RankStatus], float]
    ) -> Stall | None:
        """Ranks at the barrier are blamed only if all working ranks are there."""
        causes, at_barrier = {}, 0
        for rank in working:
            status = self.statuses[rank]
            if status.beat.file_age_s > limit_s:
                causes[rank] = f"has waited {status.beat.file_age_s:.0f} s for storage"
            elif still_s(status) <= limit_s:
                continue
            elif status.beat.state == AT_BARRIER:
                at_barrier += 1
            else:
                causes[rank] = f"has made no progress for {status.idle_s():.0f} s"
        if causes:
            hint = "Check the storage from that host. If it is only slow, raise --stall-timeout."
            return Stall(causes, hint)
        return self._held_at_barrier(working) if 0 < at_barrier == len(working) else None

    def _held_at_barrier(self, working: Collection[int]) -> Stall:
        others = "as has every other rank"
        hint = "Check the network between the hosts, or choose another with --interface."
        if ended := set(range(len(self.statuses))).difference(working):
            others = f"but rank {min(ended)}'s task is over"
            hint = f"All ranks must enter the barrier equally often. If they do: {hint}"
        causes = {
            rank: f"has waited {self.statuses[rank].idle_s():.0f} s at the barrier, {others}"
            for rank in working
        }
        return Stall(causes, hint)
