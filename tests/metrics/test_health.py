from dataclasses import replace

import pytest

from raydlio.metrics.health import LIBRARIES, HostCheck, findings
from raydlio.units import GIB, MIB

VERSIONS = dict.fromkeys(LIBRARIES, "1.0")
WELL = HostCheck(
    name="a",
    hostname="a",
    address="10.0.0.1",
    interface="eth0",
    versions=VERSIONS,
    memory_bytes=8 * GIB,
    available_memory_bytes=4 * GIB,
    open_files_limit=65536,
)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"versions": VERSIONS | {"s3dlio": "0.9"}}, "s3dlio differ: 1.0 on a; 0.9 on b"),
        ({"versions": VERSIONS | {"s3dlio": None}}, "s3dlio is not installed on b"),
        ({"open_files_limit": 1024}, "low on b (1,024)"),
        ({"available_memory_bytes": 100 * MIB}, "free on b (100 MiB)"),
        ({"clock_offset_s": -30.0, "clock_error_s": 0.1}, "on b (30 s behind)"),
        ({"s3_proxy": "http://squid:3128"}, "through a proxy on b (http://squid:3128)"),
        ({"missing_files": {"AWS_CONFIG_FILE": "/a"}}, "missing on b (AWS_CONFIG_FILE=/a)"),
    ],
)
def test_an_ailment_names_its_host(change, text):
    (finding,) = findings([WELL, replace(WELL, name="b", **change)])
    assert text in finding.message
    assert "b" in finding.hosts


def test_a_slow_answer_is_not_a_wrong_clock():
    assert findings([replace(WELL, clock_offset_s=3.0, clock_error_s=4.0)]) == []
