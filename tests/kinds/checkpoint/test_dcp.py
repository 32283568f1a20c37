"""`--layout dcp`, restoring on other ranks, a model's config.json, and saves in the background."""

import json
import os

import pytest

import raydlio
from raydlio import ConfigError, DatasetError, StorageError, UsageError
from raydlio.kinds.checkpoint import saver
from raydlio.kinds.checkpoint.recipe import MARKER_NAME
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.results.kinds import view_of
from raydlio.storage.mounts import filesystem_of
from raydlio.storage.posix import PosixStorage
from raydlio.units import GIB, format_seconds
from tests.support.checkpoints import SMALL, codes, run_with
from tests.support.jobs import without_ray
from tests.support.real_dcp import write_config

FIRST = "global_epoch1_step1"
ONCE = {"num_checkpoints_write": 1, "num_checkpoints_read": 1}
MIXTRAL = {
    "model_type": "mixtral",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def dcp(tmp_path):
    config = write_config(tmp_path, layers=1, hidden=64, vocabulary=4000)
    return {"model": str(config), "layout": "dcp", "num_processes": 2, **ONCE}


def plan_of(**keywords):
    return raydlio.plan(kind="checkpoint", **keywords)


def test_the_index_is_renamed_after_all_files_are_synced(tmp_path, dcp, monkeypatch):
    events, rename = [], os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.readlink(f"/proc/self/fd/{fd}")))
    monkeypatch.setattr(os, "rename", lambda old, new: (events.append(new), rename(old, new)))
    result = run_with(tmp_path / "out", **dcp)
    names = [event.partition(FIRST)[2] for event in events if FIRST in event]
    assert sorted(names[:2]) == ["/__0_0.distcp", "/__1_0.distcp"]
    assert names[2:] == ["/.metadata.tmp", "/.metadata", f"/{MARKER_NAME}"]
    saved = [path for path in (tmp_path / "out" / FIRST).iterdir() if path.name != MARKER_NAME]
    assert sum(path.stat().st_size for path in saved) == result.plan.checkpoint_bytes
    assert result.checkpoint.saves[0].bytes == result.plan.checkpoint_bytes


def test_a_tensor_is_one_write_between_its_archives_records(tmp_path, dcp, monkeypatch):
    sizes, write = [], os.write
    monkeypatch.setattr(os, "write", lambda fd, data: (sizes.append(len(data)), write(fd, data))[1])
    run_with(tmp_path / "out", **dcp | {"num_processes": 1, "vocab_size": 20_000})
    at = sizes.index(20_000 * 64 * 4)
    assert sizes[at - 1 : at + 2] == [704, 20_000 * 64 * 4, 873]


@pytest.mark.parametrize(("restoring", "times"), [(1, 1), (2, 1), (3, 2), (4, 2)])
@pytest.mark.parametrize("layout", ["dcp", "deepspeed"])
def test_more_ranks_read_the_same_pieces_again(tmp_path, dcp, layout, restoring, times):
    result = run_with(tmp_path / "out", **dcp | {"layout": layout}, restore_processes=restoring)
    (load,), plan = result.checkpoint.loads, result.plan
    assert (
        load.bytes == plan.restore_bytes == pytest.approx(times * plan.checkpoint_bytes, rel=0.03)
    )
    ranks = {"save": [], "load": []}
    for row in result.transfers.to_pylist():
        ranks[row["operation"]].append(row["rank"])
    assert ranks == {"save": [0, 1], "load": list(range(restoring))}
    assert ("page_cache" in codes(result)) == (filesystem_of(str(tmp_path)) == "tmpfs")


def test_the_smaller_job_is_spread_over_the_hosts(tmp_path, dcp, monkeypatch):
    hosts, write = [], saver.Saver.write

    def noted(self, *arguments):
        hosts.extend(self._context.host for _ in self._share.files)
        write(self, *arguments)

    monkeypatch.setattr(saver.Saver, "write", noted)
    run_with(tmp_path / "out", 2, 2, **dcp, restore_processes=4)
    assert sorted(hosts) == ["h1", "h2"]


@pytest.mark.parametrize("layout", ["dcp", "deepspeed"])
def test_every_replica_rereads_what_one_saved(dcp, layout):
    keys = dcp | {"layout": layout, "num_processes": 4}
    plan = plan_of(**keys, params={"model.parallelism.zero_stage": 0})
    assert plan.restore_bytes == 4 * plan.checkpoint_bytes
    plan = plan_of(**keys, params={"model.parallelism.zero_stage": 1})
    assert plan.restore_bytes == pytest.approx(
        4 * plan.model_bytes + plan.optimizer_bytes, rel=0.05
    )


def test_a_preset_restores_as_dlio_unless_asked_and_says_so():
    plain = plan_of(model="llama3-405b")
    assert plain.skips_rereads
    assert plain.restore_bytes == plain.checkpoint_bytes
    real = plan_of(model="llama3-405b", restore_processes=512)
    assert not real.skips_rereads
    assert real.restore_bytes == plain.checkpoint_bytes + plain.model_bytes
    with pytest.raises(ConfigError, match="cannot be restored on 100 ranks"):
        plan_of(model="llama3-405b", restore_processes=100)


def test_dcp_has_the_real_llama_and_deepspeed_has_mlperfs():
    assert plan_of(model="llama3-70b", layout="dcp").parameters == 70_553_706_496
    assert round(plan_of(model="llama3-70b").checkpoint_bytes / GIB, 1) == 911.2


@pytest.mark.parametrize("layout", ["dcp", "deepspeed"])
@pytest.mark.parametrize("split", [{}, {"tensor": 2, "pipeline": 2, "zero_stage": 1}])
def test_a_mixture_of_experts_saves_all_experts_evenly(tmp_path, layout, split):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL))
    keys = {f"model.parallelism.{key}": value for key, value in split.items()}
    plan = plan_of(model=str(tmp_path), layout=layout, num_processes=16, params=keys)
    assert plan.parameters == 46_702_792_704
    assert plan.model_bytes == pytest.approx(2 * plan.parameters, rel=1e-3)
    assert plan.optimizer_bytes == pytest.approx(12 * plan.parameters, rel=1e-3)
    assert plan.largest_rank_bytes < 1.5 * plan.checkpoint_bytes / 16


def test_a_model_of_your_own_is_synced_unless_you_say_otherwise(dcp):
    silent = raydlio.Workload.from_dict({**SMALL, "checkpoint": {"num_checkpoints_write": 1}})
    assert plan_of(**dcp).fsync
    assert plan_of(workload=silent, num_processes=2).fsync
    assert not plan_of(**dcp, params={"checkpoint.fsync": False}).fsync
    assert TrainingSettings(silent).chosen.checkpoint.fsync
    saving = {"workflow.checkpoint": True}
    assert not TrainingSettings(model="unet3d", params=saving).chosen.checkpoint.fsync


def test_a_changed_byte_of_a_tensor_fails_the_restore(tmp_path, dcp):
    run_with(out := tmp_path / "out", **dcp)
    path = out / FIRST / "__0_0.distcp"
    saved = path.read_bytes()
    for at in (100, 4100, 300_000, len(saved) - 3):
        path.write_bytes(saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :])
        with pytest.raises(DatasetError, match=f"offset {at - at % 512:,} are not those saved"):
            run_with(out, **dcp | {"num_checkpoints_write": 0}, restore_processes=3)


def test_another_layout_is_not_loaded_but_is_replaced(tmp_path, dcp):
    run_with(out := tmp_path / "out", **dcp)
    with pytest.raises(DatasetError, match="it is dcp there and deepspeed here"):
        run_with(out, **dcp | {"layout": None, "num_checkpoints_write": 0})
    run_with(out, **dcp | {"layout": None})
    assert {path.suffix for path in (out / FIRST).iterdir()} == {".pt", ".json"}


def test_an_unfinished_index_is_cleared_and_a_real_one_is_kept(tmp_path, dcp, monkeypatch):
    def refuse(*_):
        raise StorageError("no renaming")

    with monkeypatch.context() as patched, pytest.raises(StorageError, match="no renaming"):
        patched.setattr(PosixStorage, "rename", refuse)
        run_with(out := tmp_path / "out", **dcp)
    assert (out / FIRST / ".metadata.tmp").exists()
    run_with(out, **dcp)
    assert not (out / FIRST / ".metadata.tmp").exists()
    (out / FIRST / ".metadata").write_bytes(b"mine" * 500)
    with pytest.raises(DatasetError, match="raydlio did not write it"):
        run_with(out, **dcp)


def test_a_background_save_stalls_for_the_copy_of_all_that_a_rank_holds(tmp_path, dcp):
    replicated = {"model.parallelism.zero_stage": 0}
    result = run_with(tmp_path / "o", **dcp, params=replicated, background=True, copy_rate="50MB/s")
    assert result.plan.copy_bytes == pytest.approx(12 * result.plan.parameters, abs=100)
    assert result.checkpoint.stall_s >= result.plan.copy_bytes / 50e6
    view = view_of(result)
    stall = format_seconds(result.checkpoint.stall_s)
    assert view.verdict.headline.startswith(f"Training stalls {stall} for each background save")
    assert [row[0] for row in view.rows[:2]] == ["Stall", "Restart"]
    assert "at 47.7 MiB/s" in view.rows[0][1]


def test_the_headline_admits_a_scaled_subset(tmp_path):
    keys = {"checkpoint.scale": 1e-5, "checkpoint.time_between_checkpoints": 0}
    result = run_with(tmp_path, model="llama3-8b", num_processes=2, params=keys, **ONCE)
    assert result.checkpoint.stall_s == result.checkpoint.save_duration_s
    assert (
        "(at 0.00001 of the size, with 2 of the job's 8 ranks)" in view_of(result).verdict.headline
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"copy_rate": "1GiB/s"}, "only to saves in the background"),
        ({"restore_processes": 2, "num_checkpoints_read": 0}, "nothing is loaded"),
        ({"layers": 2}, "no config.json to change"),
        ({"params": {"checkpoint.shard_group": 2}}, "only to DCP's layout"),
        ({"layout": "dcp", "params": {"checkpoint.shard_group": 3}}, "cannot form groups of 3"),
        ({"model": "lama"}, "No preset has the model"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(keywords, message):
    with pytest.raises(UsageError, match=message):
        plan_of(**{"model": "llama3-8b"} | keywords)


def test_a_workload_file_names_a_config_beside_it_and_may_change_its_type(tmp_path, dcp):
    (file := tmp_path / "job.yaml").write_text("model: {config: config.json}\n")
    sizes = [
        plan_of(config=file, num_processes=1, params=keys).model_bytes
        for keys in ({}, {"model.model_datatype": "bf16"})
    ]
    assert sizes == [each * plan_of(**dcp).parameters for each in (4, 2)]


def test_a_sweep_of_background_saves_is_won_by_the_shorter_stall(tmp_path, dcp):
    with without_ray():
        sweep = raydlio.sweep(
            settings={"background": [False, True]},
            checkpoint_folder=tmp_path / "out",
            results_dir=tmp_path / "results",
            probe=False,
            **dcp,
        )
    stalls = [trial.figures["checkpoint_stall_s"] for trial in sweep.trials]
    assert sweep.best == stalls.index(min(stalls))
    assert "Time to save" in sweep.summary


def test_a_plan_tells_the_kind_by_its_layout():
    assert raydlio.plan(model="llama3-8b", layout="dcp").layout == "dcp"
    cache = raydlio.plan(model="llama3-8b", layout="vllm", num_accelerators=1)
    assert isinstance(cache, raydlio.KvCachePlan)
