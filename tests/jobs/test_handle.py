import pytest

import raydlio
from tests.support.workloads import tiny


def test_a_handle_shows_progress_outlasts_a_timeout_and_cancels_with_its_block():
    def job(workload, progress, cancel):
        progress.note("begun")
        progress.progress(raydlio.Progress("working", 1, 2))
        assert cancel.wait(60)
        raise raydlio.Interrupted

    with raydlio.start(tiny(), job=job) as handle:
        with pytest.raises(TimeoutError):
            handle.result(0.01)
        assert not handle.done()
    assert handle.done()
    assert (handle.progress, handle.notes) == (raydlio.Progress("working", 1, 2), ("begun",))
    with pytest.raises(raydlio.Interrupted):
        handle.result()


def test_a_handle_raises_what_its_job_did():
    with pytest.raises(raydlio.UsageError, match="--num-accelerators is missing"):
        raydlio.start(tiny(), data_dir="null://").result(60)
