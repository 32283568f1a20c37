"""What goes with a job, and when it is sealed. Nothing here reaches a cluster."""

import io
import os
import pickle
import zipfile

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.config import origin
from raydlio.config.locations import normalize_location
from raydlio.config.textfile import read_text
from raydlio.launch.jobs.order import make_order
from raydlio.launch.jobs.parcel import Ended
from raydlio.launch.jobs.sealing import Recipient, Seal
from raydlio.launch.supply import bundle
from raydlio.runner import remote
from raydlio.runner.job_driver import take_variables
from tests.support.workloads import tiny

ADDRESS = "http://127.0.0.1:9"
RUN = ["run", "-m", "unet3d", "-g", "h100", "-na", "1", "-dd", "s3://b/d"]


@pytest.fixture
def orders(monkeypatch, tmp_path):
    """Each order that would have been submitted, with the notes about it."""
    made = []

    def keep(call, verb, needed, used, streams=None):
        order = make_order(call, used, needed.launch, needed.workload, (notes := []).append)
        made.append((order, notes))
        return Ended(value=0, is_command=call.is_command)

    monkeypatch.setattr(remote, "run_as_job", keep)
    monkeypatch.chdir(tmp_path)
    return made


@pytest.fixture
def order_of(orders):
    def submit(verb, *words):
        at = words.index("--") if "--" in words else len(words)
        assert main([verb, *words[:at], "--address", ADDRESS, *words[at:]]) == 0
        return orders.pop()[0]

    return submit


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "doctor",
        "suite -dd s3://b/d",
        "clean s3://b/d",
        "inspect s3://b/d",
        "verify -m unet3d -dd s3://b/d",
        "datagen -m unet3d -dd s3://b/d",
        "find-max -m unet3d -g h100 -dd s3://b/d",
        "run -m unet3d -g h100 -na 1 -dd s3://b/d --repeat 2",
        "run -m unet3d -g h100 -dd s3://b/d --sweep num_accelerators=1,2",
        "run -dd s3://b/d --batch-size 2 --step-time 1 -na 1",
        "checkpoint -m llama3-8b -np 8 --checkpoint-folder s3://b/d",
        "kvcache --model tiny-1b -na 1 --cache-dir s3://b/d",
        "model-load --model-dir s3://b/d",
        "exec -n 2 -- hostname",
        "dlio -np 1 workload=unet3d_h100 ++workload.dataset.data_folder=s3://b/d",
        "training datagen -m unet3d -np 1 -dd s3://b/d -rd results",
    ],
)
def test_every_verb_that_starts_ranks_becomes_a_job_and_leaves_nothing(command, order_of):
    assert pickle.loads(order_of(*command.split()).call).is_command
    assert os.listdir() == []


def test_what_needs_no_cluster_stays_here(orders, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", ADDRESS)
    assert [main(["plan", *RUN[1:]]), main([*RUN, "--what-if"]), main(["clean", "."])] == [0] * 3
    assert main([*RUN, "-p", "reader.batch_sise=2"]) == 2
    assert not orders
    assert main(RUN) == 0 and orders


def test_detach_needs_a_dashboard(capsys):
    assert main([*RUN, "--detach"]) == 2
    assert "--address http://HEAD:8265" in capsys.readouterr().err


def test_only_the_files_that_the_command_reads_go_along(order_of, tmp_path):
    files = {
        "mix.yaml": "jobs:\n- {name: a, kind: training, config: in/w.yaml, num_accelerators: 1, "
        "data_dir: 's3://b/a'}\n- {name: b, kind: kvcache, model: tiny-1b, trace: t.csv, "
        "num_accelerators: 1, cache_dir: 's3://b/b'}",
        "in/w.yaml": "model: {name: own}\ndataset: {num_files_train: 99}\n",
        "t.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:01.0,600,10\n",
        "hosts": "a\nb\n",
    }
    (tmp_path / "in").mkdir()
    for name, text in (files | {".env": "AWS_SECRET_ACCESS_KEY=hush-hush", "notes": ""}).items():
        (tmp_path / name).write_text(text)
    order = order_of("mix", "mix.yaml", "--hostfile", "hosts", "-rd", "out")
    assert set(order.files) == {str(tmp_path / name) for name in files}
    assert order.outputs == (str(tmp_path / "out"),)
    assert not order.may_hold_secret and b"hush" not in pickle.dumps(order)


@pytest.mark.parametrize("verb", ["run", "mix", "suite"])
def test_a_look_at_own_data_leaves_no_file_and_no_result_behind(verb, order_of, tmp_path):
    own = "kind: training, data_dir: 's3://b/a', step_time: 1, num_accelerators: 1"
    (tmp_path / "own.py").write_text("def batches(*_): ...")
    (tmp_path / "jobs.yaml").write_text(
        f"jobs: [{{name: a, {own}, batch_size: 1}}, {{name: b, {own}, loader: 'own.py:batches'}}]"
    )
    words = {
        "run": "-dd s3://b/a --batch-size 1 --step-time 1 -na 1",
        "mix": "jobs.yaml",
        "suite": "--file jobs.yaml",
    }
    order = order_of(verb, *words[verb].split(), "-rd", "out")
    assert order.outputs == (str(tmp_path / "out"),)
    assert verb == "run" or str(tmp_path / "own.py") in order.files


def test_the_laptops_keys_stay_and_its_endpoint_is_a_default(orders, monkeypatch):
    own = {"AWS_SECRET_ACCESS_KEY": "hush-hush", "AWS_PROFILE": "me", "AWS_CA_BUNDLE": "/ca"}
    for name, value in (own | {"AWS_ENDPOINT_URL": "http://s3.lab:9000"}).items():
        monkeypatch.setenv(name, value)
    main([*RUN, "--address", ADDRESS])
    ((order, notes),) = orders
    assert (order.variables, order.defaults) == ({}, {"AWS_ENDPOINT_URL": "http://s3.lab:9000"})
    assert not order.may_hold_secret and b"hush" not in pickle.dumps(order)
    assert notes[0].endswith("add -x AWS_SECRET_ACCESS_KEY")


@pytest.mark.parametrize(
    "words",
    [
        ["-x", "HUSH"],
        ["-x", "OTHER=hush-hush"],
        ["--env-file", "keys"],
        ["-p", "storage.storage_options.secret_access_key=hush-hush"],
        ["--config", "refers.yaml"],
        ["--config", "holds.yaml"],
        ["--loader", "own.py:batches"],
    ],
)
def test_an_order_with_a_secret_is_sealed(words, order_of, monkeypatch, tmp_path):
    monkeypatch.setenv("HUSH", "hush-hush")
    (tmp_path / "keys").write_text("\ufeffexport ANY='hush-hush'\r\n")
    (tmp_path / "own.py").write_text("def batches(*_): return open('hush-hush')")
    for name, key in (("refers", "${oc.env:HUSH}"), ("holds", "hush-hush")):
        text = "dataset: {num_files_train: 99}\nstorage:\n storage_options:\n  secret_access_key: "
        (tmp_path / f"{name}.yaml").write_text(text + key)
    order = order_of(*(["run", *RUN[5:]] if "--config" in words else RUN), *words)
    assert b"hush-hush" in pickle.dumps(order) and order.may_hold_secret


def test_a_scripts_call_is_sealed_only_for_a_secret(orders):
    keyed = tiny().override({"storage.storage_options.secret_access_key": "hush-hush"})
    for workload in (tiny(), keyed):
        raydlio.repeat(2, raydlio.run, workload, num_accelerators=1, address=ADDRESS)
        raydlio.run(workload, num_accelerators=1, data_dir="null://", address=ADDRESS)
    assert [order.may_hold_secret for order, _ in orders] == [False, False, True, True]
    assert {order.python for order, _ in orders} == {None}
    raydlio.run(loader=lambda *_: [1], step_time=1, num_accelerators=1, address=ADDRESS)
    assert orders[-1][0].python and orders[-1][0].may_hold_secret


def test_only_the_job_can_open_a_seal():
    seal, job = Seal(), Recipient()
    sealed, sent = seal.close(b"hush-hush"), seal.key_for(job.public)
    assert b"hush" not in sealed and job.seal_of(sent).open(sealed) == b"hush-hush"
    with pytest.raises(ValueError, match="ecryption failed"):
        Recipient().seal_of(sent)


def test_the_heads_settings_hold_unless_the_user_sends_others(monkeypatch):
    own = {"AWS_ENDPOINT_URL": "http://head", "AWS_SESSION_TOKEN": "of-the-head"}
    monkeypatch.setattr(os, "environ", dict(own))
    defaults = {"AWS_ENDPOINT_URL_S3": "http://laptop", "AWS_REGION": "far"}
    assert take_variables({}, defaults) == ["AWS_ENDPOINT_URL_S3"]
    assert os.environ == own | {"AWS_REGION": "far"}
    take_variables({"AWS_ACCESS_KEY_ID": "mine"}, {})
    assert "AWS_SESSION_TOKEN" not in os.environ


def test_in_a_job_paths_mean_what_they_did_on_the_laptop(monkeypatch, tmp_path):
    (here := tmp_path / "home/me/work").mkdir(parents=True)
    (here / "w.yaml").write_text("mine")
    mirror = origin.Mirror(str(tmp_path), "/home/me", {"/home/me/work/results": "/outbox/0"})
    monkeypatch.setattr(origin, "mirror", mirror)
    monkeypatch.chdir(here)
    for path in ("w.yaml", "~/work/w.yaml", "/home/me/work/w.yaml", "../work/w.yaml"):
        assert read_text(path, "file") == "mine"
    assert normalize_location("data") == "/home/me/work/data"
    assert origin.output_path("results/a") == "/outbox/0/a"
    assert origin.output_path("/home/me/work/results2") == "/home/me/work/results2"


def test_the_archive_has_this_raydlio_and_its_entry_points():
    archive = zipfile.ZipFile(io.BytesIO(bundle.code_archive()))
    names = archive.namelist()
    assert {"raydlio/__init__.pyi", "raydlio/compat/dlio/workloads.yaml"} <= set(names)
    assert not [name for name in names if "__pycache__" in name or "/." in name]
    points = archive.read(f"raydlio-{raydlio.__version__}.dist-info/entry_points.txt")
    assert b"[raydlio.kinds]" in points
    assert bundle.code_archive() == bundle.code_archive()


def test_a_folder_that_is_named_after_the_time_is_the_same_in_the_job(order_of, monkeypatch):
    words = ["-np", "1", "workload=unet3d_h100", "++hydra.run.dir=out/${now:%H%M%S.%f}"]
    order = order_of("dlio", *words)
    assert order.outputs[0].endswith(order.began.strftime("/out/%H%M%S.%f"))
    monkeypatch.setattr(
        origin, "mirror", origin.Mirror("/job", "/", {"/a": "/out"}, began=order.began)
    )
    assert origin.began() == order.began
    assert origin.comes_back(origin.output_path("/a/b")) and not origin.comes_back(
        origin.output_path("/b")
    )
