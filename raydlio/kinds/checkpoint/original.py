"""A checkpoint of the user's that `--like` names. It is listed, and only its indexes are read."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from raydlio.config.locations import NULL, PathLike, normalize_location
from raydlio.config.workload import Workload
from raydlio.errors import NotFoundError, SettingError
from raydlio.kinds.checkpoint.archives import INDEX_NAME, UNFINISHED
from raydlio.kinds.checkpoint.dcp_index import Piece, read_index
from raydlio.kinds.checkpoint.recipe import MARKER_NAME
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Progress
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.results.outside import paths_between
from raydlio.runner.first_host import on_first_host
from raydlio.storage.base import Lane, Storage
from raydlio.storage.registry import storage_class
from raydlio.units import GIB
from raydlio.workspace.record import FOLDER

_ONE_CHECKPOINT = "Give --like the folder of one checkpoint."
_NUMBERED = re.compile(r"(?i).*(?:step|iter|epoch|checkpoint|ckpt)[a-z]*[-_=]?\d+.*|\d+")
_LEFT_OUT = {MARKER_NAME, FOLDER, ".git", INDEX_NAME + UNFINISHED}
_MOST_FILES = 100_000
_LARGEST_INDEX_BYTES = GIB
_THREADS = 8


@dataclass(frozen=True)
class Original:
    """It passes for its own path, so it can take that one's place among the settings."""

    location: str
    sizes: dict[str, int] = field(repr=False)
    tensors: list[list[Piece]] = field(repr=False)
    """Those that its indexes list. Their files are named as in `sizes`."""
    indexes: tuple[str, ...]
    notes: tuple[str, ...]

    def __fspath__(self) -> str:
        return self.location

    def __str__(self) -> str:
        return self.location


def find_original(
    like: PathLike, launch: Launch, workload: Workload, stack: contextlib.ExitStack
) -> Original:
    """From here if this machine has the folder, and otherwise from the run's first host."""
    if (location := normalize_location(like)) == NULL:
        raise SettingError("like", "null:// holds no checkpoint", _ONE_CHECKPOINT)
    storage_class(location)
    if os.path.exists(location):
        return survey(RankContext(), location)
    with on_first_host(launch, workload, stack) as group:
        stage = Progress("looking at your checkpoint", unit="files")
        (found,) = group.all(_survey_or_refusal, location, stage=stage)
    if isinstance(found, SettingError):
        raise found
    return found


def require_apart(original: str, folder: str) -> None:
    if refusal := refusal_of(RankContext(), original, folder):
        raise refusal


def refusal_of(context: RankContext, original: str, folder: str) -> SettingError | None:
    """If a run in this folder would write in the original, however either path is spelt."""
    if paths_between(original, folder):
        problem = f"the checkpoints would go to {folder}, inside {original}"
    elif any(path.startswith("global_epoch") for path in paths_between(folder, original)):
        problem = f"{original} has the name of a checkpoint that a run saves in {folder}"
    else:
        return None
    hint = "raydlio only reads what --like names. Give another --checkpoint-folder."
    return SettingError("checkpoint_folder", problem, hint)


def survey(context: RankContext, location: str) -> Original:
    storage = context.open_storage(location)
    if os.path.isfile(location):
        raise SettingError("like", f"{location} is a file, not a folder", _ONE_CHECKPOINT)
    try:
        storage.check(writing=False)
    except NotFoundError as error:
        hint = f"{_ONE_CHECKPOINT} This machine or the run's first host must see it."
        raise SettingError("like", error.message, hint) from None
    original = Original(location, _sizes(context, storage), [], (), ())
    _require_one_checkpoint(original)
    for key in original.sizes:
        if posixpath.basename(key) == INDEX_NAME:
            original = _with_index(original, storage, key)
    return original


def _survey_or_refusal(context: RankContext, location: str) -> Original | SettingError:
    """A refusal that a rank raised would count as that rank's failure."""
    try:
        return survey(context, location)
    except SettingError as error:
        return error


def _sizes(context: RankContext, storage: Storage) -> dict[str, int]:
    keys = []
    for key in storage.list():
        if {"", ".", ".."} & (parts := {*key.split("/")}):  # Only an object can have such a name.
            problem = f"{storage.uri(key)} has a name that would lead out of a checkpoint's folder"
            raise SettingError("like", problem, "Give --like a copy without that object.")
        if not _LEFT_OUT & parts:
            keys.append(key)
        if len(keys) > _MOST_FILES:
            problem = f"{storage.root} has over {_MOST_FILES:,} files"
            raise SettingError("like", problem, _ONE_CHECKPOINT)
    sizes = {}

    def look(key: str, lane: Lane) -> None:
        if (size_bytes := storage.size(key)) is None:
            hint = "Wait until the job has finished saving it, and mend any broken link."
            raise SettingError("like", f"{storage.uri(key)} is listed, but missing", hint)
        sizes[key] = size_bytes

    context.activity.begin("listing", 0, [Lane(0) for _ in range(_THREADS)], storage.root)
    for_each(keys, look, context.activity)
    return dict(sorted(sizes.items()))


def _require_one_checkpoint(original: Original) -> None:
    if not any(original.sizes.values()):
        raise SettingError("like", f"{original} holds no data", _ONE_CHECKPOINT)
    folders = {key.partition("/")[0] for key in original.sizes if "/" in key}
    numbered = sorted(name for name in folders if _NUMBERED.fullmatch(name) and "rank" not in name)
    if max(Counter(re.sub(r"\d+", "#", name) for name in numbered).values(), default=0) > 1:
        raise SettingError(
            "like",
            f"{original} holds several checkpoints",
            f"Give --like one of them, such as {original}/{numbered[-1]}.",
        )


def _with_index(original: Original, storage: Storage, key: str) -> Original:
    tensors, folder = None, posixpath.dirname(key)
    if 0 < original.sizes[key] <= _LARGEST_INDEX_BYTES:
        tensors = read_index(storage.read_bytes(key))
    if not tensors:
        note = (
            f"{storage.uri(key)} is not an index of DCP's that raydlio can read, so the files "
            "beside it are saved and read whole."
        )
        return replace(original, notes=(*original.notes, note))
    tensors = [[p._replace(file=posixpath.join(folder, p.file)) for p in each] for each in tensors]
    for file, offset, length in (piece for pieces in tensors for piece in pieces):
        if not 0 <= offset <= offset + length <= original.sizes.get(file, -1):
            state = (
                "is shorter than what"
                if file in original.sizes
                else "is missing, but is among what"
            )
            raise SettingError(
                "like",
                f"{storage.uri(file)} {state} {INDEX_NAME} lists",
                "Give --like a checkpoint that is whole.",
            )
    return replace(original, tensors=original.tensors + tensors, indexes=(*original.indexes, key))
