"""Which split each group of files belongs to, and which splits a run trains on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import takewhile

from raydlio.config.schema import Dataset
from raydlio.dataset.own.catalog import Group
from raydlio.dataset.own.naming import MEDIA_OF, TRAIN, UNSPLIT, split_named
from raydlio.errors import DatasetError
from raydlio.units import counted

_MANY = 8  # Among this many folders or files that name no split, `test_tube` is just a name.


class Splits:
    def __init__(self, groups: Sequence[Group], dataset: Dataset, place: str) -> None:
        """`place` is the folder or the glob, as the user would write it."""
        self._dataset, self._place = dataset, place
        self._groups: dict[str, list[Group]] = {}
        unsplit = [group for group in groups if group.label.split == UNSPLIT]
        for group in sorted(groups, key=lambda group: group.label):
            alike = [other for other in groups if other.label == group.label]
            split = UNSPLIT if _is_coincidence(alike, unsplit) else group.label.split
            self._groups.setdefault(split, []).append(group)

    @property
    def names(self) -> list[str]:
        return list(self._groups)

    def groups(self, splits: Iterable[str]) -> list[Group]:
        return [group for split in splits for group in self._groups.get(split, ())]

    def training(self) -> list[str]:
        """Empty if there is no such split."""
        chosen = self._dataset.train_split
        if chosen == "all":
            return self.names
        # A user who names `val/` or `test-*` wants to read that split.
        pointed_at = split_named(self._dataset.file_pattern or self._place.rpartition("/")[2])
        usual = (TRAIN, UNSPLIT, pointed_at if len(self._groups) == 1 else None)
        wanted = usual if chosen == "auto" else (chosen,)
        return [split for split in wanted if split in self._groups][:1]

    def required_training(self) -> list[str]:
        if found := self.training():
            return found
        chosen = self._dataset.train_split
        raise self.error(f"has no {'training' if chosen == 'auto' else chosen} split")

    def error(self, problem: str) -> DatasetError:
        choices = {split: [split] for split in self.names if split != UNSPLIT} | {"all": self.names}
        lines = (
            f"\n  --params dataset.train_split={choice}  ({described(self.groups(each))})"
            for choice, each in choices.items()
        )
        examples = (groups[0].example for groups in self._groups.values())
        found = ", ".join(dict.fromkeys("".join(key.partition("/")[:2]) for key in examples))
        return DatasetError(
            f"{self._place} {problem}. It holds {found}",
            f"Give a glob or a subfolder, or choose what to train on:{''.join(lines)}",
        )


def files_in(groups: Iterable[Group]) -> int:
    return sum(map(len, groups))


def described(groups: Sequence[Group]) -> str:
    return f"{counted(files_in(groups), 'file')}, such as {groups[0].example}"


def _is_coincidence(labelled: Sequence[Group], unsplit: Sequence[Group]) -> bool:
    """Whether a split's word is only part of a class's or a sample's name."""
    (split, found_in), others = labelled[0].label, files_in(unsplit)
    if found_in == "file's name" and labelled[0].ending in MEDIA_OF:
        return others >= files_in(labelled)
    if found_in == "folder" or others <= files_in(labelled):
        return False
    sample = [key for group in unsplit for key in group.sample()]
    if found_in == "file's name":  # Shards are numbered, and samples may be named anything.
        is_sample = labelled[0].format in ("npy", "npz", "hdf5", "safetensors", None)
        if is_sample and others >= _MANY * files_in(labelled):
            return True
    if found_in == "folder's name" and _sibling_folders(labelled[0].example, sample) > 1:
        return True
    return split == TRAIN or len({key.rpartition("/")[0] for key in sample}) >= _MANY


def _sibling_folders(labelled: str, others: Iterable[str]) -> int:
    """Of the folder that has a split's word in its name. `mnist_test` has only `mnist`."""
    parents = list(takewhile(lambda name: not split_named(name), labelled.split("/")))
    paths = (key.split("/")[:-1] for key in others)
    depth = len(parents)
    return len({path[depth] for path in paths if len(path) > depth and path[:depth] == parents})
