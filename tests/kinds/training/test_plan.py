import pytest

import raydlio
from raydlio import ConfigError, UsageError, Workload
from raydlio.config.host_plan import HostPlan, spread
from raydlio.config.hosts import parse_hosts
from raydlio.dataset.names import Names
from raydlio.kinds.training.plan import plan_training, require_metric_window
from raydlio.kinds.training.read_plan import plan_reading
from raydlio.units import KIB, MIB
from tests.support.workloads import tiny


def test_the_plan_of_unet3d():
    workload = Workload.preset("unet3d", "h100").override({"dataset.num_files_train": 10_000})
    plan = raydlio.plan(workload, num_accelerators=7, client_host_memory_in_gb=256)
    assert (plan.steps_per_epoch, plan.samples_left_out) == (204, 4)
    assert plan.dataset_bytes == 10_000 * 146_600_628
    assert plan.required_bytes_per_s == pytest.approx(49 * 146_600_628 / 0.323)
    assert plan.min_num_files_train == 24_500


def test_total_training_steps_caps_each_epoch_and_may_not_exceed_it():
    plan = raydlio.plan(tiny(train={"total_training_steps": 4}), num_accelerators=2)
    assert (plan.steps_per_epoch, plan.samples_left_out) == (4, 8)
    with pytest.raises(ConfigError, match=r"(?s)only 6 steps.*use 28 files"):
        plan_training(tiny(train={"total_training_steps": 7}), [HostPlan("a", 2)])


def test_fewer_samples_than_one_step_are_refused():
    with pytest.raises(ConfigError, match=r"(?s)need 26, and the dataset has 24.*num_files_train"):
        plan_training(tiny(), [HostPlan("a", 13)])
    with pytest.raises(ConfigError, match="num_files_eval"):
        plan_training(tiny(workflow={"evaluation": True}), [HostPlan("a", 1)])


@pytest.mark.parametrize(("ranks", "start", "end"), [(12, 1, 0), (2, 3, 3), (2, 0, 6)])
def test_an_empty_metric_window_is_refused(ranks, start, end):
    workload = tiny(output={"metric": {"exclude_start_steps": start, "exclude_end_steps": end}})
    with pytest.raises(ConfigError, match="the metric window is empty"):
        require_metric_window(workload, raydlio.plan(workload, num_accelerators=ranks))


def test_evaluation_follows_its_schedule():
    workload = tiny(
        workflow={"evaluation": True},
        dataset={"num_files_eval": 9},
        train={"epochs": 7},
        evaluation={"eval_after_epoch": 2, "epochs_between_evals": 2},
    )
    plan = raydlio.plan(workload, num_accelerators=2)
    assert (plan.eval_steps, plan.eval_epochs) == (4, (2, 4, 6))


@pytest.mark.parametrize(
    ("ranks", "hosts", "expected"),
    [
        (200, "a,b,c,d,e,f", {"a": 34, "b": 34, "c": 33, "d": 33, "e": 33, "f": 33}),
        (9, "b:5,a:4", {"b": 5, "a": 4}),
        (6, "a:5,b:4,c:4", {"a": 5, "b": 1}),
        (8, "a,b:1,c", {"a": 4, "b": 1, "c": 3}),
        (1, "a,b", {"a": 1}),
    ],
)
def test_ranks_are_spread_in_the_order_of_the_hosts(ranks, hosts, expected):
    spread_out = spread(ranks, parse_hosts(hosts))
    assert [(host.name, host.ranks) for host in spread_out] == list(expected.items())


def test_more_ranks_than_slots_are_refused():
    with pytest.raises(UsageError, match="9 slots for 10 ranks"):
        spread(10, parse_hosts("a:5,b:4"))


@pytest.mark.parametrize(
    ("count", "subfolders", "index", "key"),
    [
        (168, 0, 7, "train/img_007_of_168.npz"),
        (100, 1, 99, "train/img_099_of_100.npz"),
        (100, 10, 13, "train/03/img_013_of_100.npz"),
        (12, 3, 11, "train/2/img_11_of_12.npz"),
    ],
)
def test_names_are_dlios(count, subfolders, index, key):
    names = Names("train", "img", count, subfolders, "npz")
    assert (names.key(index), names.index(key)) == (key, index)
    assert names.index(key.replace("img", "other")) is None


@pytest.mark.parametrize(
    ("model", "objects", "expected"),
    [
        ("unet3d", False, (32 * MIB, 4, 28)),
        ("unet3d", True, (4 * MIB, 256, 568)),
        ("resnet50", False, (256 * KIB, 24, 4072)),
        ("cosmoflow", False, (256 * KIB, 12, 15)),
    ],
)
def test_reads_follow_dlios_path(model, objects, expected):
    workload = Workload.preset(model, "h100")
    reading = plan_reading(workload, workload.reader.batch_size, objects=objects)
    assert (reading.request_bytes, reading.reads_in_flight, reading.read_ahead_samples) == expected


@pytest.mark.parametrize(("ranks", "files"), [(1024, 3_584_000), (100_000, 350_000_000)])
def test_a_plan_for_too_many_accelerators_is_for_the_dataset_that_they_need(ranks, files):
    keywords = {"num_accelerators": ranks, "hosts": "a:8,b:8"}
    plan = raydlio.plan(Workload.preset("unet3d", "h100"), **keywords)
    needed = plan.needed_dataset
    assert (needed.num_files_train, needed.dataset_bytes) == (files, files * 146_600_628)
    assert (plan.steps_per_epoch, len(plan.hosts)) == (500, ranks // 8)
    params = needed.flag.split()[1:]
    again = raydlio.plan(model="unet3d", accelerator_type="h100", params=params, **keywords)
    assert (again.needed_dataset, again.num_files_train) == (None, files)
    with pytest.raises(UsageError, match="16 slots"):
        raydlio.run(Workload.preset("unet3d", "h100"), data_dir="d", **keywords)


def test_the_needed_dataset_follows_the_largest_of_the_rules():
    hosts = {"num_accelerators": 1024, "accelerators_per_host": 8}
    needed = raydlio.plan(tiny(), **hosts, client_host_memory_in_gb=1).needed_dataset
    assert (needed.set_by, needed.dataset_bytes) == ("memory", 5 * 128 * 1024 * MIB)
    needed = raydlio.plan(tiny(), **hosts, steps=900).needed_dataset
    assert (needed.set_by, needed.num_files_train) == ("workload", 900 * 1024 * 2)
    evaluating = tiny(workflow={"evaluation": True}, dataset={"num_files_eval": 4})
    plan = raydlio.plan(evaluating, **hosts)
    assert plan.eval_steps and "dataset.num_files_eval=" in plan.needed_dataset.flag


def test_no_flag_can_enlarge_the_users_own_data():
    plan = raydlio.plan(tiny(dataset={"read_only": True}), num_accelerators=64, hosts="a,b")
    assert (plan.needed_dataset.num_files_train, plan.needed_dataset.flag) == (64_000, None)
