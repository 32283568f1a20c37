"""What `io` accepts, and what it plans."""

import pytest

import raydlio
from raydlio.config.host_plan import HostPlan
from raydlio.kinds.io.feeding import feeds
from raydlio.kinds.io.plan import plan_io
from raydlio.kinds.io.settings import IoSettings
from raydlio.units import GIB, KIB, MIB


def required(given):
    found = IoSettings(data_dir="d", require=given).requirements
    return [(each.name, each.per_s, each.in_bytes) for each in found]


@pytest.mark.parametrize(
    "given",
    [
        "read=40GiB/s,randread=500k",
        " READ = 40 gib/s , RandRead=500000 IOPS,",
        ["read=40G", "randread=0.5M/s"],
        {"read": "40GiB", "randread": 500_000},
    ],
)
def test_a_requirement_is_read_in_any_spelling(given):
    assert required(given) == [("read", 40 * GIB, True), ("randread", 500_000, False)]


def test_any_test_that_moves_data_takes_either_unit():
    assert required("read=9iops,randread=2MB/s") == [("read", 9, False), ("randread", 2e6, True)]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"require": "read=40"}, "no unit"),
        ({"require": "read=100Gb/s"}, "may mean bits"),
        ({"require": "read=100Gbps"}, "may mean bits"),
        ({"require": "read=0GiB/s"}, "any storage meets"),
        ({"require": "read=fast"}, "no rate"),
        ({"require": "reed=1G"}, "Did you mean read"),
        ({"require": "read"}, "not TEST=RATE"),
        ({"require": ""}, "is empty"),
        ({"require": "stat=1GiB/s"}, "operations a second"),
        ({"require": "put=1k,create=2k"}, "twice"),
        ({"require": "stat=1k", "tests": "read"}, "Add metadata to --tests"),
        ({"tests": "read,wirte"}, "Did you mean write"),
        ({"tests": ","}, "no test is named"),
        ({"block_size": "1MB"}, "no multiple of 4KiB"),
        ({"file_size": "8MiB", "depth": 8}, "at least 16MiB"),
        ({"data_dir": "s3://b/p", "shared_file": True}, "needs a filesystem"),
        ({"max_space": "7MiB", "num_processes": 4}, "4 ranks need 8 MiB"),
        ({"hosts": "a,b,c", "num_processes": 2}, "2 ranks cannot test 3 hosts"),
        ({"data_dir": "null://"}, "real storage"),
    ],
)
def test_a_refusal_names_the_cause(given, said):
    with pytest.raises(raydlio.UsageError, match=said):
        raydlio.plan(kind="io", **{"data_dir": "d"} | given)


def test_tests_run_in_one_order_however_they_are_listed():
    plan = raydlio.plan(data_dir="d", tests=["Metadata, read", "write", "read"])
    assert plan.tests == ("write", "read", "metadata")


def test_blocks_suit_the_storage_unless_they_are_given():
    def blocks(**given):
        plan = raydlio.plan(kind="io", **given)
        return plan.block_bytes, plan.random_block_bytes

    assert blocks(data_dir="d") == (MIB, 4 * KIB)
    assert blocks(data_dir="s3://b/p") == (8 * MIB, 4 * KIB)
    assert blocks(data_dir="d", block_size="64KiB") == (64 * KIB, 64 * KIB)


def test_files_take_a_quarter_of_the_free_room_at_most():
    plan = plan_io(IoSettings(data_dir="d"), (HostPlan("a", 1),), False, 402 * MIB, 8000)
    assert (plan.file_bytes, plan.small_files) == (100 * MIB, 2000)
    assert plan.deepest("write", 64 * GIB) == 50


def test_accelerators_are_counted_at_the_bar_and_by_files_too():
    def fed(*rates):
        return {
            (f.model, f.accelerator_type): (f.accelerators, f.limited_by) for f in feeds(*rates)
        }

    unet3d, retinanet = ("unet3d", "h100"), ("retinanet", "b200")
    needed = raydlio.plan(model="unet3d", accelerator_type="h100", num_accelerators=1, data_dir="d")
    assert fed(9 * needed.required_bytes_per_s, None)[unet3d] == (pytest.approx(10), "bytes")
    # 24 files in each step of 47.55 ms, at an AU of 85%.
    assert fed(100 * GIB, 4290)[retinanet] == (pytest.approx(10, rel=1e-3), "files")
