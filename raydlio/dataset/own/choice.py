"""Which of a folder's files are the dataset: those that hold nine tenths of its training bytes.

An ending says only how to read a file. So a file that nothing here knows is never passed over for
a small one that is known.
"""

from __future__ import annotations

import bisect
import math
import os.path
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raydlio.config.schema import Dataset
from raydlio.config.workload import Workload
from raydlio.dataset.keys import SAMPLE_FILES, sorted_keys
from raydlio.dataset.own.catalog import EXAMPLES, Catalog, Entry, Group, Skipped, about
from raydlio.dataset.own.naming import (
    CONTAINERS,
    MEDIA_OF,
    METADATA,
    TEXT,
    TRAIN,
    UNSPLIT,
    pattern_of,
)
from raydlio.dataset.own.splits import Splits, files_in
from raydlio.dataset.sizes import common_folder
from raydlio.errors import DatasetError
from raydlio.formats.common.streams import has_generated_name
from raydlio.formats.registry import BUILT_IN
from raydlio.storage.base import join_key
from raydlio.units import MIB, counted, format_bytes

if TYPE_CHECKING:
    import pyarrow as pa

FILES = "files"
OTHER_DATA = "another format"
LEAST_SHARE = 0.9

_DESCRIPTION_BYTES = MIB  # Up to this, a few files of text beside the data only describe it.
_CONTAINER_BYTES = 32 * MIB  # A file of no known sort that is this large may hold many samples.
_MOST_CHOICES = 6
_USE_A_LOADER = "Measure it with the loader that your job uses: --loader MODULE:FUNCTION."


@dataclass(frozen=True)
class Choice:
    format: str
    splits: Splits
    catalog: Catalog

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of `dataset` that an index states."""
        groups = self.splits.groups(self.splits.names)
        return {key: value for group in groups for key, value in (group.settings or {}).items()}

    def keys(self, splits: Iterable[str]) -> pa.Array:
        arrays = [group.keys for group in self.splits.groups(splits)]
        return arrays[0] if len(arrays) == 1 else sorted_keys(arrays)

    def entries(self, keys: pa.Array, dataset: Dataset) -> list[Entry] | None:
        """None unless an index of this format gives the count of every one of these files."""
        groups = self.splits.groups(self.splits.names)
        index = next((g.entries for g in groups if g.entries and g.format == self.format), None)
        entries = [index.get(key, Entry()) for key in keys.to_pylist()] if index else []
        if dataset.record_dims:
            window = math.prod(dataset.record_dims)
            entries = [e if e.tokens is None else Entry(e.tokens // window) for e in entries]
        return entries if entries and all(each.samples is not None for each in entries) else None

    def left_out(self, splits: Iterable[str]) -> tuple[Skipped, ...]:
        """All files but those of these splits, by the reason, the most bytes first."""
        reasons: dict[str, list[Group]] = defaultdict(list)
        for split in set(self.splits.names) - set(splits):
            reason = "in no split" if split == UNSPLIT else f"{split} split"
            reasons[reason] = self.splits.groups([split])
        chosen = self.splits.groups(self.splits.names)
        for group in (group for group in self.catalog.groups if group not in chosen):
            reasons[METADATA if _describes(self.catalog, group) else OTHER_DATA].append(group)
        found = dict(self.catalog.skipped)
        for reason, groups in reasons.items():
            groups.sort(key=lambda group: -self.catalog.weigh([group]))
            examples = [key for group in groups for key in group.keys[:EXAMPLES].to_pylist()]
            more = found.get(reason) or Skipped(reason, 0, ())
            found[reason] = Skipped(
                reason,
                files_in(groups) + more.files,
                (*examples, *more.examples)[:EXAMPLES],
                None if more.files else self.catalog.weigh(groups),
            )
        return tuple(sorted(found.values(), key=lambda each: (-(each.bytes or 0), each.reason)))

    def left_out_share(self, splits: list[str]) -> float:
        """Of the bytes that are not held out, and do not just describe the data."""
        read, weigh = self.splits.groups(splits), self.catalog.weigh
        others = [
            group
            for group in self.catalog.groups
            if group not in read and group.label.split in (TRAIN, UNSPLIT)
            if not _describes(self.catalog, group)
        ]
        return weigh(others) / (weigh([*read, *others]) or 1) if others else 0.0


def choose(catalog: Catalog, workload: Workload, named: str | None) -> Choice | None:
    """None if no file could be data. A `named` format is the user's choice, and is not refused."""
    chooser = _Chooser(catalog, workload)
    groups = chooser.of_format(named) if named else chooser.by_bytes()
    if not groups:
        return None
    if table := next((group.table for group in groups if group.table), None):
        raise DatasetError(
            f"{chooser.place} holds a table in the {table} format. raydlio cannot tell its live "
            "files from those that later versions have superseded",
            _USE_A_LOADER,
        )
    return Choice(named or _format_of(groups), chooser.splits(groups), catalog)


class _Chooser:
    def __init__(self, catalog: Catalog, workload: Workload) -> None:
        self._catalog, self._workload = catalog, workload
        self.place = catalog.storage.uri(workload.dataset.file_pattern or "")

    def splits(self, groups: Sequence[Group]) -> Splits:
        return Splits(groups, self._workload.dataset, self.place)

    def by_bytes(self) -> list[Group]:
        rivals = self._rivals()
        sorts = self._sorts(rivals)
        if not sorts:
            return []
        splits = self.splits(best := sorts[0])
        if any(group.table for group in best):
            return best
        if not self._holds_most(best, sorts):
            raise self._several(sorts)
        read = splits.groups(splits.required_training())
        if self._workload.dataset.train_split == "auto":
            stray = [group for group in splits.groups([UNSPLIT]) if group not in read]
            if stray and not self._outweighs(read, [g for s in sorts for g in self._training(s)]):
                raise splits.error("has no clear training split: many files lie outside it")
        if _format_of(best) == FILES and _may_be_containers(self._catalog, read):
            raise DatasetError(
                f"{self.place} holds {self._sized(read)}. Each may hold many samples, in a format "
                "that raydlio does not read",
                f"{_USE_A_LOADER} If each file is one sample, add --params dataset.format=files. "
                "If only their ending is unusual, name their format there (docs/formats.md).",
            )
        return best

    def of_format(self, name: str) -> list[Group]:
        """The files with its endings. Where there are none, it wins over whatever they have."""
        workload, groups = self._workload, self._catalog.groups
        pool = [g for g in groups if g.format == name and not g.describes]
        if name == FILES and not pool:
            pool = [g for g in self._rivals() if not g.describes] or self._rivals()
        given = workload.overrides if workload.preset_name else workload.given_keys
        if not pool and "dataset.format" in given:
            others = [g for g in self._rivals() if not _is_generated(g)]
            return next(iter(self._sorts(others)), [])
        sorts = self._sorts(pool)
        return sorts[0] if sorts and self._holds_most(sorts[0], sorts) else pool

    def _rivals(self) -> list[Group]:
        """The groups whose bytes count. A description is data only where there is nothing else."""
        groups = self._catalog.groups
        return (
            [group for group in groups if not _describes(self._catalog, group)]
            or [group for group in groups if not group.describes]
            or (groups if self._workload.dataset.file_pattern else [])
        )

    def _sorts(self, groups: Sequence[Group]) -> list[list[Group]]:
        """The groups that could be one dataset, those with the most training bytes first."""
        sorts: list[list[Group]] = []
        for alike in _grouped(groups, _sort_of):
            copies = [group for group in alike if _is_packed_copy(group, alike)]
            mixed = _grouped(
                (group for group in alike if group not in copies),
                lambda group: (group.format or group.ending, group.may_be_labels),
            )
            if len(mixed) > 1:
                mixed.sort(key=self._catalog.weigh, reverse=True)
            strays = [each for each in mixed[1:] if self._is_stray(each, mixed[0])]
            sorts += [[g for each in mixed if each not in strays for g in each], *strays]
            sorts += [copies] if copies else []
        if len(sorts) > 1:
            sorts.sort(key=self._weight, reverse=True)
        return sorts

    def _is_stray(self, few: Sequence[Group], many: Sequence[Group]) -> bool:
        """Whether a few pictures, say, are a cover or masks, and not samples among the many."""
        if not self._outweighs(many, [*many, *few]):
            return False
        if few[0].may_be_labels:
            return True
        theirs = [key for group in few for key in group.sample()]
        series = {pattern_of(key) for group in many for key in group.sample()}
        if any(pattern_of(key) in series for key in theirs):
            return False
        is_beside = any(_has_neighbour(group, key) for group in many for key in theirs)
        return not (is_beside and 10 * files_in(few) >= files_in([*few, *many]))

    def _training(self, groups: Sequence[Group]) -> list[Group]:
        """Those that are not held out."""
        splits = self.splits(groups)
        wanted = splits.training()
        if self._workload.dataset.train_split == "auto" or not wanted:
            wanted = list({*wanted, UNSPLIT})
        return splits.groups(wanted)

    def _weight(self, groups: Sequence[Group]) -> float:
        """Held-out files count a little, so that a list of labels does not win over them."""
        weigh = self._catalog.weigh
        return weigh(self._training(groups)) or (1 - LEAST_SHARE) ** 2 * weigh(groups)

    def _holds_most(self, best: Sequence[Group], sorts: Sequence[Sequence[Group]]) -> bool:
        if len(sorts) == 1:
            return True
        is_list = best[0].describes and not self._workload.dataset.file_pattern
        return not is_list and self._weight(best) >= LEAST_SHARE * sum(map(self._weight, sorts))

    def _outweighs(self, part: Sequence[Group], whole: Sequence[Group]) -> bool:
        return self._catalog.weigh(part) >= LEAST_SHARE * self._catalog.weigh(whole)

    def _sized(self, groups: Sequence[Group]) -> str:
        files = files_in(groups)
        size = about(files) + format_bytes(self._catalog.weigh(groups))
        return f"{counted(files, 'file')}, {size}, such as {groups[0].example}"

    def _several(self, sorts: Sequence[Sequence[Group]]) -> DatasetError:
        formats = [_format_of(groups) for groups in sorts]
        lines = []
        for groups, name in zip(sorts[:_MOST_CHOICES], formats, strict=False):
            how = f"--params dataset.format={name}"
            if groups[0].table:
                how = f"--loader, for the {groups[0].table} table"
            elif name == FILES or formats.count(name) > 1 or groups[0].describes:
                how = f"--data-dir {shlex.quote(self._glob(groups))}"
            lines.append(f"\n  {how}  ({self._sized(self._training(groups) or groups)})")
        if formats.count(FILES) > 1 and not any(groups[0].table for groups in sorts):
            lines.append(f"\n  --params dataset.format={FILES}  (all of them, each file a sample)")
        return DatasetError(
            f"{self.place} holds {counted(len(sorts), 'format')}, and no one dataset among them "
            "has nine tenths of the bytes",
            f"Choose one, or give a subfolder:{''.join(lines)}",
        )

    def _glob(self, groups: Sequence[Group]) -> str:
        """One that matches these files, and few others."""
        keys = [key for group in groups for key in group.sample()]
        folder = common_folder(keys)
        parts = groups[0].ending.count(".") + 1
        endings = sorted({".".join(key.rpartition("/")[2].split(".")[-parts:]) for key in keys})
        name = f"*.{endings[0]}" if len(endings) == 1 else f"*.{{{','.join(endings)}}}"
        name = name if groups[0].ending.isascii() and groups[0].ending[:1].isalnum() else "*"
        pattern = keys[0] if files_in(groups) == 1 else os.path.join(folder, "**", name)
        return join_key(self._catalog.storage.root, pattern)


def _describes(catalog: Catalog, group: Group) -> bool:
    is_text = group.ending in TEXT and not group.format and len(group) <= SAMPLE_FILES
    return (group.describes or is_text) and catalog.weigh([group]) <= _DESCRIPTION_BYTES


def _is_generated(group: Group) -> bool:
    """Its ending is then its format's name, and no accident."""
    return group.ending in BUILT_IN and has_generated_name(group.example)


def _sort_of(group: Group) -> object:
    name = MEDIA_OF.get(group.ending) or group.format or group.ending
    return group.table or (name, group.describes, group.entries is None)


def _format_of(groups: Sequence[Group]) -> str:
    first, *others = {group.format for group in groups}
    return FILES if others or not first else first


def _may_be_containers(catalog: Catalog, groups: Sequence[Group]) -> bool:
    return any(
        group.ending in CONTAINERS or catalog.weigh([group]) >= _CONTAINER_BYTES * len(group)
        for group in groups
        if group.ending not in MEDIA_OF and not group.format
    )


def _is_packed_copy(group: Group, groups: Sequence[Group]) -> bool:
    """Whether its files have been unpacked beside them."""
    plain = [each for each in groups if each.ending == group.ending.rpartition(".")[0]]
    names = (key.rpartition(".")[0] for key in group.sample())
    return all(any(name in _next_to(each, name) for each in plain) for name in names)


def _has_neighbour(group: Group, key: str) -> bool:
    return any(each.rpartition("/")[0] == key.rpartition("/")[0] for each in _next_to(group, key))


def _next_to(group: Group, key: str) -> list[str]:
    """Its files just before and after this one by name, or that very file."""
    at = bisect.bisect(group.keys, key, key=lambda each: each.as_py())
    return list(group.keys[max(0, at - 1) : at + 1].to_pylist())


def _grouped(groups: Iterable[Group], by: Callable[[Group], object]) -> list[list[Group]]:
    found: dict[object, list[Group]] = defaultdict(list)
    for group in groups:
        found[by(group)].append(group)
    return list(found.values())
