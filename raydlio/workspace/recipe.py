"""What a kind says of the files that it writes, so that they can be told from anybody else's.

A file on the storage is compared with the bytes that raydlio would have written there.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import ClassVar

from raydlio.formats.common.reading import ChunkStream
from raydlio.storage.base import Chunk, FileStatus, Lane, Storage, byte_view
from raydlio.units import KIB, MIB
from raydlio.workspace.record import LeaseRecord

HEAD_BYTES = 4 * KIB
_IDENTIFYING_BYTES = 32  # No other program matches this many seeded random bytes by chance.
_REQUEST_BYTES = 4 * MIB
_SMALL_BYTES = 64 * MIB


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


class Match(IntEnum):
    FOREIGN = 0
    """There is no proof that raydlio wrote it."""
    CUT = 1
    """raydlio wrote it, and it is truncated."""
    WHOLE = 2


@dataclass(frozen=True, kw_only=True)
class File:
    """A file with a name that raydlio uses, and what its modification time shows."""

    storage: Storage
    key: str
    status: FileStatus
    lane: Lane
    is_untouched: bool
    """It last changed while a job of raydlio's was writing such files."""
    is_older: bool
    """It was there before any such job."""
    may_be_stub: bool
    """Such a job did not finish, and so may have left it short, or empty."""
    match_other: Callable[[str], Match | None]
    """Matches the file at another key. Returns None if that file is missing."""

    def compare(
        self, chunks: Iterable[Chunk], size_bytes: int | None, head_bytes: int | None
    ) -> Match:
        """Compare the file with these chunks, whose total size is `size_bytes`, if known.

        `head_bytes` is how much of the start identifies the seed. Only that much is read, unless
        the file may have been edited since. None means that any program could have written the
        same bytes, so the file must also be no older than raydlio's job.
        """
        size = self.status.size_bytes
        is_too_long = size_bytes is not None and size > size_bytes
        if is_too_long or (self.is_older and not head_bytes):
            return Match.FOREIGN
        stop = min(size, head_bytes) if head_bytes and self.is_untouched else size
        expected = _stream(chunks)
        with self.storage.open(self.key, self.lane) as source:
            # The first request is small, since most files of others differ at once.
            at, request_bytes = 0, head_bytes or HEAD_BYTES
            while at < stop:
                length = min(request_bytes, stop - at)
                if bytes(source.read(at, length)) != expected.read(length):
                    return Match.FOREIGN
                at, request_bytes = at + length, _REQUEST_BYTES
        if size == size_bytes or (size_bytes is None and (stop < size or not expected.read(1))):
            return Match.WHOLE
        shows_seed = head_bytes is not None and size >= head_bytes
        return Match.CUT if shows_seed and self.is_untouched else self.stub()

    def stub(self) -> Match:
        """The match of a short file: raydlio's only if a job may have been killed writing it."""
        return Match.CUT if self.may_be_stub else Match.FOREIGN

    def head(self, length: int) -> bytes:
        """The file's first bytes, at most `length`."""
        if not (length := min(length, self.status.size_bytes)):
            return b""
        with self.storage.open(self.key, self.lane) as source:
            return bytes(source.read(0, length))

    def small_content(self) -> bytes:
        """The whole of a small file, such as a manifest. Empty for a large file."""
        return self.head(self.status.size_bytes) if self.status.size_bytes < _SMALL_BYTES else b""


def telling_head(chunks: Iterable[Chunk], of_other_seed: Iterable[Chunk]) -> int | None:
    """How many leading bytes identify a file's seed. None if too few bytes depend on the seed."""
    one, other, at, differing = _stream(chunks), _stream(of_other_seed), 0, 0
    while block := one.read(HEAD_BYTES):
        at += len(block)
        differing += _differing(block, other.read(HEAD_BYTES))
        if differing >= _IDENTIFYING_BYTES:
            return at
    return None


def _differing(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    mixed = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - mixed.to_bytes(length).count(0)


def _stream(chunks: Iterable[Chunk]) -> ChunkStream:
    return ChunkStream(map(byte_view, chunks))
