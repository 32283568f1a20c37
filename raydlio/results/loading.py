"""Saved results, back as the dataclasses that the jobs returned."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raydlio.config.environment import collect_environment
from raydlio.config.locations import PathLike
from raydlio.errors import UsageError
from raydlio.results.base import FORMAT_VERSION, Outcome, Record
from raydlio.results.files import UNFINISHED_FILE, Saved
from raydlio.results.kinds import Kind, find_kind, view_of
from raydlio.results.migration import migrated
from raydlio.results.step_journal import read_steps
from raydlio.results.storage_process import StorageProcess

if TYPE_CHECKING:
    import pyarrow as pa
    from pydantic import TypeAdapter

Variables = Sequence[str] | Mapping[str, str]

_UPGRADE = "Open it with the release of raydlio that wrote it, or a later one."


def open_store(env: Variables, env_file: PathLike | None) -> StorageProcess:
    return StorageProcess(collect_environment(exports=env, env_file=env_file))


def load(saved: Saved, *, tables: bool = True) -> Outcome:
    """A table whose file is not there is None, as when `result.json` alone was copied."""
    from pydantic import ValidationError

    document = saved.read_json(saved.name)
    if document is None:
        raise UsageError(f"{saved.path}: no such file", "Check the name.")
    kind = _kind_of(saved, document)
    if kind.read:
        return kind.read(saved, document, tables)
    result_type: type = kind.result_type
    try:
        result: Record = _adapter(result_type).validate_python(migrated(document))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise saved.damaged(saved.name, f"{where}: {first['msg'].lower()}") from None
    if not saved.has_own_folder:
        return dataclasses.replace(result, results_path=saved.path)
    found: dict[str, Any] = {
        field.name: _table(saved, f"{field.name}.parquet", field.metadata["columns"])
        for field in dataclasses.fields(result)
        if tables and "columns" in field.metadata
    }
    result = dataclasses.replace(result.moved_to(saved.folder), **found)
    return result.with_steps(read_steps(saved)) if saved.name == UNFINISHED_FILE else result


def load_to_show(saved: Saved) -> Outcome:
    """Without its tables. Fields that are each valid may still disagree, as a suite's plan and
    parts do once one is edited, and only the kind's view knows which must agree."""
    result = load(saved, tables=False)
    try:
        list(view_of(result).tables)
    except (ArithmeticError, LookupError, ValueError) as error:
        raise saved.damaged(saved.name, f"its fields do not fit together ({error!r})") from error
    except (AttributeError, NameError, TypeError) as error:
        hint = f"This is a fault in the view of the kind {result.kind}."
        raise UsageError(f"{saved.path} cannot be shown: {error!r}", hint) from error
    return result


def _kind_of(saved: Saved, document: dict[str, Any]) -> Kind[Outcome]:
    version, name = document.get("format_version"), document.get("kind")
    if "metric" in document and "num_accelerators" in document:  # DLIO's summary.json.
        version, name = FORMAT_VERSION, "dlio"
    if version is None:
        raise UsageError(
            f"{saved.path} is not a result of raydlio or of DLIO",
            "Give the folder that `raydlio run`, `checkpoint` or `find-max` printed.",
        )
    if type(version) is not int or version < 1:
        raise saved.damaged(saved.name, f"format_version is {version!r}")
    if version > FORMAT_VERSION:
        known = f"this release reads up to {FORMAT_VERSION}"
        raise UsageError(f"{saved.path} has format_version {version}, and {known}", _UPGRADE)
    if not isinstance(name, str):
        raise saved.damaged(saved.name, "it names no kind of result")
    if not (kind := find_kind(name)):
        hint = "Install the package that has that kind, or a later release of raydlio."
        raise UsageError(f"{saved.path} is a result of an unknown kind, {name!r}", hint)
    return kind


@functools.cache
def _adapter(result_type: type) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(result_type)


def _table(saved: Saved, name: str, columns: Sequence[str]) -> pa.Table | None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if (content := saved.read(name)) is None:
        return None
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read()
    except (pa.ArrowException, OSError):
        raise saved.damaged(name, "not a whole Parquet file") from None
    for column in columns:
        if column not in table.column_names:
            raise saved.damaged(name, f"it has no column {column}")
    return table
