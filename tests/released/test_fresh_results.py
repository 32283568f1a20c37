"""What today's code prints and saves has every key and column that a release had."""

import contextlib
import json
import re
import shutil

import pyarrow.parquet as pq
import pytest

from tests.released import outputs, samples
from tests.support.jobs import without_ray

STORED = samples.HERE / "v0.2.0/results"
NEED_RAY = ("loader", "find-max")
# Their keys are the names of variables, or of events that took place.
# A mix has the last two only for as long as its small jobs happened to overlap.
FREE_FORM = ("environment", "counts", "together", "lost_percent")


def surface(release):
    return json.loads((samples.HERE / release / "surface.json").read_text())


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("fresh")), without_ray():
        samples.prepare()
    return folder


def counterpart(path, folder):
    """Some files have the time of the run in their name."""
    [found] = folder.glob(re.sub(r"\d{8}_\d{6}", "*", path.name))
    return found


def lost_keys(stored, fresh, path=""):
    """What a run did not come upon, such as outliers, is null or empty and has no keys to lose."""
    if isinstance(stored, dict) and isinstance(fresh, dict):
        for key, value in stored.items():
            if key not in fresh:
                yield f"{path}.{key}"
            elif key not in FREE_FORM:
                yield from lost_keys(value, fresh[key], f"{path}.{key}")
    elif isinstance(stored, list) and isinstance(fresh, list):
        for pair in zip(stored, fresh, strict=False):
            yield from lost_keys(*pair, f"{path}[]")
    elif isinstance(stored, dict | list) and fresh is not None:
        yield f"{path} is no {type(stored).__name__}"


@pytest.mark.parametrize("name", [name for name in samples.RESULTS if name not in NEED_RAY])
def test_a_result_has_the_files_keys_and_columns_of_0_2_0(prepared, name):
    with contextlib.chdir(prepared), without_ray():
        assert_nothing_is_lost(name, samples.make(name))


@pytest.mark.parametrize("name", NEED_RAY)
def test_so_has_a_result_that_takes_real_ranks(cluster, prepared, name):
    with contextlib.chdir(prepared):
        assert_nothing_is_lost(name, samples.make(name))


def assert_nothing_is_lost(name, folder):
    stored, fresh = samples.document(STORED / name), samples.document(folder)
    assert fresh["kind"] == stored["kind"]
    assert list(lost_keys(stored, fresh)) == []
    filled = [key for key, value in stored.items() if value and key not in ("warnings", *FREE_FORM)]
    assert [key for key in filled if not fresh[key]] == []
    for path in (STORED / name).glob("*.json"):
        saved, now = (json.loads(each.read_text()) for each in (path, counterpart(path, folder)))
        assert list(lost_keys(saved, now, path.name)) == []
    for path in (STORED / name).glob("*.parquet"):
        assert set(pq.read_schema(path).names) <= set(pq.read_schema(folder / path.name).names)


@pytest.mark.parametrize("name", samples.DOCUMENTS)
def test_a_command_prints_the_keys_that_the_manual_of_0_2_0_shows(prepared, name):
    _, line = samples.DOCUMENTS[name]
    with contextlib.chdir(prepared), without_ray():
        printed = samples.command(line.replace("results/", f"{STORED}/"))
    assert sorted(set(surface("v0.2.0")["printed"][name]) - set(outputs.keys(printed))) == []


def test_commands_write_the_keys_and_columns_of_0_1_0(cluster, tmp_path):
    for path in (outputs.TRAINING, outputs.CHECKPOINT):
        shutil.copy(path, tmp_path)
    printed = outputs.run_commands(samples.command)
    assert sorted(set(surface("v0.1.0")["written"]) - outputs.written(tmp_path, printed)) == []
    warnings = {each["code"]: each["message"] for each in printed["run"]["warnings"]}
    assert warnings["short_run"]
