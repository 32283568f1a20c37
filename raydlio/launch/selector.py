"""`--node-selector`: the labels that a node must have, or must not have, to run ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from raydlio.errors import UsageError

Selector = str | Sequence[str] | Mapping[str, str]

_NAME = r"[a-zA-Z0-9](?:[a-zA-Z0-9_.-]{0,61}[a-zA-Z0-9])?"
_TERM = re.compile(rf"((?:[a-zA-Z0-9][\w.-]{{0,252}}/)?{_NAME})\s*(!=|=!|=)\s*({_NAME})", re.ASCII)
_HINT = "Write it as key=value or key!=value, with commas between several."


def parse_selector(selector: Selector | None) -> dict[str, str]:
    """In Ray's own form, where `!value` is any value but that one."""
    if isinstance(selector, Mapping):
        selector = [f"{key}={value}" for key, value in selector.items()]
    labels: dict[str, str] = {}
    for text in [selector] if isinstance(selector, str) else selector or ():
        for term in text.strip(", ").split(","):
            if not (match := _TERM.fullmatch(term.strip())):
                raise UsageError(f"--node-selector has {term[:80]!r}, which is no label", _HINT)
            key, value = match[1], ("!" if "!" in match[2] else "") + match[3]
            if labels.setdefault(key, value) != value:
                raise UsageError(f"--node-selector names {key} twice", "Give each label once.")
    return labels


def matches(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    return all(
        (labels.get(key) == value.lstrip("!")) != value.startswith("!")
        for key, value in selector.items()
    )


def describe(selector: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}".replace("=!", "!=") for key, value in selector.items())
