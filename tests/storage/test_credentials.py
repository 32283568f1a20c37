"""The AWS chain of credentials, against one server on loopback that plays every part."""

import json
import re
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raydlio.errors import StorageError
from tests.support.storage_process import storage_process

LIFETIME_S = 3
STS_ANSWER = (
    "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
    "<AccessKeyId>{AccessKeyId}</AccessKeyId><SecretAccessKey>{SecretAccessKey}</SecretAccessKey>"
    "<SessionToken>{Token}</SessionToken><Expiration>{Expiration}</Expiration>"
    "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
)


class Cloud(BaseHTTPRequestHandler):
    """A bucket whose object holds the key that asked for it, and three issuers of keys."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/bucket/"):
            key = re.search(r"Credential=([^/]+)|$", self.headers.get("Authorization", ""))[1]
            if self.server.expiries.get(key, float("inf")) < time.time():
                return self.answer("<Error><Code>ExpiredToken</Code></Error>", 400)
            return self.answer(key or "nobody")
        if b"WebIdentityToken=pods-token" in body:
            return self.answer(STS_ANSWER.format(**self.issue("web")))
        if self.path == "/container" and self.headers["Authorization"] == "containers-token":
            return self.answer(json.dumps(self.issue("container")))
        if self.path == "/latest/api/token":
            return self.answer("session")
        if self.path.endswith("/security-credentials/"):
            return self.answer("role")
        if self.path.endswith("/security-credentials/role"):
            return self.answer(json.dumps(self.issue("instance")))
        return self.answer("", 404)

    do_PUT = do_POST = do_GET

    def issue(self, source):
        key, expiry = f"{source}-{len(self.server.expiries)}", time.time() + LIFETIME_S
        self.server.expiries[key] = expiry
        stamp = f"{datetime.fromtimestamp(expiry, UTC):%Y-%m-%dT%H:%M:%SZ}"
        secrets = {"SecretAccessKey": "secret", "Token": "token"}
        return {"Code": "Success", "AccessKeyId": key, "Expiration": stamp, **secrets}

    def answer(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(text))
        self.send_header("X-Aws-Ec2-Metadata-Token-Ttl-Seconds", 21600)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cloud(tmp_path):
    """Every address that the SDK could ask is this server's."""
    with HTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.expiries = {}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        names = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS", "AWS_EC2_METADATA_SERVICE_ENDPOINT")
        yield dict.fromkeys(names, url) | {"AWS_REGION": "us-east-1", "HOME": str(tmp_path)}
        server.shutdown()


def asker(env):
    return storage_process("s3://bucket/data", env, whole_reads=True)


WHO = "storage.read_bytes('who').decode()"


@pytest.mark.parametrize("source", ["web", "container", "instance"])
def test_a_role_is_used_and_its_keys_are_renewed(cloud, tmp_path, source):
    (token := tmp_path / "token").write_text("pods-token")
    env = {
        "web": {"AWS_WEB_IDENTITY_TOKEN_FILE": str(token), "AWS_ROLE_ARN": "arn:aws:iam::1:role/r"},
        "container": {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{cloud['AWS_ENDPOINT_URL']}/container",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN": "containers-token",
        },
        "instance": {"AWS_EC2_METADATA_DISABLED": None},
    }[source]
    with asker(cloud | env) as run:
        first = run(WHO)
        time.sleep(LIFETIME_S)
        second = run(WHO)
    assert first.startswith(source) and second.startswith(source) and first != second


@pytest.mark.parametrize(
    ("env", "key"),
    [
        ({}, "usual"),
        ({"AWS_PROFILE": "lab"}, "labs"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": " "}, "usual"),
        ({"AWS_ACCESS_KEY_ID": "given", "AWS_SECRET_ACCESS_KEY": "secret"}, "given"),
        ({"AWS_NO_SIGN_REQUEST": "YES"}, "nobody"),
    ],
)
def test_keys_come_before_a_profile(cloud, tmp_path, env, key):
    section = "[{}]\naws_access_key_id = {}\naws_secret_access_key = secret\n"
    (tmp_path / ".aws").mkdir()
    profiles = section.format("default", "usual") + section.format("lab", "labs")
    (tmp_path / ".aws/credentials").write_text(profiles)
    with asker(cloud | env) as run:
        assert run(WHO) == key


def test_without_any_credentials_the_error_lists_the_ways(cloud):
    with asker(cloud) as run, pytest.raises(StorageError, match="no credentials") as caught:
        run("storage.check(writing=False)")
    assert "AWS_PROFILE" in caught.value.hint and "1 attempt" in caught.value.message
