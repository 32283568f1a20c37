"""A suite's own subfolder of the storage under test, on which it holds a lease while it runs."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from threading import Event

from raydlio.errors import RaydlioError, StorageError
from raydlio.launch.signals import HURRIED_S
from raydlio.metrics.progress import Progress
from raydlio.rank import cleaning
from raydlio.rank import workspace as tasks
from raydlio.rank.cleaning import REMOVING
from raydlio.rank.context import RankContext
from raydlio.results.folder import missing_folders, remove_if_empty
from raydlio.runner.housekeeper import Housekeeper
from raydlio.runner.session import Session
from raydlio.runner.workspace import spared_text
from raydlio.storage.base import join_key
from raydlio.studies.suite.recipe import SuiteRecipe, all_recipes
from raydlio.workspace.record import Holder

_OPENING = Progress("checking the folder")


class WorkFolder:
    def __init__(self, current: Session, data_dir: str, path: str | None, made: Sequence[str]):
        self.path = path or join_key(data_dir, f"raydlio-suite-{secrets.token_hex(4)}")
        self.made_folders = tuple(made)
        self.failure: RaydlioError | None = None
        """Once the storage has failed or hung, nothing more is tried there."""
        self._session, self._holder = current, Holder(command="suite")
        self._keeper: Housekeeper | None = None

    def open(self, parts: Sequence[str]) -> int | None:
        """Make the folder as the hosts see it, and return its free space. Raises `InUseError`."""
        with contextlib.ExitStack() as stack:
            ranked = stack.enter_context(Housekeeper(self._session, self.path, by_rank=True))
            order = (_claim, self._holder, self.path, SuiteRecipe(list(parts)))
            made, free_bytes, key = ranked.run(*order, stage=_OPENING)
            self.made_folders, self._keeper = self.made_folders or made, ranked
            stack.pop_all()
        with contextlib.ExitStack() as stack, contextlib.suppress(StorageError):
            # If the driver sees the folder too, it can clean up even without Ray.
            local = stack.enter_context(Housekeeper(self._session, self.path, by_rank=False))
            if local.run(_sees, self.path, key, stage=_OPENING):
                local.run(*order, stage=_OPENING)
                ranked.run(_hand_over, self.path, stage=_OPENING)
                ranked.close()
                self._keeper = local
                stack.pop_all()
        return free_bytes

    def empty(self, keeping: Sequence[str] = ()) -> None:
        """Remove raydlio's data, except in these subfolders."""
        if not self._keeper:
            return
        with self._keeping_house() as keeper:
            self._sweep(keeper, ["", *keeping])

    def close(self, keeping: Sequence[str] = (), *, hurried: bool = False) -> None:
        """As `empty`, and then the folder itself goes unless anything is left in it."""
        if not self._keeper:
            return
        try:
            with self._keeping_house(hurried) as keeper:
                self._sweep(keeper, ["", *keeping])
                keeper.run(tasks.release, True, self._session.launch.stall_timeout, stage=REMOVING)
                if not keeping:
                    self._sweep(keeper, [], is_last=True)
                    keeper.run(_remove_folders, [self.path, *self.made_folders], stage=REMOVING)
        finally:
            self._keeper.close()

    def _sweep(self, keeper: Housekeeper, skipping: list[str], is_last: bool = False) -> None:
        keeper.run(cleaning.find, self.path, all_recipes(), skipping, stage=REMOVING)
        swept = keeper.run(cleaning.sweep, self._holder, self.path, False, stage=REMOVING)
        for tally in swept.tallies.values():
            if tally.spared_files:
                self._session.observer.note(f"note: {spared_text(tally)}")
        if swept.failures:
            raise swept.failures[0]
        if is_last and swept.other_files:
            self._session.observer.note(
                f"note: {self.path} stays, with files that are not raydlio's"
            )

    @contextlib.contextmanager
    def _keeping_house(self, hurried: bool = False) -> Iterator[Housekeeper]:
        """It goes on though the suite has been cancelled."""
        assert self._keeper
        if self.failure:
            raise self.failure
        current = self._session
        launch = current.launch
        timeout_s = min(launch.stall_timeout, HURRIED_S) if hurried else launch.stall_timeout
        current.launch = replace(launch, cancel=Event(), stall_timeout=timeout_s)
        try:
            yield self._keeper
        except RaydlioError as error:
            self.failure = error
            raise
        finally:
            current.launch = launch


def _claim(
    context: RankContext, holder: Holder, path: str, recipe: SuiteRecipe
) -> tuple[tuple[str, ...], int | None, str]:
    """The folders above that it made, the free space, and the key of the lease's record."""
    context.activity.begin("storage check", root=path)
    made = missing_folders(os.path.dirname(path)) if os.path.isabs(path) else []
    storage = context.open_storage(path)
    storage.check(writing=True)
    tasks.claim(context, holder, path, SuiteRecipe, ())
    return tuple(made), storage.free_bytes(), tasks.declare(context, path, recipe, 0).keys[-1]


def _sees(context: RankContext, path: str, key: str) -> bool:
    return context.open_storage(path).size(key) is not None


def _hand_over(context: RankContext, path: str) -> None:
    lease = tasks.leases(context).pop((path, SuiteRecipe.what))
    lease.forget([lease.record])
    lease.release(finished=True)


def _remove_folders(context: RankContext, folders: Sequence[str]) -> None:
    remove_if_empty(list(filter(os.path.isabs, folders)))
