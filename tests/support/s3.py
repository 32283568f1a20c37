"""A real S3 server (SeaweedFS) on loopback, which checks signatures.

Use `running_server()`, or import the `s3_server` fixture into a conftest. s3dlio keeps one client
for the life of a process, so inside pytest's own process use it only with `s3_server.env`; other
endpoints and keys need a subprocess.
"""

import contextlib
import hashlib
import hmac
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import pytest

INSTALLED = Path(__file__).resolve().parents[2] / ".ci/tools/seaweedfs/bin/weed"
MISSING = "no S3 server is installed: run .ci/install-s3-server"
REGION = "us-east-1"
DOMAIN = "s3.localhost"
"""The server takes `BUCKET.s3.localhost` too. Reach that name through a `FaultyProxy`."""
_START_S = 120
_SERVER = pytest.StashKey()


@dataclass(frozen=True)
class S3Server:
    port: int
    access_key: str
    secret_key: str = field(repr=False)

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": REGION,
        }

    @property
    def reader_env(self):
        """Keys that may read objects, but neither list nor write them."""
        return self.env | {"AWS_ACCESS_KEY_ID": self.access_key + "READER"}

    def new_bucket(self):
        """The name of a new, empty bucket."""
        name = f"bucket-{secrets.token_hex(6)}"
        self.request("PUT", name)
        return name

    def request(self, method, path, body=b"", query=""):
        """The body of the answer to one signed request, made without s3dlio.

        `path` is `bucket/key`, and `query` is in canonical form, such as `uploads=`.
        """
        path = quote(f"/{path}")
        headers = self._signed_headers(method, path, query, body)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as server:
            server.request(method, f"{path}?{query}" if query else path, body, headers)
            response = server.getresponse()
            answer = response.read()
        if response.status >= 300:
            raise OSError(f"{method} {path}: {response.status} {answer[:300]!r}")
        return answer

    def _signed_headers(self, method, path, query, body):
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        digest = hashlib.sha256(body).hexdigest()
        headers = {
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": digest,
            "x-amz-date": now,
        }
        names = ";".join(headers)
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        request = "\n".join([method, path, query, lines, names, digest])
        scope = f"{now[:8]}/{REGION}/s3/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signature = f"AWS4{self.secret_key}".encode()
        for step in (*scope.split("/"), text):
            signature = hmac.digest(signature, step.encode(), "sha256")
        return headers | {
            "authorization": f"AWS4-HMAC-SHA256 Credential={self.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        }


def find_server():
    return str(INSTALLED) if INSTALLED.exists() else shutil.which("weed")


@contextlib.contextmanager
def running_server():
    if not (binary := find_server()):
        raise FileNotFoundError(MISSING)
    names = [f"{part}.port{grpc}" for part in _PARTS for grpc in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    server = S3Server(ports["s3.port"], "RAYDLIO" + secrets.token_hex(6), secrets.token_hex(20))
    with tempfile.TemporaryDirectory(prefix="s3-", dir="/tmp") as folder:
        Path(folder, "keys.json").write_text(_identities(server))
        log = Path(folder, "server.log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                _command(binary, folder, ports),
                cwd=folder,
                # Each bucket takes seven volumes otherwise.
                env={"HOME": folder, "TMPDIR": folder, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            _wait_until_ready(server, process, log)
            yield server
        finally:
            process.kill()
            process.wait()
            for port in ports.values():  # It puts these in /tmp whatever it is told.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def s3_server(pytestconfig):
    # Each conftest that imports this fixture gets its own copy of it, so the server is kept apart.
    if _SERVER not in pytestconfig.stash:
        if not find_server():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(MISSING)
        stack = contextlib.ExitStack()
        pytestconfig.add_cleanup(stack.close)
        pytestconfig.stash[_SERVER] = stack.enter_context(running_server())
    return pytestconfig.stash[_SERVER]


_PARTS = ("master", "volume", "filer", "s3")


def _command(binary, folder, ports):
    # Where setpriv exists, the server ends with its parent, even with one that is killed.
    setpriv = shutil.which("setpriv")
    return [
        *([setpriv, "--pdeathsig=KILL"] if setpriv else []),
        binary,
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.peers=none",
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=2000",
        "-volume.minFreeSpace=100MiB",
        "-s3",
        f"-s3.config={folder}/keys.json",
        "-s3.port.iceberg=0",
        f"-s3.domainName={DOMAIN}",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]


def _identities(server):
    def identity(name, env, actions):
        keys = {"accessKey": env["AWS_ACCESS_KEY_ID"], "secretKey": env["AWS_SECRET_ACCESS_KEY"]}
        return {"name": name, "credentials": [keys], "actions": actions}

    owner = identity("owner", server.env, ["Admin", "Read", "Write", "List"])
    return json.dumps({"identities": [owner, identity("reader", server.reader_env, ["Read"])]})


def _free_ports(count):
    """Below the range that the kernel hands to other sockets while the server starts."""
    ports = set()
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(12_000)))
            ports.add(port)
    return ports


def _wait_until_ready(server, process, log):
    give_up = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < give_up:
        with contextlib.suppress(OSError, http.client.HTTPException):
            # After its first write, the server holds all others until it is 15 s old.
            for _ in range(2):
                server.request("PUT", f"{server.new_bucket()}/ready", b"ready")
            return
        time.sleep(0.1)
    raise RuntimeError(f"the S3 server did not start:\n{log.read_text()[-3000:]}")
