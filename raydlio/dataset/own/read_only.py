"""A user's data is only read: nothing is written there, and no message advises it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from raydlio.config.workload import Workload
from raydlio.dataset.names import SPLITS
from raydlio.dataset.own.globs import matcher
from raydlio.errors import ConfigError, RaydlioError
from raydlio.results.outside import DataRead
from raydlio.storage.base import RESTORE, join_key

REPAIR = (
    "Move any damaged file away. `raydlio datagen` with the same workload then writes the missing "
    "ones again."
)
_WRITING_ADVICE = "raydlio datagen"
_READ_ONLY_ADVICE = (
    "Check the location and the file, and that every host can read them. "
    "A glob as --data-dir can leave a file out."
)


def no_advice_to_write(
    is_own: bool = True, instead: str = _READ_ONLY_ADVICE
) -> AbstractContextManager[None]:
    """Replaces a storage's advice to run datagen, which is wrong for the user's own data."""
    return _hint_replaced(lambda hint: is_own and _WRITING_ADVICE in hint, instead)


def advice_to_repair(is_generated: bool) -> AbstractContextManager[None]:
    """Advises datagen for a damaged file, but only if raydlio generated the dataset."""
    return _hint_replaced(lambda hint: is_generated and hint == RESTORE, REPAIR)


@contextlib.contextmanager
def _hint_replaced(should_replace: Callable[[str], bool], instead: str) -> Iterator[None]:
    try:
        yield
    except RaydlioError as error:
        if should_replace(error.hint):
            error.hint = instead
            error.args = (error.message, error.hint)
        raise


def require_writable(workload: Workload, location: str) -> None:
    if workload.dataset.read_only:
        raise ConfigError(
            f"dataset.read_only is set, so nothing is generated in {location}",
            "For a synthetic dataset like this one, give an empty folder as --data-dir and add "
            "--params dataset.read_only=false.",
        )


def data_read(workload: Workload, location: str, *, is_listed: bool = False) -> list[DataRead]:
    """Where results would lie among a dataset's files. `is_listed` says that the whole folder is
    known to be searched, as that of a user's own data always is."""
    if pattern := workload.dataset.file_pattern:
        folders = matcher(pattern.rpartition("/")[0] or pattern)
        return [DataRead(location, lambda folder: pattern.startswith("**") or folders(folder))]
    if is_listed or workload.dataset.read_only:
        return [DataRead(location)]
    return [DataRead(join_key(location, split)) for split in SPLITS]
