import pickle

import numpy as np
import pytest

from raydlio.metrics.latency import Histogram


@pytest.mark.parametrize("durations_s", [[], [0.001, 0.001, 0.004], [0.0, 1e9]], ids=str)
def test_a_histogram_is_the_same_after_its_journey_and_can_still_grow(durations_s):
    sent = Histogram()
    sent.add(np.array(durations_s))
    arrived = pickle.loads(pickle.dumps(sent))
    assert arrived.latency() == sent.latency()
    for each in (sent, arrived):
        each.add(np.array([0.5]))
    assert list(arrived.counts) == list(sent.counts)
    assert arrived.latency().reads == len(durations_s) + 1


def test_empty_buckets_at_its_ends_do_not_travel():
    histogram = Histogram()
    histogram.add(np.array([0.001, 0.002]))
    assert len(pickle.dumps(histogram)) < histogram.counts.nbytes / 10
