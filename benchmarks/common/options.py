"""A benchmark's options, read from its signature.

    def measure(*, rounds: Annotated[int, "for each size", AtLeast(2)] = 11): ...

A type is `int`, `float`, `str`, `bool`, `Path`, a `Literal`, or a `Sequence` of one of those. A
number must be above 0, unless `AtLeast` says otherwise.
"""

import inspect
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin, get_type_hints

from raydlio.units import format_bytes


class Refused(Exception):
    """A benchmark cannot start: an option is wrong, or something that it needs is missing."""


@dataclass(frozen=True)
class AtLeast:
    least: int


class Uri(str):
    """An object store's prefix. Like a path, it is left out of the record."""


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str
    kind: type
    default: object
    is_list: bool
    choices: tuple
    least: int | None
    help: str

    @property
    def flag(self):
        return flag_of(self.name)

    @property
    def is_required(self):
        return self.default is inspect.Parameter.empty

    def add_to(self, group):
        notes = [self.help, ", ".join(self.choices)]
        if self.is_required:
            notes.append("required")
        elif self.default is not None and self.kind is not bool and self.default != self.choices:
            values = self.default if self.is_list else [self.default]
            notes.append(f"default: {' '.join(map(str, values))}")
        text = "; ".join(filter(None, notes)).replace("%", "%%")
        if self.kind is bool:
            group.add_argument(self.flag, action="store_const", const=[], help=text)
        else:
            metavar = {Path: "PATH", Uri: "URI", str: "NAME"}.get(self.kind, "N")
            group.add_argument(
                self.flag, nargs="+" if self.is_list else 1, metavar=metavar, help=text
            )

    def convert(self, words):
        if self.kind is bool:
            return True
        values = [self._convert_one(word) for word in words]
        if self.is_list:
            return list(dict.fromkeys(values))
        if len(values) > 1:
            raise Refused(f"{self.flag} takes one value")
        return values[0]

    def _convert_one(self, word):
        if self.choices and word not in self.choices:
            raise Refused(f"{self.flag} must be one of {', '.join(self.choices)}, not {word!r}")
        if self.kind is Path:
            return Path(word).absolute()
        if self.kind not in (int, float):
            return self.kind(word)
        try:
            number = self.kind(word)
        except ValueError:
            number = math.nan
        if (number > 0 if self.least is None else number >= self.least) and number < math.inf:
            return number
        noun = "a whole number" if self.kind is int else "a number"
        bound = "above 0" if self.least is None else f"of at least {self.least}"
        raise Refused(f"{self.flag} must be {noun} {bound}, not {word!r}")


def flag_of(name):
    return f"--{name.replace('_', '-')}"


def options_of(benchmark):
    hints = get_type_hints(benchmark, include_extras=True)
    parameters = inspect.signature(benchmark).parameters
    return [_option(name, hints[name], each.default) for name, each in parameters.items()]


def _option(name, kind, default):
    kind, *extras = get_args(kind) if get_origin(kind) is Annotated else [kind]
    if get_origin(kind) in (Union, UnionType):  # X | None
        kind = get_args(kind)[0]
    if is_list := get_origin(kind) is Sequence:
        (kind,) = get_args(kind)
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    return Option(
        name=name,
        kind=str if choices else kind,
        default=default,
        is_list=is_list,
        choices=choices,
        least=next((each.least for each in extras if isinstance(each, AtLeast)), None),
        help=next((each for each in extras if isinstance(each, str)), ""),
    )


def require_programs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        raise Refused(f"install {' and '.join(missing)} first")


def require_in_venv(venv, program, flag):
    if not venv or not shutil.which(program, path=venv / "bin"):
        raise Refused(f"{flag} must name a virtual environment with bin/{program}")


def require_space(folder, size_bytes):
    if not folder.is_dir():
        raise Refused(f"{folder} is not a folder")
    if shutil.disk_usage(folder).free < size_bytes:
        raise Refused(f"{folder} needs {format_bytes(size_bytes)} free")
