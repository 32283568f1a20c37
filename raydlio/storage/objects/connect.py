"""Which library makes which request. A process imports only those that it uses.

| Location                            | One object | Names    | Sizes, times, uploads in parts |
|-------------------------------------|------------|----------|--------------------------------|
| s3://                               | s3dlio     | s3dlio   | botocore                       |
| s3://, unsigned or virtual-hosted   | obstore    | botocore | botocore                       |
| gs://                               | obstore    | botocore | botocore                       |
| az://                               | s3dlio     | s3dlio   | obstore                        |

s3dlio is the first choice. Its wheels lack Google Cloud Storage, it signs every S3 request and puts
the bucket in the path, and it cannot stream to or from Azure. It also holds each answer whole, so
GETs whose bytes are dropped as they arrive use raydlio's own connections, or obstore where those
cannot serve: on Azure, through a proxy, and with redirects.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from raydlio.errors import ConfigError
from raydlio.storage.base import StorageOptions
from raydlio.storage.heap import reuse_large_buffers
from raydlio.storage.objects.aws import is_virtual_hosted, require_both_keys_or_none
from raydlio.storage.objects.botocore_client import BotocoreClient, XmlUpload
from raydlio.storage.objects.client import Bodies, Client, Pieces
from raydlio.storage.objects.endpoints import choose_endpoint, is_anonymous
from raydlio.storage.objects.requests import Requests
from raydlio.storage.objects.s3dlio_client import S3dlioClient
from raydlio.storage.objects.upload import PartSettings, deadlines_for

if TYPE_CHECKING:
    from raydlio.storage.objects.obstore_client import ObstoreClient


def connect(
    root: str, options: StorageOptions, parts: PartSettings, on_retry: Callable[[], None]
) -> tuple[Client, Requests]:
    """Sends nothing to the store."""
    if options.cores:  # A rank. Any other process may be a user's own.
        reuse_large_buffers()
    if root.startswith("az://"):
        requests = Requests("", options.deadline_s, on_retry)
        return _azure(root, options, parts, requests), requests

    endpoint, s3dlio = "", None
    if root.startswith("s3://"):
        endpoint = choose_endpoint(options.rank)
        require_both_keys_or_none(root)
        if not (is_virtual_hosted(root.split("/")[2], endpoint) or is_anonymous()):
            s3dlio = S3dlioClient(root, endpoint, options)
            endpoint = s3dlio.endpoint
    requests = Requests(endpoint, options.deadline_s, on_retry)
    botocore = BotocoreClient(root, endpoint, options.deadline_s)
    objects = s3dlio or _obstore(root, endpoint, options, requests)
    bodies: Bodies = objects
    pieces: Pieces | None = None
    is_express = root.split("/")[2].endswith("--x-s3")  # Only the SDKs find such a bucket.
    if options.dropping and not (s3dlio and is_express):
        from raydlio.storage.objects.socket_client import SocketClient

        sockets = SocketClient(root, endpoint, options)
        requests.prepare("reach", root, sockets.connect)
        is_direct = sockets.is_direct()
        pieces = sockets if is_direct else _obstore(root, endpoint, options, requests, True)
        # s3dlio decrypts on several cores.
        bodies = s3dlio if s3dlio and (sockets.tls or not is_direct) else pieces
    client = Client(
        endpoint=endpoint,
        objects=objects,
        bodies=bodies,
        pieces=pieces,
        names=s3dlio or botocore,  # obstore would list a folder's placeholder as a file.
        statuses=botocore,
        try_listing=s3dlio.try_listing if s3dlio else botocore.has_objects,
        bucket=botocore,
        begin_upload=partial(XmlUpload, botocore, requests, parts),
    )
    if options.large_writes or options.largest_file_bytes > parts.first_bytes:
        requests.prepare("write in", root, botocore.connect)
    return client, requests


def _obstore(
    root: str, endpoint: str, options: StorageOptions, requests: Requests, for_bodies: bool = False
) -> ObstoreClient:
    from raydlio.storage.objects.obstore_client import ObstoreClient

    obstore = ObstoreClient(root, endpoint, options, for_bodies)
    requests.prepare("reach", root, obstore.connect)
    return obstore


def _azure(root: str, options: StorageOptions, parts: PartSettings, requests: Requests) -> Client:
    from raydlio.storage.objects.obstore_client import AzureUpload, ObstoreClient, azure_credentials

    try:  # s3dlio is set up only once, and this process may use S3 later.
        s3_endpoint = choose_endpoint(options.rank)
    except ConfigError:
        s3_endpoint = ""
    s3dlio = S3dlioClient(root, s3_endpoint, options)
    client = Client(
        endpoint="",
        objects=s3dlio,
        bodies=s3dlio,
        pieces=None,
        names=s3dlio,
        statuses=s3dlio,
        try_listing=s3dlio.try_listing,
        bucket=None,
        begin_upload=None,
    )
    if azure_credentials() is None:
        return client
    part_deadline_s = options.deadline_s * deadlines_for(parts.first_bytes)
    writer = ObstoreClient(root, "", replace(options, deadline_s=part_deadline_s))
    return replace(
        client,
        pieces=_obstore(root, "", options, requests, for_bodies=True) if options.dropping else None,
        statuses=ObstoreClient(root, "", options),
        begin_upload=partial(AzureUpload, writer, requests, parts),
    )
