"""Where a report's files go. A name that raydlio picks never replaces another file."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Collection, Mapping, Sequence

from raydlio.config.locations import NULL, PathLike, is_object_location, normalize_location
from raydlio.errors import UsageError
from raydlio.results.files import MAIN_FILES
from raydlio.results.storage_process import StorageProcess
from raydlio.storage.registry import open_storage

_HEAD_BYTES = 512


def subject_of(locations: Sequence[str]) -> str:
    """A hash for the page's head, so that a later report of the same results may replace it."""
    return hashlib.sha256(ascii(sorted(locations)).encode()).hexdigest()[:32]


def default_page(locations: Sequence[str]) -> str:
    """In the one folder that was given, if it can be written, and else in the working directory."""
    folder, name = os.getcwd(), "raydlio-report"
    if len(locations) == 1 and os.path.isdir(locations[0]) and os.access(locations[0], os.W_OK):
        folder, name = locations[0], "report"
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (os.path.join(folder, f"{name}{suffix}.html") for suffix in suffixes)
    return next(path for path in paths if _is_free(path, subject_of(locations)))


def checked(wanted: Mapping[str, PathLike | None], inputs: Collection[str]) -> dict[str, str]:
    """The location for each flag that was given."""
    paths = {flag: normalize_location(path) for flag, path in wanted.items() if path is not None}
    taken = {_real(path): "a result" for path in inputs}
    for flag, path in paths.items():
        name = _real(path).rpartition("/")[2]
        is_bucket = is_object_location(path) and path.count("/") < 3
        if path == NULL or is_bucket or os.path.isdir(path):
            raise UsageError(f"{flag} {path} is not a file", "Add a name for the file.")
        if name in MAIN_FILES or name.endswith((".parquet", "_output.json")):
            taken[_real(path)] = "a result"
        if _real(path) in taken:
            raise UsageError(
                f"{flag} {path} would take the place of {taken[_real(path)]}",
                "Choose another name.",
            )
        taken[_real(path)] = f"the file of {flag}"
    return paths


def write_text(path: str, text: str, store: StorageProcess) -> None:
    content = text.encode("utf-8", "backslashreplace")
    folder, _, name = path.rpartition("/")
    if is_object_location(path):
        store.call(folder, "write", name, [content])
    elif os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        try:  # Such as /dev/stdout, which must be written and not replaced.
            with open(path, "wb") as file:
                file.write(content)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}", "Choose another.") from None
    else:
        open_storage(folder or "/").write(name, [content])


def _real(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)


def _is_free(path: str, subject: str) -> bool:
    if not os.path.lexists(path):
        return True
    if os.path.islink(path) or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return subject.encode() in file.read(_HEAD_BYTES)
