"""A listing, sorted into formats and splits, and the choice of the training data among them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raydlio.config.schema import Dataset
from raydlio.dataset.keys import KeyCollector, sorted_keys
from raydlio.dataset.own.globs import is_glob, matcher
from raydlio.dataset.own.naming import TRAIN, UNSPLIT, Label, Naming, split_named
from raydlio.errors import DatasetError
from raydlio.formats.registry import format_class
from raydlio.rank.activity import Activity
from raydlio.storage.base import Storage
from raydlio.units import counted

if TYPE_CHECKING:
    import pyarrow as pa

_EXAMPLES = 3
_CLASS_FOLDERS = 8  # Among this many folders that name no split, `test_tube` is a class.


@dataclass(frozen=True)
class Skipped:
    reason: str
    files: int
    examples: tuple[str, ...]


def endings_of(formats: Iterable[str]) -> dict[str, str]:
    """The first format to claim an ending has it."""
    return {
        ending: name
        for name in reversed(list(formats))
        for ending in (name, *format_class(name).extensions)
    }


def listed(
    storage: Storage, pattern: str | None, activity: Activity, folder: str = ""
) -> Iterator[str]:
    """The keys that match. A pattern without wildcards is one file, which needs no listing."""
    if pattern and not is_glob(pattern):
        yield from [pattern] if storage.size(pattern) is not None else []
        return
    matches = matcher(pattern) if pattern else None
    for key in storage.list(folder):
        activity.done += 1
        if not matches or matches(key):
            yield key


class Catalog:
    def __init__(
        self, keys: Iterable[str], endings: Mapping[str, str], dataset: Dataset, place: str
    ) -> None:
        """`place` is the folder or the glob, as the user would write it."""
        self._dataset, self.place = dataset, place
        self._skipped: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)
        formats = set(endings.values())
        naming = Naming(
            endings, min(formats) if len(formats) == 1 else "tfrecord", dataset.file_prefix
        )
        groups: dict[tuple[str, Label], KeyCollector] = defaultdict(KeyCollector)
        folders: set[str] = set()
        for key in keys:
            found = naming.classify(key)
            if isinstance(found, str):
                self._skip(found, 1, key)
                continue
            groups[found].add(key)
            if len(folders) < _CLASS_FOLDERS and found[1].split == UNSPLIT:
                folders.add(key.rpartition("/")[0])
        self._groups: dict[str, dict[str, list[KeyCollector]]] = {}
        for (name, label), group in sorted(groups.items()):
            unsplit = len(groups.get((name, Label(UNSPLIT, True)), ()))
            may_be_a_class = label.split == TRAIN or len(folders) == _CLASS_FOLDERS
            is_coincidence = not label.certain and may_be_a_class and unsplit > len(group)
            split = UNSPLIT if is_coincidence else label.split
            self._groups.setdefault(name, {}).setdefault(split, []).append(group)

    def splits(self, name: str) -> dict[str, int]:
        """The number of files in each split of this format."""
        groups = self._groups.get(name, {})
        return {split: sum(map(len, each)) for split, each in groups.items()}

    def keys(self, name: str, splits: Iterable[str]) -> pa.Array:
        groups = self._groups.get(name, {})
        return sorted_keys(group for split in splits for group in groups.get(split, ()))

    def skipped(self) -> tuple[Skipped, ...]:
        return tuple(
            Skipped(reason, files, tuple(self._examples[reason]))
            for reason, files in self._skipped.most_common()
        )

    def only_format(self) -> str:
        """Files of another format are skipped where only one format has a training split."""
        if not self._groups:
            raise self.nothing_found("no file of a format that raydlio reads")
        names = [name for name, splits in self._groups.items() if {TRAIN, UNSPLIT} & set(splits)]
        in_folders = [
            name
            for name in names
            if any("/" in group.example for group in self._groups[name].get(TRAIN, ()))
        ]
        if len(names := in_folders or names or list(self._groups)) > 1:
            choices = (
                f"\n  --params dataset.format={name}  ({self._described(name, self.splits(name))})"
                for name in names
            )
            raise DatasetError(
                f"{self.place} holds {len(names)} formats",
                f"Give a glob or a subfolder, or choose one:{''.join(choices)}",
            )
        for other in set(self._groups) - set(names):
            for group in (each for split in self._groups[other].values() for each in split):
                self._skip("another format", len(group), group.example)
        return names[0]

    def training_splits(self, name: str, *, strict: bool = False) -> list[str]:
        """Empty if the format has no files. `strict` refuses a minority `train` split."""
        splits, chosen = self.splits(name), self._dataset.train_split
        if chosen == "all" or not splits:
            return list(splits)
        if chosen != "auto":
            if chosen in splits:
                return [chosen]
            raise self._split_error(name, f"has no {chosen} split")
        if strict and set(splits) == {TRAIN, UNSPLIT} and splits[UNSPLIT] > splits[TRAIN]:
            raise self._split_error(name, "has no clear training split: most files lie outside it")
        # A user who names `val/` or `test-*` wants to read that split.
        pointed_at = self._dataset.file_pattern or self.place.rpartition("/")[2]
        for split in (TRAIN, UNSPLIT, split_named(pointed_at) if len(splits) == 1 else None):
            if split in splits:
                return [split]
        raise self._split_error(name, "has no training split")

    def nothing_found(self, what: str) -> DatasetError:
        seen = [key for each in self.skipped() for key in each.examples]
        if not seen:
            return DatasetError(f"{self.place} has {what}", "Check the folder or the glob.")
        return DatasetError(
            f"{self.place} has {what}, among {counted(self._skipped.total(), 'file')} such as "
            + ", ".join(seen[:_EXAMPLES]),
            "Check the folder, and the endings that each format takes in docs/formats.md.",
        )

    def _split_error(self, name: str, problem: str) -> DatasetError:
        splits = self.splits(name)
        choices = {split: [split] for split in splits if split != UNSPLIT} | {"all": list(splits)}
        lines = (
            f"\n  --params dataset.train_split={choice}  ({self._described(name, each)})"
            for choice, each in choices.items()
        )
        examples = (self._groups[name][split][0].example for split in splits)
        found = ", ".join(dict.fromkeys("".join(key.partition("/")[:2]) for key in examples))
        return DatasetError(
            f"{self.place} {problem}. It holds {found}",
            f"Give a glob or a subfolder, or choose what to train on:{''.join(lines)}",
        )

    def _described(self, name: str, splits: Iterable[str]) -> str:
        groups = [group for split in splits for group in self._groups[name][split]]
        return f"{counted(sum(map(len, groups)), 'file')}, such as {groups[0].example}"

    def _skip(self, reason: str, files: int, key: str) -> None:
        self._skipped[reason] += files
        if len(examples := self._examples[reason]) < _EXAMPLES:
            examples.append(key.encode(errors="replace").decode())
