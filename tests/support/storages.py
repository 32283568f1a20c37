"""Real storages of every sort, on loopback. Each yields a `Place`."""

import base64
import contextlib
import hmac
import importlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlencode

from tests.support.command import eventually
from tests.support.faulty_proxy import FaultyProxy
from tests.support.slow_filesystem import require_fuse
from tests.support.tools import missing, program

ROOT = Path(__file__).resolve().parents[2]
AZURITE = ROOT / ".ci/tools/azurite/node_modules/.bin/azurite-blob"


@dataclass
class Place:
    roots: list[str]
    """As each of one or two hosts names it."""
    env: dict[str, str] = field(default_factory=dict)


@contextlib.contextmanager
def running(command, is_ready, env=None):
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | (env or {})) as process:
        try:
            eventually(lambda: process.poll() is not None or is_ready())
            assert process.poll() is None, f"{command[0]} did not start"
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def mounted(*command, env=None):
    """The command gets the mount point as its last argument."""
    require_fuse()
    point = tempfile.mkdtemp(prefix="mount-")
    try:
        with running([*command, point], lambda: os.path.ismount(point), env):
            yield point
    finally:
        subprocess.run(["fusermount3", "-u", "-z", "-q", point], check=False)
        os.rmdir(point)


@contextlib.contextmanager
def folder_in(parent=None):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Place([folder])


@contextlib.contextmanager
def fuse_views(*kinds):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "files")
        folder.mkdir()
        command = (sys.executable, "-m", "tests.support.fuse_views")
        yield Place([stack.enter_context(mounted(*command, kind, folder)) for kind in kinds])


@contextlib.contextmanager
def s3(server):
    yield Place([f"s3://{server.new_bucket()}"], server.env)


@contextlib.contextmanager
def google(server):
    """Google's XML interface is S3's but for the signature, which the proxy adds."""
    with FaultyProxy(server) as proxy:
        proxy.is_public = True
        yield Place([f"gs://{server.new_bucket()}"], google_env(proxy))


def google_env(proxy):
    """The proxy also stands where a client would look for the metadata service."""
    address = proxy.endpoint.removeprefix("http://")
    metadata = dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address)
    return metadata | {"GOOGLE_BASE_URL": proxy.endpoint, "GOOGLE_SKIP_SIGNATURE": "true"}


@contextlib.contextmanager
def s3fs(server):
    keys = {"AWSACCESSKEYID": server.access_key, "AWSSECRETACCESSKEY": server.secret_key}
    options = f"url={server.endpoint},use_path_request_style,logfile=/dev/null"
    with mounted(program("s3fs"), "-f", "-o", options, server.new_bucket(), env=keys) as point:
        yield Place([point])


@contextlib.contextmanager
def rclone(server):
    env = server.env | {"RCLONE_S3_ENV_AUTH": "true", "RCLONE_S3_ENDPOINT": server.endpoint}
    command = (program("rclone"), "-q", "mount", "--s3-provider=Other")
    with mounted(*command, f":s3:{server.new_bucket()}", env=env) as point:
        yield Place([point])


@contextlib.contextmanager
def azurite():
    binary = AZURITE if AZURITE.exists() else shutil.which("azurite-blob") or missing("Azurite")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listens():
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", port))

    key, endpoint = secrets.token_bytes(32), f"http://127.0.0.1:{port}"
    flags = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent"
    command = [binary, *flags.split(), "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    with running(command, listens, {"AZURITE_ACCOUNTS": f"bench:{base64.b64encode(key).decode()}"}):
        token = _account_sas("bench", key)
        create = f"{endpoint}/bench/data?restype=container&{token}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(create, method="PUT")).close()
        env = {
            "AZURE_STORAGE_ENDPOINT": endpoint,
            "S3DLIO_AZURE_CREDENTIAL": "sas",
            "S3DLIO_AZURE_SAS_TOKEN": token,
        }
        yield Place(["az://bench/data"], env)


def _account_sas(account, key):
    fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "st": "", "se": "2099-01-01T00:00:00Z"}
    fields |= {"sip": "", "spr": "", "sv": "2019-12-12"}
    signature = hmac.digest(key, "\n".join([account, *fields.values(), ""]).encode(), "sha256")
    given = {name: value for name, value in fields.items() if value}
    return urlencode(given | {"sig": base64.b64encode(signature)})


def set_variables(env):
    os.environ.update(env)


def call(module, function, name, roots):
    """Runs a test's case in a fresh folder of each root."""
    try:
        getattr(importlib.import_module(module), function)(name, [f"{r}/{function}" for r in roots])
    except BaseException:  # pytest's own outcomes cannot be pickled.
        raise AssertionError(traceback.format_exc()) from None
