import json

import pytest

import raydlio
from raydlio import UsageError, load_result
from raydlio.compat.dlio.files import figure_files
from raydlio.units import GIB, MIB
from tests.support.results import stored

METRIC = {
    "train_au_percentage": [80.0, 84.0],
    "train_au_mean_percentage": 82.0,
    "train_au_stdev_percentage": 2.0,
    "train_au_meet_expectation": "fail",
    "train_throughput_samples_per_second": [100.0, 120.0],
    "train_throughput_mean_samples_per_second": 110.0,
    "train_throughput_stdev_samples_per_second": 10.0,
    "train_io_mean_MB_per_second": 55.0,
}
CONFIG = """
workload:
  model: unet3d
  dataset: {record_length: 524288}
  metric: {au: 0.85}
  storage: {storage_options: {secret_access_key: hunter2hunter2}}
"""


def write(folder, name, document):
    (folder / name).write_text(json.dumps(document))


@pytest.fixture
def folder(tmp_path):
    """In the layout of DLIO 2.0.0, for two ranks and two epochs."""
    summary = {"num_accelerators": 2, "num_hosts": 2, "metric": METRIC, "potential_caching": [0, 1]}
    write(tmp_path, "summary.json", summary | {"num_files_train": 12})
    write(tmp_path, "per_epoch_stats.json", {"1": {"duration": "1.50"}, "2": {"duration": "1.25"}})
    epoch = {
        "proc": {"block1": [0.5, 0.375], "block2": [0.25], "eval": [0.125]},
        "compute": {"block1": [0.25, 0.25], "block2": [0.25], "eval": [0.0]},
    }
    for rank in range(2):
        write(tmp_path, f"{rank}_output.json", {"hostname": f"n{rank}", "1": epoch, "2": epoch})
    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra/config.yaml").write_text(CONFIG)
    return tmp_path


def test_a_published_training_summary_keeps_its_figures(fixtures):
    path = fixtures / "published/training_unet3d_h100_summary.json"
    metric, result = json.loads(path.read_text())["metric"], load_result(path)
    assert result.train.au_percent == metric["train_au_mean_percentage"]
    assert result.train.bytes_per_s == metric["train_io_mean_MB_per_second"] * MIB
    assert [epoch.au_percent for epoch in result.train.epochs] == metric["train_au_percentage"]
    assert (result.ranks, result.train.meets_au_bar) == (2, True)
    assert (result.train.au_bar_percent, result.steps, result.eval) == (None, None, None)


def test_a_published_checkpoint_summary_keeps_its_figures(fixtures, tmp_path):
    path = fixtures / "published/checkpoint_llama3_8b_summary.json"
    result = load_result(path)
    assert result.checkpoint.save_bytes_per_s == 11.972600365380885 * GIB
    assert (result.train, result.warnings) == (None, ())
    raydlio.report(path, output=tmp_path / "a.html")
    assert "saved at 12 GiB/s and loaded at 10.8 GiB/s" in (tmp_path / "a.html").read_text()


def test_a_whole_folder_adds_steps_hosts_and_config(folder):
    result = load_result(folder)
    assert (result.train.au_percent, result.train.au_bar_percent) == (82, 85)
    assert [epoch.duration_s for epoch in result.train.epochs] == [1.5, 1.25]
    assert result.host_by_rank == ("n0", "n1")
    assert result.steps.num_rows == 16
    assert result.steps["wait_s"].to_pylist()[:4] == [0.25, 0.125, 0, 0.125]
    assert result.steps["step"].to_pylist()[:4] == [1, 2, 3, 1]
    assert not {"start_s", "barrier_s"} & set(result.steps.column_names)
    assert result.workload["dataset"] == {"record_length_bytes": 524288, "num_files_train": 12}
    assert [warning.code for warning in result.warnings] == ["cache_unknown"]


@pytest.mark.parametrize("kind", ["training", "checkpoint"])
def test_the_files_written_for_mlpstorage_give_the_runs_own_figures(tmp_path, kind):
    own = stored(kind)
    for name, text in figure_files(own, raydlio.Workload.from_dict(own.workload)):
        (tmp_path / name).write_text(text)
    result = load_result(tmp_path)
    changes = [each.change_percent for each in raydlio.compare(own, result).figures]
    if kind == "training":
        assert changes == pytest.approx([0] * 3, abs=1e-6)
        assert result.steps.num_rows == own.steps.num_rows
    else:
        for key in ("save_bytes_per_s", "load_bytes_per_s"):
            assert getattr(result.checkpoint, key) == pytest.approx(getattr(own.checkpoint, key))
        rates = [each.bytes_per_s for each in own.checkpoint.loads]
        assert result.checkpoint.loads_bytes_per_s == pytest.approx(rates)


def test_its_report_has_no_secret(folder):
    made = raydlio.report(folder, csv=folder / "a.csv")
    for path in (folder / "report.html", folder / "a.csv"):
        assert "secret_access_key" in path.read_text()
        assert "hunter2" not in path.read_text()
    assert made.html_path == str(folder / "report.html")


def test_what_is_missing_or_unreadable_is_left_out_with_a_warning(folder):
    (folder / "1_output.json").unlink()
    (folder / ".hydra/config.yaml").write_text("workload: {dataset: {novelty: 1}}")
    result = load_result(folder)
    assert (result.train.au_percent, result.steps) == (82, None)
    assert {"steps_missing", "config_unread"} < {warning.code for warning in result.warnings}


@pytest.mark.parametrize(
    "metric",
    [
        [],
        {},
        METRIC | {"train_au_percentage": 3},
        METRIC | {"train_au_mean_percentage": float("nan")},
    ],
)
def test_a_summary_without_figures_is_refused(tmp_path, metric):
    write(tmp_path, "summary.json", {"num_accelerators": 1, "metric": metric})
    with pytest.raises(UsageError, match=r"summary\.json is damaged"):
        load_result(tmp_path)


def test_only_stated_settings_are_compared(folder):
    differing = {each.key for each in raydlio.compare(folder, stored()).config}
    assert "dataset.record_length_bytes" in differing
    assert not {"reader.batch_size", "versions.ray"} & differing


def test_raydlios_own_file_wins_over_the_summary_beside_it(folder):
    write(folder, "result.json", stored().to_dict())
    assert load_result(folder).kind == "training"
    assert len(raydlio.report(folder).results) == 1
