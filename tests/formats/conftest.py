"""Every storage, and a bench on which a format writes and reads files."""

import secrets

import pytest

from raydlio.config.workload import Workload
from raydlio.formats.common.shapes import mean_shape
from raydlio.formats.noise import Noise
from raydlio.formats.registry import open_format
from raydlio.storage.base import Lane, StorageOptions
from raydlio.storage.registry import open_storage
from tests.support.s3 import s3_server  # noqa: F401


class Bench:
    """One file of one workload. `lane` holds the counters of the last call."""

    def __init__(self, storage, name, samples=1, keys=None, **dataset):
        settings = {"format": name, "num_samples_per_file": samples} | dataset
        if "record_dims" not in dataset:
            settings.setdefault("record_length_bytes", 1024)
        self.workload = Workload.from_dict({"dataset": settings}).override(keys or {})
        self.storage = storage
        self.samples = samples
        self.key = f"train/img_0_of_1.{name}"
        self.shape = mean_shape(self.workload.dataset)
        self.forget()

    def forget(self):
        self.format = open_format(self.workload)

    def encode(self, seed=0):
        return b"".join(bytes(chunk) for chunk in self.format.encode(self.shape, Noise(1, seed)))

    def generate(self):
        for key, content in self.format.sidecars(self.key, self.shape).items():
            self.storage.write(key, [content])
        return self.put(self.encode())

    def put(self, content):
        self.storage.write(self.key, [content])
        self.forget()
        return content

    def open(self, request_bytes=1 << 20):
        self.lane = Lane(request_bytes)
        return self.storage.open(self.key, self.lane)

    def read(self, first=0, count=None, total=None, request_bytes=1 << 20):
        total = total or self.samples
        with self.open(request_bytes) as source:
            yields = list(self.format.read(source, first, count or total, total))
        assert all(type(more) is int and more > 0 for more in yields)
        assert sum(yields) == (count or total)
        return yields

    def count(self):
        with self.open() as source:
            return self.format.count_samples(source)


@pytest.fixture(scope="session")
def bucket(request):
    server = request.getfixturevalue("s3_server")
    return server, server.new_bucket()


@pytest.fixture(params=["posix", "direct", "s3"])
def storage(request, tmp_path, monkeypatch):
    if request.param != "s3":
        return open_storage(str(tmp_path), StorageOptions(direct=request.param == "direct"))
    server, name = request.getfixturevalue("bucket")
    for variable, value in server.env.items():
        monkeypatch.setenv(variable, value)
    return open_storage(f"s3://{name}/{secrets.token_hex(4)}")


@pytest.fixture
def anywhere(storage):
    """Makes benches on each storage in turn."""
    return lambda *args, **dataset: Bench(storage, *args, **dataset)


@pytest.fixture
def local(tmp_path):
    return lambda *args, **dataset: Bench(open_storage(str(tmp_path)), *args, **dataset)


@pytest.fixture
def fetches(monkeypatch):
    """The offset and length of each request to a local file."""
    from raydlio.storage.posix import PosixSource

    seen = []

    def spy(request, source, offset, length):
        if not source.key.endswith(".idx"):
            seen.append((offset, length))
        return request(source, offset, length)

    for name in ("_fetch", "_drain"):
        request = getattr(PosixSource, name)
        monkeypatch.setattr(PosixSource, name, lambda *call, request=request: spy(request, *call))
    return seen
