"""Proves by its content that raydlio wrote a file. A name, a size or a record is no proof."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from time import perf_counter

from raydlio.errors import DatasetError, NotFoundError
from raydlio.storage.base import Chunk, FileStatus, Lane, Storage, Upload
from raydlio.workspace.recipe import File, Match, Recipe
from raydlio.workspace.record import FOLDER, RENEW_S, LeaseRecord

Recipes = Collection[type[Recipe]]

MOVE_AWAY = "Move that file away, or use another folder."


class Proof:
    """Threads may share one."""

    def __init__(self, storage: Storage, records: Iterable[LeaseRecord], recipes: Recipes) -> None:
        """Records of other kinds of data than these recipes' are ignored."""
        self.storage = storage
        by_what = {recipe.what: recipe for recipe in recipes}
        self.entries = [
            (_recipe_of(record, by_what[record.what], storage), record)
            for record in records
            if record.what in by_what
        ]

    def what(self, key: str) -> str | None:
        """The kind of data, such as `dataset`, that a file of this name would belong to."""
        return next((recipe.what for recipe, _ in self._entries_for(key)), None)

    def status(self, key: str, lane: Lane) -> FileStatus | None:
        lane.key, lane.busy_since = key, perf_counter()
        status = self.storage.status(key)
        lane.finish(0)
        return status

    def is_as_written(self, key: str, status: FileStatus) -> bool:
        """Judges by modification time alone: enough to reuse a file, but not to remove it."""
        at = status.modified_at
        return status.is_regular and any(
            at is None or (record.began_at or 0) <= at <= (record.ended_at or 0)
            for _, record in self._entries_for(key)
        )

    def match(self, key: str, lane: Lane, status: FileStatus | None = None) -> Match | None:
        """None if the file is missing."""
        if not (status := status or self.status(key, lane)):
            return None
        if not (status.is_regular and (entries := list(self._entries_for(key)))):
            return Match.FOREIGN
        at, records = status.modified_at, [record for _, record in entries]
        since = [r for r in records if at is None or (r.began_at or 0) <= at]
        file = File(
            storage=self.storage,
            key=key,
            status=status,
            lane=lane,
            is_untouched=any(at is None or at < (record.ended_at or 0) for record in since),
            is_older=not since,
            may_be_stub=any(not record.finished for record in since),
            match_other=functools.partial(self.match, lane=lane),
        )
        try:
            recipes = _distinct([recipe for recipe, _ in entries])
            match = next(filter(None, (recipe.match(file) for recipe in recipes)), Match.FOREIGN)
        except NotFoundError:
            return None
        except DatasetError:  # It has shrunk meanwhile.
            return Match.FOREIGN
        finally:
            lane.busy_since = 0.0
        if match and not file.is_untouched:  # Reading all of it may have taken a while.
            now = self.status(key, lane)
            return None if not now else match if _is_same(now, status) else Match.FOREIGN
        return match

    def write(self, key: str, chunks: Iterable[Chunk], lane: Lane) -> None:
        """Write the file, unless that would replace one of somebody else's.

        A file that is there already is read, to tell whose it is.
        """

        def require_free() -> None:
            lane.key, lane.busy_since = key, perf_counter()
            if self.match(key, Lane(0)) is Match.FOREIGN:  # The writer's lane counts its bytes.
                raise DatasetError(
                    f"{self.storage.uri(key)} exists, and raydlio did not write it", MOVE_AWAY
                )

        lane.key, lane.busy_since = key, perf_counter()
        if self.storage.writes_in_place:
            require_free()
        else:
            chunks = checked_last(chunks, require_free)
        self.storage.write(key, chunks)
        lane.busy_since = 0.0

    def began(self, upload: Upload) -> bool:
        """Whether a job that did not finish began this upload. Its parts cannot be read."""
        return any(
            not record.finished
            and (record.began_at or 0) - 1
            <= upload.began_at
            <= (record.ended_at or 0) + 2 * RENEW_S
            for _, record in self._entries_for(upload.key)
        )

    def _entries_for(self, key: str) -> Iterator[tuple[Recipe, LeaseRecord]]:
        return (entry for entry in self.entries if entry[0].names(key))


def checked_last(chunks: Iterable[Chunk], check: Callable[[], None]) -> Iterator[Chunk]:
    """The same chunks. `check` runs after the last, just before the file is given its name."""
    yield from chunks
    check()


def recover(
    storage: Storage, known: Sequence[LeaseRecord], clues: Mapping[type[Recipe], Collection[str]]
) -> list[LeaseRecord]:
    """Rebuild records for data that the `clues` reveal and no known record covers."""
    recipes = [recipe for recipe, _ in Proof(storage, known, clues).entries]
    found = [record for kind, keys in clues.items() for record in kind.recover(storage, keys)]
    return [
        record
        for recipe, record in Proof(storage, found, clues).entries
        if not any(map(recipe.is_part_of, recipes))
    ]


def _recipe_of(record: LeaseRecord, kind: type[Recipe], storage: Storage) -> Recipe:
    try:
        return kind(**record.recipe or {})
    except (TypeError, ValueError, KeyError) as error:
        raise DatasetError(
            f"{storage.uri(record.keys[-1] if record.keys else FOLDER)} is damaged: {error!r}",
            "Delete that one file.",
        ) from None


def _distinct(recipes: list[Recipe]) -> Iterator[Recipe]:
    return (recipe for place, recipe in enumerate(recipes) if recipe not in recipes[:place])


def _is_same(one: FileStatus, other: FileStatus) -> bool:
    """A store may give finer times in a listing than for one object."""
    apart_s = abs((one.modified_at or 0) - (other.modified_at or 0))
    return one.size_bytes == other.size_bytes and apart_s < 1
