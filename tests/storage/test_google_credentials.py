"""Google's workload identity federation, against a token service on loopback."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raydlio.errors import StorageError
from raydlio.units import MIB
from tests.support.storage_process import storage_process
from tests.support.storages import google_env
from tests.support.tools import program

JWT = "urn:ietf:params:oauth:token-type:jwt"
VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
EXECUTABLES = "GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES"


class Issuer(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        if self.path == "/subject":
            return self.answer({"id": "pods-token"})
        if self.path == "/token" and b"subject_token=pods-token" in body:
            return self.answer({"access_token": "federated", "expires_in": 3600})
        if self.headers.get("Authorization") == "Bearer federated" and "/reader@" in self.path:
            return self.answer({"accessToken": "readers", "expireTime": "2100-01-01T00:00:00Z"})
        if self.path == "/token":
            return self.answer({"error": "invalid_grant", "error_description": "Stale."}, 400)
        return self.answer({"error": {"status": "PERMISSION_DENIED"}}, 403)

    do_GET = do_POST

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(text := json.dumps(content)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def issuer(tmp_path):
    """Over HTTPS, which Google's library demands of some addresses."""
    words = "req -x509 -newkey ed25519 -nodes -subj /CN=issuer -addext subjectAltName=IP:127.0.0.1"
    files = [tmp_path / "issuer.pem", tmp_path / "issuer.key"]
    command = [program("openssl"), *words.split(), "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*files)
    with HTTPServer(("127.0.0.1", 0), Issuer) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.paths, server.url = [], f"https://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(s3_server, proxy, issuer, tmp_path):
    """Opens a bucket with a file as `gcloud iam workload-identity-pools` writes it."""
    proxy.is_public, proxy.token = True, "federated"
    (tmp_path / "token").write_text("pods-token")
    (tmp_path / "stale").write_text("stale-token")
    printed = {"version": 1, "success": True, "token_type": JWT, "id_token": "pods-token"}
    (tmp_path / "printed").write_text(json.dumps(printed))

    def opened(change, env=()):
        account = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/"
            "workloadIdentityPools/pool/providers/pods",
            "subject_token_type": JWT,
            "token_url": "ISSUER/token",
            "credential_source": {"file": "token"},
        }
        (file := tmp_path / "account.json").write_text(
            json.dumps(account | change).replace("ISSUER", issuer.url)
        )
        variables = google_env(proxy) | {"REQUESTS_CA_BUNDLE": str(tmp_path / "issuer.pem")}
        # A request that is meant for Google itself then stays on this machine.
        variables |= {"https_proxy": proxy.endpoint, "no_proxy": "127.0.0.1"}
        variables |= {VARIABLE: str(file), "GOOGLE_SKIP_SIGNATURE": None, **dict(env)}
        variables["AWS_PROFILE"] = "only-on-the-launching-machine"
        return storage_process(f"gs://{s3_server.new_bucket()}/data", variables, cwd=tmp_path)

    return opened


def impersonating(name):
    url = f"ISSUER/v1/projects/-/serviceAccounts/{name}@p.example:generateAccessToken"
    return {"service_account_impersonation_url": url}


FROM_A_URL = {
    "credential_source": {
        "url": "ISSUER/subject",
        "format": {"type": "json", "subject_token_field_name": "id"},
    }
}
FROM_A_PROGRAM = {"credential_source": {"executable": {"command": "cat printed"}}}


@pytest.mark.parametrize(
    ("change", "token", "requests"),
    [
        ({}, "federated", 1),
        (FROM_A_URL | impersonating("reader"), "readers", 3),
        (FROM_A_PROGRAM, "federated", 1),
    ],
)
def test_one_token_goes_with_every_request(bucket, proxy, issuer, change, token, requests):
    proxy.token = token
    with bucket(change, {EXECUTABLES: "1"}) as run:
        run("storage.check(writing=True)")
        run("storage.write('large', [bytes(size)])", size=17 * MIB)
        assert run("len(storage.read_bytes('large')), [*storage.list()]") == (17 * MIB, ["large"])
    assert len(issuer.paths) == requests, issuer.paths


@pytest.mark.parametrize(
    ("change", "env", "cause", "fix"),
    [
        ({}, {VARIABLE: "absent.json"}, "absent.json", "Files are not sent"),
        ({}, {VARIABLE: "token"}, "not a valid json", "Download or create it again"),
        ({"credential_source": {}}, {}, "account.json", "Download or create it again"),
        ({"credential_source": "x"}, {}, "account.json", "Download or create it again"),
        ({"credential_source": {"file": "absent"}}, {}, "'absent' was not", "credential_source"),
        ({"credential_source": {"file": "stale"}}, {}, "invalid_grant: Stale.", "audience"),
        (impersonating("other"), {}, "PERMISSION_DENIED", "roles/iam.workloadIdentityUser"),
        (FROM_A_PROGRAM, {}, "explicitly allowed", f"{EXECUTABLES}=1"),
        ({}, {VARIABLE: ""}, "were not found", f"Set {VARIABLE}"),
    ],
)
def test_the_error_says_why_credentials_do_not_work(bucket, change, env, cause, fix):
    with bucket(change, env) as run, pytest.raises(StorageError) as caught:
        run("storage.check(writing=False)")
    assert cause in caught.value.message and "1 attempt" in caught.value.message
    assert fix in caught.value.hint
    assert (f"Set {VARIABLE}" in caught.value.hint) == (env == {VARIABLE: ""})
