"""What editors and type checkers see of the public names."""

import ast
import dataclasses
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import raydlio
from tests.support.results import stored

ROOT = Path(raydlio.__file__).parents[1]
SCRIPT = """\
import raydlio

workload = raydlio.Workload.preset("unet3d").override({"reader.batch_size": 2})
result = raydlio.run(workload, num_accelerators=2, hosts="a,b", stall_timeout=5)
au: float | None = result.train.au_percent
saved = raydlio.load_result("results/a", expect=raydlio.CheckpointResult)
rate: float | None = saved.checkpoint.save_bytes_per_s
found: int | None = raydlio.start(workload, job=raydlio.find_max).result().max_accelerators
page: str = raydlio.report(result).html_path
raydlio.run(workload, num_acelerators=2)  # call-arg
raydlio.datagen(workload, stal_timeout=5)  # call-arg
raydlio.start(workload, data_dri="d")  # call-overload
raydlio.plan(workload, retries="2")  # call-overload
result.train.au_precent  # attr-defined
workload.reader.batchsize  # attr-defined
raydlio.kvcache(model="m", cache_dir="c", duration="2m", capacity=5, stall_timeout="1m")
raydlio.kvcache(model="m", layout="other")  # arg-type
raydlio.model_load(replicas=2)  # call-arg
most: float | None = raydlio.find_max_rate(model="m", ttft="1s").max_requests_per_s
raydlio.findmax  # attr-defined
"""


def test_mypy_finds_the_slips_in_a_users_script_and_nothing_else(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", tmp_path / "script.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error: " in line]
    found = {(int(line.split(":")[1]), line.rpartition("[")[2][:-1]) for line in errors}
    lines = enumerate(SCRIPT.splitlines(), 1)
    assert found == {(n, line.partition("  # ")[2]) for n, line in lines if "#" in line}, (
        done.stdout
    )


def test_the_stub_lists_exactly_the_lazy_names():
    stub = ast.parse((ROOT / "raydlio/__init__.pyi").read_text())
    imports = (node for node in stub.body if isinstance(node, ast.ImportFrom))
    listed = {alias.asname: node.module for node in imports for alias in node.names}
    found = {name: inspect.unwrap(getattr(raydlio, name)) for name in raydlio.__all__}
    assert listed == {name: each.__module__ for name, each in found.items()}


@pytest.mark.parametrize("name", [name for name in raydlio.__all__ if name.islower()])
def test_each_verb_is_a_plain_function_with_no_untyped_keywords(name):
    verb = getattr(raydlio, name)
    assert inspect.isfunction(verb)
    for parameter in inspect.signature(verb).parameters.values():
        assert parameter.annotation not in (parameter.empty, "Any", typing.Any)


@pytest.mark.parametrize("kind", ["training", "checkpoint", "find-max"])
def test_a_notebook_shows_a_summary_in_which_text_stays_text(kind):
    shown = dataclasses.replace(stored(kind), results_path="/r/<script>")._repr_mimebundle_()
    assert ": completed\n" in shown["text/plain"] and "/r/<script>" in shown["text/plain"]
    assert "/r/&lt;script&gt;" in shown["text/html"] and "<script>" not in shown["text/html"]


def test_another_kind_than_the_expected_is_refused():
    with pytest.raises(raydlio.UsageError, match="holds a training result, which is no MaxSearch"):
        raydlio.load_result(stored().results_path, expect=raydlio.MaxSearch)
