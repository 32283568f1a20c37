"""Mix files, the arithmetic of overlap, and jobs that really run together."""

import numpy as np
import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.launch.options import Launch
from raydlio.metrics.intervals import busy_rate, union
from raydlio.results.figures import AU, READ_RATE
from raydlio.studies.job_file import read_jobs
from raydlio.studies.mix.result import Mix, MixedJob
from raydlio.studies.mix.run import MixKeys
from raydlio.studies.mix.view import view

MIX = """\
jobs:
  - name: train
    kind: training
    model: unet3d
    data_dir: "null://"
    num_accelerators: 2
    hosts: [h1, h2]
    params: {train.epochs: 1, dataset.num_files_train: 700, train.computation_time: 0.1}
  - name: save
    kind: checkpoint
    model: llama3-8b
    checkpoint-folder: ckpt
    num_processes: 1
    num_checkpoints_write: 2
    num_checkpoints_read: 0
    params: {checkpoint.scale: 0.001, checkpoint.time_between_checkpoints: 1}
    start: 1.5s
"""
SAVE = MIX[MIX.index("  - name: save") :]
CACHE = "kind: kvcache, model: llama3.1-8b, cache_dir: c, num_accelerators: 1"


def test_a_file_gives_typed_arguments_however_it_was_saved(tmp_path):
    (tmp_path / "a.yaml").write_text(MIX)
    changed = MIX.replace("kind: training", "Kind: Training").replace("\n", "\r\n\r\n")
    (tmp_path / "b.yaml").write_text(changed, encoding="utf-8-sig", newline="")
    for name in "ab":
        train, save = read_jobs(tmp_path / f"{name}.yaml", "mix file", MixKeys)
        own = train.settings(Launch(hostfile="others"))
        assert (own.data_dir, own.num_accelerators, own.hosts) == ("null://", 2, ["h1", "h2"])
        assert (own.chosen.train.epochs, save.keys.start) == (1, 1.5)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("num_accelerators: 2", "num_acelerators: 2", "line 6: a training job has no key num_ace"),
        (
            "num_accelerators: 2",
            "num_accelerators: two",
            "line 6: the job train: num_accelerators must be a whole",
        ),
        ("kind: checkpoint", "kind: backup", "line 10: the kind is 'backup'"),
        ("name: save", "name: Train", "line 9: a second job named Train"),
        (
            "start: 1.5s",
            "start: soon",
            "line 17: start must be a number of seconds, or a time such as 90s",
        ),
        ("model: unet3d", "model: unet4d", "line 2: the job train: No preset"),
        ("checkpoint.scale", "checkpoint.skale", "line 16: unknown key checkpoint.skale"),
        ("num_accelerators: 2", "num_accelerators: 2000", "line 2: the job train: too few samples"),
        ("num_checkpoints_read: 0", "num_checkpoints_read: 3", "line 9: the job save: "),
        (
            SAVE,
            f"  - {{{CACHE}, rate: -5}}",
            "line 9: the job kvcache: rate must be above 0, not -5",
        ),
        (
            SAVE,
            "  - {kind: model-load, model_dir: m, replicas: 0}",
            "line 9: .*replicas must be at least 1",
        ),
        ("start: 1.5s", "label: mine", "line 17: label is the same for all jobs"),
        ("kind: checkpoint", "kind: find-max", "line 10: the kind is 'find-max'"),
        ("jobs:", "tasks:", "line 1: unknown key tasks"),
        (SAVE, "", "line 2: a mix needs a second job"),
        (SAVE, "  - kind: model-load", "line 9: .* model_dir is missing"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, old, new, said):
    (tmp_path / "a.yaml").write_text(MIX.replace(old, new))
    with pytest.raises(raydlio.ConfigError, match=said):
        raydlio.mix(tmp_path / "a.yaml")


def test_what_if_plans_each_job_with_the_commands_hosts(tmp_path, capsys):
    file = tmp_path / "a.yaml"
    file.write_text(MIX.replace(SAVE, "  - {kind: kvcache, model: llama3.1-8b, cache_dir: c}"))
    assert main(["mix", str(file), "--what-if", "--hosts", "a:2"]) == 0
    assert main(["mix", str(file), "--what-if"]) == 2
    assert "the job kvcache: --num-accelerators is missing" in capsys.readouterr().err


def test_a_rate_covers_only_the_overlap_and_only_while_busy():
    assert union([(5, 6), (0, 2), (1, 3), (4, 4)]) == [(0, 3), (5, 6)]
    start_s, end_s, sizes = np.array([[0, 0, 20], [10, 10, 30], [100, 100, 900]], float)
    assert busy_rate(start_s, end_s, sizes, [(5, 15)]) == 20
    assert busy_rate(start_s, end_s, sizes, [(5, 10), (25, 99)]) == 55
    assert busy_rate(start_s, end_s, sizes, [(11, 19)]) is None


@pytest.mark.parametrize(
    ("overlap_s", "losses", "said"),
    [
        (0, [None, None], "The jobs did not overlap."),
        (3, [None, None], "Not shown: a, b finished nothing beside the others."),
        (3, [1, None], "Not shown: b finished nothing beside the others."),
        (3, [50, None], "a lost most: Accelerator utilization (AU) went from 2 to 1."),
        (3, [1, 4], "No job lost more than 5% beside the others."),
    ],
)
def test_a_job_without_figures_is_not_said_to_have_lost_nothing(overlap_s, losses, said):
    jobs = tuple(
        MixedJob(
            name=name,
            kind="training",
            start_s=0,
            alone={AU.key: 2, READ_RATE.key: 10},
            together={AU.key: 1, READ_RATE.key: 1} if lost else {},
            lost_percent={AU.key: lost, READ_RATE.key: 90} if lost else {},
            overlap_s=overlap_s,
            alone_path=None,
            together_path=None,
            shown={AU.key: ("AU", "2", "1"), READ_RATE.key: ("Throughput", "10", "1")},
        )
        for name, lost in zip("ab", losses, strict=True)
    )
    times = {"started_at": "2026-01-01T00:00:00", "ended_at": "2026-01-01T00:01:00"}
    mix = Mix(status="completed", error=None, results_path="/r", file="m", jobs=jobs, **times)
    assert view(mix).verdict.headline == said


def test_jobs_run_alone_and_then_together_from_their_start_times(cluster, raydlio_cli, tmp_path):
    (tmp_path / "mix.yaml").write_text(MIX)
    done = raydlio_cli("mix", "mix.yaml", "--json", "--label", "lab <1>", "--meta", "drives=24")
    assert done.status == 0, done.stderr
    train, save = done.json["jobs"]
    assert train["together"]["au_percent"] > 50 and save["together"]["save_bytes_per_s"] > 0
    assert train["alone"].keys() == train["together"].keys()
    assert train["overlap_s"] == pytest.approx(save["overlap_s"]) and train["overlap_s"] > 0
    began = [raydlio.load_result(job["together_path"]).timed_from for job in (train, save)]
    assert np.datetime64(began[1][:23]) - np.datetime64(began[0][:23]) > np.timedelta64(1, "s")

    moved = (tmp_path / "results").rename(tmp_path / "moved")
    made = raydlio.report(moved, csv="a.csv")
    assert len(made.results) == 1 and not made.notes and "lab_1_" in made.results[0]
    assert "Alone and together" in (moved / "report.html").read_text()
    assert (tmp_path / "a.csv").read_text().count('"lab <1>","24"') == 5


def test_if_one_job_fails_all_end_and_the_records_are_kept(cluster, tmp_path):
    (tmp_path / "mix.yaml").write_text(MIX.replace("start: 1.5s", "start: 0"))

    class Saboteur(raydlio.Observer):
        def progress(self, progress):
            if "save, together: saving checkpoint 1" in progress.label:
                folder = tmp_path / "ckpt/global_epoch1_step2"
                folder.mkdir(exist_ok=True)
                (folder / "zero_pp_rank_0_mp_rank_0_optim_states.pt").touch()

    with pytest.raises(
        raydlio.RunError, match=r"save, together \(mix.yaml, line 9\): .*has appeared"
    ) as failed:
        raydlio.mix("mix.yaml", progress=Saboteur())
    result = failed.value.result
    kept = [raydlio.load_result(j.together_path).status for j in result.jobs]
    assert (result.status, kept[1]) == ("failed", "failed") and kept[0] in (
        "interrupted",
        "completed",
    )
    assert all(job.alone and not job.together for job in result.jobs)


@pytest.mark.parametrize(
    "jobs",
    [
        ["kind: checkpoint, model: llama3-8b, checkpoint_folder: /x"] * 2,
        ["kind: model-load, model_dir: /x", "kind: model-load, model: llama3-8b, model_dir: /x/"],
    ],
)
def test_two_jobs_that_would_write_over_each_other_are_refused_at_once(tmp_path, jobs):
    (file := tmp_path / "mix.yaml").write_text(
        f"jobs: [{{name: a, {jobs[0]}}}, {{name: b, {jobs[1]}}}]"
    )
    with pytest.raises(raydlio.ConfigError, match=r"a and b both use the \w+ in /x"):
        raydlio.mix(file)
