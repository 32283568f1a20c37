"""A listing, sorted into groups of files that share an ending and a split."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from raydlio.dataset.keys import SAMPLE_FILES, KeyCollector, sorted_keys, spaced
from raydlio.dataset.own.globs import is_glob, matcher
from raydlio.dataset.own.naming import MARKER_ENDINGS, MEDIA_OF, Label, Name, Naming, is_marker
from raydlio.dataset.sizes import MOST_SIZED_FILES, listed_sizes
from raydlio.formats.registry import format_class
from raydlio.rank.activity import Activity
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Storage

if TYPE_CHECKING:
    import pyarrow as pa

EXAMPLES = 3
_MOST_GROUPS = 256  # Where names end in random letters, the further ones count as having no ending.


@dataclass(frozen=True)
class Skipped:
    reason: str
    files: int
    examples: tuple[str, ...]
    bytes: int | None = None
    """Perhaps estimated, for over 32 files of one ending. None for files that cannot be data."""


class Entry(NamedTuple):
    """What an index says of a file."""

    samples: int | None = None
    size_bytes: int | None = None
    tokens: int | None = None
    """In place of `samples`, where the loader cuts them from the tokens."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    keys: pa.Array
    """Sorted, and never empty."""
    ending: str
    label: Label
    describes: bool = False
    may_be_labels: bool = False
    format: str | None = None
    entries: Mapping[str, Entry] | None = None
    """Of at least these files, if an index names them."""
    settings: Mapping[str, Any] | None = None
    """The keys of `dataset` that their index states."""
    table: str = ""
    """The sort of table that they lie in, if its live files cannot be told."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def example(self) -> str:
        return str(self.keys[0].as_py())

    def sample(self) -> list[str]:
        return list(self.keys.take(spaced(len(self), SAMPLE_FILES)).to_pylist())

    def of(self, keys: list[str], **changes: Any) -> list[Group]:
        """A group of only these keys, if there are any."""
        import pyarrow as pa

        return [replace(self, keys=pa.array(keys, pa.large_string()), **changes)] if keys else []


def about(files: int) -> str:
    """What goes before the bytes of so many files."""
    return "about " * (files > SAMPLE_FILES)


def endings_of(formats: Iterable[str]) -> dict[str, str]:
    """The first format to claim an ending has it."""
    return {
        ending: name
        for name in reversed(list(formats))
        for ending in (name, *format_class(name).extensions)
    }


def listed(
    storage: Storage,
    pattern: str | None,
    activity: Activity,
    folder: str = "",
    markers: list[str] | None = None,
) -> Iterator[str]:
    """The keys that match. A pattern without wildcards is one file, which needs no listing.

    `markers` gets the keys of possible indexes and table logs, whether they match or not.
    """
    if pattern and not is_glob(pattern):
        yield from [pattern] if storage.size(pattern) is not None else []
        return
    matches = matcher(pattern) if pattern else None
    for key in storage.list(folder):
        activity.done += 1
        if markers is not None and key.endswith(MARKER_ENDINGS) and is_marker(key):
            markers.append(key)
        if not matches or matches(key):
            yield key


class Catalog:
    def __init__(
        self, storage: Storage, activity: Activity, endings: Mapping[str, str], prefix: str
    ) -> None:
        """`endings` leads to formats, and `prefix` begins the names of generated files."""
        self.storage, self.activity = storage, activity
        self._endings, self._naming = endings, Naming(endings, prefix)
        self.groups: list[Group] = []
        self.markers: list[str] = []
        self.skipped: dict[str, Skipped] = {}
        """The files that cannot be data, by the reason."""
        self._found: dict[Name, KeyCollector] = defaultdict(KeyCollector)
        self._weights: dict[Group, int] = {}

    def list_files(self, pattern: str | None, folder: str) -> None:
        found = self._found
        for key in listed(self.storage, pattern, self.activity, folder, self.markers):
            if isinstance(name := self._naming.classify(key), str):
                self.skip(name, key)
                continue
            if len(found) >= _MOST_GROUPS and name not in found:
                is_known = name.ending in self._endings or name.ending in MEDIA_OF
                name = name if is_known else name._replace(ending="")
            found[name].add(key)

    def sort(self) -> None:
        for name in sorted(self._found):
            keys = sorted_keys(self._found.pop(name).chunks())
            known = self._endings.get(name.ending)
            self.groups.append(Group(keys=keys, format=known, **name._asdict()))

    def skip(self, reason: str, key: str) -> None:
        before = self.skipped.get(reason) or Skipped(reason, 0, ())
        examples = (*before.examples, key.encode(errors="replace").decode())[:EXAMPLES]
        self.skipped[reason] = Skipped(reason, before.files + 1, examples)

    def weigh(self, groups: Iterable[Group]) -> int:
        """Their bytes: by their index or the listing, or else from a small sample of each."""
        total = 0
        for group in groups:
            if group not in self._weights:
                self._weights[group] = self._bytes_of(group)
            total += self._weights[group]
        return total

    def _bytes_of(self, group: Group) -> int:
        if group.entries and group.entries[group.example].size_bytes is not None:
            return sum(group.entries[key].size_bytes or 0 for key in group.keys.to_pylist())
        if SAMPLE_FILES < len(group) <= MOST_SIZED_FILES:
            known = listed_sizes(self.storage, self.activity, group.keys.to_pylist())
            if known is not None:
                return int(known.sum())
        sizes: list[int] = []

        def look(key: str, lane: Lane) -> None:
            sizes.append(self.storage.size(key) or 0)

        for_each(group.sample(), look, self.activity)
        return round(fmean(sizes) * len(group))
