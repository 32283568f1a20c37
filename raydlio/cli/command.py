"""A command of `raydlio`. Its flags are built, and its modules imported, only when it is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from raydlio.config.flags import add_flags, add_json
from raydlio.config.parser import Handler, Parser
from raydlio.config.settings import Settings

Builder = Callable[[Parser], Handler]
"""Adds a command's flags to its parser, and returns the function that carries it out."""


class Task(Enum):
    """The headings of `raydlio --help`, in their order."""

    START = "start here"
    MEASURE = "measure one workload"
    PREPARE = "prepare data"
    READ = "read results"
    HOSTS = "use many hosts"
    ABOUT = "about raydlio"
    OTHER_TOOLS = "other tools' spellings"


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    """Empty for one that the help does not list."""
    task: Task
    build: Builder
    passes_words_on: bool = False
    """Whether another parser reads all that follows its name, `--help` too."""
    is_of_plug_in: bool = False


COMMANDS: dict[str, Command] = {}


def command(
    name: str, summary: str, task: Task, *, passes_words_on: bool = False
) -> Callable[[Builder], Builder]:
    def declare(build: Builder) -> Builder:
        COMMANDS[name] = Command(name, summary, task, build, passes_words_on)
        return build

    return declare


def add_settings(parser: Parser, *models: type[Settings]) -> None:
    add_flags(parser, *models)
    add_json(parser)
