"""Where a suite spends its time, what work it gives, and the figures that it projects."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import raydlio
from raydlio.analysis.contrast import compare
from raydlio.kinds.checkpoint.driver import Checkpointing
from raydlio.kinds.checkpoint.fitting import CheckpointPart
from raydlio.kinds.checkpoint.view import STALL
from raydlio.kinds.training import fitting
from raydlio.output.scorecard import scorecard_of_one
from raydlio.results.base import Diagnosis, ResultWarning
from raydlio.results.figures import MAX_ACCELERATORS, Figure
from raydlio.results.kinds import view_of
from raydlio.results.summary import Score, summarize
from raydlio.runner.fitting import Room, Speed, projected
from raydlio.studies.runner import StudyRunner
from raydlio.studies.suite import turns
from raydlio.studies.suite.plan import plan_parts, read_suite
from raydlio.studies.suite.settings import SuiteSettings
from raydlio.studies.suite.turns import RunningPart, least_sure, must_go
from raydlio.units import GIB, MIB
from tests.support import jobs
from tests.support.results import stored, suite_of, summary, with_figures

IO = "{name: raw, kind: io, tests: 'write,read', num_processes: 1, depth: 1, duration: 0.2}"
TRAIN = (
    "{name: train, kind: training, model: cosmoflow, num_accelerators: 1, probe: false, "
    "params: {dataset.num_files_train: 8, train.epochs: 1}}"
)
SAVE = "{name: save, kind: checkpoint, model: llama3-8b, num_processes: 1, probe: false}"


def default_parts(rate=None, budget="5m", space=500 * GIB, accelerator=None):
    """Fitted to storage of this speed, by their names."""
    listed, speed = read_suite(None, accelerator), Speed(rate, rate, is_read_limit=True)
    plan, parts = plan_parts(listed, SuiteSettings(data_dir="/d", time_budget=budget), space)
    running = {}
    for job, part, planned in zip(listed, parts, plan.parts, strict=True):
        running[job.name] = RunningPart(job, part, Room(planned.seconds, space, speed))
        part.fit(running[job.name].room)
    return running


def work(running):
    return running.part.settings.as_keywords() | {"cancel": None}


def run_suite(folder, *listed, **more):
    (file := folder / "suite.yaml").write_text(f"jobs: [{', '.join(listed)}]")
    places = {"data_dir": folder / "data", "results_dir": folder / "results"}
    return raydlio.suite(file=file, **{"time_budget": "10m", **places, **more})


@pytest.mark.parametrize(
    ("spelt", "trained"),
    [
        (None, ["unet3d h100", "cosmoflow h100", "resnet50 h100"]),
        (" A100", ["unet3d a100", "cosmoflow a100", "resnet50 a100"]),
        ("b200", ["unet3d b200", "retinanet b200"]),
        ("mi355", ["retinanet mi355"]),
    ],
)
def test_all_training_is_of_one_accelerator_type(spelt, trained):
    plan = raydlio.plan_suite(data_dir="s3://b/p", accelerator_type=spelt)
    described = [part.description for part in plan.parts if "accelerators" in part.description]
    assert [text.partition(",")[0] for text in described] == trained
    assert (plan.parts[0].kind, len(plan.parts)) == ("io", 4 + len(trained))


@pytest.mark.parametrize(
    ("keys", "given", "said"),
    [
        ("model: unet3d", "tpu", "no preset is for the accelerator 'tpu'"),
        ("model: resnet50", "b200", "line 1: .*resnet50 has no preset for the accelerator 'b200'"),
        ("model: unet3d, accelerator_type: a100", "h100", "line 1: .* is for a100, and --acc"),
    ],
)
def test_a_type_that_a_files_job_cannot_have_is_refused(tmp_path, keys, given, said):
    (file := tmp_path / "suite.yaml").write_text(f"jobs: [{{kind: find-max, {keys}}}]")
    with pytest.raises(raydlio.UsageError, match=said):
        raydlio.plan_suite(data_dir="s3://b/p", file=file, accelerator_type=given)


def test_two_systems_get_the_same_work():
    fast, slow = default_parts(200 * MIB), default_parts(50 * MIB)
    for name, one in fast.items():
        assert work(one) == work(slow[name])
        assert one.part.trial_seconds(one.room) == slow[name].part.trial_seconds(slow[name].room)


def test_fast_storage_gets_more_of_the_same_work_and_then_the_full_size():
    slow, fast, fastest = (default_parts(rate, "30m") for rate in (50 * MIB, 800 * MIB, 20 * GIB))
    saves = [each["Checkpoints"].part.settings.chosen.checkpoint for each in (slow, fast, fastest)]
    assert [each.num_checkpoints_write for each in saves] == [2, 8, 2]
    assert saves[0].scale == saves[1].scale < saves[2].scale == 1
    scales = [each["Model loading"].part.settings.scale for each in (slow, fast, fastest)]
    assert scales[0] == scales[1] < scales[2] == 1


def test_a_ceiling_that_no_dataset_bore_out_gets_no_more_work():
    saving = default_parts(20 * GIB)["Checkpoints"]
    saving.room.speed.generated_bytes_per_s = 100 * MIB
    saving.part.fit(saving.room)
    assert work(saving) == work(default_parts(100 * MIB)["Checkpoints"])


def test_a_search_starts_from_what_the_ceiling_predicts():
    parts = default_parts(2000 * MIB)
    need = 0.9 * 400 * 114_660 / 0.224
    assert parts["Packed records"].settings(9).expected_load == pytest.approx(2000 * MIB / need)
    parts["Medium files"].room.speed.reads_per_s = 100  # One accelerator opens 200 files a second.
    assert parts["Medium files"].settings(9).expected_load == pytest.approx(0.5)


def test_a_cache_is_not_searched_where_the_ceiling_cannot_beat_recomputing():
    slow, fast, unknown = (default_parts(rate)["KV cache"] for rate in (GIB, 4 * GIB, None))
    settled = slow.part.settled(slow.room)
    assert (settled.runs, settled.scores[0].text()) == (0, "recomputing is quicker")
    slow.room.speed.is_read_limit = False  # As where the clients were the limit.
    assert slow.part.settled(slow.room) is None
    assert fast.part.settled(fast.room) is unknown.part.settled(unknown.room) is None


@pytest.mark.parametrize(
    ("p99_s", "said"),
    [
        (2.1, "Cannot give a first token within 2 s at 9.5 requests/s"),
        (0.6, "Cannot keep up with 9.5 requests/s"),
        (None, "Cannot keep up with 9.5 requests/s"),
    ],
)
def test_a_cache_is_blamed_for_late_first_tokens_only_if_they_were_late(p99_s, said):
    search = raydlio.load_result(
        Path(__file__).parents[1] / "released/v0.2.0/results/find-max-rate"
    )
    failed = replace(search.trials[0], passed=False, reading_speedup=None)
    trials = tuple(
        replace(failed, requests_per_s=rate, ttft_p99_s=took_s)
        for rate, took_s in ((12, 3), (9.5, p99_s))
    )
    search = replace(search, trials=trials, ttft_s=2, max_requests_per_s=0)
    assert view_of(search).answer == said


def with_runs(running, values, slowest_s=1.0):
    running.results, running.slowest_s = [None] * len(values), slowest_s
    running.summary = summary(running.job.name, values)
    return running


def test_the_part_with_the_widest_range_runs_next_if_it_fits():
    a, b, c, *_ = default_parts().values()
    parts = [with_runs(a, [9, 9]), with_runs(b, [5, 9, 7], 30), with_runs(c, [9] * 5)]
    assert [least_sure(parts, left_s) for left_s in (60, 20, 0.5)] == [b, a, None]
    assert least_sure([c], 60) is None  # It is sure enough.
    b.summary = replace(b.summary, status="failed")
    assert least_sure(parts, 60) is a


def test_a_dataset_stays_only_while_the_space_allows():
    parts = default_parts(100 * MIB, space=2 * GIB)
    for name in ("Large files", "Medium files", "Checkpoints"):
        with_runs(parts[name], [1]).has_data = True
    going = [each.job.name for each in must_go(parts.values(), parts["Model loading"])]
    assert going == ["Medium files", "Checkpoints"]


@pytest.mark.parametrize(("space", "generated"), [(GIB, 1), (40 * MIB, 2)])
def test_the_ceiling_runs_first_and_every_part_once_before_any_twice(tmp_path, space, generated):
    with (
        jobs.without_ray(),
        patch.object(turns, "MOST_RUNS", 2),
        patch.object(turns, "doubt", lambda each: ["train", "raw", "save"].index(each.name) + 1),
        patch.object(fitting, "datagen", wraps=fitting.datagen) as datagen,
    ):
        done = run_suite(tmp_path, TRAIN, SAVE, IO, space_budget=space, time_budget="60s")
    assert [run.name for run in done.runs] == ["raw", "train", "save", "save", "raw", "train"]
    assert [(part.name, part.runs) for part in done.parts] == [
        (name, 2) for name in ("train", "save", "raw")
    ]
    assert datagen.call_count == generated
    assert 0 < done.peak_bytes <= space and not Path(done.work_dir).exists()


def test_a_fault_in_fitting_a_part_to_the_measured_speed_costs_only_that_part(tmp_path):
    fit = CheckpointPart.fit

    def faulty(part, room):
        if room.speed.read_bytes_per_s:
            raise ZeroDivisionError("planted")
        fit(part, room)

    with (
        jobs.without_ray(),
        patch.object(turns, "MOST_RUNS", 1),
        patch.object(CheckpointPart, "fit", faulty),
        pytest.raises(raydlio.RunError, match=r"save did not.*ZeroDivision") as raised,
    ):
        run_suite(tmp_path, IO, SAVE, TRAIN, space_budget="128MiB")
    assert [part.status for part in raised.value.result.parts] == [
        "completed",
        "failed",
        "completed",
    ]


def test_a_short_budget_that_is_used_up_still_lets_every_part_run(tmp_path):
    ended, run, now = [], StudyRunner.run, StudyRunner.now

    def counting(runner, step):
        ended.append(run(runner, step))
        return ended[-1]

    with (
        jobs.without_ray(),
        patch.object(StudyRunner, "run", counting),
        patch.object(StudyRunner, "now", lambda runner: now(runner) + 24 * len(ended)),
    ):
        done = run_suite(tmp_path, IO, SAVE, TRAIN, space_budget="40MiB", time_budget="24s")
    assert [(part.status, part.runs) for part in done.parts] == [("completed", 1)] * 3


def test_times_are_projected_to_the_full_model(tmp_path):
    with jobs.without_ray():
        done = jobs.suite(tmp_path / "data", tmp_path / "results")
    saved, loaded = (raydlio.load_result(run.results_path) for run in done.runs)
    stall, ready = done.parts[0].score("checkpoint_stall_s"), done.parts[1].score("ready_s")
    full = raydlio.plan(model="llama3-8b", num_processes=1).checkpoint_bytes
    assert stall.mean == pytest.approx(full / saved.checkpoint.save_bytes_per_s)
    assert ready.mean == pytest.approx(2 * 8_030_261_248 / loaded.model_load.bytes_per_s, rel=0.05)
    assert stall.projected and ready.projected
    assert stall.subject.startswith("llama3-8b, ") and ready.subject == "1 replica of llama3-8b"
    assert raydlio.load_result(done.results_path).parts == done.parts


def fed(value, **more):
    score = Score.of_runs([Figure(MAX_ACCELERATORS, value, **more)])
    return replace(summary("a", [value], kind="find-max"), scores=(score,))


@pytest.mark.parametrize(
    ("a", "b", "finding"),
    [
        (fed(0.072), fed(0.018), "worse"),
        (fed(1), fed(0.28), "worse"),
        (fed(1), fed(0.95), "inconclusive"),
        (fed(0.2), fed(1, bound="fewer than"), "lower_bound"),
        (fed(2), fed(1), "inconclusive"),
        (fed(12), fed(3, bound="at least"), "lower_bound"),
        (fed(12), fed(3, bound="at least", below=6), "worse"),
    ],
)
def test_fractions_and_bounds_with_a_failure_above_them_can_lose(a, b, finding):
    assert compare(a, b, 5).ratios[0].finding == finding


def test_more_runs_do_not_narrow_what_a_projection_may_be_off_by():
    figure = Figure(MAX_ACCELERATORS, 10).times(100, "a model")
    assert Score.of_runs([figure] * 20).range == pytest.approx((951.2, 1051.3), abs=0.1)


def test_a_search_that_failed_is_paired_with_the_one_that_completed():
    cache = default_parts(GIB)["KV cache"]
    done = replace(cache.part.settled(cache.room), name="KV cache")
    failed = turns.unfinished(cache.job, "failed", "It hung.")
    (paired,) = raydlio.compare(suite_of(done, label="a"), suite_of(failed, label="b")).workloads
    assert paired.summaries == (done, failed)


def test_storage_too_slow_for_the_work_gets_less_of_it():
    usual, slow, alike = (default_parts(rate)["Checkpoints"] for rate in (41e6, 16e6, 11e6))
    assert slow.part.data_bytes == alike.part.data_bytes
    assert slow.part.data_bytes == pytest.approx(usual.part.data_bytes / 4, rel=0.05)


def test_a_run_whose_probe_runs_out_of_time_keeps_its_figures(tmp_path):
    limits, run = [], StudyRunner.run

    def watched(runner, step):
        limits.append(runner.attached(step.work.settings, "").cancel)
        return run(runner, step)

    def probing(*_):
        limits[0].set()  # As the time limit does.
        raise KeyboardInterrupt

    with (
        jobs.without_ray(),
        patch.object(StudyRunner, "run", watched),
        patch.object(Checkpointing, "follow_up", probing),
    ):
        done = run_suite(tmp_path, SAVE, space_budget="16MiB")
    assert (done.status, len(done.runs)) == ("completed", 1)
    assert done.parts[0].score("checkpoint_stall_s").mean > 0


def test_searches_for_two_accelerator_types_have_no_winner():
    a, b = (
        replace(fed(count), settings={"accelerator_type": name})
        for count, name in ((0.4, "h100"), (0.2, "b200"))
    )
    found = raydlio.compare(suite_of(a, label="a"), suite_of(b, label="b"))
    assert "No winner (they differ in accelerator type)" in found.text


def test_a_mount_and_a_bucket_are_compared_each_with_its_own_blocks(tmp_path):
    with jobs.without_ray():
        (part,) = run_suite(tmp_path, IO, space_budget="64MiB").parts
    assert "block_bytes" not in part.settings and "random_block_bytes" in part.settings


def searched(value, bound="", below=None):
    figures = [Figure(MAX_ACCELERATORS, value, bound=bound, below=below)]
    view = view_of(stored("find-max"))
    return replace(view, figures=figures, limited_by="time" if bound else "storage")


@pytest.mark.parametrize(
    ("first", "later", "text"),
    [
        (searched(2, "at least"), 8, "8"),
        (searched(2, "at least", below=4), 8, "at least 6"),
        (replace(searched(2, "at least"), limited_by="dataset"), 5, "5"),
        (searched(2, "fewer than"), 0.8, "0.8"),
        (searched(2, "fewer than"), 8, "fewer than 6"),
    ],
)
def test_a_search_that_ran_out_of_time_counts_unless_later_ones_lie_within_it(first, later, text):
    found = summarize([first, searched(later), searched(later)])
    assert (found.runs, found.scores[0].text().partition(",")[0]) == (3, text)


@pytest.mark.parametrize(("limit", "bound"), [("storage", ""), ("clients", "at least")])
def test_a_raw_speed_that_the_clients_limited_is_a_bound_and_settles_nothing(
    tmp_path, limit, bound
):
    with jobs.without_ray():
        result = raydlio.load_result(
            run_suite(tmp_path, IO, space_budget="64MiB").runs[0].results_path
        )
    tests = tuple(replace(test, limit=limit) for test in result.io.tests)
    raw = default_parts()["Raw speed"]
    raw.results = [
        replace(with_figures(result, "io", tests=tests), slowdowns=(), outages=(), warnings=())
    ]
    raw.sum_up(None)
    assert raw.summary.score("io_read_bytes_per_s").bound == bound
    assert raw.room.speed.is_read_limit == (not bound)
    assert {figure.bound for figure in view_of(raw.results[0]).figures} == {bound}  # Alone too.


@pytest.mark.parametrize(
    ("bottleneck", "codes", "bound"),
    [
        ("storage_bandwidth", (), ""),
        ("client_cpu", (), "at most"),
        ("storage_bandwidth", ("client_bound",), "at most"),
    ],
)
def test_a_time_that_the_clients_limited_is_the_most_that_the_storage_needs(
    bottleneck, codes, bound
):
    warnings = tuple(ResultWarning(code, "") for code in codes)
    result = replace(stored(), diagnosis=Diagnosis(bottleneck, ()), warnings=warnings)
    view = projected(replace(view_of(result), figures=STALL.of(2.0)), 10, "a model")
    summed = summarize([view], "save")
    (score,), (low, high) = summed.scores, summed.scores[0].range
    assert score.text() == f"{bound} 20 s".lstrip() and f"save {score.text()} (" in summed.answer
    assert high > 20 and (low is None if bound else low < 20)
    (row,) = scorecard_of_one([summed], None).rows
    assert ("clients' CPUs" in row.call.sure) == (bottleneck == "client_cpu")


@pytest.mark.parametrize(("space", "growth"), [(500 * GIB, 3), (GIB // 2, 1)])
def test_a_search_that_used_up_its_dataset_gets_a_larger_one_if_it_fits(space, growth):
    running, written = default_parts(100 * MIB, space=space)["Medium files"], []

    def datagen(workload, **_):
        written.append(files := workload.dataset.num_files_train)
        return SimpleNamespace(bytes_written=files * 2_828_486, bytes_per_s=100 * MIB)

    with patch.object(fitting, "datagen", datagen):
        running.part.prepare(running.room)
        running.results, running.has_data = (
            [replace(stored("find-max"), limited_by="dataset")],
            True,
        )
        running.sum_up(None)
        assert running.is_prepared == (growth == 1)
        assert running.part.most_bytes(running.room) <= space
        running.part.prepare(running.room)
    assert written == [written[0], growth * written[0]] and running.is_prepared


@pytest.mark.parametrize(("files_per_s", "share"), [(200, 1), (50, 1 / 4)])
def test_small_files_that_are_written_slowly_are_fewer(files_per_s, share):
    running, written = default_parts(100 * MIB, accelerator="b200")["Small files"], []
    planned = running.part.settings.chosen.dataset.num_files_train

    def datagen(workload, **_):
        written.append(files := workload.dataset.num_files_train)
        return SimpleNamespace(bytes_written=files * 322_957, bytes_per_s=files_per_s * 322_957)

    with patch.object(fitting, "datagen", datagen):
        running.part.prepare(running.room)
    assert written == [planned // 10, int(share * planned)]


def test_a_plain_run_gets_no_more_data_than_it_has_the_time_to_compute(tmp_path):
    job = "kind: training, model: cosmoflow, num_accelerators: 2, step_time: 0.5"
    (file := tmp_path / "suite.yaml").write_text(f"jobs: [{{{job}, params: {{train.epochs: 3}}}}]")
    _, (part,) = plan_parts(read_suite(file), SuiteSettings(data_dir="/d", time_budget=600), GIB)
    assert part.settings.chosen.dataset.num_files_train == 600 / 4 / 0.5 * 2 / 3
