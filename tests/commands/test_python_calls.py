"""The verbs as a script calls them."""

import pickle

import pytest

import raydlio
from raydlio.kinds.training.view.summary import plan_summary
from tests.support.workloads import tiny, write_dataset

VERBS = [name for name in raydlio.__all__ if name.islower() and name not in ("start", "repeat")]


@pytest.mark.parametrize("name", VERBS)
def test_an_unknown_keyword_is_named(name):
    with pytest.raises(raydlio.UsageError, match=r"has no setting colour"):
        getattr(raydlio, name)(colour=1, **{"settings": {"steps": [1]}} if name == "sweep" else {})


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: raydlio.run(tiny(), num_acelerators=1), "Did you mean num_accelerators"),
        (lambda: raydlio.run(tiny(), stal_timeout=1), "Did you mean stall_timeout"),
        (lambda: raydlio.start(tiny(), data_dri="d").result(), "Did you mean data_dir"),
        (lambda: raydlio.datagen(data_dir="d"), "no workload is given"),
        (lambda: raydlio.kvcache(model="llama3.1-8b"), "--cache-dir is missing"),
        (lambda: raydlio.sweep(data_dir="d", batch_size=1), "there is nothing to sweep"),
        (lambda: raydlio.plan(model="unet3d", seed=1), "--seed does not apply to training"),
    ],
)
def test_a_wrong_call_says_what_to_write(call, said):
    with pytest.raises(raydlio.UsageError, match=said):
        call()


def test_a_verb_can_be_sent_to_a_process_pool():
    assert pickle.loads(pickle.dumps(raydlio.run)) is raydlio.run


def test_plan_takes_a_model_of_any_kind():
    keys = {"dataset.num_files_train": 700}
    trained = raydlio.plan(model="unet3d", accelerator_type="a100", params=keys, num_accelerators=2)
    workload = raydlio.Workload.preset("unet3d", "a100").override(keys)
    assert trained == raydlio.plan(workload, num_accelerators=2)
    assert isinstance(raydlio.plan(model="llama3-8b"), raydlio.CheckpointPlan)
    assert raydlio.plan(model="llama3-8b", num_accelerators=1, rate=2, duration=5).requests == 10


@pytest.mark.parametrize(
    "dataset",
    [
        {"record_length_bytes_stdev": "16KiB"},
        {"record_element_type": "float32", "format": "npy"},
        {"record_length_bytes": 99, "format": "webdataset", "num_samples_per_file": 5},
    ],
)
def test_the_plan_states_what_datagen_writes(tmp_path, dataset):
    workload = tiny(dataset=dataset)
    plan = raydlio.plan(workload, num_accelerators=1)
    written = sum(path.stat().st_size for path in write_dataset(workload, tmp_path).glob("train/*"))
    assert plan.generated_bytes == written > 1.1 * plan.dataset_bytes
    assert "nominal; datagen writes about" in plan_summary(workload, plan)


def test_every_size_of_a_workload_takes_a_unit():
    sizes = {
        "dataset": ("record_length_bytes", "record_length_bytes_stdev"),
        "reader": ("transfer_size", "buffer_budget_bytes"),
        "model": ("model_size_bytes", "layer_parameters", "optimization_groups"),
    }
    keys = [f"{section}.{name}" for section, names in sizes.items() for name in names]
    for text, size_bytes in (("1.5MiB", 3 << 19), ("2 kb", 2000), ("1G", 1 << 30)):
        with_unit = tiny().override(dict.fromkeys(keys, text))
        assert with_unit == tiny().override(dict.fromkeys(keys, size_bytes))


def test_sweep_reads_the_users_own_data(cluster, tmp_path):
    done = raydlio.sweep(
        data_dir=write_dataset(tiny(), tmp_path / "data"),
        batch_size=3,
        step_time=0.01,
        settings={"reader.transfer_size": ["1KiB"]},
        num_accelerators=1,
        trial_seconds=0.05,
        probe=False,
    )
    assert [trial.settings for trial in done.trials] == [{"reader.transfer_size": 1024}]
    assert (done.status, done.workload["reader"]["batch_size"]) == ("completed", 3)


def test_start_runs_a_verb_that_takes_no_workload(cluster):
    settings = {"model": "llama3.1-8b", "num_accelerators": 1, "scale": 0.001, "rate": 10}
    result = raydlio.start(job=raydlio.kvcache, cache_dir="c", duration=0.2, **settings).result()
    assert (result.status, result.plan.requests) == ("completed", 2)
