import numpy as np
import pytest

from raydlio.config.distribution import Distribution
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError

TIME = "train.computation_time"
UNIFORM = {"type": "uniform", "min": 1, "max": 3}


@pytest.mark.parametrize(
    ("spelt", "mean_s", "is_constant"),
    [
        ("0.5", 0.5, True),
        ({"mean": 0.5}, 0.5, True),
        ({"mean": 1, "stdev": 0.1}, 1, False),
        ({"type": "Normal", "mean": 1, "stdev": 2}, 1.3956, False),
        ("{type:uniform,min:1,max:3}", 2, False),
        ({"type": "gamma", "shape": 2, "scale": 3}, 6, False),
        ({"type": "exponential", "scale": 0.25}, 0.25, False),
        ({"type": "poisson", "lam": 4}, 4, False),
    ],
)
def test_draws_have_the_stated_mean_and_are_never_negative(spelt, mean_s, is_constant):
    workload = Workload.from_dict({TIME: spelt})
    time = workload.train.computation_time
    drawn = time.draw(np.random.default_rng(1), 100_000)
    assert time.mean_s == pytest.approx(mean_s, rel=1e-4)
    assert drawn.mean() == pytest.approx(mean_s, rel=0.02)
    assert (drawn.shape, drawn.dtype) == ((100_000,), np.float64)
    assert drawn.min() >= 0
    assert time.is_constant == is_constant == (drawn.min() == drawn.max())
    assert Workload.from_dict(workload.to_dict()) == workload


@pytest.mark.parametrize(
    ("base", "override", "expected"),
    [
        ({TIME: 1}, {f"{TIME}.stdev": "0.01"}, {"mean": 1, "stdev": 0.01}),
        ({TIME: 1}, {f"{TIME}_stdev": "0.01"}, {"mean": 1, "stdev": 0.01}),
        ({TIME: {"mean": 1, "stdev": 2}}, {TIME: 3}, {"mean": 3}),
        ({TIME: {"mean": 1, "stdev": 2}}, {f"{TIME}.mean": 3}, {"mean": 3, "stdev": 2}),
        ({TIME: 1, f"{TIME}_stdev": 2}, {TIME: 3}, {"mean": 3, "stdev": 2}),
        ({TIME: UNIFORM}, {TIME: 3}, {"mean": 3}),
        ({TIME: UNIFORM}, {f"{TIME}.max": 5}, UNIFORM | {"max": 5}),
        ({TIME: 1}, {TIME: UNIFORM}, UNIFORM),
        ({TIME: UNIFORM}, {TIME: Distribution(mean=2)}, {"mean": 2}),
    ],
)
def test_an_override_merges_with_the_time_below_it(base, override, expected):
    workload = Workload.from_dict(base).override(override)
    assert workload.train.computation_time == Distribution(**expected)


def test_evaluation_and_preprocessing_take_the_same_spellings():
    workload = Workload.from_dict(
        {"evaluation": {"eval_time": 1, "eval_time_stdev": 2}, "reader.preprocess_time": UNIFORM}
    )
    assert workload.evaluation.eval_time == Distribution(mean=1, stdev=2)
    assert workload.reader.preprocess_time.mean_s == 2


@pytest.mark.parametrize(
    ("spelt", "said"),
    [
        (-1, "at least 0"),
        ({"type": "zipf"}, "one of normal"),
        ({"type": "gamma", "shape": 1}, "lacks its scale"),
        ({"min": 1, "max": 2}, "has no min"),
        ({"stdev": 1}, "no mean"),
        (UNIFORM | {"min": 9}, "min above its max"),
        ({"mean": 1, "stddev": 1}, "Did you mean train.computation_time.stdev"),
    ],
)
def test_an_incomplete_distribution_is_refused(spelt, said):
    with pytest.raises(ConfigError, match=said):
        Workload.from_dict({TIME: spelt})
