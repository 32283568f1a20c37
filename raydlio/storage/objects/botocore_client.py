"""botocore, for single requests of S3's XML interface, which Google Cloud Storage has too.

s3dlio and obstore make these only as steps of a longer call, or not at all. botocore itself is
imported at the first request.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from raydlio.errors import StorageError
from raydlio.storage.base import FileStatus, Upload
from raydlio.storage.objects.aws import aws_session, is_virtual_hosted
from raydlio.storage.objects.client import ListingPage, Marker
from raydlio.storage.objects.endpoints import endpoints_of, is_anonymous, is_on
from raydlio.storage.objects.errors import NO_UPLOAD
from raydlio.storage.objects.google import GOOGLE, google_token, is_anonymous_on_google
from raydlio.storage.objects.requests import MAX_ATTEMPTS, RequestError, Requests
from raydlio.storage.objects.upload import FINISH_DEADLINES, PartSettings, deadlines_for

_NO_ANSWER = "HTTP 200, but not with what was asked for"
_WAIT_BEFORE_ABORT_S = 2.0


class BotocoreClient:
    page_attempts = MAX_ATTEMPTS
    page_deadlines = 1

    def __init__(self, root: str, endpoint: str, deadline_s: float) -> None:
        self._is_google = root.startswith("gs://")
        self._endpoint = ("".join(endpoints_of("gs")) or GOOGLE) if self._is_google else endpoint
        scheme, _, path = root.partition("://")
        self._bucket = path.partition("/")[0]
        self._base = f"{scheme}://{self._bucket}/"
        self._deadline_s = deadline_s
        self._lock = threading.Lock()
        self._client: Any = None

    def has_objects(self, folder: str) -> bool:
        """Asks for one key, with the prefix's final `/`, which S3 Express needs."""
        # SeaweedFS counts an empty folder as that one key, and then says that there is no more.
        sizes: tuple[dict[str, int], ...] = ({"MaxKeys": 1}, {})
        answers = (
            self._call("list_objects_v2", Prefix=self._key(folder), **size) for size in sizes
        )
        return any(answer.get("Contents") or answer.get("IsTruncated") for answer in answers)

    def page(self, folder: str, recursive: bool, marker: Marker) -> ListingPage:
        level = {} if recursive else {"Delimiter": "/"}
        answer = self._call("list_objects_v2", Prefix=self._key(folder), **level, **marker or {})
        objects: list[tuple[str, FileStatus | None]] = [
            (self._base + each["Key"], FileStatus(each["Size"], _unix_time(each["LastModified"])))
            for each in answer.get("Contents", ())
            if not each["Key"].endswith("/")
        ]
        folders = [self._base + each["Prefix"] for each in answer.get("CommonPrefixes", ())]
        return ListingPage(objects, folders, _next(answer, marker, "ContinuationToken"))

    def uploads(self, folder: str, marker: Marker) -> tuple[list[Upload], Marker]:
        answer = self._call("list_multipart_uploads", Prefix=self._key(folder), **marker or {})
        found = [
            Upload(self._base + each["Key"], each["UploadId"], began_at)
            for each in answer.get("Uploads", ())
            if (began_at := self._began_at(each)) is not None
        ]
        return found, _next(answer, marker, "KeyMarker", "UploadIdMarker")

    def delete(self, uri: str) -> None:
        self._call("delete_object", Key=self._key(uri))

    def size(self, uri: str) -> int | None:
        try:
            return int(self._call("head_object", Key=self._key(uri))["ContentLength"])
        except RuntimeError as error:
            if str(error).endswith("HTTP 404"):
                return None
            raise

    def begin_upload(self, uri: str) -> str:
        return _field(self._call("create_multipart_upload", Key=self._key(uri)), "UploadId")

    def put_part(self, uri: str, upload_id: str, number: int, part: bytearray) -> str:
        """Returns its tag."""
        names = {"Key": self._key(uri), "UploadId": upload_id, "PartNumber": number}
        return _field(self._call("upload_part", **names, Body=part), "ETag")

    def finish_upload(self, uri: str, upload_id: str, tags: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
        names = {"Key": self._key(uri), "UploadId": upload_id}
        answer = self._call("complete_multipart_upload", **names, MultipartUpload={"Parts": parts})
        if not {"ETag", "Key", "Location"} & answer.keys():
            raise RuntimeError(_NO_ANSWER)

    def abort(self, uri: str, upload_id: str) -> None:
        self._call("abort_multipart_upload", Key=self._key(uri), UploadId=upload_id)

    def connect(self) -> None:
        """Takes some tenths of a second, which would otherwise count in the first request."""
        with _plain_errors(), self._lock:
            self._client = self._client or self._new_client()

    def _began_at(self, upload: dict[str, str]) -> float | None:
        """SeaweedFS gives no start time: use the first part's, or with no part the present."""
        if "Initiated" in upload:
            return _unix_time(upload["Initiated"])
        try:
            answer = self._call("list_parts", Key=upload["Key"], UploadId=upload["UploadId"])
        except RuntimeError as error:
            if re.search(NO_UPLOAD.pattern, str(error)):  # It has just ended.
                return None
            raise
        times = [_unix_time(part["LastModified"]) for part in answer.get("Parts", ())]
        now = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        return min(times, default=parsedate_to_datetime(now).timestamp() if now else time.time())

    def _key(self, uri: str) -> str:
        return uri.removeprefix(self._base)

    def _call(self, operation: str, **arguments: Any) -> Any:
        self.connect()
        with _plain_errors():
            return getattr(self._client, operation)(Bucket=self._bucket, **arguments)

    def _new_client(self) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        from raydlio.storage.objects.transport import Transport

        is_signed = not (self._is_google or is_anonymous())
        session = aws_session(signed=is_signed)
        # botocore's own parser of times would take most of a listing's CPU.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        style = "path" if self._endpoint else "auto"
        if not self._is_google and is_virtual_hosted(self._bucket, self._endpoint):
            style = "virtual"
        signs_bodies = not is_on("S3DLIO_UNSIGNED_PAYLOAD")
        client = session.create_client(
            "s3",
            endpoint_url=self._endpoint or None,
            config=Config(
                signature_version=None if is_signed else UNSIGNED,
                s3={"addressing_style": style, "payload_signing_enabled": signs_bodies},
                retries={"total_max_attempts": 1},
                request_checksum_calculation="when_required",  # Many stores know no other way.
            ),
        )
        if self._is_google and not is_anonymous_on_google():
            client.meta.events.register("request-created.s3", _add_googles_token)
        client.meta.events.register("before-send.s3", Transport(self._deadline_s).send)
        return client


class XmlUpload:
    """To S3 or Google. Each part is a request of its own, repeated and counted as any other."""

    def __init__(
        self, client: BotocoreClient, requests: Requests, parts: PartSettings, uri: str
    ) -> None:
        self._client, self._uri, self._most_in_flight = client, uri, parts.in_flight
        self._send = functools.partial(requests.send, "write", uri)
        self._id: str = self._send(client.begin_upload, uri)
        self._changed = threading.Condition()
        self._tags: list[str] = []
        self._in_flight = self._size_bytes = 0
        self._failure: BaseException | None = None
        self._is_aborted = False

    def add(self, part: bytearray) -> None:
        with self._changed:
            self._wait_for_fewer_than(self._most_in_flight)
            self._tags.append("")
            self._in_flight += 1
        self._size_bytes += len(part)
        threading.Thread(
            target=self._upload, args=(len(self._tags), part), name="object-part", daemon=True
        ).start()

    def finish(self) -> None:
        with self._changed:
            self._wait_for_fewer_than(1)
        attempts = 0

        def join() -> None:
            nonlocal attempts
            attempts += 1
            self._client.finish_upload(self._uri, self._id, self._tags)

        try:
            self._send(join, deadlines=FINISH_DEADLINES)
        except RequestError as error:
            # An earlier attempt may have ended the upload, and only its answer been lost.
            may_be_done = error.cause is NO_UPLOAD and attempts > 1
            if not (may_be_done and self._send(self._client.size, self._uri) == self._size_bytes):
                raise

    def abort(self) -> None:
        with self._changed:
            self._failure = self._failure or StorageError(f"{self._uri}: the upload was aborted")
            self._changed.wait_for(lambda: not self._in_flight, _WAIT_BEFORE_ABORT_S)
            self._is_aborted = True
        self._discard()

    def _wait_for_fewer_than(self, parts: int) -> None:
        self._changed.wait_for(lambda: self._failure or self._in_flight < parts)
        if self._failure:
            raise self._failure

    def _upload(self, number: int, part: bytearray) -> None:
        failure, deadlines = None, deadlines_for(len(part))
        try:
            self._tags[number - 1] = self._send(self._put, number, part, deadlines=deadlines)
        except BaseException as error:
            failure = error
        with self._changed:
            self._failure = self._failure or failure
            self._in_flight -= 1
            is_late = self._is_aborted
            self._changed.notify_all()
        if is_late:  # A store may keep a part that arrives after the abort.
            self._discard()

    def _put(self, number: int, part: bytearray) -> str:
        return "" if self._failure else self._client.put_part(self._uri, self._id, number, part)

    def _discard(self) -> None:
        with contextlib.suppress(StorageError):  # The failure that led here says more.
            self._send(self._client.abort, self._uri, self._id)


def _unix_time(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _field(answer: dict[str, Any], name: str) -> str:
    if not answer.get(name):
        raise RuntimeError(_NO_ANSWER)
    return str(answer[name])


def _next(answer: dict[str, Any], marker: Marker, *names: str) -> Marker:
    if not {"IsTruncated", "Name", "Bucket"} & answer.keys():  # A proxy's own page, for one.
        raise RuntimeError(_NO_ANSWER)
    if not answer.get("IsTruncated"):
        return None
    following = {name: answer[f"Next{name}"] for name in names if answer.get(f"Next{name}")}
    if following in ({}, marker):
        raise RuntimeError(f"{_NO_ANSWER}: the listing does not say where it goes on")
    return following


def _add_googles_token(request: Any, **_: Any) -> None:
    request.headers["Authorization"] = f"Bearer {google_token()['token']}"


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Words botocore's errors as `errors.diagnose` expects them."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.parsers import ResponseParserError

    try:
        yield
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code, message = (error.response["Error"].get(name, "") for name in ("Code", "Message"))
        raise RuntimeError(f"service error: {code} ({message}) HTTP {status}") from None
    except ResponseParserError:
        raise RuntimeError(_NO_ANSWER) from None
    except BotoCoreError as error:
        raise RuntimeError(str(error)) from None
