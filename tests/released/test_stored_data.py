"""The data that earlier releases generated, which has no record, can be resumed and removed."""

import hashlib
import json
import shutil

import pytest

import raydlio
from raydlio.kinds.model_load import generating
from tests.released.outputs import HERE
from tests.support import jobs
from tests.support.workloads import tiny, write_dataset

DIGESTS = json.loads((HERE / "v0.2.0/digests.json").read_text())
DATASETS = ["v0.1.0/dataset", "v0.1.0/parquet", "v0.2.0/dataset"]


@pytest.fixture
def copy(tmp_path):
    with jobs.without_ray():
        yield lambda name: shutil.copytree(HERE / name, tmp_path / "data")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", DIGESTS)
def test_a_seed_gives_the_bytes_that_it_always_gave(tmp_path, name):
    """If this has to change, `Format.encodings` must go on to give the old bytes."""
    sizes = {"record_dims": [99]} if name == "tokens" else {"record_length_bytes_stdev": 900}
    write_dataset(tiny(dataset={"format": name, "num_files_train": 2, **sizes}), tmp_path)
    content = b"".join(path.read_bytes() for path in files(tmp_path))
    assert hashlib.sha256(content).hexdigest().startswith(DIGESTS[name])


@pytest.mark.parametrize("name", [*DATASETS, "v0.1.0/saved", "v0.2.0/cache"])
def test_it_is_removed_but_for_a_file_of_the_users(copy, name):
    data = copy(name)
    mine = max(files(data), key=lambda path: path.suffix not in (".json", ".idx"))
    mine.write_bytes(content := mine.read_bytes()[::-1])
    assert raydlio.clean(data).spared[-1] == str(mine)
    assert [path.read_bytes() for path in files(data) if path.suffix != ".idx"] == [content]


@pytest.mark.parametrize("name", DATASETS)
def test_an_unfinished_dataset_is_resumed(copy, name):
    data = copy(name)
    manifest = json.loads((path := data / "raydlio-manifest.json").read_text())
    path.write_text(json.dumps(manifest | {"complete": False}, indent=2) + "\n")
    files(data / "train")[0].unlink()
    (data / ".raydlio-datagen").mkdir()
    (data / ".raydlio-datagen/1798582766_0f5ab3fe_7_killed.claim").write_text("\n")
    workload = raydlio.Workload.from_dict({"dataset": manifest["dataset"]})
    assert raydlio.datagen(workload, data_dir=data, num_processes=2).files_written == 1
    assert raydlio.verify(workload, data_dir=data, num_processes=1).ok
    raydlio.clean(data)
    assert not list(data.iterdir())


def in_that_releases_order(model):
    parts = ("input_", "q_proj", "k_proj", "v_proj", "o_proj", "post_", "gate_", "up_", "down_")
    first, *layers, norm, head = model.weights()
    layers.sort(key=lambda w: (w.layer, next(n for n, p in enumerate(parts) if p in w.name)))
    return [first, *layers, norm, head]


@pytest.mark.parametrize("has_real_weights", [False, True])
def test_a_model_is_loaded_and_removed(copy, tmp_path, monkeypatch, has_real_weights):
    """Its files are too large to keep here. They are made again, and checked by their sums."""
    data = copy("v0.2.0/model")
    with monkeypatch.context() as patch:
        patch.setattr(generating, "served_weights", in_that_releases_order)
        patch.setattr(generating, "_file_order", lambda weight: 0)
        jobs.model_load(data, tmp_path / "results", keep=True)
    shutil.rmtree(data / ".raydlio")
    for line in (sums := data / "SHA256SUMS").read_text().splitlines():
        assert hashlib.sha256((data / line[66:]).read_bytes()).hexdigest() == line[:64]
    assert (
        raydlio.model_load(model_dir=data, results_dir=tmp_path / "results").status == "completed"
    )
    weights = sorted(data.glob("*.safetensors")) * has_real_weights
    for path in weights:
        path.write_bytes(path.read_bytes()[:-8] + b"trained!")
    assert raydlio.clean(data).spared == tuple(map(str, weights))
    assert files(data) == [sums, *weights]


def test_a_suites_list_of_files_does_not_make_the_users_raydlios(tmp_path):
    (part := tmp_path / "raydlio-suite-0123abcd/save").mkdir(parents=True)
    listed = json.dumps({"format_version": 1, "files": ["save/*"]}, indent=2) + "\n"
    (part.parent / "raydlio-files.json").write_text(listed)
    shutil.copytree(HERE / "v0.1.0/saved", part, dirs_exist_ok=True)
    (note := part / "notes.txt").write_text("mine")
    raydlio.clean(tmp_path, progress=False)
    assert files(tmp_path) == [note]
