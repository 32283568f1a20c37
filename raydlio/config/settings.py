"""Settings, declared once.

A field of a `Settings` class is a flag, a keyword, a key of a job file and a row of the manual's
reference. Its annotation gives its range and its unit, so all of them accept the same values.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import os
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass
from numbers import Real
from types import NoneType, UnionType
from typing import Any, ClassVar, ParamSpec, Self, TypeVar, Union, dataclass_transform

from raydlio.config import origin
from raydlio.config.parsing.scalars import base_and_marks, is_scalar, read_scalar, shown
from raydlio.errors import SettingError, UsageError

Keywords = ParamSpec("Keywords")
SettingsT = TypeVar("SettingsT", bound="Settings")
Value = TypeVar("Value")

ALIKE = 0.7
"""How close a name must be to be suggested. At difflib's own 0.6, `repeat` is taken for `rate`."""

_DECLARED: dict[type, dict[str, Option]] = {}


@dataclass(frozen=True, kw_only=True)
class Option:
    """All that is known of one setting."""

    name: str
    hint: Any
    default: Any
    """`MISSING` if the setting must be given."""
    help: str
    group: str
    flags: tuple[str, ...]
    """The first is the one that messages use. Empty for a setting that only Python can give."""
    is_positional: bool
    is_shared: bool
    """Whether all runs of a study have the same value, so that no job or sweep may set it."""
    is_rare: bool
    """Whether `--help` leaves it to `--help-all`."""
    key: str
    """The workload key that it is short for. That of a switch is `KEY=VALUE`."""
    argparse: Mapping[str, Any]

    @property
    def label(self) -> str:
        return self.flags[0] if self.flags and not self.is_positional else self.name

    @property
    def types(self) -> tuple[Any, ...]:
        """The members of its annotation, without None."""
        is_union = typing.get_origin(self.hint) in (Union, UnionType)
        members = typing.get_args(self.hint) if is_union else (self.hint,)
        return tuple(member for member in members if member is not NoneType)

    @property
    def is_place(self) -> bool:
        """Whether it is a path, or a URI."""
        return any((typing.get_origin(each) or each) is os.PathLike for each in self.types)

    @property
    def scalar(self) -> Any:
        """Its type if it is one number, switch or choice, and otherwise None."""
        return self.types[0] if len(self.types) == 1 and is_scalar(self.types[0]) else None

    def read(self, value: Any) -> Any:
        """The value, typed. Raises `SettingError`."""
        if self.scalar:
            return read_value(self.scalar, value, self.label, self.name)
        classes = tuple(typing.get_origin(each) or each for each in self.types)
        if Sequence in classes and isinstance(value, list | tuple):
            return [str(each) for each in value]
        if Any in classes or (isinstance(value, classes) and not isinstance(value, bytes)):
            return value
        if str in classes and isinstance(value, Real) and not isinstance(value, bool):
            return str(value)  # As YAML reads `name: 7`.
        wanted = "text" if {str, Sequence} & {*classes} else f"of type {classes[0].__name__}"
        raise SettingError(self.name, f"{self.label} must be {wanted}, not {shown(value)}")


def read_value(hint: Any, value: Any, label: str, name: str = "") -> Any:
    """One number, switch or choice. `label` is what a refusal calls it."""
    try:
        typed = read_scalar(hint, value)
    except ValueError as wanted:
        raise SettingError(name, f"{label} must be {wanted}, not {shown(value)}") from None
    return float(typed) if base_and_marks(hint)[0] is float else typed


def option(
    help: str,
    *,
    default: Any = MISSING,
    default_factory: Any = MISSING,
    kw_only: bool = True,
    flags: str = "--*",
    shared: bool = False,
    rare: bool = False,
    key: str = "",
    **argparse: Any,
) -> Any:
    """Declares a setting. In `flags`, `--*` stands for the flag that has the setting's name.

    With `kw_only=False` it is positional. Further keywords, such as `metavar`, go to argparse.
    """
    metadata = {
        "help": help,
        "flags": flags,
        "shared": shared,
        "rare": rare,
        "key": key,
        "argparse": argparse,
    }
    return dataclasses.field(
        default=default, default_factory=default_factory, kw_only=kw_only, metadata=metadata
    )


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(option,))
class Settings:
    """Subclasses are frozen dataclasses, and check their values when they are made.

    None stands for a setting's default, since scripts pass on flags that they were not given.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _group: ClassVar[str]

    left_out: ClassVar[Mapping[str, str]] = {}
    """Inherited settings that users cannot give here, each with what to do instead."""

    def __init_subclass__(cls, group: str = "settings") -> None:
        """`group` is the heading of the class's own settings in `--help`."""
        cls._group = group
        for name in inspect.get_annotations(cls):
            if inspect.isroutine(getattr(super(cls, cls), name, None)):
                raise TypeError(f"{cls.__name__}.{name} would hide a method; give it another name")
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)  # A repr might leak.

    def __post_init__(self) -> None:
        for name, each in _declared(type(self)).items():
            value = getattr(self, name)
            if value is None and each.default is MISSING:
                raise SettingError(name, f"{each.label} is missing", f"Give {each.help}.")
            if value is None or value is each.default:
                value = each.default() if callable(each.default) else each.default
            else:
                value = each.read(value)
            object.__setattr__(self, name, value)
        self.check()

    def check(self) -> None:
        """Refuses settings that do not go together. An override calls this one too."""

    @classmethod
    def options(cls) -> dict[str, Option]:
        """The class's own first, then those of its bases."""
        return {name: each for name, each in _declared(cls).items() if name not in cls.left_out}

    @classmethod
    def from_user(cls, given: Mapping[str, Any], owner: str) -> Self:
        """From a user's words. `owner` is what a refusal calls these settings."""
        options = cls.options()
        for name, value in given.items():
            if name in cls.left_out and value is not None:
                label = _declared(cls)[name].label
                raise SettingError(name, f"{label} does not apply to {owner}", cls.left_out[name])
            if name not in _declared(cls):
                raise SettingError(name, f"{owner} has no setting {name}", nearest(name, options))
        return cls(**{name: given.get(name) for name in options})

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """From those of the values that are settings of this class."""
        return cls(**{name: given.get(name) for name in cls.options()})

    def as_keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.options()}

    def for_command(self) -> dict[str, Any]:
        """Its values for the command that repeats the job, with paths made absolute.

        An override turns what only Python can give into words, and hides secrets.
        """
        values = self.as_keywords()
        for name, each in self.options().items():
            if each.is_place and isinstance(values[name], str | os.PathLike):
                values[name] = origin.absolute_place(values[name])
        return values


def nearest(name: str, known: Collection[str]) -> str:
    """The hint for a name that is none of these."""
    near = difflib.get_close_matches(name, known, 1, ALIKE)
    return f"Did you mean {near[0]}?" if near else f"It takes: {', '.join(known)}."


def verb(
    model: Callable[Keywords, SettingsT],
) -> Callable[[Callable[[SettingsT], Value]], Callable[Keywords, Value]]:
    """Turns a function of settings into a function of their keywords, also for type checkers."""
    settings = typing.cast("type[SettingsT]", model)

    def decorate(function: Callable[[SettingsT], Value]) -> Callable[Keywords, Value]:
        whole = inspect.signature(settings)
        own = [each for each in whole.parameters.values() if each.name not in settings.left_out]

        @functools.wraps(function)
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Value:
            owner = f"{function.__name__}()"
            try:
                given = whole.bind_partial(*arguments).arguments
            except TypeError as error:
                raise UsageError(f"{owner}: {error}", f"See help({function.__name__}).") from None
            if twice := given.keys() & keywords:
                raise UsageError(f"{owner} is given {twice.pop()} twice", "Leave one out.")
            return function(settings.from_user(given | keywords, owner))

        fields = settings.__dataclass_fields__
        listed = (f"    {each.name}: {fields[each.name].metadata.get('help', '')}" for each in own)
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Settings:", *listed])
        returned = inspect.signature(function).return_annotation
        vars(call)["__signature__"] = inspect.Signature(own, return_annotation=returned)
        return call

    return decorate


def _declared(cls: type[Settings]) -> dict[str, Option]:
    """Those that are left out too. It is worked out at first use, when all names are defined."""
    if cls in _DECLARED:
        return _DECLARED[cls]
    hints, found = typing.get_type_hints(cls, include_extras=True), dict[str, Option]()
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for owner in (base for base in cls.__mro__ if issubclass(base, Settings)):
        for name in inspect.get_annotations(owner):
            if name in fields and name not in found:
                found[name] = _option_of(fields[name], hints[name], owner._group)
    return _DECLARED.setdefault(cls, found)


def flags_of(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    name = field.name.replace("_", "-")
    own_flag = f"--no-{name}" if field.default is True else f"--{name}"
    return tuple(field.metadata.get("flags", "--*").replace("--*", own_flag).split())


def _option_of(field: dataclasses.Field[Any], hint: Any, group: str) -> Option:
    stated = field.metadata
    return Option(
        name=field.name,
        hint=hint,
        default=field.default if field.default_factory is MISSING else field.default_factory,
        help=stated.get("help", field.name.replace("_", " ")),
        group=group,
        flags=flags_of(field),
        is_positional=not field.kw_only,
        is_shared=stated.get("shared", False),
        is_rare=stated.get("rare", False),
        key=stated.get("key", ""),
        argparse=stated.get("argparse", {}),
    )
