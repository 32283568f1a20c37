"""Ray's HTTP interface for jobs, packages and logs.

Ray's own client would import Ray, and has no deadline on a request.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import textwrap
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from raydlio.config.masking import strip_userinfo
from raydlio.errors import ClusterError, UsageError
from raydlio.units import MIB

MOST_PACKAGE_BYTES = 100 * MIB
"""What a dashboard takes in one request."""
_OLDEST_RAY = (2, 56)
_CONNECT_S, _ANSWER_S = 10.0, 30.0
_TOKEN_FILE = "~/.ray/auth_token"
_NO_SUCH_FILE = re.compile(r"file is not found|Could not find", re.I)
_EMPTY_FILE = "Server got itself in trouble"  # Ray 2.56 fails so on that, and names other causes.


class UnreachableError(ClusterError):
    """The same request may work later."""


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    id: str
    status: str
    message: str = ""
    node_id: str | None = None
    """Its driver's, once that has started."""
    exit_status: int | None = None
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.status in ("SUCCEEDED", "FAILED", "STOPPED")


class Dashboard:
    def __init__(self, address: str) -> None:
        self._url = address.strip().partition("/#")[0].rstrip("/")  # As a browser shows it.
        self.address = strip_userinfo(self._url)
        self._session = requests.Session()
        self._session.headers.update(_users_headers())
        self._token_source = ""

    def close(self) -> None:
        self._session.close()

    def check(self) -> None:
        """Refuses whatever is not the dashboard of a Ray that raydlio can use."""
        answer = self._request("GET", "/api/version", accept=(200, 400, 403, 404, 405))
        if answer.status_code == 403 and self._token_source:
            raise self._failure(answer)
        try:
            version = str(answer.json()["ray_version"])
        except (ValueError, LookupError, TypeError):
            raise UsageError(
                f"{self.address} answers, but is no Ray dashboard",
                "Give http://HEAD:8265. The dashboard needs `ray[default]` on the head.",
            ) from None
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_RAY:
            oldest = ".".join(map(str, _OLDEST_RAY))
            raise ClusterError(
                f"the cluster at {self.address} has Ray {version}",
                f"raydlio needs Ray {oldest} or later there.",
            )

    def upload(self, archive: bytes) -> str:
        """Returns its URI for a runtime_env."""
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip"
        # Asking also keeps the package from being dropped before the job refers to it.
        if not self._request("GET", f"/api/packages/gcs/{name}", accept=(200, 404)).ok:
            self._request("PUT", f"/api/packages/gcs/{name}", data=archive)
        return f"gcs://{name}"

    def submit(self, job: str, entrypoint: str, **fields: Any) -> None:
        body = {"submission_id": job, "entrypoint": entrypoint, **fields}
        self._request("POST", "/api/jobs/", json=body)

    def job(self, job: str) -> JobRecord:
        answer = self._request("GET", _path_of(job), accept=(200, 404))
        if not answer.ok or not (record := answer.json()).get("submission_id"):
            raise UsageError(
                f"the cluster at {self.address} has no submitted job {job}",
                "`ray job list` shows its jobs. A head that has restarted knows none of the old.",
            )
        return JobRecord(
            id=record["submission_id"],
            status=record["status"],
            message=record.get("message") or "",
            node_id=record.get("driver_node_id"),
            exit_status=record.get("driver_exit_code"),
            metadata=record.get("metadata") or {},
        )

    def stop(self, job: str) -> bool:
        """False if there is no such job."""
        return self._request("POST", f"{_path_of(job)}/stop", accept=(200, 404)).ok

    def log(self, job: str) -> str:
        return str(self._request("GET", f"{_path_of(job)}/logs").json()["logs"])

    def head_id(self) -> str:
        query = {
            "filter_keys": ["is_head_node", "state"],
            "filter_predicates": ["=", "="],
            "filter_values": ["True", "ALIVE"],
        }
        nodes = self._request("GET", "/api/v0/nodes", params=query).json()["data"]["result"]
        return str(nodes["result"][0]["node_id"])

    def list_files(self, node_id: str, pattern: str) -> list[str]:
        """Below that node's folder of logs."""
        answer = self._request("GET", "/api/v0/logs", params={"node_id": node_id, "glob": pattern})
        names = chain.from_iterable(answer.json()["data"]["result"].values())
        return sorted(name for name in names if not name.endswith("/"))

    def read_file(self, node_id: str, name: str) -> bytes | None:
        query = {"node_id": node_id, "filename": name, "lines": "-1"}
        answer = self._request("GET", "/api/v0/logs/file", params=query, accept=(200, 500))
        if not answer.ok and _EMPTY_FILE in answer.text:
            return b""
        if not answer.ok and not _NO_SUCH_FILE.search(answer.text):
            raise self._failure(answer)
        return answer.content if answer.ok else None

    def _request(
        self, method: str, path: str, accept: tuple[int, ...] = (200,), **keywords: Any
    ) -> requests.Response:
        try:
            answer = self._session.request(
                method, self._url + path, timeout=(_CONNECT_S, _ANSWER_S), **keywords
            )
        except requests.exceptions.SSLError as error:
            raise ClusterError(
                f"no safe connection to {self.address}: {_root_cause(error)}",
                "Set REQUESTS_CA_BUNDLE to its CA's certificate, or use http:// if it has none.",
            ) from None
        except (requests.exceptions.InvalidURL, requests.exceptions.InvalidSchema):
            raise UsageError(f"{self.address} is no address", "Give http://HEAD:8265.") from None
        except requests.RequestException as error:
            raise UnreachableError(
                f"no Ray dashboard answers at {self.address}: {_root_cause(error)}",
                "Check --address and RAY_ADDRESS. A dashboard listens only on its own host unless "
                "it is told otherwise, so use a tunnel: `ssh -L 8265:localhost:8265 HEAD`, "
                "`kubectl port-forward` or `ray dashboard`.",
            ) from None
        if answer.status_code == 401 and not self._token_source and self._take_token():
            return self._request(method, path, accept, **keywords)
        if answer.status_code not in accept:
            raise self._failure(answer)
        return answer

    def _take_token(self) -> bool:
        """From where Ray looks for it, and only for a server that asks."""
        token, source = os.environ.get("RAY_AUTH_TOKEN", "").strip(), "RAY_AUTH_TOKEN"
        if not token:
            source = os.environ.get("RAY_AUTH_TOKEN_PATH") or _TOKEN_FILE
            try:
                token = Path(source).expanduser().read_text("utf-8-sig").strip()
            except (OSError, UnicodeError):
                return False
        if not re.fullmatch(r"[!-~]+", token):
            raise UsageError(f"{source} does not hold a token", "It is one word, on one line.")

        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            # A proxy in front of Ray may use the usual header itself.
            name = "X-Ray-Authorization" if "Authorization" in request.headers else "Authorization"
            request.headers[name] = f"Bearer {token}"
            return request

        self._session.auth, self._token_source = authorize, source
        return True

    def _failure(self, answer: requests.Response) -> ClusterError:
        if answer.status_code in (401, 403):
            source = self._token_source
            problem = f"refuses the token in {source}" if source else "wants a token"
            return ClusterError(
                f"the cluster at {self.address} {problem}",
                f"Put that cluster's token in RAY_AUTH_TOKEN or {_TOKEN_FILE}. On its head, "
                "`ray get-auth-token` prints it.",
            )
        said = textwrap.shorten((answer.text.strip() or "nothing").splitlines()[-1], 300)
        kind = UnreachableError if answer.status_code >= 429 else ClusterError
        return kind(
            f"the dashboard at {self.address} answers {answer.status_code}: {said}",
            "See dashboard.log in Ray's folder of logs on the head.",
        )


def _path_of(job: str) -> str:
    return f"/api/jobs/{quote(job, safe='')}"


def _users_headers() -> dict[str, str]:
    """As `ray job` takes them, for a proxy."""
    try:
        headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
        return {name: value.strip() for name, value in headers.items()}
    except (ValueError, AttributeError):
        hint = 'Write it as {"Name": "value"}.'
        raise UsageError("RAY_JOB_HEADERS is not a JSON object of texts", hint) from None


def _root_cause(error: BaseException) -> str:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    return strip_userinfo(getattr(error, "strerror", None) or str(error))[:200]
