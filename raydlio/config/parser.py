"""argparse, with its complaints as raydlio's own errors."""

from __future__ import annotations

import argparse
import difflib
import sys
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

    _rare: Sequence[argparse.Action] = ()
    _about_rare = ""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break as soon as a flag is added.
        super().__init__(**{"allow_abbrev": False, **settings})

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        return super().parse_known_args(args and self.rewrite(args), namespace)

    def keep_for_help_all(self, rare: Sequence[argparse.Action], about: str) -> None:
        """Leaves these commands or flags out of `--help`, which then ends with `about`."""
        self._rare, self._about_rare = rare, about
        self.add_argument("--help-all", action=_HelpAll, dest="help", help="show the whole help")

    def format_help(self, *, whole: bool = False) -> str:
        if whole or not self._rare:
            return super().format_help()
        helps, epilog = [action.help for action in self._rare], self.epilog
        try:
            for action in self._rare:
                action.help = argparse.SUPPRESS
            self.epilog = f"{self._about_rare} {epilog or ''}"
            return super().format_help()
        finally:
            for action, text in zip(self._rare, helps, strict=True):
                action.help = text
            self.epilog = epilog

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


class _HelpAll(argparse._HelpAction):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        parser._print_message(parser.format_help(whole=True), sys.stdout)
        parser.exit()


def verb_first(words: Sequence[str]) -> Sequence[str]:
    """With the flags that stand before the verb moved behind it."""
    start = 0
    while start < len(words) and (flag := words[start].partition("=")[0]) in _ANYWHERE:
        start += _ANYWHERE[flag] if flag == words[start] else 1
    return [words[start], *words[:start], *words[start + 1 :]] if start < len(words) else words
