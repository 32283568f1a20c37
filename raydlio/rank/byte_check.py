"""Compares what a rank kept of its reads with the files generated again. None of it is timed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.formats.common.reading import ChunkStream
from raydlio.formats.noise import CHUNK_BYTES
from raydlio.rank.byte_samples import FIRST_BYTES, WORD_BYTES, ByteSampler, Words, sampler_of
from raydlio.rank.context import RankContext
from raydlio.storage.base import Chunk, byte_view
from raydlio.storage.heap import reuse_large_buffers

_PATIENCE = 10  # In stall timeouts: a library may encode a whole file before it yields a byte.
_LEAST_SUSPECTS = 2


@dataclass(frozen=True, kw_only=True)
class Originals(ABC):
    """The files that raydlio generated at a location, as the driver describes them to the ranks."""

    location: str
    written_until: float
    """By the storage's clock. A file with a later time was written by another program."""

    @property
    @abstractmethod
    def advice(self) -> str:
        """What to do about a wrong file."""

    @abstractmethod
    def content(self, key: str) -> Iterable[Chunk] | None:
        """None of a file that raydlio did not generate."""

    @abstractmethod
    def sampler(self) -> ByteSampler: ...

    def is_exact(self) -> bool:
        """Whether `content` is sure to be what was written. If not, only zeros count as wrong."""
        return True


class WrongFile(NamedTuple):
    key: str
    offset: int
    has_zeros: bool
    is_unrelated: bool
    """Most of what was read differs, and not by being zeros."""


@dataclass(frozen=True)
class Findings:
    compared_files: int = 0
    wrong: tuple[WrongFile, ...] = ()
    is_rewritten: bool = False
    """Whether another program seems to have replaced all the files."""


def begin(context: RankContext, originals: Originals | None) -> None:
    """Before the rank's readers are made."""
    context.state[ByteSampler] = originals.sampler() if originals else None


def check(context: RankContext, originals: Originals) -> Findings:
    sampler = sampler_of(context)
    assert sampler
    context.activity.begin("checking the bytes read", root=originals.location)
    reuse_large_buffers()
    is_exact = originals.is_exact()
    suspects = sampler.suspects()[: max(_LEAST_SUSPECTS, FIRST_BYTES // sampler.file_cost)]
    compared, wrong = 0, []
    for key in dict.fromkeys((*suspects, *(sampler.words if is_exact else ()))):
        words, zeros = sampler.words.get(key, ()), sampler.zeros.get(key, {})
        if (words or zeros) and (content := originals.content(key)) is not None:
            context.activity.rest(_PATIENCE * context.stall_timeout_s)
            compared += 1
            if found := _compare(key, content, words if is_exact else (), zeros, is_exact):
                wrong.append(found)
            context.activity.done += 1
    findings = Findings(compared, tuple(wrong))
    if wrong and len(wrong) == compared and all(file.is_unrelated for file in wrong):
        status = context.open_storage(originals.location).status(wrong[0].key)
        is_later = bool(status and (status.modified_at or 0) > originals.written_until)
        return replace(findings, is_rewritten=is_later)
    return findings


def _compare(
    key: str,
    content: Iterable[Chunk],
    words: Collection[Words],
    zeros: Mapping[int, int],
    is_exact: bool,
) -> WrongFile | None:
    offsets, read = _as_columns([*words, *(_zero_words(*run) for run in zeros.items())])
    written = _words_at(content, offsets)
    differs = np.ones(len(offsets), bool) if is_exact else np.zeros(len(offsets), bool)
    differs[: len(written)] = written != read[: len(written)]
    if not is_exact:  # Another version of a library may have moved a file's own zeros a little.
        starts = offsets.searchsorted(sorted(zeros))
        for run in np.split(differs, starts):
            run &= run.all()
    if not differs.any():
        return None
    first = int(differs.argmax())
    is_zeroed = 2 * np.count_nonzero(read[differs]) < np.count_nonzero(differs)
    is_unrelated = not is_zeroed and 2 * np.count_nonzero(differs) > np.count_nonzero(read)
    return WrongFile(key, int(offsets[first]), not read[first], bool(is_unrelated))


def _zero_words(offset: int, length: int) -> Words:
    skip = -offset % WORD_BYTES
    return Words(offset + skip, WORD_BYTES, bytes((length - skip) // WORD_BYTES * WORD_BYTES))


def _as_columns(kept: Collection[Words]) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """Each word's offset and value, in the order of the file."""
    offsets = np.concatenate(
        [np.arange(at, at + len(words) // WORD_BYTES * step, step) for at, step, words in kept]
    )
    order = offsets.argsort()
    return offsets[order], np.frombuffer(b"".join(each.content for each in kept), np.uint64)[order]


def _words_at(content: Iterable[Chunk], offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Generates no more than it takes. Returns fewer words where the content ends."""
    found, done = [np.empty(0, np.uint64)], 0
    for start, block in _blocks(content, int(offsets[-1]) + WORD_BYTES):
        stop = int(offsets.searchsorted(start + block.nbytes))
        found.append(block[(offsets[done:stop] - start) // WORD_BYTES])
        done = stop
    return np.concatenate(found)


def _blocks(content: Iterable[Chunk], stop: int) -> Iterator[tuple[int, NDArray[np.uint64]]]:
    stream = ChunkStream(map(byte_view, content))
    buffer = np.empty(min(stop, CHUNK_BYTES) // WORD_BYTES, np.uint64)
    for start in range(0, stop, CHUNK_BYTES):
        got = stream.readinto(buffer[: (stop - start) // WORD_BYTES])
        yield start, buffer[: got // WORD_BYTES]
