"""A run's own folder in the cache directory. It starts empty, and goes when the run ends."""

from __future__ import annotations

import contextlib
import secrets
from typing import TYPE_CHECKING

from raydlio.errors import RaydlioError, StorageError
from raydlio.kinds.kvcache.recipe import CacheRecipe
from raydlio.kinds.kvcache.workers import Workers
from raydlio.metrics.progress import Progress
from raydlio.rank.context import RankContext
from raydlio.runner.storage import share_capabilities
from raydlio.runner.workspace import Sites, Workspace, sites_of
from raydlio.storage.base import join_key

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


class CacheFolder:
    def __init__(self, workspace: Workspace, location: str) -> None:
        self._workspace, self._name = workspace, f"kvcache-{secrets.token_hex(4)}"
        self.path = join_key(location, self._name)
        self.sites: Sites = ()

    def claim(self, group: RankGroup, piece_bytes: int) -> bool:
        """Returns whether the folder has O_DIRECT."""
        stage = Progress("checking the folder")
        direct = group.all(_check, self.path, ranks=group.leaders, stage=stage)
        share_capabilities(group, self.path)
        self.sites = sites_of(group, self.path)
        self._workspace.claim(group, self.path, CacheRecipe, sites=self.sites)
        self._workspace.declare(group, self.path, CacheRecipe(self._name, piece_bytes))
        return all(direct)

    def remove(self, group: RankGroup) -> None:
        if self.sites:
            with contextlib.suppress(RaydlioError):  # A rank that has died writes no more.
                group.all(_stop_writing, stage=Progress("removing the KV cache", unit="files"))
            self._workspace.remove(group, self.path, CacheRecipe, with_folder=True)


def _check(context: RankContext, folder: str) -> bool:
    storage = context.open_storage(folder)
    storage.check(writing=True)
    if not storage.capabilities().delete:
        raise StorageError(
            f"{folder} does not allow deleting, which a cache needs",
            "Allow it (Mountpoint: --allow-delete), or use another --cache-dir.",
        )
    return storage.evicts and storage.capabilities().direct


def _stop_writing(context: RankContext) -> None:
    if workers := context.kept.pop(Workers, None):
        workers.stop(context.stall_timeout_s / 2)
