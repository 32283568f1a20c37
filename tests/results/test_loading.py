import json
import shutil

import pyarrow.parquet as pq
import pytest

import raydlio
from raydlio import UsageError, load_result
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.training.search_result import MaxSearch
from tests.support.results import STORED, saved, stored, unfinished
from tests.support.s3 import s3_server  # noqa: F401


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "training", tmp_path / "run")


def edit(folder, change):
    document = json.loads((folder / "result.json").read_text())
    change(document)
    (folder / "result.json").write_text(json.dumps(document))


def is_within(part, whole):
    if isinstance(part, dict):
        return all(is_within(part[key], whole[key]) for key in part if key != "results_path")
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(is_within, part, whole))
    return part == whole


@pytest.mark.parametrize(
    ("kind", "name", "kept_as"),
    [
        ("training", "result.json", raydlio.Result),
        ("checkpoint", "result.json", CheckpointResult),
        ("find-max", "search.json", MaxSearch),
    ],
)
def test_a_result_of_format_1_still_opens_whole(kind, name, kept_as):
    """Never write these files again: a new field needs a default, or a new format."""
    result = stored(kind)
    assert type(result) is kept_as
    assert result.results_path == str(STORED / kind)
    assert is_within(json.loads((STORED / kind / name).read_text()), result.to_dict())
    for table in (STORED / kind).glob("*.parquet"):
        assert getattr(result, table.stem).equals(pq.read_table(table))


def test_a_moved_search_finds_its_trials():
    trials = stored("find-max").trials
    assert [load_result(t.results_path).plan.ranks for t in trials] == [
        trial.accelerators for trial in trials
    ]
    assert trials


@pytest.mark.parametrize("spelling", ["{}/", "{}/result.json", "file://{}", "{}/.."])
def test_a_result_has_several_spellings(folder, spelling):
    result = load_result(spelling.format(folder))
    assert result == load_result(folder)
    assert result.steps.num_rows == sum(result.train.steps_by_rank)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saved_json_output_opens_without_borrowing_its_neighbours_tables(folder, encoding):
    text = (folder / "result.json").read_text().replace("\n", "\r\n")
    (folder / "copy.JSON").write_bytes(text.encode(encoding))
    result = load_result(folder / "copy.JSON")
    assert (result.train, result.steps) == (stored().train, None)


def test_keys_of_a_later_release_are_ignored(folder):
    edit(folder, lambda doc: (doc.update(novelty=1), doc["train"]["epochs"][0].update(more=2)))
    assert load_result(folder).train == stored().train


def test_a_failed_run_stays_failed(tmp_path):
    result = load_result(saved(unfinished(), tmp_path))
    assert (result.status, result.error.message) == ("failed", "rank 1 on h2 stalled")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda doc: doc.update(format_version=2), "format_version 2, and this release"),
        (lambda doc: doc.update(format_version="1"), "damaged: format_version"),
        (lambda doc: doc.update(kind="replay"), "unknown kind, 'replay'"),
        (lambda doc: doc.update(kind=[]), "names no kind"),
        (lambda doc: doc.clear(), "not a result of raydlio or of DLIO"),
        (lambda doc: doc.pop("plan"), "damaged: plan: field required"),
        (lambda doc: doc["train"].update(au_percent="high"), "damaged: train.au_percent"),
    ],
)
def test_a_document_that_cannot_be_trusted_is_refused(folder, change, complaint):
    edit(folder, change)
    with pytest.raises(UsageError, match=complaint):
        load_result(folder)


@pytest.mark.parametrize("name", ["result.json", "steps.parquet"])
@pytest.mark.parametrize("kept", [0, 100])
def test_a_truncated_file_is_named(folder, name, kept):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        load_result(folder)


def test_a_table_of_something_else_is_named(folder):
    shutil.copy(folder / "latencies.parquet", folder / "steps.parquet")
    with pytest.raises(UsageError, match=r"steps\.parquet is damaged: it has no column rank"):
        load_result(folder)


def test_a_path_must_name_exactly_one_result(tmp_path):
    for path, complaint in [
        (tmp_path / "typo", "no such file or folder"),
        (tmp_path, "holds no results"),
        (STORED, "holds 3 results"),
        ("null://", "holds no results"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            load_result(path)


def test_results_in_an_object_store_open_with_keys_from_a_file(s3_server, tmp_path):  # noqa: F811
    bucket = s3_server.new_bucket()
    for path in filter(lambda path: path.is_file(), STORED.rglob("*")):
        s3_server.request("PUT", f"{bucket}/all/{path.relative_to(STORED)}", path.read_bytes())
    keys = tmp_path / "keys.env"
    keys.write_text("".join(f"{name}={value}\n" for name, value in s3_server.env.items()))

    result = load_result(f"s3://{bucket}/all/training/result.json", env_file=keys)
    assert (result.train, result.results_path) == (stored().train, f"s3://{bucket}/all/training")
    assert result.steps.equals(stored().steps)

    made = raydlio.report(f"s3://{bucket}/all", output=f"s3://{bucket}/a.html", env_file=keys)
    kinds = ("checkpoint", "find-max", "training")
    assert (made.results, made.notes) == (tuple(f"s3://{bucket}/all/{k}" for k in kinds), ())
    assert b"3 results" in s3_server.request("GET", f"{bucket}/a.html")
