"""What a sweep and a repeat add to the command of their runs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from raydlio.config.command_line import is_secret_value
from raydlio.config.masking import MASK, Hidden, has_secret_url
from raydlio.config.origin import absolute_place
from raydlio.config.parsing.scalars import plain
from raydlio.config.settings import Option
from raydlio.config.spelling import spelt
from raydlio.results.base import Record, RunResult
from raydlio.results.search import LimitSearch

_VALUE = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")  # A list or a mapping keeps its commas.
_OF_A_FLAG = (str, os.PathLike, int, float)
_OF_A_KEY = (*_OF_A_FLAG, list, tuple, dict, type(None))


def swept_values(text: str) -> list[str]:
    """Splits the text after `--sweep KEY=` into its values."""
    return [value.strip() for value in _VALUE.findall(text) if value.strip()]


def sweep_word(
    key: str, values: Sequence[Any], shown: Sequence[Any], options: Mapping[str, Option]
) -> str | Hidden | None:
    """None if no word gives these values. In `shown` the kind has masked its secrets."""
    values, option = list(map(plain, values)), options.get(key)
    if not all(isinstance(value, _OF_A_FLAG if option else _OF_A_KEY) for value in values):
        return None
    if option and option.is_place and key != "model":  # That may be a preset.
        values = list(map(absolute_place, values))
    texts = [spelt(key, value, options) for value in values]
    is_secret = option and any(is_secret_value(option, value) for value in values)
    if is_secret or MASK in str(shown) or any(map(has_secret_url, texts)):
        return Hidden(key, before=f"{key}=")
    return f"{key}={text}" if swept_values(text := ",".join(texts)) == texts else None


def repeating(results: Sequence[Record], times: int) -> str:
    """The command that makes so many runs like these."""
    commands = {result.command for result in results}
    if len(commands) != 1 or not (command := commands.pop()):
        return ""
    if isinstance(results[0], RunResult | LimitSearch) and command.split()[1] != "demo":
        return f"{command} --repeat {times}"
    return f"for run in $(seq {times}); do {command}; done"
