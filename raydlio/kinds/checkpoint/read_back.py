"""Reading a sample of checkpoints that no load will check, so that lost writes are noticed."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence

from raydlio.errors import NotFoundError, WrongBytesError
from raydlio.kinds.checkpoint.content import CheckpointContent
from raydlio.kinds.checkpoint.folder_tasks import storage_of
from raydlio.kinds.checkpoint.layout import CheckpointFile
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Source
from raydlio.units import KIB

LOST_WRITE = (
    "The storage lost a write that it had acknowledged, or another program changed the checkpoint. "
    "Check the storage's logs, and run again with an empty --checkpoint-folder."
)
_SAMPLE_BYTES = 4 * KIB
_PARTS = 32
_THREADS = 8


def read_back(
    context: RankContext, seed: str, checkpoints: Sequence[str], files: Sequence[CheckpointFile]
) -> None:
    """Checks the files that this rank saved: their sizes, and some sectors of each."""
    storage = storage_of(context)

    def check(content: CheckpointContent, lane: Lane) -> None:
        try:
            with storage.open(content.key, lane) as source:
                problem = _problem(source, content, seed)
        except NotFoundError:
            problem = "the file is missing, though this run saved it"
        if problem:
            raise WrongBytesError(f"{storage.uri(content.key)}: {problem}", LOST_WRITE)

    lanes = [Lane(_SAMPLE_BYTES) for _ in range(_THREADS)]
    context.activity.begin("reading back the checkpoints", 0, lanes, storage.root)
    saved = (
        CheckpointContent(seed, f"{name}/{file.name}", file.size_bytes)
        for name in checkpoints
        for file in files
    )
    for_each(saved, check, context.activity)


def _problem(source: Source, content: CheckpointContent, seed: str) -> str | None:
    if source.size != content.size_bytes:
        return f"has {source.size:,} bytes, but {content.size_bytes:,} were saved"
    source.evict()
    for offset in _offsets(content.size_bytes, random.Random(f"{seed} {content.key}")):
        view = source.read(offset, min(_SAMPLE_BYTES, content.size_bytes - offset))
        if (at := content.first_damage(offset, view)) is not None:
            return f"the bytes at offset {at:,} are not those saved"
    return None


def _offsets(size_bytes: int, chance: random.Random) -> Iterator[int]:
    """Both ends, and a random place in each of the file's equal parts."""
    pages = -(-size_bytes // _SAMPLE_BYTES)
    within = (int((part + chance.random()) * pages / _PARTS) for part in range(_PARTS))
    chosen = {0, pages - 1, *within}
    return (page * _SAMPLE_BYTES for page in sorted(chosen) if 0 <= page < pages)
