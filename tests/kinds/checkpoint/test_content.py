import lzma
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydlio.kinds.checkpoint.content import BLOCK_BYTES, CheckpointContent, blocks, signature
from raydlio.units import MIB


def whole(content, threads=1):
    return bytearray().join(blocks([content], threads))


@pytest.mark.parametrize("size", [1, 7, 8, 511, 512, 513, BLOCK_BYTES, BLOCK_BYTES + 3])
def test_a_file_of_any_size_is_signed_and_passes_its_check(size):
    content = CheckpointContent("seed", "a/b.pt", size)
    data = whole(content)
    assert len(data) == size
    assert data[:8] == signature("a/b.pt")[:size]
    assert content.first_damage(0, memoryview(data)) is None


@given(size=st.integers(1, 5000), place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_any_flipped_bit_is_found_in_its_sector(size, place, bit):
    content, at = CheckpointContent("seed", "key", size), int(place * size)
    data = whole(content)
    data[at] ^= 1 << bit
    assert content.first_damage(0, memoryview(data)) == at - at % 512


def test_zeros_misplaced_sectors_and_other_files_fail_the_check():
    content = CheckpointContent("seed", "key", 8192)
    data = memoryview(whole(content))
    assert content.first_damage(4096, data[4096:]) is None
    assert content.first_damage(4096, data[:4096]) == 4096
    assert content.first_damage(0, memoryview(bytes(8192))) == 0
    assert CheckpointContent("other", "key", 8192).first_damage(0, data) == 0
    assert CheckpointContent("seed", "other", 8192).first_damage(0, data) == 0


def test_the_bytes_neither_compress_nor_repeat():
    size = BLOCK_BYTES + MIB
    data = b"".join(whole(CheckpointContent(*origin, size)) for origin in ("sa", "sb", "ta"))
    pieces = [data[start : start + 64] for start in range(0, len(data), 64)]
    assert len(set(pieces)) == len(pieces)
    assert len(zlib.compress(data[:MIB])) >= MIB
    assert len(lzma.compress(data[:MIB], preset=1)) >= MIB


def test_the_bytes_do_not_depend_on_the_threads():
    content = CheckpointContent("seed", "key", 6 * BLOCK_BYTES + 1)
    assert whole(content, threads=3) == whole(content)


def test_memory_does_not_grow_with_the_file():
    tracemalloc.start()
    try:
        assert sum(map(len, blocks([CheckpointContent("seed", "key", 400 * MIB)], 1))) == 400 * MIB
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert BLOCK_BYTES < peak_bytes < 10 * BLOCK_BYTES
