"""argparse, with its complaints as raydlio's own errors."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

from raydlio.config.settings import ALIKE
from raydlio.errors import UsageError

Handler = Callable[[argparse.Namespace], int | None]

# The flags that may also stand before the command, and how many words each takes.
_ANYWHERE = {"--json": 1, "--address": 2, "-x": 2, "--env-file": 2, "--stall-timeout": 2}


class Parser(argparse.ArgumentParser):
    rewrite: Callable[[Sequence[str]], Sequence[str]] = list
    """Turns another tool's spellings into words that argparse reads."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break as soon as a flag is added.
        super().__init__(**{"allow_abbrev": False, **settings})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        return super().parse_known_args(args and self.rewrite(args), namespace)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"See `{self.prog} --help`.")

    def parse_words(self, words: Sequence[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(verb_first(words))
        if unknown:
            parser: Parser = getattr(arguments, "parser", self)
            word = unknown[0].partition("=")[0]  # What follows might be a secret.
            flags = {flag.lstrip("-"): flag for flag in parser._option_string_actions}
            near = difflib.get_close_matches(word.lstrip("-"), flags, 1, ALIKE)
            guess = f"; did you mean {flags[near[0]]}?" if near else ""
            parser.error(f"unknown argument {word}{guess}")
        return cast(argparse.Namespace, arguments)


def verb_first(words: Sequence[str]) -> Sequence[str]:
    """With the flags that stand before the verb moved behind it."""
    start = 0
    while start < len(words) and (flag := words[start].partition("=")[0]) in _ANYWHERE:
        start += _ANYWHERE[flag] if flag == words[start] else 1
    return [words[start], *words[:start], *words[start + 1 :]] if start < len(words) else words
