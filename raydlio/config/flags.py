"""The flags of a `Settings` class, and the values that a command line gave them."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import MISSING
from typing import Any, get_args

from raydlio.config.parsing.scalars import base_and_marks
from raydlio.config.settings import Option, Settings
from raydlio.config.value_types import Time, Unit
from raydlio.units import spell_seconds


def add_flags(
    parser: ArgumentParser,
    *models: type[Settings],
    only: Collection[str] | None = None,
    hidden: bool = False,
) -> None:
    """Where several models have a setting of one name, they share its flag."""
    by_name: dict[str, dict[str, Option]] = {}
    for each in (each for model in models for each in model.options().values()):
        if each.flags and (only is None or each.name in only):
            by_name.setdefault(each.name, {}).setdefault(each.help, each)
    # The cluster's come last, since every command has them.
    for first, *others in sorted(map(list, map(dict.values, by_name.values())), key=_is_general):
        keywords = _keywords(first)
        if others:  # Its range is checked once the kind is known.
            keywords = {k: v for k, v in keywords.items() if k not in ("type", "choices")}
            choices = [_keywords(each).get("choices") for each in (first, *others)]
            if all(choices):
                keywords["choices"] = list(dict.fromkeys(c for own in choices for c in own or ()))
            helps = (f"{each.group}: {_keywords(each)['help']}" for each in (first, *others))
            keywords["help"] = ". ".join(helps)
        keywords |= {"help": SUPPRESS} if hidden else {}
        if first.is_positional:
            action = parser.add_argument(first.name, **keywords)
        elif free := [flag for flag in first.flags if flag not in parser._option_string_actions]:
            action = _group(parser, first.group).add_argument(*free, dest=first.name, **keywords)
        else:  # Another kind's setting has its flags.
            continue
        vars(action)["option"] = first


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def given_flags(arguments: Namespace, *models: type[Settings]) -> dict[str, Any]:
    """As keywords, without those that were left out."""
    names = (name for model in models for name, each in model.options().items() if each.flags)
    values = {name: getattr(arguments, name, None) for name in names}
    return {name: value for name, value in values.items() if value not in (None, [])}


def described(each: Option) -> str:
    """Its help, with its default."""
    if each.default is MISSING:
        return each.help if each.is_positional else f"{each.help} (required)"
    if isinstance(each.default, bool) or not isinstance(each.default, int | float | str):
        return each.help
    default = f"{each.default:g}" if isinstance(each.default, float) else each.default
    if Time in base_and_marks(each.scalar)[1] and each.default:
        default = spell_seconds(float(each.default))
    return f"{each.help} (default: {default})"


def _keywords(each: Option) -> dict[str, Any]:
    keywords: dict[str, Any] = {"help": described(each).replace("%", "%%")}
    base, marks = base_and_marks(each.scalar)
    if base is bool:
        keywords |= {"action": "store_const", "const": not each.default}
    elif base in (int, float):
        unit = next((mark.metavar for mark in marks if isinstance(mark, Unit)), None)
        keywords |= {"type": each.read, "metavar": unit or ("N" if base is int else "X")}
    elif each.scalar:
        keywords |= {"type": str.lower, "choices": get_args(each.scalar)}
    return keywords | dict(each.argparse)


def _group(parser: ArgumentParser, title: str) -> Any:
    known = (group for group in parser._action_groups if group.title == title)
    return next(known, None) or parser.add_argument_group(title)


def _is_general(options: list[Option]) -> bool:
    return options[0].group == "cluster"
