import pytest

from raydlio.storage.base import StorageOptions
from raydlio.storage.registry import open_storage
from tests.support.faulty_proxy import FaultyProxy
from tests.support.s3 import s3_server  # noqa: F401


@pytest.fixture(scope="session")
def bucket(s3_server):  # noqa: F811
    return s3_server.new_bucket()


@pytest.fixture
def s3_root(bucket, tmp_path):
    return f"s3://{bucket}/{tmp_path.name}"


@pytest.fixture(params=["posix", "direct", "s3", "s3-whole"])
def storage(request, tmp_path, monkeypatch):
    if request.param in ("posix", "direct"):
        return open_storage(str(tmp_path), StorageOptions(direct=request.param == "direct"))
    for name, value in request.getfixturevalue("s3_server").env.items():
        monkeypatch.setenv(name, value)
    options = StorageOptions(whole_reads=request.param == "s3-whole")
    return open_storage(request.getfixturevalue("s3_root"), options)


@pytest.fixture
def proxy(s3_server):  # noqa: F811
    with FaultyProxy(s3_server) as proxy:
        yield proxy
