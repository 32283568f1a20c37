import lzma

from hypothesis import given
from hypothesis import strategies as st

from raydlio.formats.pattern import PAGE_BYTES, Pattern
from raydlio.units import MIB

PATTERN = Pattern(1)
PAGES = st.integers(0, 2**70)


def made(position, size_bytes, pass_number=0, pattern=PATTERN):
    pattern.fill(buffer := memoryview(bytearray(size_bytes)), position, pass_number)
    return buffer


def test_nothing_can_be_compressed_or_deduplicated():
    content = b"".join(made(0, MIB, pass_number) for pass_number in (0, 1))
    assert len(lzma.compress(content, preset=3)) >= len(content)
    words = memoryview(content).cast("Q").tolist()
    assert len(set(words)) == len(words)


@given(PAGES, st.integers(1, 150), st.integers(0, 999), st.data())
def test_any_part_of_any_pass_is_accepted_and_any_changed_bit_is_found(page, pages, number, data):
    whole = made(page * PAGE_BYTES, pages * PAGE_BYTES, number)
    skipped = data.draw(st.integers(0, pages - 1))
    part, position = whole[skipped * PAGE_BYTES :], (page + skipped) * PAGE_BYTES
    assert PATTERN.first_wrong(part, position) is None
    assert PATTERN.begins_page(part.cast("Q")[0], position)
    offset = data.draw(st.integers(0, len(part) - 1))
    part[offset] ^= 1 << data.draw(st.integers(0, 7))
    assert PATTERN.first_wrong(part, position) == offset - offset % 8


@given(PAGES, st.integers(1, 2**40))
def test_a_page_of_another_place_or_run_is_refused(page, apart):
    position = page * PAGE_BYTES
    others = (
        made(position + apart * PAGE_BYTES, PAGE_BYTES),
        made(position, PAGE_BYTES, 0, Pattern(2)),
    )
    for other in (*others, memoryview(bytes(PAGE_BYTES))):
        assert PATTERN.first_wrong(other, position) == 0
        assert not PATTERN.begins_page(other.cast("Q")[0], position)
