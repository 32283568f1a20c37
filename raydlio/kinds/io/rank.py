"""A rank's tasks."""

from __future__ import annotations

import contextlib
import gc
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raydlio.kinds.io import in_place
from raydlio.kinds.io.bench import Bench
from raydlio.kinds.io.blocks import WholeFiles
from raydlio.kinds.io.layout import Layout
from raydlio.kinds.io.names import ON_OBJECTS
from raydlio.kinds.io.small_files import Operation, Round
from raydlio.metrics.burst import Burst
from raydlio.rank.burst import Load, Window, run_burst
from raydlio.rank.context import RankContext
from raydlio.rank.patience import PATIENCE, Patience
from raydlio.rank.workspace import remove_files
from raydlio.storage.base import Caching, Capabilities, StorageOptions
from raydlio.storage.mounts import Mount, mount_of
from raydlio.storage.posix import PosixStorage
from raydlio.workspace.record import LeaseRecord


@dataclass(frozen=True, kw_only=True)
class Traits:
    """Of the storage, as one host sees it."""

    capabilities: Capabilities
    mount: Mount | None
    """None unless it is a folder."""
    caching: Caching
    made_folders: tuple[str, ...]
    """The location and those above it that were missing, the innermost first."""

    @property
    def writes_in_place(self) -> bool:
        return bool(self.mount and not self.mount.is_object_store and self.capabilities.overwrite)


@dataclass(frozen=True, kw_only=True)
class Order:
    name: str
    """A test that moves data, `fill`, `check`, or an operation of the metadata test."""
    phase: str
    depth: int
    seconds: float
    stagger_s: float
    request_bytes: int = 0
    write_share: float = 0.0
    most_files: int = 0


@dataclass(frozen=True, kw_only=True)
class Done:
    burst: Burst
    start_s: float
    """Since the timing began."""
    stored: int
    """The blocks that the rank has written so far, or the small files of this round."""
    uses_kernel_queue: bool
    compared_bytes: int
    retries: int


def look_at(context: RankContext, location: str) -> Traits:
    storage = context.open_storage(location)
    is_folder = isinstance(storage, PosixStorage)
    above = map(str, (Path(location), *Path(location).parents)) if is_folder else ()
    missing = tuple(path for path in above if not os.path.lexists(path))
    storage.check(writing=True)
    can = storage.capabilities()
    return Traits(
        capabilities=can,
        mount=mount_of(location) if is_folder else None,
        caching=context.open_storage(location, StorageOptions(direct=can.direct)).caching(),
        made_folders=missing,
    )


def set_up(
    context: RankContext,
    location: str,
    layout: Layout,
    direct: bool,
    goes_on: bool,
    peer: int,
    peer_host: str,
) -> None:
    context.stall_timeout_s *= PATIENCE if goes_on else 1
    options = StorageOptions(
        direct=direct, whole_reads=True, plain_writes=True, largest_file_bytes=layout.block_bytes
    )
    context.state[Bench] = Bench(
        context=context,
        storage=context.open_storage(location, options),
        layout=layout,
        peer=peer,
        peer_host=peer_host,
        patience=Patience(context) if goes_on else None,
    )
    gc.freeze()  # A full collection of all that Ray has imported would show as latency.


def create_file(context: RankContext) -> None:
    """The rank's own, or the one that all share."""
    bench: Bench = context.state[Bench]
    layout = bench.layout
    bench.storage.make_folder(layout.folder)
    in_place.create(bench, layout.file_bytes * (context.ranks if layout.shared_file else 1))


def burst(context: RankContext, order: Order, peer_stored: int | None) -> Done | None:
    """A rank that sits this one out is given None."""
    if peer_stored is None:
        context.activity.begin(order.phase)
        context.meet()
        return None
    bench: Bench = context.state[Bench]
    files: Round | None = context.state[Round] if order.name in ON_OBJECTS else None
    load: Load
    if files:
        load = Operation(files, order.name, files.keys(order.name, peer_stored, order.most_files))
    else:
        kind = WholeFiles if bench.layout.whole_files else in_place.InPlace
        load = kind(bench, order.name, order.request_bytes, peer_stored, order.write_share)
    bench.compared_bytes, retries = 0, bench.storage.retries
    done = run_burst(
        context, load, order.phase, order.depth, order.request_bytes, order.seconds, order.stagger_s
    )
    if files:
        files.count_taken()
    return Done(
        burst=done,
        start_s=context.state[Window].began - context.recorder.origin if context.recorder else 0.0,
        stored=files.taken["create"] if files else bench.written_blocks,
        uses_kernel_queue=bench.has_kernel_queue.get(order.name, False),
        compared_bytes=bench.compared_bytes,
        retries=bench.storage.retries - retries,
    )


def sample_written(context: RankContext, most: int) -> list[int]:
    bench: Bench = context.state[Bench]
    return bench.sample_written(most)


def expect(context: RankContext, offsets: Sequence[int]) -> None:
    """For `check`."""
    bench: Bench = context.state[Bench]
    bench.to_check, bench.compare_from = offsets, 0.0


def begin_round(context: RankContext, number: int, depth: int) -> None:
    files = context.state[Round] = Round(context.state[Bench], number, depth)
    files.make_folders()


def end_round(context: RankContext) -> None:
    if files := context.state.pop(Round, None):
        files.remove()


def remove_own(context: RankContext, records: Sequence[LeaseRecord]) -> None:
    """The rank's large files."""
    bench: Bench = context.state[Bench]
    keys = [key := bench.layout.place(context.rank)[0]]
    if bench.layout.whole_files:
        keys = list(bench.storage.list(posixpath.dirname(key)))
    if not (bench.layout.shared_file and context.rank):
        remove_files(context, bench.storage.root, Layout, records, keys)


def remove_folders(context: RankContext, paths: Sequence[str]) -> None:
    """Those that are empty."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.rmdir(path)
