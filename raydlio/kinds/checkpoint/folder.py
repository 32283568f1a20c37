"""The driver's side of a checkpoint folder: clearing it for saves, and finding what to load."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import raydlio
from raydlio.config.locations import NULL, Location
from raydlio.errors import DatasetError, UsageError, WrongBytesError
from raydlio.kinds.checkpoint import folder_tasks as tasks
from raydlio.kinds.checkpoint import warnings
from raydlio.kinds.checkpoint.archives import UNFINISHED
from raydlio.kinds.checkpoint.layout import CheckpointFile, Layout
from raydlio.kinds.checkpoint.plan import CheckpointPlan
from raydlio.kinds.checkpoint.rank import set_up_saves
from raydlio.kinds.checkpoint.read_back import LOST_WRITE, read_back
from raydlio.kinds.checkpoint.recipe import MARKER_NAME, CheckpointRecipe, Marker
from raydlio.kinds.checkpoint.restore import Restore, places
from raydlio.kinds.checkpoint.saver import Share
from raydlio.metrics.progress import Progress
from raydlio.rank.workspace import remove_files
from raydlio.results.base import ResultWarning
from raydlio.runner.storage import hosts_apart, require_room, share_capabilities
from raydlio.runner.workspace import Workspace, sites_of
from raydlio.storage.base import join_key
from raydlio.storage.registry import storage_class
from raydlio.units import MIB, counted, format_bytes
from raydlio.workspace.record import LeaseRecord

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_PREPARING = Progress("preparing the checkpoint folder")
_SAME_SETTINGS = "Load with the workload and the number of processes that saved it."


@dataclass(frozen=True)
class Loadable:
    seed: str | None
    """None if raydlio did not save the checkpoint."""
    sizes: dict[str, int]
    """Of its files as they were found, by name."""


@dataclass(frozen=True)
class _Saving:
    """What this run saves."""

    checkpoints: Sequence[str]
    marker: Marker
    site_leaders: Sequence[int]


class CheckpointFolder:
    def __init__(self, layout: Layout, location: Location, workspace: Workspace) -> None:
        self.layout, self._workspace = layout, workspace
        self._savers: dict[int, int] = {}
        """By the run's rank, the rank of the saving job that it acts as."""
        self.location, self._direct = location.uri, location.direct
        self._direct_writes = location.direct_writes
        storage_class(self.location)
        self.traits = tasks.Traits(has_cache=False, caching="unknown")
        self._saving: _Saving | None = None
        self._loaded: set[str] = set()

    def open(self, group: RankGroup, plan: CheckpointPlan, *, writing: bool, loading: bool) -> None:
        acting = places(self.layout.ranks, group.ranks) if writing else ()
        self._savers = {place: rank for rank, place in enumerate(acting)}
        if plan.subset:
            group.observer.note(
                f"note: subset mode: this run acts as the first {counted(plan.ranks, 'rank')} of "
                f"a job of {plan.full_ranks:,}"
            )
        direct = self._direct and loading
        direct_writes = self._direct_writes and writing
        if (direct or direct_writes) and "://" not in self.location:
            users = " and ".join(["saves"] * direct_writes + ["loads"] * direct)
            group.observer.note(f"note: {users} use O_DIRECT")
        traits = group.all(
            tasks.set_up,
            self.location,
            direct,
            writing,
            direct_writes,
            bool(self.layout.indexes),
            per_rank_args=lambda rank: [
                max((file.size_bytes for file in self._saved_by(rank)), default=0)
            ],
            stage=_PREPARING,
        )
        self.traits = traits[0]
        if writing:
            share_capabilities(group, self.location)

    def prepare_saves(
        self,
        group: RankGroup,
        plan: CheckpointPlan,
        checkpoints: Sequence[str],
        *,
        shared: str = "",
    ) -> None:
        """Replace raydlio's own earlier checkpoints of these names. Checks first.

        Hosts may each have a disk of their own, unless `shared` says why they may not.
        """
        sites, recipe = self._sites(group, shared), CheckpointRecipe.of(checkpoints, self.layout)
        earlier = self._workspace.claim(
            group, self.location, CheckpointRecipe, sites=sites, clues=recipe.markers()
        )
        records = [*earlier, recipe.recovered(None)]  # A file can be proved without any record.
        old = self._own_files(group, sites, checkpoints, records)
        for site in sites:
            self._require_room(group, site, old, len(checkpoints))
        site_leaders = [site[0] for site in sites]
        if count := sum(map(len, old)):
            removing = Progress("removing an earlier run's checkpoints", total=count, unit="files")
            order = (remove_files, self.location, CheckpointRecipe, records)
            # The markers go first, so that no checkpoint looks finished while it is being removed.
            group.all(*order, recipe.markers(), ranks=site_leaders, stage=removing)
            group.all(*order, per_rank_args=lambda rank: [list(old[rank])], stage=removing)
            # Or the filesystem would free their blocks while the first save is timed.
            group.all(tasks.flush, ranks=site_leaders, stage=removing)
        gone = [
            each
            for each in earlier
            if {*CheckpointRecipe(**each.recipe or {}).checkpoints} <= {*checkpoints}
        ]
        self._workspace.forget(group, self.location, CheckpointRecipe, gone)
        self._workspace.declare(group, self.location, recipe)
        marker = Marker(
            written_by=f"raydlio {raydlio.__version__}",
            hosts=[f"{host.name}:{host.ranks}" for host in plan.hosts],
            run_started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
            seed=secrets.token_hex(16),
            files=plan.files,
            bytes=plan.checkpoint_bytes,
            fsync=plan.fsync,
            layout=self.layout.describe(),
        )
        self._saving = _Saving(checkpoints, marker, site_leaders)
        group.all(
            set_up_saves, marker, per_rank_args=lambda r: [self._share(r, plan, r in site_leaders)]
        )

    def find(
        self, group: RankGroup, checkpoints: Sequence[str], restore: Restore
    ) -> list[Loadable]:
        """Refuses a checkpoint that is unfinished, or has other files than this run would save."""
        finding = Progress("looking at the checkpoints")
        keys = CheckpointRecipe(list(checkpoints)).markers()
        self._workspace.share(group, self.location, CheckpointRecipe, keys)
        if apart := hosts_apart(group, self.location, keys):
            raise DatasetError(
                f"{apart[0]} and {group.host_of(0)} do not see the same checkpoints in "
                f"{self.location}",
                "Mount the same storage on every host, or load on the hosts that saved it.",
            )
        markers = group.first(tasks.read_markers, checkpoints, stage=finding.label)
        self._require_own(markers)
        self._loaded.update(checkpoints)
        return [self._find(group, name, markers[name], restore, finding) for name in checkpoints]

    def check_saves(self, group: RankGroup) -> None:
        """After the timing: read back a sample of each checkpoint that was saved and not loaded."""
        saving = self._saving
        if not saving or self.location == NULL:
            return
        if not (names := [name for name in saving.checkpoints if name not in self._loaded]):
            return
        stage = Progress("reading back the checkpoints")
        if self.traits.has_cache and not saving.marker.fsync:  # Dirty pages cannot be evicted.
            group.all(tasks.flush, ranks=group.leaders, stage=stage)
        order = (read_back, saving.marker.seed, names)
        group.all(*order, per_rank_args=lambda rank: [self._saved_by(rank)], stage=stage)
        for markers in group.all(tasks.read_markers, names, ranks=saving.site_leaders, stage=stage):
            self._require_own(markers)

    def save_warnings(self, plan: CheckpointPlan) -> Iterator[ResultWarning]:
        if self.location == NULL:
            yield warnings.NULL_STORAGE
        elif self.traits.caching == "memory":
            yield warnings.SAVED_TO_MEMORY
        elif self.traits.has_cache and not plan.fsync:
            yield warnings.UNSYNCED
        elif not self.traits.syncs:
            yield warnings.FSYNC_IGNORED

    def _saved_by(self, rank: int) -> list[CheckpointFile]:
        return self.layout.saved_by(self._savers[rank]) if rank in self._savers else []

    def _share(self, rank: int, plan: CheckpointPlan, writes_markers: bool) -> Share:
        saver, layout, rate = self._savers.get(rank), self.layout, plan.copy_bytes_per_s
        return Share(
            files=[] if saver is None else layout.files(saver),
            indexes=layout.indexes,
            writes_indexes=saver == 0,
            writes_markers=writes_markers,
            copy_s=layout.held_bytes(saver) / rate if rate and saver is not None else 0.0,
        )

    def _require_own(self, markers: Mapping[str, Marker | None]) -> None:
        """An earlier run's files would pass for this run's, if its marker came back with them."""
        for name, marker in markers.items():
            if self._saving and not (marker and marker.seed == self._saving.marker.seed):
                state = "is an earlier run's" if marker else "is missing"
                uri = self._uri(f"{name}/{MARKER_NAME}")
                raise WrongBytesError(f"{uri} {state}, though this run saved it", LOST_WRITE)

    def _sites(self, group: RankGroup, shared: str) -> list[list[int]]:
        """The ranks that see rank 0's folder, and then those of each host that does not."""
        if self._direct:
            group.first(tasks.try_reading)
        sites = sites_of(group, self.location)
        if shared and len(sites) > 1:
            raise UsageError(
                f"{group.host_of(sites[1][0])} does not see what {group.host_of(0)} writes in "
                f"{self.location}",
                f"Mount the same storage on every host, or {shared}.",
            )
        if len(sites) > 1:
            group.observer.note(f"note: {self.location} is not the same storage on every host")
        return sites

    def _own_files(
        self,
        group: RankGroup,
        sites: Sequence[Sequence[int]],
        checkpoints: Sequence[str],
        records: Sequence[LeaseRecord],
    ) -> list[dict[str, int]]:
        """The sizes of the files that earlier runs left, shared out among ranks that reach them."""
        site_leaders = [site[0] for site in sites]
        listed = group.all(tasks.list_files, checkpoints, ranks=site_leaders, stage=_PREPARING)
        shares: dict[int, list[str]] = {rank: [] for rank in range(group.ranks)}
        for site, keys in zip(sites, listed, strict=True):
            # Each rank deletes the files that it will rewrite, since its host may cache old ones.
            writers = {file.name: rank for rank in site for file in self._saved_by(rank)}
            for place, key in enumerate(keys):
                shares[writers.get(key.partition("/")[2], site[place % len(site)])].append(key)
        found = group.all(
            tasks.prove, records, per_rank_args=lambda rank: [shares[rank]], stage=_PREPARING
        )
        if foreign := [key for each in found for key, f in each.items() if f and not f.ours]:
            names = {file.name for rank in range(group.ranks) for file in self._saved_by(rank)}
            names.update([MARKER_NAME], (index.name + UNFINISHED for index in self.layout.indexes))
            if in_the_way := sorted(key for key in foreign if key.partition("/")[2] in names):
                raise DatasetError(
                    f"{self._uri(in_the_way[0])} exists, and raydlio did not write it",
                    f"Move such files away ({len(in_the_way):,} in all), or use another folder.",
                )
        return [{key: f.size_bytes for key, f in each.items() if f and f.ours} for each in found]

    def _require_room(
        self, group: RankGroup, site: Sequence[int], old: Sequence[dict[str, int]], count: int
    ) -> None:
        each_bytes = sum(file.size_bytes for rank in site for file in self._saved_by(rank))
        host = f" on {group.host_of(site[0])}" if len(site) < group.ranks else ""
        need = (
            f"saving {counted(count, 'checkpoint')} of {format_bytes(each_bytes)} takes "
            f"{format_bytes(count * each_bytes)}"
        )
        require_room(
            group,
            self.location,
            count * each_bytes,
            lambda room: f"{need}, and {self.location}{host} has room for {room}",
            "Free some space, use another --checkpoint-folder, save fewer checkpoints, or "
            "shrink them for a trial with checkpoint.scale.",
            freed_bytes=sum(sum(old[rank].values()) for rank in site),
            rank=site[0],
        )

    def _find(
        self, group: RankGroup, name: str, marker: Marker | None, restore: Restore, stage: Progress
    ) -> Loadable:
        if marker and (differences := marker.differences(self.layout)):
            raise DatasetError(
                f"{self._uri(name)} has another layout: {'; '.join(differences)}", _SAME_SETTINGS
            )
        wanted = [{f"{name}/{n}": size for n, size in own.items()} for own in restore.tended]
        found = group.all(
            tasks.inspect, per_rank_args=lambda rank: [list(wanted[rank])], stage=stage
        )
        present = [file for each in found for file in each.values() if file]
        if not marker and (not present or any(file.ours for file in present)):
            state = "is unfinished: not every rank saved its part" if present else "is missing"
            raise DatasetError(
                f"the checkpoint {self._uri(name)} {state}",
                "Save it first, or load fewer with --num-checkpoints-read.",
            )
        sizes = {}
        for rank, own in enumerate(wanted):
            for key, size in own.items():
                # torch.save wraps the tensors in an archive, which adds a little.
                slack = 0 if marker else size // 100 + MIB
                file = found[rank][key]
                if not file or not size <= file.size_bytes <= size + slack:
                    host = group.host_of(rank)
                    state = f"has {file.size_bytes:,} bytes" if file else f"is missing on {host}"
                    raise DatasetError(
                        f"{self._uri(key)} {state}, where {size:,} bytes are expected",
                        f"{_SAME_SETTINGS} If you did, it is damaged: save it again.",
                    )
                sizes[key.partition("/")[2]] = file.size_bytes
        return Loadable(marker.seed if marker else None, sizes)

    def _uri(self, key: str) -> str:
        return join_key(self.location, key)
