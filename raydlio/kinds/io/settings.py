"""The settings of `io`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

from raydlio.config.locations import PathLike
from raydlio.config.settings import nearest, option
from raydlio.config.value_types import Bytes, Duration, HowMany, InFlight, Range, WithUnit
from raydlio.errors import SettingError
from raydlio.formats.pattern import PAGE_BYTES
from raydlio.kinds.io.names import TESTS, Test
from raydlio.kinds.io.requirements import Required, Requirement, parse_requirements
from raydlio.runner.patience import OnError, on_error_option
from raydlio.runner.settings import RunSettings
from raydlio.units import GIB

BlockSize = Annotated[int, Range(ge=PAGE_BYTES, le=GIB), Bytes]
FileSize = Annotated[int, Range(ge=2 * PAGE_BYTES, le=2**20 * GIB), Bytes]
Share = Annotated[float, Range(ge=0.01, le=0.99)]


class IoSettings(RunSettings, group="io"):
    data_dir: PathLike = option(
        "the folder or s3://bucket/prefix to test", flags="--* -dd", metavar="D"
    )
    tests: str | Sequence[str] | None = option(
        f"some of {','.join(TESTS)} (default: all)", default=None, action="append", metavar="T,T"
    )
    num_processes: HowMany | None = option(
        "ranks on all hosts together (default: one for each core, and at most 16 a host)",
        default=None,
        flags="--* -np",
    )
    block_size: WithUnit[BlockSize | None] = option(
        "of each read and write (default: 1MiB, or 8MiB on a bucket; 4KiB for randread)",
        default=None,
    )
    depth: InFlight | None = option(
        "requests in flight on each rank (default: find where the rate levels off)", default=None
    )
    duration: WithUnit[Duration] = option("the length of each test", default=10.0)
    file_size: WithUnit[FileSize | None] = option(
        "the most that each rank stores (default: 4GiB, within a quarter of the free space)",
        default=None,
    )
    max_space: WithUnit[FileSize | None] = option(
        "the most that all ranks store together in large files", default=None
    )
    shared_file: bool = option("all ranks use one file, each a part of it", default=False)
    write_share: Share = option("of the requests of mixed", default=0.3, metavar="SHARE")
    require: Required | None = option(
        "exit with 3 unless these rates are reached, such as read=40GiB/s,randread=500k",
        default=None,
        action="append",
        metavar="TEST=RATE,...",
    )
    on_error: OnError = on_error_option()

    def check(self) -> None:
        super().check()
        self.requirements  # noqa: B018
        if self.block_size and self.block_size % PAGE_BYTES:
            raise SettingError(
                "block_size",
                f"--block-size is {self.block_size:,} bytes, which is no multiple of 4KiB",
                "O_DIRECT needs that. Use a binary unit, as in 64KiB or 4MiB.",
            )

    @cached_property
    def chosen_tests(self) -> tuple[Test, ...]:
        if self.tests is None:
            return TESTS
        listed = self.tests if isinstance(self.tests, str) else ",".join(self.tests)
        names = listed.lower().replace(",", " ").split()
        for name in names or [""]:
            if name not in TESTS:
                raise SettingError("tests", f"no test is named {name[:40]!r}", nearest(name, TESTS))
        return tuple(test for test in TESTS if test in names)

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        tests = self.chosen_tests
        return () if self.require is None else parse_requirements(self.require, tests)
