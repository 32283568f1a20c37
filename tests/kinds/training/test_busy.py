"""`busy_percent` and the pass, on made-up step records."""

import random

import numpy as np
import pytest

from raydlio.analysis.incidents import Incidents
from raydlio.kinds.training.busy import judged, time_spent
from raydlio.kinds.training.figures import phase_figures
from raydlio.metrics.records import steps_table
from raydlio.results.incidents import FailedRequests, Outage

STEP_S = 0.1
WHEN = {"start_s": 1, "duration_s": 3, "at": "2026-01-01T12:00:00+00:00", "hosts": ("h",)}


def figures(waits_s, epochs, pauses_s=None, slept_s=STEP_S, incidents=None, goes_on=False):
    """`waits_s` is by rank and step. All ranks leave each barrier together."""
    waits_s = np.array(waits_s, float)
    ranks, count = waits_s.shape
    each, index, zero = count // epochs, np.arange(count), np.zeros(count)
    rows = [
        np.column_stack(
            (
                zero,
                index // each + 1,
                index % each + 1,
                zero,
                own,
                zero + slept_s,
                waits_s.max(axis=0) - own,
                zero if pauses_s is None else pauses_s,
                zero + 1,
                zero + 9,
            )
        ).tobytes()
        for own in waits_s
    ]
    steps = steps_table(rows)
    train = phase_figures(
        steps,
        "train",
        ranks=ranks,
        steps_per_epoch=each,
        window=range(1, each),
        sample_bytes=9,
        au_bar_percent=90,
        completed=True,
    )
    spent = time_spent(steps, (train,), ranks * count * STEP_S)
    return judged(train, spent, incidents or Incidents(), goes_on)


def waits(draw):
    scale_s = draw.choice([0.002, 0.01, 0.1])
    return [[draw.expovariate(1 / scale_s) for _ in range(60)] for _ in range(draw.randint(1, 3))]


def test_an_outage_of_45_s_in_one_of_12_epochs_is_a_miss():
    found = figures([[45 * (step == 275) for step in range(600)]], epochs=12)
    assert found.au_percent > 90 and found.meets_au_bar
    assert found.busy_percent == pytest.approx(100 * 60 / 105) and not found.meets_bar


def test_pauses_for_checkpoints_count():
    found = figures([[0] * 40], 1, pauses_s=[1.25 * (step % 10 == 9) for step in range(40)])
    assert found.au_percent == pytest.approx(100)
    assert found.busy_percent == pytest.approx(100 * 4 / 9) and not found.meets_bar


def test_sleeping_too_long_earns_nothing():
    found = figures([[0] * 40], 1, slept_s=2 * STEP_S)
    assert (found.au_percent, found.busy_percent) == pytest.approx((100, 50))


def test_a_run_that_went_past_an_error_or_a_stall_never_passes():
    failed = FailedRequests(**WHEN, count=1, skipped_samples=0, messages=("EIO",))
    stalled = Incidents(outages=(Outage(**WHEN, requests=2),))
    assert figures([[0] * 40], 1, goes_on=True).meets_bar
    assert not figures([[0] * 40], 1, incidents=Incidents(failed_requests=failed)).meets_bar
    assert not figures([[0] * 40], 1, incidents=stalled, goes_on=True).meets_bar


@pytest.mark.parametrize("seed", range(20))
def test_splitting_a_run_into_other_epochs_leaves_it_alone(seed):
    waits_s = waits(random.Random(seed))
    found = [figures(waits_s, epochs).busy_percent for epochs in (1, 2, 5, 12, 30)]
    assert found == pytest.approx([found[0]] * 5)


@pytest.mark.parametrize("seed", range(60))
def test_slowing_any_read_never_improves_the_verdict(seed):
    draw = random.Random(seed)
    waits_s, epochs = waits(draw), draw.choice([1, 4, 12])
    before = figures(waits_s, epochs)
    draw.choice(waits_s)[draw.randrange(60)] += draw.choice([0.001, 0.1, 45])
    after = figures(waits_s, epochs)
    assert after.busy_percent <= before.busy_percent + 1e-9
    assert after.meets_bar <= before.meets_bar
