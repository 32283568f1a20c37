"""`size` against planted truth: results with exact values, and real runs on capped storage."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import raydlio
from raydlio import UsageError, Workload
from raydlio.config.parsing.keys import flatten
from raydlio.kinds.training.fitting import shrunk_keys, shrunk_warning
from raydlio.kinds.training.sizing import operations_per_file
from raydlio.results.base import Diagnosis, Failure, ResultWarning
from raydlio.results.folder import ResultsFolder
from raydlio.results.kinds import view_of
from raydlio.results.summary import Score, Summary, summarize
from raydlio.units import GIB, KIB, MIB
from tests.support.delays import Behaviour
from tests.support.results import STORED, saved, stored, suite_of, unfinished, with_figures
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.slow_filesystem import require_fuse, slow_filesystem
from tests.support.workloads import tiny, write_dataset

RELEASED = Path(__file__).resolve().parents[1] / "released" / "v0.2.0" / "results"
UNET = Workload.preset("unet3d", "h100")
UNET_BYTES_PER_S = 7 * 146_600_628 / 0.323
LLAMA_BYTES = 104.9 * GIB
CACHED = ResultWarning("page_cache", "It came from memory.", flatters=True)


def search(
    fed, workload=UNET, name="Large files", bottleneck="storage_bandwidth", bound="", **fields
):
    """A suite's part, whose storage gives just what so many accelerators need at the bar."""
    each = workload.reader.batch_size * workload.dataset.sample_bytes
    peak = (
        fields.pop("peak", fed) * workload.metric.au * each / workload.train.computation_time.mean_s
    )
    most = replace(Score.of("max_accelerators", [fed]), bound=bound)
    return Summary(
        name=name,
        kind="find-max",
        title=name,
        answer="An answer",
        runs=1,
        scores=(most, Score.of("peak_read_bytes_per_s", [peak])),
        diagnosis=Diagnosis(bottleneck, (), next_step="Try this."),
        settings={"accelerator_type": workload.accelerator, "data_dir": "/d"}
        | flatten(workload.to_dict()),
        **{"status": "completed"} | fields,
    )


def checkpoints(changes=None, **fields):
    """Saved at 100 MiB/s and loaded at 200 MiB/s, by 8 ranks at a hundredth of the size."""
    workload = Workload.preset("llama3-8b").override({"checkpoint.scale": 0.01} | (changes or {}))
    rates = {"save_bytes_per_s": 100 * MIB, "load_bytes_per_s": 200 * MIB}
    return Summary(
        name="Checkpoints",
        kind="checkpoint",
        title="",
        status="completed",
        answer="",
        ranks=8,
        settings=flatten(workload.to_dict()),
        diagnosis=Diagnosis("storage_bandwidth", ()),
        **{"scores": tuple(Score.of(key, [rate]) for key, rate in rates.items())} | fields,
    )


def size_of(*parts, accelerators=1024, **keywords):
    return raydlio.size(suite_of(*parts), num_accelerators=accelerators, **keywords)


def run_at(percent, bottleneck, **fields):
    """Two accelerators, with a bar of 90%."""
    result = with_figures(stored(), au_percent=percent, busy_percent=percent, epochs=())
    rate = percent / 100 * result.plan.required_bytes_per_s
    result = with_figures(result, read_bytes_per_s=rate)
    return replace(result, diagnosis=Diagnosis(bottleneck, ()), **{"warnings": ()} | fields)


@pytest.mark.parametrize(("fed", "systems"), [(12, 95), (0.28, 4064), (128, 9), (2000, 1)])
def test_systems_are_the_need_over_what_one_gave(fed, systems):
    part = search(fed)
    found = size_of(part)
    assert (found.systems, found.systems_bound, found.confident) == (systems, "", True)
    assert found.required_bytes_per_s == pytest.approx(1024 * UNET_BYTES_PER_S)
    assert found.measured_bytes_per_s == pytest.approx(fed * 0.9 * UNET_BYTES_PER_S)
    assert systems == math.ceil(found.required_bytes_per_s / found.measured_bytes_per_s)
    low, high = (0.9 * end for end in part.scores[0].range)
    assert found.systems_range == (math.ceil(1024 / high), math.ceil(1024 / low))
    basis = found.workloads[0].basis
    assert basis["systems"] == ("measured" if fed > 1024 else "extrapolated")
    assert (basis["measured_bytes_per_s"], basis["required_bytes_per_s"]) == (
        "measured",
        "extrapolated",
    )
    assert found.text.count("linear scaling") == 1


def test_the_need_is_that_of_the_plan():
    planned = raydlio.plan(UNET, num_accelerators=1024).required_bytes_per_s
    assert size_of(search(12)).required_bytes_per_s == pytest.approx(planned)


@pytest.mark.parametrize(("peak", "systems"), [(1.75, 400), (9, 350)])
def test_the_rate_counts_the_part_of_an_accelerator_but_no_burst(peak, systems):
    assert size_of(search(1, peak=peak), accelerators=630).systems == systems


def test_a_search_of_an_earlier_release_that_fed_none_goes_by_its_rate():
    assert size_of(search(0, peak=0.25)).systems == 4552


def test_a_bound_gives_at_most():
    found = size_of(search(16, bottleneck="client_cpu", bound="at least"))
    assert (found.systems, found.systems_bound, found.systems_range[0]) == (72, "at most", None)
    assert "need at most 72 such systems" in found.text
    assert "need at most 569 " in size_of(search(4, bound="fewer than", peak=2)).text


def test_the_limit_that_binds_decides_and_not_the_bytes():
    small = search(2, Workload.preset("retinanet", "b200"), "Small files", "storage_metadata")
    found = size_of(search(12), small)
    assert (found.workload, found.systems) == ("retinanet on B200", 603)
    assert found.required_bytes_per_s < found.workloads[0].required_bytes_per_s
    assert found.required_operations_per_s == pytest.approx(1024 * 2 * 24 / 0.04755)


def test_no_number_of_systems_cures_latency():
    found = size_of(search(0.5, bottleneck="storage_latency"))
    assert (found.systems, found.confident) == (None, False)
    assert "more systems would not feed it. Try this." in found.text
    assert size_of(search(8, bottleneck="storage_latency")).systems == 143


def test_shrunk_samples_count_at_their_full_size():
    warnings = (shrunk_warning(64),)
    shrunk = UNET.override(shrunk_keys(UNET, 64))
    found = size_of(search(12, shrunk, warnings=warnings))
    # A file takes one open and five reads of 32 MiB.
    assert found.required_operations_per_s == pytest.approx(1024 * 6 * 7 / 0.323)
    assert found.required_bytes_per_s == pytest.approx(1024 * UNET_BYTES_PER_S, rel=1e-5)
    assert (found.workload, found.systems, found.systems_bound) == ("unet3d on H100", 95, "")
    by_files = search(12, shrunk, bottleneck="storage_metadata", warnings=warnings)
    assert size_of(by_files).systems_bound == "at most"


@pytest.mark.parametrize(
    ("percent", "bottleneck", "systems", "bound"),
    [
        (45, "storage_bandwidth", 112, ""),
        (45, "client_cpu", 112, "at most"),
        (99, "none", 51, "at most"),
    ],
)
def test_a_run_gives_a_size_only_if_the_storage_held_it_back(percent, bottleneck, systems, bound):
    found = raydlio.size(run_at(percent, bottleneck), num_accelerators=100)
    assert (found.systems, found.systems_bound) == (systems, bound)


def test_a_limit_that_was_found_goes_before_a_bound_on_the_same_workload():
    limited = run_at(45, "storage_bandwidth", results_path="/a")
    loose = run_at(9, "client_cpu", results_path="/b")
    found = raydlio.size(loose, limited, num_accelerators=100)
    assert (found.systems, [each.systems for each in found.workloads]) == (112, [556, 112])


def test_client_hosts_follow_what_one_host_fed_unless_they_are_stated():
    result = run_at(99, "none")
    result = replace(
        result, plan=replace(result.plan, hosts=[replace(result.plan.hosts[0], ranks=2)])
    )
    found = raydlio.size(result, num_accelerators=100)
    assert (found.client_hosts, found.client_hosts_bound) == (50, "at most")
    stated = raydlio.size(result, num_accelerators=100, accelerators_per_host=8)
    assert (stated.client_hosts, stated.client_hosts_bound) == (13, "")


def test_reads_from_the_clients_memory_give_no_size():
    found = size_of(search(12, warnings=(CACHED,)), checkpoints(warnings=(CACHED,)))
    assert (found.systems, found.measured_bytes_per_s, found.confident) == (None, None, False)
    assert found.required_bytes_per_s
    assert (found.checkpoints[0].save, found.checkpoints[0].restart) == (None, None)


@pytest.mark.parametrize(
    "other",
    [
        search(50, name="B", status="failed"),
        search(50, Workload.preset("resnet50", "h100"), "B", warnings=(CACHED,)),
        search(1, name="B", warnings=(ResultWarning("oversleep", "Late.", flatters=True),)),
        search(1, name="B", warnings=(ResultWarning("outage", "It stood still."),)),
    ],
)
def test_trouble_in_any_part_takes_the_confidence_away(other):
    found = size_of(search(12, Workload.preset("cosmoflow", "h100")), other)
    assert found.systems and not found.confident
    assert "Do not rely on it" in found.text


@pytest.mark.parametrize("status", ["failed", "interrupted"])
def test_an_unfinished_result_gives_no_confident_size(status):
    with pytest.raises(UsageError, match=status):
        raydlio.size(unfinished(status), num_accelerators=8)
    repeated = replace(
        raydlio.load_result(RELEASED / "repeat"), status=status, error=Failure(message="x")
    )
    with pytest.raises(UsageError, match=status):
        raydlio.size(repeated, num_accelerators=8)
    assert not raydlio.size(suite_of(search(12), status=status), num_accelerators=8).confident


def test_a_checkpoint_has_its_full_size_and_is_shared_among_the_systems():
    (found,) = size_of(search(143), checkpoints()).checkpoints
    assert found.checkpoint_bytes == pytest.approx(LLAMA_BYTES, rel=0.01)
    assert found.save.one_system_s == pytest.approx(LLAMA_BYTES / (100 * MIB), rel=0.01)
    assert found.save.duration_s == pytest.approx(found.save.one_system_s / 8)
    assert found.restart.duration_s == pytest.approx(found.save.duration_s / 2, rel=0.01)
    assert found.save.duration_range_s[0] < found.save.duration_s < found.save.duration_range_s[1]
    assert (found.systems, found.basis, found.save.bound) == (8, "extrapolated", "")


def test_a_checkpoint_takes_the_time_that_the_suite_projected():
    stall = replace(Score.of("checkpoint_stall_s", [1000.0]), projected=True)
    (found,) = size_of(checkpoints(scores=(stall,))).checkpoints
    assert found.save.one_system_s == pytest.approx(1000, rel=0.01)


@pytest.mark.parametrize("accelerators", [64, 100_000])
def test_each_replica_reads_the_model_again_to_restart(accelerators):
    part = checkpoints({"model.parallelism.zero_stage": 1})
    (found,) = size_of(part, accelerators=accelerators).checkpoints
    assert found.restart.bytes == pytest.approx(accelerators * 14.96 * GIB + 90 * GIB, rel=0.01)


def test_results_of_different_systems_are_not_mixed_unawares():
    with pytest.raises(UsageError, match="different systems: a, b"):
        raydlio.size(*(suite_of(search(1), label=each) for each in "ab"), num_accelerators=8)
    here = raydlio.load_result(RELEASED / "training")
    there = replace(here, results_path="/b", storage=[replace(here.storage[0], source="nas:/b")])
    assert "may be different systems" in raydlio.size(here, there, num_accelerators=8).doubts[0]
    assert not raydlio.size(here, replace(here, results_path="/b"), num_accelerators=8).doubts


def test_results_of_earlier_releases_give_sizes():
    names = ("find-max", "loader", "suite", "kvcache")
    found = raydlio.size(
        *(RELEASED / name for name in names), STORED / "find-max", num_accelerators=64
    )
    assert [(each.systems, each.systems_bound) for each in found.workloads] == [
        (64, "at most"),
        (65, "at most"),
        (36, "at most"),
    ]
    assert found.workloads[1].required_bytes_per_s == pytest.approx(64 * 108_634 / 4 / 0.02)
    assert found.workloads[1].required_operations_per_s is None
    assert found.checkpoints[0].checkpoint_bytes == pytest.approx(LLAMA_BYTES, rel=0.01)
    assert found.notes == ("Left out: kvcache, from which no size follows.",)


def test_a_search_copied_without_its_trials_still_gives_a_size(tmp_path):
    shutil.copy(RELEASED / "find-max" / "search.json", tmp_path)
    assert raydlio.size(tmp_path, num_accelerators=64).systems == 64


def test_the_command_prints_json_and_refuses_bad_input(raydlio_cli, tmp_path):
    folder = saved(suite_of(search(12), checkpoints()), tmp_path)
    done = raydlio_cli("size", folder, "--num-accelerators", 1024, "--json")
    assert (done.status, done.json["systems"]) == (0, 95)
    for key in ("required_bytes_per_s", "measured_bytes_per_s", "systems"):
        assert done.json[key] == done.json["workloads"][0][key]
    refused = raydlio_cli("size", folder, "--num-accelerators", 0)
    assert refused.status == 2 and "--num-accelerators must be at least 1" in refused.stderr


def test_a_result_in_a_bucket_gives_a_size(s3_server, monkeypatch):  # noqa: F811
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    folder = ResultsFolder(f"s3://{s3_server.new_bucket()}/results", "a")
    folder.save(suite_of(search(12)))
    assert raydlio.size(folder.path, num_accelerators=1024).systems == 95


def test_capped_storage_is_sized_by_its_cap(cluster, tmp_path):
    """Two accelerators ask for 10 MiB/s, and the storage gives 3."""
    require_fuse()
    dataset = {"num_files_train": 60, "record_length_bytes": 512 * KIB}
    workload = tiny(dataset=dataset, reader={"batch_size": 1}, train={"computation_time": 0.1})
    folder = write_dataset(workload, tmp_path / "data")
    with slow_filesystem(folder, Behaviour(bytes_per_s=3 * MIB), writable=True) as storage:
        place = storage.addresses[0]
        result = raydlio.run(workload, data_dir=place, num_accelerators=2)
        raw = raydlio.io(
            data_dir=place, tests="write,read", duration=2, num_processes=1, block_size="128KiB"
        )
    found = raydlio.size(result.results_path, num_accelerators=1024)
    truth = 1024 * 5 / 3
    assert found.required_bytes_per_s == pytest.approx(1024 * 5 * MIB)
    assert found.measured_bytes_per_s == pytest.approx(3 * MIB, rel=0.1)
    assert found.systems == pytest.approx(truth, rel=0.15)
    assert (found.systems_range[0] or 0) <= truth <= found.systems_range[1]
    worked_out = 10 * operations_per_file(workload, objects=False, direct=False)
    assert found.required_operations_per_s == pytest.approx(1024 * worked_out, rel=0.1)

    read = replace(raw.io.test("read"), limit="storage")
    raw = replace(raw, io=replace(raw.io, tests=(read,)))
    unlimited = replace(result, diagnosis=Diagnosis("unknown", ()))
    bounded = raydlio.size(unlimited, raw, num_accelerators=1024)
    most = summarize([view_of(raw)]).score("io_read_bytes_per_s").range[1]
    assert bounded.systems_bound == "at most"
    assert bounded.systems_range[0] == min(bounded.systems, math.ceil(truth * 3 * MIB / most))


def test_trouble_in_the_worse_result_does_not_hand_the_size_to_the_better_one():
    outage = (ResultWarning("outage", "It stood still."),)
    found = size_of(search(100), search(10, name="B", warnings=outage))
    assert (found.systems, found.confident) == (114, False)


def test_a_job_that_fell_short_is_not_called_measured():
    found = raydlio.size(run_at(50, "storage_bandwidth"), num_accelerators=1)
    assert found.workloads[0].basis["systems"] == "extrapolated"
    assert not size_of(replace(search(12), runs=3, short_runs=1)).confident
