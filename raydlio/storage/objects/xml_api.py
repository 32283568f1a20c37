"""Single requests of S3's XML interface, which Google Cloud Storage has too, through botocore.

s3dlio and obstore make these only as steps of a longer call, or not at all.
"""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from raydlio.storage.base import FileStatus, Upload
from raydlio.storage.objects.aws import aws_session, is_virtual_hosted
from raydlio.storage.objects.endpoints import endpoints_of, is_anonymous, is_on
from raydlio.storage.objects.errors import NO_UPLOAD
from raydlio.storage.objects.google import GOOGLE, google_token, is_anonymous_on_google

_NO_ANSWER = "HTTP 200, but not with what was asked for"

Marker = dict[str, str]
"""Where a page begins. The first page's is empty."""


class ListingPage(NamedTuple):
    objects: list[tuple[str, FileStatus]]
    """By URI, and without the placeholders of folders."""
    folders: list[str]
    next: Marker | None


class XmlApi:
    def __init__(self, root: str, endpoint: str, deadline_s: float) -> None:
        self._is_google = root.startswith("gs://")
        self._endpoint = ("".join(endpoints_of("gs")) or GOOGLE) if self._is_google else endpoint
        scheme, _, path = root.partition("://")
        self._bucket = path.partition("/")[0]
        self._base = f"{scheme}://{self._bucket}/"
        self._deadline_s = deadline_s
        self._lock = threading.Lock()
        self._client: Any = None

    def has_objects(self, uri: str) -> bool:
        """Asks for one key. s3dlio would drop the prefix's final `/`, which S3 Express needs."""
        # SeaweedFS counts an empty folder as that one key, and then says that there is no more.
        sizes: tuple[dict[str, int], ...] = ({"MaxKeys": 1}, {})
        answers = (self._call("list_objects_v2", Prefix=self._key(uri), **size) for size in sizes)
        return any(answer.get("Contents") or answer.get("IsTruncated") for answer in answers)

    def page(self, uri: str, recursive: bool, marker: Marker) -> ListingPage:
        level = {} if recursive else {"Delimiter": "/"}
        answer = self._call("list_objects_v2", Prefix=self._key(uri), **level, **marker)
        objects = [
            (self._base + each["Key"], FileStatus(each["Size"], unix_time(each["LastModified"])))
            for each in answer.get("Contents", ())
            if not each["Key"].endswith("/")
        ]
        folders = [self._base + each["Prefix"] for each in answer.get("CommonPrefixes", ())]
        return ListingPage(objects, folders, _next(answer, marker, "ContinuationToken"))

    def uploads(self, uri: str, marker: Marker) -> tuple[list[Upload], Marker | None]:
        """A page of those below this folder, by URI."""
        answer = self._call("list_multipart_uploads", Prefix=self._key(uri), **marker)
        found = [
            Upload(self._base + each["Key"], each["UploadId"], began_at)
            for each in answer.get("Uploads", ())
            if (began_at := self._began_at(each)) is not None
        ]
        return found, _next(answer, marker, "KeyMarker", "UploadIdMarker")

    def delete(self, uri: str) -> None:
        """A DELETE. s3dlio sends a multi-object delete, and without Content-MD5."""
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
        """Takes some tenths of a second, which the first request would otherwise."""
        with _as_s3dlios_errors(), self._lock:
            self._client = self._client or self._new_client()

    def _began_at(self, upload: dict[str, str]) -> float | None:
        """SeaweedFS does not say. The first part's time stands in, or with no part the present."""
        if "Initiated" in upload:
            return unix_time(upload["Initiated"])
        try:
            answer = self._call("list_parts", Key=upload["Key"], UploadId=upload["UploadId"])
        except RuntimeError as error:
            if re.search(NO_UPLOAD.pattern, str(error)):  # It has just ended.
                return None
            raise
        times = [unix_time(part["LastModified"]) for part in answer.get("Parts", ())]
        now = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        return min(times, default=parsedate_to_datetime(now).timestamp() if now else time.time())

    def _key(self, uri: str) -> str:
        return uri.removeprefix(self._base)

    def _call(self, operation: str, **arguments: Any) -> Any:
        self.connect()
        with _as_s3dlios_errors():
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


def unix_time(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _field(answer: dict[str, Any], name: str) -> str:
    if not answer.get(name):
        raise RuntimeError(_NO_ANSWER)
    return str(answer[name])


def _next(answer: dict[str, Any], marker: Marker, *names: str) -> Marker | None:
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
def _as_s3dlios_errors() -> Iterator[None]:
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
