"""Writes the files that follow from the settings: the manual's reference, and typed keywords.

Run it after you change a setting or a workload key. A test fails while one of them is stale.

    .venv/bin/python scripts/generate.py
"""

import argparse
import ast
import dataclasses
import functools
import inspect
import itertools
import re
import typing
from pathlib import Path

from raydlio.cli.command import COMMANDS, Task
from raydlio.cli.parser import build_parser, command_parsers
from raydlio.commands.clean import CleanSettings
from raydlio.config.flags import described
from raydlio.config.parsing.keys import declared_keys
from raydlio.config.parsing.scalars import base_and_marks
from raydlio.config.value_types import LARGEST, Range, Text, Unit
from raydlio.config.workload import Workload
from raydlio.dataset.datagen import DatagenSettings
from raydlio.dataset.own.inspection import InspectSettings
from raydlio.launch.options import Launch
from raydlio.runner.benchmark import benchmarks
from raydlio.studies.mix.run import MixKeys, MixSettings
from raydlio.studies.suite.settings import SuiteKeys, SuiteSettings
from raydlio.units import LONGEST_S

ROOT = Path(__file__).parents[1]
NOTICE = "Written by scripts/generate.py. Change the source, and run that again."

COMMANDS_HEAD = """# Commands and settings

A flag is also a keyword of the command's [function](../python.md), and a key of a job in a
[mix](../mix.md) or [suite](../suite.md) file. There it has underscores: `--num-accelerators` is
`num_accelerators`, and `--no-probe` is `probe=False`. The flags under "what to do" have
functions of their own.

A time is in seconds, or has a unit: `500ms`, `90s`, `30m`, `2h`. A size is in bytes, or has a unit:
`500GiB` and `500G` are binary, and `500GB` is decimal. Every command takes `--json`, and then
prints one JSON document. Unless a row says otherwise, a time is at most 1,000,000 s, and any other
number but a size or a seed at most a billion.

`raydlio --help` lists the usual commands, and a command's `--help` its usual flags. `--help-all`
shows the rest.
"""

KEYS_HEAD = """# Workload keys

Set these in a [workload file](../workloads.md), or with `--params KEY=VALUE`. They are DLIO's
keys, with DLIO's defaults, and a few of raydlio's own.
"""


def own_kinds():
    return [kind for kind in benchmarks() if kind.settings.__module__.startswith("raydlio.")]


def generated():
    """Each file's text, by its path."""
    kinds = own_kinds()
    of_kinds = [kind.settings for kind in kinds] + [kind.load.model for kind in kinds if kind.load]
    of_verbs = [DatagenSettings, InspectSettings, CleanSettings, SuiteSettings, MixSettings]
    return {
        "docs/reference/commands.md": commands_page(),
        "docs/reference/workload-keys.md": keys_page(),
        "raydlio/launch/keywords.py": keywords_module(
            "The cluster's settings", {"LaunchKeywords": [Launch]}
        ),
        "raydlio/api/keywords.py": keywords_module(
            "The settings of all kinds, and then of all verbs",
            {"Keywords": of_kinds, "VerbKeywords": of_verbs},
        ),
    }


def commands_page():
    parsers = command_parsers(build_parser())
    kinds = {kind.command: kind for kind in own_kinds()}
    tasks = {name: each.task for name, each in COMMANDS.items()}
    tasks |= dict.fromkeys(kinds, Task.MEASURE)
    lines = [f"<!-- {NOTICE} -->", COMMANDS_HEAD]
    for task in (task for task in Task if task is not Task.OTHER_TOOLS):
        for name in sorted(name for name in tasks if tasks[name] is task):
            lines += [f"## {name}", "", *command_section(name, parsers[name], kinds), ""]
    lines += ["## Cluster options", "", *table(map(option_row, Launch.options().values())), ""]
    lines += ["## Keys of a job", "", "Besides the settings of its kind.", ""]
    for sort, keys in (("mix", MixKeys), ("suite", SuiteKeys)):
        lines += [f"In a {sort} file:", "", *table(map(option_row, keys.options().values())), ""]
    return "\n".join(lines)


def command_section(name, parser, kinds):
    yield parser.description
    if name == "plan":
        yield "It takes `--kind`, and the settings of that kind's command."
    elif name == "find-max":
        yield "It takes `--kind` and that kind's settings, `--what-if`, `--repeat` and `--strict`."
        for kind in (kind for kind in kinds.values() if kind.load):
            model, usual = kind.load.model, kind.settings.options()
            own = [each for key, each in model.options().items() if key not in usual]
            without = ", ".join(f"`{usual[key].label}`" for key in model.left_out if key in usual)
            yield from ("", f"For [{kind.command}](#{kind.command}), without {without}:", "")
            yield from table(map(option_row, own))
    elif name == "mpirun":
        yield "[Its own page](../mpirun.md) has the spellings of Open MPI and Hydra."
        yield from flag_tables(parser)
    elif name not in ("mpiexec", "version"):
        yield from flag_tables(parser)


def flag_tables(parser):
    groups = {
        group.title: [each for each in group._group_actions if is_listed(each)]
        for group in parser._action_groups
    }
    if groups.pop("cluster", None):
        yield "It takes the [cluster options](#cluster-options)."
    usual = [each for title, actions in groups.items() if title != "what to do" for each in actions]
    for lead, actions in (("", usual), ("What to do:", groups.get("what to do"))):
        if actions:
            yield from ("", *([lead, ""] if lead else []), *table(map(action_row, actions)))


def is_listed(action):
    return action.help not in (None, argparse.SUPPRESS) and action.dest not in ("help", "json")


def action_row(action):
    if setting := getattr(action, "option", None):
        return option_row(setting)
    names = action.option_strings or [action.metavar or action.dest]
    values = ", ".join(action.choices) if action.choices else action.metavar
    values = values if action.option_strings or action.choices else ""
    return ", ".join(f"`{name}`" for name in names), values or "", action.help % vars(action)


def option_row(setting):
    flags = () if setting.is_positional else setting.flags
    names = ", ".join(f"`{name}`" for name in flags or [setting.name])
    if flags and setting.name.replace("_", "-") not in flags[0]:
        names += f" (`{setting.name}`)"
    is_switch = setting.scalar is bool and flags
    values = (
        values_of(setting.scalar) if setting.scalar else setting.argparse.get("metavar", "text")
    )
    return (
        names,
        "" if is_switch or not (setting.scalar or flags or setting.is_positional) else values,
        described(setting),
    )


def values_of(hint):
    """In words."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    base, marks = base_and_marks(hint)
    if origin is typing.Literal:
        return ", ".join(f"`{each}`" for each in arguments)
    if origin is tuple:
        return "a list"
    if origin is not typing.Annotated and arguments:
        return " or ".join(dict.fromkeys(values_of(a) for a in arguments if a is not type(None)))
    if base not in (int, float):
        pattern = next((mark.described for mark in marks if isinstance(mark, Text)), "text")
        return {bool: "true or false", str: pattern}.get(base, "a number or a map")
    unit = next((mark.metavar for mark in marks if isinstance(mark, Unit)), None)
    noun = {"SIZE": "a size", "TIME": "a time"}.get(
        unit, "a whole number" if base is int else "a number"
    )
    limits = next((mark for mark in marks if isinstance(mark, Range)), Range())
    words = [
        f"{word} {limit:,}"
        for word, limit in (("above", limits.gt), ("from", limits.ge), ("up to", limits.le))
        if limit is not None and abs(limit) not in (LARGEST, 10**9, LONGEST_S)
    ]
    return " ".join([noun, *words])


def table(rows, head=("Setting", "Values", "Meaning")):
    yield f"| {' | '.join(head)} |"
    yield "|" + "---|" * len(head)
    for row in rows:
        yield f"| {' | '.join(' '.join(cell.split()).replace('|', '&#124;') for cell in row)} |"


def keys_page():
    lines, sections = [f"<!-- {NOTICE} -->", KEYS_HEAD], {}
    for key, hint in declared_keys(Workload):
        *path, name = key.split(".")
        section = functools.reduce(getattr, path, Workload())
        default, meaning = getattr(section, name), docstrings(type(section)).get(name, "")
        row = (f"`{key}`", values_of(hint), default_text(default), meaning)
        sections.setdefault(path[0] if path else name, []).append(row)
    for name, rows in sections.items():
        head = ("Key", "Values", "Default", "Meaning")
        lines += [f"## {name}", "", *table(rows, head), ""]
    return "\n".join(lines)


def default_text(value):
    if dataclasses.is_dataclass(value):
        value = value.mean_s
    if value in (None, (), ""):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


@functools.cache
def docstrings(cls):
    """The text under each field."""
    found = {}
    for base in (base for base in reversed(cls.__mro__) if dataclasses.is_dataclass(base)):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for field, below in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[field.target.id] = below.value.value
    return found


def keywords_module(subject, classes):
    """TypedDicts, each of which extends the one before it."""
    lines, base, known = [], "TypedDict", {"workload"}
    for name, models in classes.items():
        types = {}
        for each in (each for model in models for each in model.options().values()):
            if each.name not in known:
                types.setdefault(each.name, {}).update(dict.fromkeys(accepted_types(each)))
        lines += ["", "", f"class {name}({base}, total=False):"]
        lines += [f"    {key}: {' | '.join([*own, 'None'])}" for key, own in sorted(types.items())]
        base, known = name, known | types.keys()
    body = "\n".join(lines)
    dotted = {"typing.TypedDict", *re.findall(r"[\w.]+\.\w+", body)}
    imports = [
        f"from {each.rpartition('.')[0]} import {each.rpartition('.')[2]}" for each in dotted
    ]
    head = [f'"""{subject}, as keywords for type checkers.', "", NOTICE, '"""', ""]
    head += ["# ruff: noqa", "# fmt: off", *sorted(imports)]
    return "\n".join(head) + "\n" + re.sub(r"[\w.]+\.(\w+)", r"\1", body) + "\n"


def accepted_types(setting):
    for hint in setting.types:
        base, marks = base_and_marks(hint)
        if inspect.isclass(base):
            yield f"{base.__module__}.{base.__name__}".removeprefix("builtins.")
        else:
            yield repr(base).replace("'", '"')
        if any(isinstance(mark, Unit) for mark in marks):
            yield "str"


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).parent.mkdir(exist_ok=True)
        (ROOT / path).write_text(text)
