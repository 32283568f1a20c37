"""Following TFRecord's frames through chunks that are cut anywhere."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydlio.formats.records import tfrecord

SOURCE = SimpleNamespace(damaged=ValueError)
LENGTHS = st.lists(st.sampled_from([0, 9, 9, 9, 40]), min_size=1, max_size=30)


def walk(content, chunk_bytes):
    chunks = [content[at : at + chunk_bytes] for at in range(0, len(content), chunk_bytes)]
    return list(tfrecord.walk(SOURCE, chunks, 0, verify=False))


def framed(lengths):
    parts = [tfrecord.frame_header(length) + bytes(length + 4) for length in lengths]
    return b"".join(parts), list(accumulate(map(len, parts)))


@given(LENGTHS, st.integers(1, 300))
def test_each_frame_counts_in_the_chunk_that_ends_it(lengths, chunk_bytes):
    content, ends = framed(lengths)
    starts = range(0, len(content), chunk_bytes)
    expected = [sum(at < end <= at + chunk_bytes for end in ends) for at in starts]
    assert walk(content, chunk_bytes) == expected


@given(LENGTHS, st.integers(1, 300), st.data())
def test_a_damaged_header_or_a_cut_is_found(lengths, chunk_bytes, data):
    content, ends = framed(lengths)
    start = data.draw(st.sampled_from([0, *ends[:-1]]))
    with pytest.raises(ValueError, match=f"no valid TFRecord header at offset {start:,}$"):
        walk(content[:start] + b"\xff" + content[start + 1 :], chunk_bytes)
    with pytest.raises(ValueError, match="ends inside a record"):
        walk(content[: start + data.draw(st.integers(1, 15))], chunk_bytes)
