"""Merged step records give the figures of all steps, in bounded space."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raydlio
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location
from raydlio.kinds.training.diagnosis.losses import idle_time
from raydlio.kinds.training.driver import Training
from raydlio.kinds.training.figures import phase_figures
from raydlio.kinds.training.view import binning
from raydlio.metrics.records import Merging, StepLog, block_steps, joined, split_merged, steps_table
from raydlio.output.terminal import summary
from tests.support.ranks import ThreadGroup, run_on
from tests.support.results import saved
from tests.support.workloads import tiny


def recorded(ranks, steps, window, block, heartbeat=7):
    """Two epochs in which each step is held up by one random rank's wait for data."""
    rng, logs, rows = np.random.default_rng(1), [StepLog() for _ in range(ranks)], [b""] * ranks
    for epoch in (1, 2):
        wait_s = rng.exponential(0.01, (ranks, steps)) ** 2 * 100
        step_s = wait_s.max(0) + 0.1
        start_s = 1e4 * epoch + step_s.cumsum() - step_s
        for rank, log in enumerate(logs):
            with log.merged(Merging(block, window)):
                for i, own_s in enumerate(wait_s[rank]):
                    times = (start_s[i], own_s, 0.1, step_s[i] - own_s - 0.1, 0)
                    log.append((0, epoch, i + 1, *times, 4, 1000))
                    if i % heartbeat == 0:
                        rows[rank] += log.take()
    return steps_table([taken + log.take() for taken, log in zip(rows, logs, strict=True)])


def figures(table, ranks, steps, window):
    sizes = {"ranks": ranks, "steps_per_epoch": steps, "window": window, "sample_bytes": 1}
    return phase_figures(table, "train", **sizes, au_bar_percent=90, completed=True)


@given(
    st.integers(6, 60), st.integers(2, 70), st.integers(0, 2), st.integers(0, 2), st.integers(1, 9)
)
def test_figures_are_exact_and_the_slowest_step_is_kept(steps, block, first, last, heartbeat):
    window = range(first, steps - last)
    whole, merged = (recorded(2, steps, window, each, heartbeat) for each in (1, block))
    exact, found = (figures(table, 2, steps, window) for table in (whole, merged))
    assert found.steps_by_rank == (2 * steps, 2 * steps) and found.bytes_read == exact.bytes_read
    assert found.au_percent == pytest.approx(exact.au_percent, rel=1e-12)
    assert found.samples_per_s == pytest.approx(exact.samples_per_s, rel=1e-12)
    singles, sums = split_merged(merged)
    assert max(singles["wait_s"].to_pylist()) == max(whole["wait_s"].to_pylist())
    assert all(row in whole.to_pylist() for row in singles.to_pylist())
    assert joined(singles, sums) == merged
    assert binning.by_step(merged, 2).totals["steps"].sum() == pytest.approx(4 * steps)


def test_the_limit_holds_and_the_loss_is_still_put_down_to_data():
    window, block = range(1, 2000), block_steps(4 * 2 * 2000, 1000)
    merged = recorded(4, 2000, window, block)
    assert 800 < len(merged) <= 1000 + 4 * 2 * 4
    found = figures(merged, 4, 2000, window)
    loss = idle_time(merged, 4, found.epochs, window, block).loss
    assert loss.data_percent == pytest.approx(100 - found.au_percent)


@pytest.mark.parametrize(("limit", "is_sampled"), [(100, True), (0, False)])
def test_a_run_over_the_limit_says_so_and_opens_again(tmp_path, limit, is_sampled):
    sizes = {"dataset": {"num_files_train": 800}, "output": {"max_step_records": limit}}
    job = Training(tiny(**sizes), [HostPlan("h1", 2)], Location("null://"))
    result = raydlio.load_result(saved(run_on(ThreadGroup(2), job), tmp_path))
    assert result.train.steps_by_rank == (200, 200)
    assert result.steps_are_sampled == is_sampled == ("a sample" in summary(result))
    assert len(result.steps) <= 60 if is_sampled else len(result.steps) == 400
    assert sum(result.all_step_rows()["samples"].to_pylist()) == 800
    assert raydlio.report(result, output=tmp_path / "a.html", trace=tmp_path / "a.json").html_path
