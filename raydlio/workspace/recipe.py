"""What a kind says of the files that it writes, so that they can be told from anybody else's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar

from raydlio.storage.base import Storage
from raydlio.workspace.comparison import File, Match
from raydlio.workspace.record import LeaseRecord


@dataclass(frozen=True)
class Recipe(ABC):
    """Its fields are saved as JSON. Keys are relative to the folder of the job's lease."""

    what: ClassVar[str]
    """Such as `dataset`. Jobs that use different things can share a folder."""

    @abstractmethod
    def names(self, key: str) -> bool:
        """Whether the job writes a file of this name. That alone proves nothing."""

    @abstractmethod
    def match(self, file: File) -> Match:
        """Compare a file of such a name with what the job would have written there."""

    def folders(self) -> Sequence[str]:
        """All its files but the `markers` lie in or below these."""
        return ("",)

    def makes_folder(self, folder: str) -> bool:
        """Whether the job writes files in this folder or below it."""
        return folder in self.folders()

    def markers(self) -> Sequence[str]:
        """The files that tell a reader that the others are whole. They are removed first."""
        return ()

    @classmethod
    def clue(cls, key: str) -> tuple[str, str] | None:
        """Split a key into a folder and the rest, if that file may reveal data with no record.

        Releases before 0.3 kept none, and a copy of a folder may leave out hidden files.
        """
        return None

    @classmethod
    def recover(cls, storage: Storage, clues: Collection[str]) -> Iterator[LeaseRecord]:
        """Rebuild the records of such data from the keys that `clue` found."""
        return iter(())

    def recovered(self, ended_at: float | None, *, finished: bool = True) -> LeaseRecord:
        """For `recover`: a record of this recipe's files, written no later than `ended_at`."""
        return LeaseRecord(
            what=self.what,
            recipe=asdict(self),
            began_at=0.0,
            ended_at=ended_at or 0.0,
            finished=finished,
        )

    def is_part_of(self, other: Recipe) -> bool:
        """Whether the other names and proves all the files that this one does."""
        return self == other
