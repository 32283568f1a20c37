"""What the commands print and return, where they need no cluster."""

import json
import subprocess
import sys

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.output.text import printable


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_plan_prints_one_json_document(call):
    status, out, _ = call(
        "--json plan --model resnet50 --accelerator-type h100 --num-accelerators 200 "
        "--hosts h1,h2,h3,h4,h5,h6 --client-host-memory-in-gb 256 "
        "--params dataset.num_files_train=70000 --param dataset.num_subfolders_train 200"
    )
    plan = json.loads(out)
    assert status == 0
    assert [host["ranks"] for host in plan["hosts"]] == [34, 34, 33, 33, 33, 33]
    assert (plan["ranks"], plan["num_files_train"], plan["steps_per_epoch"]) == (200, 70_000, 1094)
    assert (plan["samples_left_out"], plan["min_num_files_train"]) == (50_000, 57_489)


def test_presets_are_listed_with_their_bars(call):
    listed = json.loads(call("presets --json")[1])["presets"]
    bars = {(p["model"], p["accelerator"]): p.get("au_bar_percent") for p in listed}
    assert (bars["cosmoflow", "h100"], bars["retinanet", "b200"]) == (70, 85)
    assert "resnet50" in call("presets")[1]


def test_keys_without_meaning_get_one_note(call, tmp_path):
    (tmp_path / "w.yaml").write_text("framework: pytorch\nprofiling: {profiler: iostat}\n")
    status, _, err = call("plan --config w.yaml --num-accelerators 1")
    assert (status, err.count("note:"), "framework" in err, "profil" in err) == (0, 1, True, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("plan -m unet3d -na 1 -p reader.bach_size=2", "reader.batch_size"),
        ("plan -m unet3 -na 1", "unet3d"),
        ("plan -m unet3d --num-acelerators 1", "did you mean --num-accelerators?"),
        ("plan -m unet3d", "--num-accelerators is missing"),
        ("plan -m unet3d -na 0", "at least 1"),
        ("plan -m unet3d -na 1 -cm nan", "a number of GiB"),
        ("plan -na 1", "--model"),
        ("plan --config none.yaml -na 1", "none.yaml"),
        ("run -m unet3d -na 25 --data-dir d", "too few samples for one train step"),
        ("run -m unet3d -na 24 --data-dir d", "the metric window is empty"),
        ("run -m unet3d -na 1 --data-dir ftp://d/e", "ftp://"),
        ("run -m unet3d -na 1 --data-dir d --stall-timeout 0", "above 0"),
        ("run -m unet3d -na 1 --data-dir d --results-dir /dev/null/r", "--results-dir"),
        ("run -m unet3d -na 1 --data-dir d --address head:8265", "http://HEAD:8265"),
        ("datagen -m unet3d --data-dir d -p dataset.format=npx", "np"),
        ("frobnicate", "raydlio --help"),
    ],
)
def test_bad_usage_is_one_message_and_status_2(call, line, words):
    status, out, err = call(f"{line} --json")
    assert (status, json.loads(out)["status"]) == (2, "failed")
    assert words in err


def test_a_dead_address_fails_at_once(call):
    status, _, err = call("run -m unet3d -na 1 --data-dir null:// --address 127.0.0.1:9")
    assert (status, "no Ray cluster answers at 127.0.0.1:9" in err) == (1, True)


def test_a_name_cannot_steer_the_terminal():
    assert printable("a\x1b[2Jb\udcff\n") == "a\\x1b[2Jb\\udcff\n"


def test_every_public_name_loads_and_the_verbs_can_be_called():
    assert all(callable(getattr(raydlio, name)) for name in raydlio.__all__)


def test_planning_loads_no_ray_and_a_rank_loads_nothing_heavy():
    def loaded(code):
        command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
        return set(subprocess.check_output(command, text=True).split())

    assert "ray" not in loaded(
        "import raydlio.cli.main as m; m.main('plan -m unet3d -na 1'.split())"
    )
    launcher = loaded("import raydlio.cli.main as m; m.build_parser('mpirun')")
    assert launcher & {"numpy", "pydantic"} == set()
    in_rank = loaded(
        "import raydlio.launch.ranks.actor, raydlio.kinds.training.rank, raydlio.dataset.listing"
    )
    assert in_rank & {"pydantic", "pyarrow", "rich", "h5py", "PIL", "s3dlio", "plotly"} == set()


def test_a_name_that_the_terminal_cannot_show_is_escaped(raydlio_cli):
    words = ("plan", "--model", "unet3d", "-na", "1", "--params", "model.name=modèle")
    done = raydlio_cli(*words, env={"PYTHONIOENCODING": "ascii"})
    assert (done.status, "mod\\xe8le" in done.stdout) == (0, True), done.stderr
