"""What `io` says about a size: no workload reads faster than the storage's ceiling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from raydlio.errors import UsageError
from raydlio.kinds.io.diagnosis import is_cached
from raydlio.kinds.io.result import IoResult
from raydlio.results.base import Outcome
from raydlio.results.sizing import ReadCeiling, Span
from raydlio.results.summary import Summary


def sizing(summary: Summary, found: Sequence[Outcome], accelerators: int) -> Iterator[ReadCeiling]:
    tests = [each.io.test("read") for each in found if isinstance(each, IoResult)]
    levelled = [bool(test and test.limit == "storage" and not is_cached(test)) for test in tests]
    if not ((score := summary.score("io_read_bytes_per_s")) and levelled and all(levelled)):
        raise UsageError("it did not find the most that the storage can read")
    yield ReadCeiling(Span.of(score))
