"""The watchdog's verdicts, on a clock that the test turns."""

from raydlio.launch.ranks.failures import waiting
from raydlio.launch.ranks.watchdog import Watchdog
from raydlio.rank.activity import AT_BARRIER, Activity, Heartbeat

WAITING = Heartbeat(state="waiting for data")
MEETING = Heartbeat(state=AT_BARRIER)


def watched(beats_of, seconds, hosts="aab"):
    """Each rank's beat is a function of the time, and None is silence."""
    watchdog = Watchdog(hosts, timeout_s=60)
    for now in range(seconds):
        for rank, beat_at in enumerate(beats_of):
            if beat := beat_at(now):
                watchdog.hear(rank, beat, now)
            elif watchdog.statuses[rank].asked_at is None:
                watchdog.statuses[rank].asked_at = now
    return watchdog


def stalled(*beats_of, seconds=70):
    stall = watched(beats_of, seconds).stall(range(3), seconds)
    return sorted(stall.causes) if stall else []


def line(*beats_of, seconds=8):
    watchdog = watched(beats_of, seconds)
    return waiting(watchdog.waits(range(3), seconds), watchdog.statuses)


def moving(now):
    return Heartbeat(ticks=now)


def meeting(now):
    return MEETING


def test_the_stuck_rank_is_blamed_and_not_those_that_wait_for_it():
    assert stalled(meeting, lambda now: WAITING, meeting) == [1]
    assert stalled(meeting, lambda now: WAITING, meeting, seconds=50) == []


def test_a_slow_rank_and_a_long_sleep_are_no_stalls():
    assert stalled(meeting, lambda now: Heartbeat(ticks=now // 50), meeting, seconds=500) == []
    assert stalled(meeting, lambda now: Heartbeat(resting=True), meeting, seconds=500) == []


def test_one_stuck_read_is_a_stall_though_other_threads_move():
    assert stalled(moving, moving, lambda now: Heartbeat(ticks=now, file="f", file_age_s=now)) == [
        2
    ]


def test_a_barrier_that_everyone_waits_at_is_a_stall():
    assert stalled(meeting, meeting, meeting) == [0, 1, 2]


def test_a_silent_host_is_named_long_before_a_silent_rank():
    assert stalled(moving, moving, lambda now: None, seconds=12) == [2]
    assert stalled(moving, lambda now: None, moving, seconds=12) == []
    assert stalled(moving, lambda now: None, moving) == [1]


def test_a_driver_that_pauses_again_and_again_still_sees_a_stall():
    watchdog, now = Watchdog("aa", timeout_s=10), 0
    for _ in range(7):
        assert not watchdog.stall([0, 1], now)
        now += 6
        watchdog.discount_pause(6, now)
        now += 1.5
        watchdog.hear(0, moving(now), now)
        watchdog.hear(1, Heartbeat(), now)
    assert list(watchdog.stall([0, 1], now).causes) == [1]


def test_a_wait_is_named_with_its_rank_host_phase_and_file():
    def reading(now):
        return Heartbeat(phase="train", step=3, ticks=now, file="/d/f", file_age_s=now)

    assert line(meeting, meeting, reading, seconds=5) == ""
    assert line(meeting, meeting, reading) == (
        "rank 2 on b has waited 7 s for storage, in phase train, step 3, file /d/f"
    )


def test_an_announced_wait_is_named_but_a_planned_sleep_is_not():
    flushing, computing = Activity(), Activity()
    flushing.begin("flushing", root="/d")
    flushing.rest(600)
    computing.plan_sleep(600)
    assert line(meeting, lambda now: computing.beat(), meeting, seconds=500) == ""
    assert line(meeting, lambda now: flushing.beat(), meeting, seconds=500) == (
        "rank 1 on a has made no progress for 499 s, in phase flushing, under /d"
    )
    assert stalled(lambda now: computing.beat(), lambda now: flushing.beat(), meeting) == []


def test_silence_and_a_barrier_that_holds_everyone_are_named():
    assert line(moving, lambda now: None, moving).startswith("rank 1 on a has not answered for 8 s")
    assert line(meeting, meeting, meeting).count("has waited 7 s at the barrier") == 2
    assert line(meeting, meeting, meeting).endswith("; and 1 more rank, on b")


def test_a_rank_that_skipped_the_barrier_is_named():
    stall = watched([meeting, moving, meeting], 70).stall([0, 2], 70)
    assert stall.causes[0].endswith("at the barrier, but rank 1's task is over")
    assert "equally often" in stall.hint
