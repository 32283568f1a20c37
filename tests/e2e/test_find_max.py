"""`find-max`, through the command and the public API. Exact answers come from simulated time."""

import json
import math
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.results.kinds import view_of
from tests.support.faulty_proxy import FaultyProxy
from tests.support.jobs import without_ray
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.simulated_time import Queue, slow_files
from tests.support.slow_storage import ANY_AU, SLOW, STEP_S, uploaded
from tests.support.workloads import save, write_dataset


@pytest.fixture
def data(tmp_path, monkeypatch):
    """SLOW's files, for ranks that are threads on a host with room for any number of them."""
    monkeypatch.chdir(tmp_path)
    room = "raydlio.launch.cluster.capacity.most_ranks"
    monkeypatch.setattr(room, lambda launch, wanted, *_: (wanted, ""))
    with without_ray():
        yield write_dataset(SLOW, tmp_path / "data")


@pytest.mark.parametrize("feeds", [1, 3])
def test_storage_is_throttled_to_feed_so_many(data, feeds, capsys):
    save(SLOW, Path("slow.yaml"))
    words = "find-max --config slow.yaml --trial-seconds 1 --json --data-dir data"
    with slow_files(reading=Queue(STEP_S / (feeds + 0.2))):  # They have some to spare.
        assert main(words.split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["max_accelerators"] == feeds
    assert (found["limited_by"], found["confirmed"]) == ("storage", True)
    assert found["diagnosis"]["bottleneck"] == "storage_bandwidth"
    assert len(found["trials"]) <= 2 * math.log2(feeds) + 3
    assert found == json.loads(Path(found["results_path"], "search.json").read_text())
    first, second = (
        set(pq.read_table(f"{trial['results_path']}/reads.parquet")["file"].to_pylist())
        for trial in found["trials"][:2]
    )
    assert first and not first & second


@pytest.mark.parametrize("expected", [None, 0.3])
def test_storage_that_cannot_feed_one_gives_the_share_that_it_can(data, expected):
    with slow_files(reading=Queue(STEP_S / 0.25)):
        found = raydlio.find_max(SLOW, data_dir=data, trial_seconds=1, expected_load=expected)
    assert (found.max_accelerators, found.limited_by) == (0, "storage")
    assert found.accelerators_fed == pytest.approx(25 / found.au_bar_percent, rel=0.05)
    assert [trial.accelerators for trial in found.trials] == ([1] if expected else [2, 1])
    assert view_of(found).answer.startswith(f"Feeds {found.accelerators_fed:.2g} of one")


def test_a_server_that_fails_under_load_fails_the_trial_and_not_the_search(cluster, s3_server):  # noqa: F811
    with FaultyProxy(s3_server) as proxy:

        class Overloading(raydlio.Observer):
            def note(self, text):
                if text.endswith(("accelerator", "accelerators", "to confirm")):
                    proxy.reset()
                if text.endswith("2 accelerators"):
                    proxy.inject("503", method="GET", match="img_003_of")

        found = raydlio.find_max(
            SLOW.override(
                {"train.total_training_steps": 5, "reader.file_shuffle": "off", **ANY_AU}
            ),
            max_accelerators=2,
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


def test_without_evidence_the_storage_is_not_blamed(data):
    workload = SLOW.override({"train.total_training_steps": 5, "train.computation_time": 0.02})
    with slow_files(reading=lambda key: time.sleep(0.1)):
        found = raydlio.find_max(workload, data_dir=data, max_accelerators=1, probe=False)
    assert (found.max_accelerators, found.limited_by) == (0, "unknown")
    assert "storage" not in found.summary


@pytest.mark.parametrize(
    ("files", "options", "limit"),
    [(9, {}, "dataset"), (100, {"max_accelerators": 1}, "max_accelerators")],
)
def test_other_limits_are_named(cluster, files, options, limit):
    workload = SLOW.override({"dataset.num_files_train": files, "train.total_training_steps": 3})
    found = raydlio.find_max(
        workload.override(ANY_AU), data_dir="null://", progress=False, **options
    )
    assert (found.max_accelerators, found.limited_by, found.confirmed) == (1, limit, True)
    assert [trial.confirming for trial in found.trials] == [False, True]


def test_a_sweep_of_places_is_refused_where_data_dir_would_override_them():
    places = {"dataset.data_folder": ["/a", "/b"]}
    with pytest.raises(raydlio.UsageError, match="no effect beside --data-dir"):
        raydlio.sweep(SLOW, places, data_dir="null://", num_accelerators=1)


def test_no_rank_starts_that_the_memory_cannot_hold(cluster, tmp_path):
    sizes = {"dataset.record_length_bytes": "1PiB"}
    workload = SLOW.override(sizes | {"reader.transfer_size": "1GiB", "reader.read_threads": 1024})
    with pytest.raises(raydlio.UsageError, match="lacks the free memory"):
        raydlio.find_max(workload, data_dir="null://", progress=False)
    assert not (tmp_path / "results").exists()


def test_an_interrupted_search_keeps_its_trials_and_gives_no_answer(cluster):
    class Impatient(raydlio.Observer):
        def note(self, text):
            if text.startswith("trial 2"):
                raise KeyboardInterrupt

    workload = SLOW.override({"train.total_training_steps": 3, **ANY_AU})
    with pytest.raises(raydlio.Interrupted) as caught:
        raydlio.find_max(workload, data_dir="null://", max_accelerators=1, progress=Impatient())
    saved = json.loads(Path(caught.value.result.results_path, "search.json").read_text())
    assert (saved["status"], saved["max_accelerators"]) == ("interrupted", None)
    assert len(saved["trials"]) == 1
