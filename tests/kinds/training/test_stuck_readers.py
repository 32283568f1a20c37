"""A reader thread makes its own requests, so nothing can bring it back from one that hangs."""

import threading
from time import perf_counter

import pytest

from raydlio.dataset.shards import Piece
from raydlio.errors import StorageError
from raydlio.kinds.training.loaders.interleave import Interleave
from raydlio.kinds.training.loaders.models import Pool
from raydlio.kinds.training.loaders.source import Readers
from raydlio.kinds.training.loaders.workers import FetchingWorker, WorkerLoader
from raydlio.storage.base import Lane
from raydlio.storage.objects.requests import Requests

PIECES = [Piece(f"file{number}", 0, 1, 1) for number in range(4)]


def windowed(readers):
    loader = WorkerLoader(readers, 1, 4)
    FetchingWorker(loader, readers.lanes, PIECES, window=4)
    return loader


LOADERS = [
    lambda readers: Pool(readers, PIECES, 1, 4),
    lambda readers: Interleave(readers, PIECES, batch_size=1, cycle_length=2, prefetch_batches=4),
    windowed,
]


@pytest.mark.parametrize("make", LOADERS)
@pytest.mark.parametrize("batches", [4, 1], ids=["needed", "only read ahead"])
def test_a_hung_request_fails_the_epoch_with_its_name(make, batches):
    hangs, release, failed = threading.Event(), threading.Event(), []
    requests = Requests("", 0.2, lambda: None)

    def get(key):
        if key == "file1":
            hangs.set()
            release.wait()

    def read(piece, lane):
        lane.key, lane.busy_since = piece.key, perf_counter()
        requests.send("read", f"s3://b/{piece.key}", get, piece.key)
        lane.finish(1)
        yield 1

    def epoch():
        loader.start()
        hangs.wait()
        for _ in range(batches):
            loader.next_batch()
        loader.close(wait=True)

    loader = make(Readers(read, [Lane(1) for _ in range(3)], failed.append))
    try:
        with pytest.raises(StorageError, match=r"s3://b/file1: .*did not answer in time"):
            epoch()
    finally:
        loader.close()
        release.set()
    assert failed == ["file1"]
