import pytest

from raydlio.config.workload import Workload
from raydlio.errors import ConfigError

CLEAN = """\
dataset:
  format: .NPZ  # as in a file's name
  num_files_train: 1e4
  file_prefix: 007

reader:
  file_shuffle: off
  odirect: True
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(2000))


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "w.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Workload.from_file(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("reader", "Reader"),
        f"---\n{CLEAN}evaluation:\n...\n",
        "workload:\n" + "".join(f"  {line}\n" for line in CLEAN.splitlines()),
    ],
    ids=range(10),
)
def test_a_file_as_people_save_it_gives_the_same_workload(load, tmp_path, content):
    workload = load(content)
    dataset = {"format": "npz", "num_files_train": 10_000, "file_prefix": "007"}
    assert workload == Workload.from_dict({"dataset": dataset, "reader.odirect": True})
    assert (workload.base_dir, workload.preset_name) == (str(tmp_path), None)
    assert workload.overrides == {}


def test_anchors_and_merges_work(load):
    workload = load(
        "train: {computation_time: &t {mean: 1, stdev: 2}}\n"
        "evaluation: {eval_time: {<<: *t, mean: 3}}\n"
    )
    assert workload.evaluation.eval_time.parameters == {"mean": 3, "stdev": 2}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("reader:\n\n  batch_size: 0\n", "line 3: reader.batch_size must be"),
        ("reader:\r\n  bach_size: 1\r\n", "line 2: unknown key reader.bach_size"),
        ("reader:\n\tbatch_size: 1\n", "line 2: a tab"),
        ("train:\n  epochs: 1\n  epochs: 2\n", "line 3: epochs is given twice, first on line 2"),
        ("dataset:\n  record_length: 1\n  record_length_bytes: 2\n", "line 3: .*line 2.*disagree"),
        ("train:\n  epochs: [1\n", "line 3: not valid YAML"),
        ("model: a\n---\nmodel: b\n", "line 3: a second YAML document"),
        ("model: !!python/name:os.getcwd x\n", "line 1: a YAML tag"),
        ("model: &a [*a]\n", "line 1: an alias"),
        ("defaults: [base]\n", "line 1: defaults names other files"),
        ("dataset:\n  data_folder: ${workload.x}\n", "line 2: .*write the value itself"),
        ("dataset:\n  data_folder: ${oc.env:NOT_SET}\n", "line 2: .*NOT_SET, which is not set"),
        (b"train:\n  epochs: \xff\n", "line 2: not UTF-8"),
        (b"train:\n  epochs: \x1b\n", "line 2: a control character"),
        ("# only a comment\n", "holds no workload"),
        ("```yaml\nmodel: a\n```\n", "line 1: a Markdown fence"),
        ("model:\n  type: transformer.\n", "line 2: model.type must be"),
        ("- a\n", "holds no workload"),
        pytest.param("#" * 1_000_001, "larger than 1 MB", id="large"),
        pytest.param("a: " + "[" * 200, "line 1: nested over", id="deep"),
        pytest.param(BOMB, "counting what aliases repeat", id="bomb"),
        pytest.param(CHAIN, "nested over", id="chain"),
    ],
)
def test_a_bad_file_is_refused_with_line_and_cause(load, content, said):
    with pytest.raises(ConfigError, match=rf"w\.yaml.*{said}"):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"none\.yaml: No such file"):
        Workload.from_file(tmp_path / "none.yaml")


@pytest.mark.parametrize("value", ['"hunter2', "*hunter2", "!hunter2", "hunter2: x", "@hunter2"])
def test_a_syntax_error_quotes_no_secret(load, value):
    with pytest.raises(ConfigError) as caught:
        load(f"storage:\n  storage_options:\n    secret_access_key: {value}\n")
    assert "hunter2" not in caught.value.message.partition("w.yaml")[2]


def test_variables_are_filled_in_but_not_inside_a_secret(load, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    workload = load(
        "dataset.data_folder: ${oc.env:SCRATCH}/data\n"
        "train.epochs: ${oc.env:NOT_SET,4}\n"
        "storage.storage_options:\n"
        "  access_key_id: ${AWS_ACCESS_KEY_ID}\n"
        "  secret_access_key: a${SCRATCH}b\n"
    )
    options = workload.storage.storage_options
    assert (workload.dataset.data_folder, workload.train.epochs) == ("/scratch/data", 4)
    assert (options.access_key_id, options.secret_access_key) == (None, "a${SCRATCH}b")


def test_the_workloads_of_dlios_own_datasets_load(fixtures):
    paths = sorted(fixtures.glob("dlio-2.0.0/*/*.yaml"))
    formats = [Workload.from_file(path).dataset.format for path in paths]
    assert formats == ["hdf5", "npy", "npz", "tfrecord"]
