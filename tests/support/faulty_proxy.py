"""An HTTP proxy on loopback, in front of the S3 server, with faults that can be switched.

with FaultyProxy(s3_server, prefix="/s3") as proxy:    # tls=True adds a private CA
    env = proxy.env                                    # the server's, aimed at the proxy
    proxy.inject("stall", times=1, method="GET", match="img_07")
    proxy.latency_s, proxy.bytes_per_s, proxy.redirect = 0.02, 10e6, True
    proxy.requests                                     # [Request(method, path, range, fault)]
    proxy.reset()
"""

import contextlib
import http.client
import math
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from tests.support.s3 import DOMAIN

FAULTS = {
    "503": "answer SlowDown",
    "reset": "close the connection without an answer",
    "lost": "pass the request on, and close the connection without its answer",
    "silence": "keep the connection open without an answer",
    "short": "close the connection after half the body",
    "stall": "send half the body, then nothing",
    "trickle": "send the body at ten bytes a second",
    "page": "answer 200 with a web page",
    "blank": "answer 200 with no body",
    "no-range": "ignore the Range header",
    "md5": "demand Content-MD5",
    "denied": "answer AccessDenied",
    "echo": "refuse, and quote the client's keys in the message",
}
_REDIRECTED = "/redirected"
_PIECE_BYTES = 64 << 10


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    fault: str | None


class _Answer(NamedTuple):
    status: int
    body: str


@dataclass
class _Rule:
    fault: str | _Answer
    times: float
    after: int
    method: str | None
    match: str


class FaultyProxy:
    def __init__(self, server, *, prefix="", tls=False):
        self.server = server
        self.prefix = prefix.rstrip("/")
        self.ca_bundle = None
        self._tls = tls
        self._lock = threading.Lock()
        self._released = threading.Event()
        self.reset()

    def reset(self):
        """Forget all faults and requests, and close the connections that a fault holds."""
        with self._lock:
            self.latency_s = 0.0
            self.bytes_per_s = None  # Of all answers together.
            self.redirect = False  # True, or the origin of another proxy.
            self.is_public = False  # Whether requests need no signature.
            self.token = None  # One that they need instead, as at Google.
            self.virtual_hosts_only = False
            self.requests = []
            self._rules = []
            self._link_free_at = 0.0
            self._released.set()
            self._released = threading.Event()

    def inject(self, fault, *, times=math.inf, after=0, method=None, match=""):
        """Spoil requests whose path and query hold `match`, once `after` of them have passed."""
        if fault not in FAULTS:
            raise ValueError(f"{fault!r} is not one of {list(FAULTS)}")
        with self._lock:
            self._rules.append(_Rule(fault, times, after, method, match))

    def answer(self, body, status=200, *, method=None, match=""):
        """Give this answer to one request, in the server's place."""
        with self._lock:
            self._rules.append(_Rule(_Answer(status, body), 1, 0, method, match))

    @property
    def endpoint(self):
        origin = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._listener.server_port}"
        return f"{origin}{self.prefix}/" if self.prefix else origin

    @property
    def env(self):
        trust = {"AWS_CA_BUNDLE": self.ca_bundle} if self._tls else {}
        return self.server.env | {"AWS_ENDPOINT_URL": self.endpoint} | trust

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._listener = listener = stack.enter_context(
                _Listener(("127.0.0.1", 0), ProxyHandler)
            )
            listener.proxy = self
            if self._tls:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                self.ca_bundle = f"{folder}/ca.pem"
                listener.socket = _private_tls(folder).wrap_socket(
                    listener.socket, server_side=True, do_handshake_on_connect=False
                )
            threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(listener.shutdown)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._released.set()
        self._stack.close()

    def _admit(self, method, path, byte_range):
        """The fault for this request, if any, and the event that ends it."""
        fault = None
        with self._lock:
            for rule in self._rules:
                if rule.times and rule.method in (None, method) and rule.match in path:
                    rule.after -= 1
                    if rule.after < 0:
                        rule.times -= 1
                        fault = rule.fault
                        break
            self.requests.append(Request(method, path, byte_range, fault))
            return fault, self._released

    def _local_span(self, path, byte_range):
        """The file, offset and length to answer with in the server's place, if any."""

    def _throttle(self, size_bytes):
        if bytes_per_s := self.bytes_per_s:
            with self._lock:
                now = time.monotonic()
                self._link_free_at = due = max(now, self._link_free_at) + size_bytes / bytes_per_s
            time.sleep(due - now)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024

    def server_bind(self):
        self.socket.bind(self.server_address)  # Without the base class's DNS lookup.
        self.server_port = self.socket.getsockname()[1]


class ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.proxy = self.server.proxy
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.proxy.server.port, 60)
        # Clients hang up, and refuse certificates, as part of the tests.
        with contextlib.closing(self.upstream), contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def relay(self):
        proxy = self.proxy
        body = self._request_body()
        if self.path.startswith("http://"):  # The client has this as its HTTP_PROXY.
            self.path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        if proxy.virtual_hosts_only and f".{DOMAIN}" not in self.headers["Host"]:
            return self._refuse(403, "SecondLevelDomainForbidden", "Name the bucket in the host.")
        if proxy.token and self.headers["Authorization"] != f"Bearer {proxy.token}":
            return self._refuse(401, "AuthenticationRequired", "Sign in.")
        path = self.path.removeprefix(_REDIRECTED)
        if proxy.redirect and path == self.path:
            origin = "" if proxy.redirect is True else proxy.redirect
            return self._answer(307, [("Location", origin + _REDIRECTED + path)])
        if not path.startswith(f"{proxy.prefix}/"):
            return self._answer(404, [], b"<html>no such page</html>")
        path = path.removeprefix(proxy.prefix)
        fault, released = proxy._admit(self.command, path, self.headers["Range"])
        if proxy.latency_s:
            time.sleep(proxy.latency_s)
        if isinstance(fault, _Answer):
            return self._answer(fault.status, [], fault.body.encode())
        if fault == "503":
            return self._refuse(503, "SlowDown", "Please reduce your request rate.")
        if fault == "md5":
            return self._refuse(400, "MissingContentMD5", "Missing required header: Content-Md5.")
        if fault == "denied":
            return self._refuse(403, "AccessDenied", "Access Denied")
        if fault in ("page", "blank"):
            return self._answer(200, [], b"<html>Sign in</html>" if fault == "page" else b"")
        if fault == "echo":
            keys = f"{proxy.server.secret_key} {self.headers['Authorization']}"
            return self._refuse(400, "InvalidArgument", keys)
        if fault == "silence":
            released.wait()
        if fault in ("reset", "silence"):
            return self._hang_up()
        if self.command == "GET" and (span := proxy._local_span(path, self.headers["Range"])):
            return self._send_file(*span)
        return self._forward(path, body, fault, released)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _request_body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def _forward(self, path, body, fault, released):
        headers = dict(self.headers)
        if self.proxy.prefix:  # The client signed the whole path.
            headers["X-Forwarded-Prefix"] = self.proxy.prefix
        if fault == "no-range":  # It is signed too, so the proxy asks in its own name.
            return self._answer(200, [], self.proxy.server.request("GET", path[1:].split("?")[0]))
        if self.proxy.is_public:
            headers = self._signed(path, body)
        self.upstream.request(self.command, path, body, headers)
        response = self.upstream.getresponse()
        answer = response.read()
        if fault == "lost":
            return self._hang_up()
        dropped = ("transfer-encoding", "connection", "content-length")
        kept = [header for header in response.getheaders() if header[0].lower() not in dropped]
        if self.command == "HEAD":
            return self._start(response.status, kept, response.getheader("Content-Length", 0))
        if not fault:
            return self._answer(response.status, kept, answer)
        self._start(response.status, kept, len(answer))
        if fault == "trickle":
            for offset in range(len(answer)):
                if released.wait(0.1):
                    break
                self.wfile.write(answer[offset : offset + 1])
        else:
            self.wfile.write(answer[: len(answer) // 2])
        if fault == "stall":
            released.wait()
        return self._hang_up()

    def _send_file(self, file, offset, length):
        headers = [("ETag", '"0"'), ("Last-Modified", self.date_time_string(0))]
        if is_range := "Range" in self.headers:
            span = f"{offset}-{offset + length - 1}/{file.stat().st_size}"
            headers.append(("Content-Range", f"bytes {span}"))
        self._start(206 if is_range else 200, headers, length)
        with file.open("rb") as content:
            self.connection.sendfile(content, offset, length)

    def _signed(self, path, body):
        path, _, query = path.partition("?")
        pairs = sorted(parse_qsl(query, keep_blank_values=True))
        query, path = urlencode(pairs, quote_via=quote), quote(unquote(path))
        kept = {"Range": self.headers["Range"]} if self.headers["Range"] else {}
        return self.proxy.server._signed_headers(self.command, path, query, body) | kept

    def _refuse(self, status, code, message):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        self._answer(status, [("Content-Type", "application/xml")], body.encode())

    def _answer(self, status, headers, body=b""):
        self._start(status, headers, len(body))
        if self.command != "HEAD":
            for offset in range(0, len(body), _PIECE_BYTES):
                piece = body[offset : offset + _PIECE_BYTES]
                self.proxy._throttle(len(piece))
                self.wfile.write(piece)

    def _start(self, status, headers, size_bytes):
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", size_bytes)]:
            self.send_header(name, value)
        self.end_headers()

    def _hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)


def _private_tls(folder):
    """Makes a CA, and with it a certificate for 127.0.0.1."""
    common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for arguments in (
        "-subj /CN=raydlio-test-ca -keyout ca.key -out ca.pem",
        "-subj /CN=127.0.0.1 -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
    ):
        subprocess.run(f"{common} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{folder}/server.pem", f"{folder}/server.key")
    return context
