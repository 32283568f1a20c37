import contextlib
import urllib.request

import pytest

from raydlio.storage.base import StorageOptions
from raydlio.storage.registry import open_storage
from tests.support.faulty_proxy import FaultyProxy
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.storage_process import storage_process
from tests.support.storages import azurite, google_env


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


@pytest.fixture
def store(request, s3_server, proxy):  # noqa: F811
    """The storage at `data` of a new bucket, and a function that puts a key there unaided."""
    with contextlib.ExitStack() as stack:
        if request.param == "az":
            place = stack.enter_context(azurite())
            root, env = place.roots[0], place.env

            def put(key, body=b""):
                url = f"{env['AZURE_STORAGE_ENDPOINT']}/bench/data/{key}"
                url += f"?{env['S3DLIO_AZURE_SAS_TOKEN']}"
                headers = {"x-ms-blob-type": "BlockBlob", "Content-Type": "text/plain"}
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                direct.open(urllib.request.Request(url, body, headers, method="PUT")).close()

        else:
            bucket = s3_server.new_bucket()
            root = f"{'gs' if request.param == 'gs' else 's3'}://{bucket}"
            public = {"AWS_ENDPOINT_URL": proxy.endpoint, "AWS_NO_SIGN_REQUEST": "true"}
            env = {"s3": proxy.env, "public": public, "gs": google_env(proxy)}[request.param]
            proxy.is_public = request.param != "s3"

            def put(key, body=b""):
                s3_server.request("PUT", f"{bucket}/{key}", body)

        env = env | {"S3DLIO_MULTIPART_PART_SIZE_MB": "5"}
        yield stack.enter_context(storage_process(f"{root}/data", env, deadline_s=5)), put
