"""Rows are counted as Python's own CSV reader counts them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydlio.errors import DatasetError
from raydlio.formats.tables.csv_rows import Rows


@given(st.lists(st.sampled_from(['"', '""', ",", "\n", "\r\n", "a", " "])), st.integers(1, 20))
def test_any_quotes_in_any_pieces(parts, piece_bytes):
    text, rows = "".join(parts) + "\n", Rows(may_have_header=False)
    for at in range(0, len(text), piece_bytes):
        rows.scan(memoryview(text[at : at + piece_bytes].encode()))
    assert rows.count + rows.is_quoted == sum(map(bool, csv.reader(io.StringIO(text, newline=""))))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (b"a,b\n1,2\n", 1),
        (b"\xef\xbb\xbf\r\ne;b\r\n1;2", 1),
        (b'"1","2"\n1,2\n', 1),
        (b"1.5e-3,-2,\n1,2,3\n", 2),
        (b'size,name\n1,5" disk\n2,3" disk\n', 2),
    ],
)
def test_a_first_row_of_anything_but_numbers_is_a_header(local, text, count):
    bench = local("csv", 9, read_only=True)
    bench.key = "mine.csv"
    bench.put(text)
    assert bench.count() == count


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b'a\n"1\n2\n', "quote in row 2 is never closed"), ("a,b\n1,2\n".encode("utf-16"), "UTF-16")],
)
def test_text_that_cannot_be_counted_is_refused(local, text, cause):
    bench = local("csv", 9)
    bench.put(text)
    with pytest.raises(DatasetError, match=cause):
        bench.count()
