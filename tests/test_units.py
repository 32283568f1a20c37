"""Sizes, rates, counts and times as they are printed, and as a user would write them."""

import random

import pytest

from raydlio.analysis.warnings import page_cache
from raydlio.config.spelling import spelt
from raydlio.kinds.io.settings import IoSettings
from raydlio.runner.trials import describe_settings
from raydlio.units import (
    GIB,
    MIB,
    RATE_UNITS,
    SIZE_UNITS,
    TIME_UNITS,
    format_bytes,
    format_rate,
    format_seconds,
    format_share,
    three_digits,
)


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (format_rate, 3_102_640 * MIB, "2.96 TiB/s"),
        (format_rate, 98.8 * MIB, "98.8 MiB/s"),
        (format_rate, 300, "300 B/s"),
        (format_rate, 0, "0 B/s"),
        (format_bytes, 4096, "4 KiB"),
        (format_bytes, 1023 * MIB, "1,023 MiB"),
        (format_bytes, GIB - 1, "1 GiB"),
        (format_bytes, -1.5 * GIB, "-1.5 GiB"),
        (format_seconds, 0, "0 s"),
        (format_seconds, 4e-7, "400 ns"),
        (format_seconds, 0.99999, "1 s"),
        (format_seconds, 90, "90 s"),
        (format_seconds, 1085, "18.1 min"),
        (format_seconds, -0.02, "-20 ms"),
        (format_seconds, 3 * 86400, "3 days"),
        (three_digits, 0.0000123456, "0.0000123"),
        (three_digits, 99.96, "100"),
        (three_digits, 1234567.8, "1,234,568"),
        (format_share, 0.0004, "0.04%"),
        (format_share, 0.9996, "99.9%"),
        (format_share, 0.5, "50%"),
    ],
)
def test_a_number_is_shown_in_a_fitting_unit(show, value, text):
    assert show(value) == text


@pytest.mark.parametrize(
    ("show", "units", "powers"),
    [
        (format_bytes, SIZE_UNITS, (0, 20)),
        (format_rate, RATE_UNITS, (0, 20)),
        (format_seconds, TIME_UNITS, (-9, 7)),
    ],
)
def test_any_value_keeps_three_digits_and_no_more_than_four(show, units, powers):
    chance = random.Random(1)
    for value in (10 ** chance.uniform(*powers) for _ in range(2000)):
        number, unit = show(value).replace(",", "").split()
        assert 1 <= float(number) < 1024
        assert len(number.replace(".", "")) <= 4
        assert float(number) * units[unit] == pytest.approx(value, rel=0.0051, abs=0)


def test_swept_values_are_written_as_a_user_would():
    swept = {"block_size": 65536, "duration": 120.0, "depth": 1024, "reader.transfer_size": MIB}
    assert describe_settings(swept, IoSettings.options()) == (
        "block_size=64KiB duration=2m depth=1024 reader.transfer_size=1MiB"
    )
    assert spelt("duration", 0.1 + 0.2, IoSettings.options()) == "0.30000000000000004"


def test_a_share_that_is_a_lower_bound_is_never_at_least_everything():
    assert page_cache(1.0, "").message.startswith("All the bytes came")
    assert page_cache(0.998, "").message.startswith("At least 99.8% of the bytes came")
