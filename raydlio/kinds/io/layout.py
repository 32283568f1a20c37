"""Where a run's files lie and what they hold. This is also the proof that raydlio wrote them.

All ranks' bytes form one line of `Pattern`, of which each rank owns a stretch.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

from raydlio.formats.pattern import PAGE_BYTES, Pattern
from raydlio.workspace.recipe import File, Match, Recipe

SMALL_BYTES = PAGE_BYTES
"""Of each object of the metadata test. Its files are empty."""

_LARGE = re.compile(r"shared\.bin|rank(\d+)(?:/(\d+))?\.bin")
_SMALL = re.compile(r"small/(\d+)-\d+/\d+/(\d+)")


@dataclass(frozen=True)
class Layout(Recipe):
    what = "io test"
    seed: int
    file_bytes: int
    block_bytes: int
    whole_files: bool
    shared_file: bool

    def __post_init__(self) -> None:
        if not all(isinstance(value, int) and value >= 0 for value in astuple(self)):
            raise ValueError("not a whole number")

    @property
    def folder(self) -> str:
        """A new one for each run, so that no cache knows any of its names."""
        return f"raydlio-io-{self.seed:012x}"

    @property
    def blocks(self) -> int:
        """Of each rank."""
        return self.file_bytes // self.block_bytes

    @cached_property
    def pattern(self) -> Pattern:
        return Pattern(self.seed)

    def place(self, owner: int, offset: int = 0) -> tuple[str, int]:
        """The file that holds this byte of a rank's stretch, and where in that file it is."""
        if self.whole_files:
            block, within = divmod(offset, self.block_bytes)
            return f"{self.folder}/rank{owner}/{block}.bin", within
        if self.shared_file:
            return f"{self.folder}/shared.bin", self.position(owner, offset)
        return f"{self.folder}/rank{owner}.bin", offset

    def position(self, owner: int, offset: int = 0) -> int:
        return owner * self.file_bytes + offset

    def small_folder(self, owner: int, round_number: int) -> str:
        return f"{self.folder}/small/{owner}-{round_number}"

    def small_position(self, owner: int, index: int) -> int:
        """Beyond all large files."""
        return (1 << 80) + (owner << 40) + index * SMALL_BYTES

    def folders(self) -> Sequence[str]:
        return (self.folder,)

    def makes_folder(self, folder: str) -> bool:
        return folder.partition("/")[0] == self.folder

    def names(self, key: str) -> bool:
        return self._first_position(key) is not None

    def match(self, file: File) -> Match:
        """A file's first page is written before any other."""
        position = self._first_position(file.key)
        assert position is not None
        if len(head := file.head(PAGE_BYTES)) < PAGE_BYTES:
            is_small = not head and "/small/" in file.key and not file.is_older
            return Match.WHOLE if is_small else Match.FOREIGN if head else file.stub()
        is_ours = self.pattern.first_wrong(memoryview(head), position) is None
        return Match.WHOLE if is_ours else Match.FOREIGN

    def _first_position(self, key: str) -> int | None:
        folder, _, name = key.partition("/")
        if folder != self.folder:
            return None
        if large := _LARGE.fullmatch(name):
            return self.position(int(large[1] or 0), int(large[2] or 0) * self.block_bytes)
        small = _SMALL.fullmatch(name)
        return self.small_position(int(small[1]), int(small[2])) if small else None
