"""A run's own folder in the cache directory. It starts empty, and goes when the run ends."""

from __future__ import annotations

import contextlib
import secrets
from typing import TYPE_CHECKING

from raydlio.config.locations import is_object_location
from raydlio.errors import RaydlioError, StorageError
from raydlio.kinds.kvcache.plan import OBJECT_CAPACITY_BYTES
from raydlio.kinds.kvcache.recipe import CacheRecipe
from raydlio.kinds.kvcache.workers import Workers
from raydlio.metrics.progress import Progress
from raydlio.rank.context import RankContext
from raydlio.runner.storage import free_room, share_capabilities
from raydlio.runner.workspace import Sites, Workspace, sites_of
from raydlio.storage.base import join_key
from raydlio.storage.mounts import mount_of

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


class CacheFolder:
    def __init__(self, workspace: Workspace, location: str) -> None:
        self._workspace, self._name = workspace, f"kvcache-{secrets.token_hex(4)}"
        self.path = join_key(location, self._name)
        self.sites: Sites = ()
        self._is_bucket = is_object_location(location)

    def claim(self, group: RankGroup, piece_bytes: int) -> bool:
        """Returns whether the folder has O_DIRECT."""
        stage = Progress("checking the folder")
        seen = group.all(_check, self.path, ranks=group.leaders, stage=stage)
        self._is_bucket |= any(is_bucket for _, is_bucket in seen)
        share_capabilities(group, self.path)
        self.sites = sites_of(group, self.path)
        self._workspace.claim(group, self.path, CacheRecipe, sites=self.sites)
        self._workspace.declare(group, self.path, CacheRecipe(self._name, piece_bytes))
        return all(direct for direct, _ in seen)

    def default_capacity(self, group: RankGroup, share: float) -> int:
        """This share of the free space, or a fixed size for a bucket, even a mounted one."""
        seen = (free_room(group, self.path, site[0])[0] for site in self.sites)
        limits = [int(share * free_bytes) for free_bytes in seen if free_bytes]
        return min(limits + [OBJECT_CAPACITY_BYTES] * (self._is_bucket or not limits))

    def remove(self, group: RankGroup) -> None:
        if self.sites:
            with contextlib.suppress(RaydlioError):  # A rank that has died writes no more.
                stage = Progress("removing the KV cache", unit="files")
                group.all(_stop_writing, self.path, stage=stage)
            self._workspace.remove(group, self.path, CacheRecipe, with_folder=True)


def _check(context: RankContext, folder: str) -> tuple[bool, bool]:
    """Whether the folder has O_DIRECT, and whether it is a mounted bucket."""
    context.activity.begin("storage check")
    storage = context.open_storage(folder)
    storage.check(writing=True)
    if not storage.capabilities().delete:
        raise StorageError(
            f"{folder} does not allow deleting, which a cache needs",
            "Allow it (Mountpoint: --allow-delete), or use another --cache-dir.",
        )
    is_mounted_bucket = storage.evicts and mount_of(folder).is_object_store
    return storage.evicts and storage.capabilities().direct, is_mounted_bucket


def _stop_writing(context: RankContext, folder: str) -> None:
    if workers := context.state.pop(Workers, None):
        workers.stop(context.stall_timeout_s / 2)
        context.open_storage(folder).settle()  # NFS keeps a deleted file that is still open.
