"""What `io` will do, and the room that it takes."""

from __future__ import annotations

from dataclasses import dataclass

from raydlio.analysis.probing import MOST_IN_FLIGHT
from raydlio.config.host_plan import HostPlan
from raydlio.errors import SettingError
from raydlio.formats.pattern import PAGE_BYTES
from raydlio.kinds.io.names import Test
from raydlio.kinds.io.settings import IoSettings
from raydlio.units import GIB, MIB, counted, format_bytes, spell_bytes

MOST_RANKS_A_HOST = 16
_FILE_BYTES = 4 * GIB
_FREE_SHARE = 0.25
_FEWEST_BLOCKS = 8
_SMALL_FILES = (256, 100_000)
_BUFFER_BYTES = 256 * MIB  # Of a rank, at the most, while it looks for the depth.
_MOST_THREADS = 64  # For requests that move little. With more, Python is the limit.


@dataclass(frozen=True, kw_only=True)
class IoPlan:
    ranks: int
    hosts: tuple[HostPlan, ...]
    tests: tuple[Test, ...]
    duration_s: float
    """Of each test, without the trials that find its depth."""
    depth: int | None
    """None if each test finds its own."""
    block_bytes: int
    random_block_bytes: int
    write_share: float
    file_bytes: int
    """The most that a rank stores in large files. Writes start over when it is reached."""
    small_files: int
    """The most that a rank holds at a time in the metadata test."""
    shared_file: bool
    whole_files: bool
    """Whether each block is an object or a file of its own, since none can be changed in place."""
    direct: bool = False
    """O_DIRECT. False until a rank has tried it."""
    crosses_hosts: bool = False
    """Whether each host reads what another wrote. False until the hosts have looked."""
    separate_storages: bool = False
    """Whether some hosts have another storage at the same path, such as a disk of their own."""

    @property
    def has_large_files(self) -> bool:
        return self.tests != ("metadata",)

    @property
    def times_writes(self) -> bool:
        return "write" in self.tests or "mixed" in self.tests

    def request_bytes(self, test: str) -> int:
        return self.random_block_bytes if test == "randread" else self.block_bytes

    def deepest(self, test: str, memory_bytes: float) -> int:
        """For a search, by a rank's share of the memory. Each write in flight has its own block."""
        if test == "metadata" or (test == "randread" and self.whole_files):
            return _MOST_THREADS
        fitting = min(_BUFFER_BYTES, memory_bytes / 8, self.file_bytes / 2)
        return max(1, min(MOST_IN_FLIGHT, int(fitting // self.request_bytes(test))))


def plan_io(
    settings: IoSettings,
    hosts: tuple[HostPlan, ...],
    whole_files: bool,
    free_bytes: float | None = None,
    free_files: float | None = None,
) -> IoPlan:
    """The free room is each rank's share. A plan that exceeds it is the least that will do."""
    if settings.shared_file and whole_files:
        raise SettingError(
            "shared_file",
            "--shared-file needs a filesystem on which several ranks can write one file",
            "Leave it out: on an object store, each block is an object of its own.",
        )
    block_bytes = settings.block_size or (8 * MIB if whole_files else MIB)
    least_bytes = 2 * (settings.depth or 1) * block_bytes
    if settings.file_size and settings.file_size < least_bytes:
        raise SettingError(
            "file_size",
            f"--file-size is {format_bytes(settings.file_size)}, too small for blocks of "
            f"{format_bytes(block_bytes)} at a depth of {settings.depth or 1}",
            f"Give at least {spell_bytes(least_bytes)}, or lower --block-size or --depth.",
        )
    ranks = sum(host.ranks for host in hosts)
    fitting = _FILE_BYTES if free_bytes is None else min(_FILE_BYTES, _FREE_SHARE * free_bytes)
    file_bytes = settings.file_size or max(fitting, least_bytes, _FEWEST_BLOCKS * block_bytes)
    if settings.max_space:
        if (needed_bytes := ranks * (settings.file_size or least_bytes)) > settings.max_space:
            raise SettingError(
                "max_space",
                f"the files of {counted(ranks, 'rank')} need {format_bytes(needed_bytes)}, and "
                f"--max-space is {format_bytes(settings.max_space)}",
                "Raise it, or lower --num-processes, --file-size or --block-size.",
            )
        file_bytes = min(file_bytes, settings.max_space / ranks)
    fewest, most = _SMALL_FILES
    return IoPlan(
        ranks=ranks,
        hosts=hosts,
        tests=settings.chosen_tests,
        duration_s=settings.duration,
        depth=settings.depth,
        block_bytes=block_bytes,
        random_block_bytes=settings.block_size or PAGE_BYTES,
        write_share=settings.write_share,
        file_bytes=int(file_bytes // block_bytes) * block_bytes,
        small_files=most
        if free_files is None
        else int(min(most, max(fewest, _FREE_SHARE * free_files))),
        shared_file=settings.shared_file,
        whole_files=whole_files,
    )
