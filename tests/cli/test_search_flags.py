import pytest

from raydlio.cli.main import main
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location
from raydlio.kinds.training.trial import Cursor, TrialRun
from raydlio.studies.search.sweep import parse_sweeps
from tests.support.workloads import tiny


def test_sweeps_are_read_as_people_write_them():
    words = ["++workload.reader.read_threads=1, 2,", "num-accelerators=4", "a.b=[1,2],[3]"]
    assert parse_sweeps(words) == {
        "reader.read_threads": ["1", "2"],
        "num-accelerators": ["4"],
        "a.b": ["[1,2]", "[3]"],
    }


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run -na 1 --sweep reader.read_threads", "key=a,b,c"),
        ("run -na 1 --sweep reader.read_treads=1,2", "read_threads"),
        ("run -na 1 --sweep reader.read_threads=1,many", "many"),
        ("run -na 1 --sweep checkpoint.fsync=true,false", "no effect"),
        ("run --sweep num_accelerators=1,0", "at least 1"),
        ("run --sweep num_accelerators=1,5000", "too few samples"),
        ("run -na 1 --sweep batch_sise=1,2", "Did you mean batch_size"),
        ("run -na 1 --sweep label=a,b", "the same for all trials"),
        ("run -na 1 --sweep dataset.data_folder=a,b", "no effect beside --data-dir"),
        ("run --sweep num-accelerators=1 accelerators=2", "two spellings"),
        ("run -na 1 --sweep batch_size=1,2 reader.batch_size=3,4", "two spellings"),
        ("run -na 1 --sweep read_threads=1,2", "Did you mean reader.read_threads"),
        ("run -na 1 --sweep num_client_hosts=1,2", "2 hosts has only 1 rank"),
        ("run -na 1 --steps 1", "raise --steps"),
        ("run -na 1 --replicas 2", "unknown argument --replicas\n"),
        ("find-max -na 2", "Bound it with --max-accelerators"),
        ("run -na 1 --trial-seconds 3", "goes with --sweep"),
        ("find-max --max-accelerators 0", "--max-accelerators must be at least 1"),
        ("find-max --trial-seconds nan", "--trial-seconds"),
        ("find-max -p train.computation_time=0", "computation_time"),
    ],
)
def test_a_bad_search_is_refused_before_it_starts(words, complaint, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*words.split(), "-m", "unet3d", "-g", "h100", "--data-dir", "null://"]) == 2
    assert complaint in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("files", "train", "steps", "epochs"),
    [
        (10**6, {"epochs": 5}, 101, 1),
        (100, {"epochs": 5}, 50, 2),
        (100, {"epochs": 1}, 50, 1),
        (100, {"total_training_steps": 500}, 50, 1),
        (10**6, {"total_training_steps": 7}, 7, 1),
    ],
)
def test_a_trial_is_cut_to_its_time_and_never_made_longer(files, train, steps, epochs):
    workload = tiny(dataset={"num_files_train": files}, train={"computation_time": 0.1, **train})
    plan = TrialRun(workload, [HostPlan("a", 1)], Location("null://"), 10, Cursor()).plan
    assert (plan.steps_per_epoch, plan.epochs) == (steps, epochs)
