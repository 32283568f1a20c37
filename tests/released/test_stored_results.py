"""A result of every kind and study, as 0.2.0 saved it, opens whole and gets every output."""

import csv
import json
import shutil

import pyarrow.parquet as pq
import pytest

import raydlio
from tests.released import samples

STORED = samples.HERE / "v0.2.0/results"
FOLDERS = sorted(
    str(path.parent.relative_to(STORED))
    for name in ("result.json", "search.json")
    for path in STORED.rglob(name)
)
each_result = pytest.mark.parametrize("name", samples.RESULTS)


def changes(saved, loaded, path=""):
    """Where a saved value is gone or different. New keys pass."""
    if isinstance(saved, dict) and isinstance(loaded, dict):
        for key, value in saved.items():
            if key not in loaded:
                yield f"{path}.{key} is gone"
            elif not key.endswith("_path"):  # These follow the folder.
                yield from changes(value, loaded[key], f"{path}.{key}")
    elif isinstance(saved, list) and isinstance(loaded, list) and len(saved) == len(loaded):
        for index, pair in enumerate(zip(saved, loaded, strict=True)):
            yield from changes(*pair, f"{path}[{index}]")
    elif saved != loaded:
        yield f"{path} was {saved!r}, and is {loaded!r}"


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_key_and_table_survives_loading(folder):
    result = raydlio.load_result(STORED / folder)
    loaded = json.loads(json.dumps(result.to_dict()))
    assert list(changes(samples.document(STORED / folder), loaded)) == []
    for path in (STORED / folder).glob("*.parquet"):
        saved = pq.read_table(path)
        assert getattr(result, path.stem).select(saved.column_names).equals(saved)


@each_result
def test_it_gets_a_page_and_a_csv_with_all_its_runs(name, tmp_path):
    made = raydlio.report(STORED / name, output=tmp_path / "a.html", csv=tmp_path / "a.csv")
    assert not made.notes
    assert "</html>" in (tmp_path / "a.html").read_text()
    with open(tmp_path / "a.csv", encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))
    assert len(rows) == sum(folder.split("/")[0] == name for folder in FOLDERS)
    assert rows[0]["kind"] == samples.document(STORED / name)["kind"]
    assert {row["status"] for row in rows} == {"completed"}


@each_result
def test_it_compares_with_a_copy_of_itself(name, tmp_path):
    comparison = raydlio.compare(STORED / name, shutil.copytree(STORED / name, tmp_path / name))
    assert not comparison.regressed and not comparison.config
    assert comparison.figures or comparison.workloads
