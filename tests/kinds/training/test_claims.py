"""A result's headline, title and verdict say no more than was measured."""

import json
from dataclasses import replace

import pytest

import raydlio
from raydlio import Workload
from raydlio.cli.main import main
from raydlio.kinds.training.view.summary import modified_keys
from raydlio.results.kinds import view_of
from raydlio.units import MIB
from tests.support.results import saved, stored, with_figures

UNET3D = Workload.preset("unet3d", "h100")


def as_run_of(workload):
    result = with_figures(stored(), au_percent=99.0, meets_au_bar=True)
    result = replace(result, diagnosis=replace(result.diagnosis, bottleneck="none"))
    return replace(result, workload=workload.to_dict(), accelerator_type="h100", warnings=())


def test_the_headline_is_the_rate_that_the_storage_gave():
    view = view_of(with_figures(stored(), bytes_per_s=25 * MIB, read_bytes_per_s=0.96 * MIB))
    rows, tiles = dict(view.rows), {tile.label: tile.value for tile in view.tiles}
    assert rows["Throughput"].startswith("983 KiB/s") and tiles["Throughput"] == "983 KiB/s"
    assert rows["DLIO's figure"].startswith("25")
    assert view.figure_by_key["bytes_per_s"].value == 25 * MIB


def test_a_lighter_workload_does_not_pass_for_the_preset():
    lighter = {"dataset.record_length_bytes": 65536, "train.computation_time": 1}
    view = view_of(as_run_of(UNET3D.override(lighter)))
    assert "modified" in view.title and "modified" in view.verdict.headline
    assert view.verdict.tone == "plain"
    assert dict(view.rows)["Modified"] == ", ".join(lighter)


def test_size_and_tuning_do_not_modify_a_preset():
    tuned = {"dataset.num_files_train": 9, "reader.read_threads": 16, "train.epochs": 1}
    view = view_of(as_run_of(UNET3D.override(tuned)))
    assert "modified" not in view.title and view.verdict.tone == "good"


def test_every_preset_is_itself_after_saving_also_without_its_accelerator():
    for preset in raydlio.presets():
        plain = json.loads(json.dumps(Workload.preset(preset.model, preset.accelerator).to_dict()))
        assert modified_keys(plain, preset.accelerator) == modified_keys(plain, None) == []


@pytest.mark.parametrize(
    "lost", [("au_percent",), ("au_percent", "samples_per_s", "bytes_per_s", "read_bytes_per_s")]
)
@pytest.mark.parametrize("value", [float("nan"), None])
def test_a_score_that_b_lacks_is_no_pass(tmp_path, capsys, lost, value):
    a, b = saved(stored(), tmp_path, "a"), saved(stored(), tmp_path, "b")
    document = json.loads((b / "result.json").read_text())
    document["train"] |= dict.fromkeys(lost, value)
    (b / "result.json").write_text(json.dumps(document))
    assert main(["compare", str(a), str(b)]) == 3
    assert "B has no AU" in capsys.readouterr().out
    assert view_of(raydlio.load_result(b)).verdict.tone != "good"


def test_a_baseline_with_no_score_is_refused():
    empty = with_figures(stored(), au_percent=None, samples_per_s=None, read_bytes_per_s=None)
    with pytest.raises(raydlio.UsageError, match="no figure in common"):
        raydlio.compare(empty, stored())


def test_compare_warns_of_different_methods():
    def measured(loader):
        plan = stored().plan
        return replace(
            stored(), plan=replace(plan, method=2, reading=replace(plan.reading, loader=loader))
        )

    def warns(a, b):
        return any("different methods" in note for note in raydlio.compare(a, b).notes)

    assert warns(stored(), measured("any"))
    assert warns(measured("any"), measured("pytorch-map"))
    assert not warns(measured("any"), measured("any")) and not warns(stored(), stored())


@pytest.mark.parametrize(
    ("keys", "folder"),
    [
        ({"reader.odirect": True}, "/d"),
        ({"storage.storage_type": "direct_fs"}, "/d"),
        ({"storage.storage_library": "direct"}, "/d"),
        ({}, "direct:///d"),
    ],
)
def test_every_spelling_of_o_direct_reads_a_file_in_one_request(keys, folder):
    reading = raydlio.plan(UNET3D.override(keys), num_accelerators=1, data_dir=folder).reading
    assert reading.whole_files and reading.direct
    # Only on direct_fs does MLPerf's DLIO use another loader.
    assert reading.reads_in_flight == (256 if "storage.storage_type" in keys else 4)


@pytest.mark.parametrize("loader", ["dali", "native_dali", "custom"])
def test_a_loader_without_a_model_gets_a_note(capsys, loader):
    assert main(["plan", "-m", "unet3d", "-na", "1", "-p", f"reader.data_loader={loader}"]) == 0
    assert f"pytorch-map, with 4 workers; note: {loader} has no model" in capsys.readouterr().out
