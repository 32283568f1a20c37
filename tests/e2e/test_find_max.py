import json
import math
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

import raydlio
from raydlio.studies.search import find_max
from tests.support.faulty_proxy import FaultyProxy
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.slow_storage import BYTES_PER_ACCELERATOR_S, SLOW, uploaded


def test_storage_throttled_to_feed_three(cluster, s3_server, raydlio_cli, tmp_path):  # noqa: F811
    (tmp_path / "slow.yaml").write_text(yaml.safe_dump(SLOW.to_dict()))
    words = "find-max --config slow.yaml --trial-seconds 1 --json --data-dir"
    with FaultyProxy(s3_server) as proxy:
        proxy.bytes_per_s = (
            3.2 * BYTES_PER_ACCELERATOR_S
        )  # Three have some to spare, and four get 80%.
        done = raydlio_cli(*words.split(), uploaded(s3_server), env=proxy.env)
    assert done.status == 0, done.stderr
    found = done.json
    assert found["max_accelerators"] == 3, done.stderr
    assert (found["limited_by"], found["confirmed"]) == ("storage", True), done.stderr
    assert found["diagnosis"]["bottleneck"] == "storage_bandwidth"
    assert len(found["trials"]) <= 2 * math.log2(3) + 3
    assert found == json.loads(Path(found["results_path"], "search.json").read_text())
    first, second = (
        set(pq.read_table(f"{trial['results_path']}/reads.parquet")["file"].to_pylist())
        for trial in found["trials"][:2]
    )
    assert first and not first & second


def test_a_server_that_fails_under_load_fails_the_trial_and_not_the_search(cluster, s3_server):  # noqa: F811
    with FaultyProxy(s3_server) as proxy:

        class Overloading(raydlio.Observer):
            def note(self, text):
                if text.endswith(("accelerator", "accelerators", "to confirm")):
                    proxy.reset()
                if text.endswith("2 accelerators"):
                    proxy.inject("503", method="GET", match="img_003_of")

        found = raydlio.find_max(
            SLOW.override({"train.total_training_steps": 5, "reader.file_shuffle": "off"}),
            data_dir=uploaded(s3_server),
            env=proxy.env,
            stall_timeout=5,
            progress=Overloading(),
        )
    assert (found.max_accelerators, found.limited_by) == (1, "storage")
    assert (found.trials[0].au_percent, found.diagnosis.bottleneck) == (None, "storage_errors")
    assert "overloaded" in found.diagnosis.evidence[0]
    assert raydlio.load_result(found.results_path) == found
    raydlio.report(found.results_path)


def test_without_evidence_the_storage_is_not_blamed(cluster, s3_server):  # noqa: F811
    with FaultyProxy(s3_server) as proxy:
        proxy.latency_s = 0.1
        found = raydlio.find_max(
            SLOW.override({"train.total_training_steps": 5, "train.computation_time": 0.02}),
            data_dir=uploaded(s3_server),
            env=proxy.env,
            max_accelerators=1,
            probe=False,
            progress=False,
        )
    assert (found.max_accelerators, found.limited_by) == (0, "unknown")
    assert "storage" not in found.summary


@pytest.mark.parametrize(
    ("files", "options", "limit"),
    [(9, {}, "dataset"), (100, {"max_accelerators": 1}, "max_accelerators")],
)
def test_other_limits_are_named(cluster, files, options, limit):
    workload = SLOW.override({"dataset.num_files_train": files, "train.total_training_steps": 3})
    found = raydlio.find_max(workload, data_dir="null://", progress=False, **options)
    assert (found.max_accelerators, found.limited_by, found.confirmed) == (1, limit, True)
    assert [trial.confirming for trial in found.trials] == [False, True]


def test_a_sweep_of_places_is_refused_where_data_dir_would_override_them():
    places = {"dataset.data_folder": ["/a", "/b"]}
    with pytest.raises(raydlio.UsageError, match="no effect beside --data-dir"):
        raydlio.sweep(SLOW, places, data_dir="null://", num_accelerators=1)


def test_no_rank_starts_that_the_memory_cannot_hold(cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(find_max, "_RANK_BYTES", 1 << 50)
    with pytest.raises(raydlio.UsageError, match="lacks the free memory"):
        raydlio.find_max(SLOW, data_dir="null://", progress=False)
    assert not (tmp_path / "results").exists()


def test_nodes_of_one_machine_share_its_memory(cluster):
    from raydlio.launch.cluster.capacity import most_ranks
    from raydlio.launch.options import Launch
    from raydlio.runner.session import session

    with session(launch := Launch(progress=False)) as current:
        current.connect()
        assert most_ranks(launch, 100, 1000, {"h2": 10_000}) == (7, "memory")
        assert most_ranks(launch, 5, 1000, {"h2": 10_000}) == (5, "")
        assert most_ranks(Launch(hosts="h1:2,h3:1"), 100, 1000, {}) == (3, "slots")


def test_an_interrupted_search_keeps_its_trials_and_gives_no_answer(cluster):
    class Impatient(raydlio.Observer):
        def note(self, text):
            if text.startswith("trial 2"):
                raise KeyboardInterrupt

    workload = SLOW.override({"train.total_training_steps": 3})
    with pytest.raises(raydlio.Interrupted) as caught:
        raydlio.find_max(workload, data_dir="null://", max_accelerators=1, progress=Impatient())
    saved = json.loads(Path(caught.value.result.results_path, "search.json").read_text())
    assert (saved["status"], saved["max_accelerators"]) == ("interrupted", None)
    assert len(saved["trials"]) == 1
