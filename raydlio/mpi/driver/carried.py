"""The files that a program's command names, when it runs as a Ray job on another's cluster."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from raydlio.config import origin
from raydlio.errors import RaydlioError
from raydlio.rank.context import RankContext

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup
    from raydlio.mpi.driver.request import ProgramRequest


def note_use(request: ProgramRequest) -> None:
    """A word that is the relative path of a file goes along. An absolute one is the hosts' own."""
    words = (word for each in request.programs if not each.working_dir for word in each.words)
    files = [word for word in words if not os.path.isabs(word) and os.path.isfile(word)]
    used = origin.used()
    used.programs = list(dict.fromkeys(map(origin.at_origin, files)))
    used.stdin = request.streams.stdin
    if request.streams.folder is not None:
        origin.output_path(request.streams.folder)


@contextlib.contextmanager
def on_hosts(group: RankGroup) -> Iterator[None]:
    """Each host has them for as long as the block, where the driver has."""
    if not (mirror := origin.mirror) or not mirror.programs:
        yield
        return
    paths = [Path(mirror.root + path) for path in mirror.programs]
    files = {path: (path.read_bytes(), path.stat().st_mode) for path in paths}
    group.all(_write, mirror.root, os.getcwd(), files)
    try:
        yield
    finally:
        with contextlib.suppress(RaydlioError), group.uncancelled():
            group.all(_remove, mirror.root, paths)


def _write(
    context: RankContext, root: str, working_dir: str, files: dict[Path, tuple[bytes, int]]
) -> None:
    os.makedirs(root, 0o700, exist_ok=True)
    os.makedirs(working_dir, exist_ok=True)
    for path, (content, mode) in files.items():
        if not path.exists():  # Nodes may share a disk with the head, or with each other.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(mode)


def _remove(context: RankContext, root: str, paths: list[Path]) -> None:
    """What the program wrote beside them stays."""
    for path in paths:
        path.unlink(missing_ok=True)
    for folder, _, _ in os.walk(root, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
