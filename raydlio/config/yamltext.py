"""YAML with every scalar kept as text, every key's line known, and the work bounded.

The key that receives a value decides its type. YAML's own guesses would turn `off` into false and
`007` into 7, and would leave `1e4` as text.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from raydlio.errors import ConfigError

DEEPEST = 20
MOST_VALUES = 100_000

_NULLS = ("", "~", "null", "Null", "NULL")
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class LocatedMap(dict[str, Any]):
    """A mapping from a file. `where` gives the file and line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.where: dict[str, str] = {}


def parse_yaml(text: str, source: str) -> Any:
    """Lists, `LocatedMap`s, text and None."""
    # Text pasted from a page has no-break spaces and stray tabs, which YAML takes for content.
    text = "\n".join(line.rstrip() for line in text.replace("\xa0", " ").split("\n"))
    try:
        return _Builder(yaml.parse(text, _LOADER), source).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except (yaml.YAMLError, UnicodeError):
        raise ConfigError(
            f"{source} has a character that YAML does not allow", "Save it as plain UTF-8 text."
        ) from None


def parse_inline(text: str) -> Any:
    """A list or map on a command line, where Hydra needs no space after a colon."""
    if "{" in text:
        text = re.sub(r"([{,]\s*\w+):(?!//)", r"\1: ", text)
    return parse_yaml(text, "the value")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> ConfigError:
    # PyYAML's own message quotes the line, which may hold a secret.
    lines = text.split("\n")
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    where = f"{source}, line {index + 1}"
    if re.match(r" *\t", lines[index]):
        return ConfigError(f"{where}: a tab in the indentation", "Indent YAML with spaces.")
    if lines[index].startswith("```"):
        return ConfigError(f"{where}: a Markdown fence", "Remove the lines that begin with ```.")
    cause = error.problem
    if error.context_mark and error.context_mark.line != index:
        cause = f"{cause}, {error.context} from line {error.context_mark.line + 1}"
    return ConfigError(
        f"{where}: not valid YAML: {cause}",
        "Check the indentation, the quotes, and that a space follows each colon.",
    )


class _Builder:
    """Builds from the parser's events, so that a limit stops the parse where it is passed."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        # Both count what aliases expand to.
        self._values = 0
        self._deepest = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._node(event, 0)) is not None:
                if found is not None:
                    raise self._error(event, "a second YAML document", "Keep one in each file.")
                found = value
        return found

    def _where(self, event: Any) -> str:
        return f"{self._source}, line {event.start_mark.line + 1}"

    def _error(self, event: Any, cause: str, hint: str) -> ConfigError:
        return ConfigError(f"{self._where(event)}: {cause}", hint)

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > DEEPEST:
            raise self._error(event, f"nested over {DEEPEST} deep", "A workload needs 5 levels.")
        if self._values > MOST_VALUES:
            cause = f"over {MOST_VALUES:,} values, counting what aliases repeat"
            raise self._error(event, cause, "Check that the file is a workload.")

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                cause = "an alias with no finished anchor before it"
                raise self._error(event, cause, "Put quotes around a value that begins with *.")
            value, values, height = self._anchors[event.anchor]
            self._count(event, values, depth + height)
            return value
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise self._error(event, "a YAML tag", "Put quotes around a value that begins with !.")
        values_before, deepest_before, self._deepest = self._values, self._deepest, depth
        self._count(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._node(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> LocatedMap:
        mapping = LocatedMap()
        for event in self._children():
            key, value = self._node(event, depth), self._node(next(self._events), depth)
            if not isinstance(key, str):
                raise self._error(event, "a key that is not a name", "Write `name: value`.")
            if key in mapping:
                first = mapping.where[key].rpartition(", ")[2]
                raise self._error(event, f"{key} is given twice, first on {first}", "Keep one.")
            mapping[key], mapping.where[key] = value, self._where(event)
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, LocatedMap):
                where = mapping.where["<<"]
                raise ConfigError(f"{where}: << merges only maps", "Write `<<: *anchor`.")
            for key in [key for key in other if key not in mapping]:
                mapping[key], mapping.where[key] = other[key], other.where[key]
        return mapping
