"""Describes the public surface of the importable raydlio, as sets of one-line facts.

Nothing here names an inner module, and a returned object is known by the path that leads to it,
such as `find_max().trials[].meets_au_bar`. So code may move, and inner classes may be renamed.
"""

import argparse
import ast
import contextlib
import functools
import inspect
import io
import re
import sys
import typing
from importlib import import_module
from pathlib import Path
from unittest import mock

import raydlio
from raydlio.cli.main import main

PLUGIN_NAMES = {
    "formats.base": ("Format", "Shape"),
    "formats.noise": ("Noise",),
    "storage.base": ("Storage", "Source", "Lane", "StorageOptions", "Chunk"),
    "errors": ("NotFoundError",),
}
PROTOCOL_METHODS = ("__init__", "__enter__", "__exit__", "__iter__", "__len__", "_fetch")


def public_names():
    names = {name: getattr(raydlio, name) for name in raydlio.__all__}
    for module, members in PLUGIN_NAMES.items():
        for name in members:
            names[f"{module}.{name}"] = getattr(import_module(f"raydlio.{module}"), name)
    return names


class Api:
    """`offers` may only grow. `demands` is what a caller or a plug-in must supply."""

    def __init__(self, released=None):
        """A class that got a public name after `released` is still described by its path."""
        self.offers, self.demands = set(), set()
        names = {k: v for k, v in public_names().items() if not released or k in released}
        self._named = [value for value in names.values() if inspect.isclass(value)]
        for name, value in names.items():
            self.offers.add(name)
            if inspect.isclass(value):
                self._named_class(name, value)
            elif inspect.isfunction(inspect.unwrap(value)):
                self._verb(name, value)

    def _verb(self, name, function):
        self._parameters(name, function)
        self._value(f"{name}()", _hints(function).get("return"), ())

    def _named_class(self, name, cls):
        bases = [base for base in cls.__mro__[1:-1] if base in self._named or not _ours(base)]
        if issubclass(cls, BaseException):
            self.offers.update(f"{name} is a {base.__name__}" for base in bases)
        self.demands.update(f"{name}: {each}" for each in getattr(cls, "__abstractmethods__", ()))
        self._members(name, cls, (cls,), constructed=not name.endswith("Result"))

    def _value(self, path, hint, parents):
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is typing.Literal:
            self.offers.update(f"{path} may be {value!r}" for value in arguments)
        elif origin is typing.Annotated:
            self._value(path, arguments[0], parents)
        elif _ours(cls := origin or hint):
            if cls not in (*self._named, *parents):
                for each in _family(cls):
                    self._members(path, each, (*parents, cls), constructed=False)
        else:
            holds_items = hasattr(origin, "__iter__") and inspect.isclass(origin)
            for argument in arguments:
                self._value(f"{path}[]" if holds_items else path, argument, parents)

    def _members(self, path, cls, parents, constructed):
        hints = _hints(cls)
        own = {name for base in cls.__mro__ if _ours(base) for name in vars(base)}
        for name in own | set(hints):
            hidden = name.startswith("_") and name not in PROTOCOL_METHODS
            if hidden or name == "model_config" or (name == "__init__" and not constructed):
                continue
            member, where = inspect.getattr_static(cls, name, None), f"{path}.{name}"
            self.offers.add(where)
            if isinstance(member, property | functools.cached_property):
                getter = member.fget if isinstance(member, property) else member.func
                self._value(where, _hints(getter).get("return"), parents)
            elif name in hints:
                self._value(where, hints[name], parents)
            elif inspect.isroutine(member):
                self._parameters(where, getattr(cls, name))

    def _parameters(self, path, function):
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            if each.kind is each.VAR_POSITIONAL:
                self.offers.add(f"{path}(*)")
            elif each.kind is each.VAR_KEYWORD:
                self.offers.update(f"{path}({key}=)" for key in _keywords(function, each))
            elif each.name != "self":
                if each.kind is not each.KEYWORD_ONLY:
                    self.offers.add(f"{path}({each.name} at {position})")
                if each.kind is not each.POSITIONAL_ONLY:
                    self.offers.add(f"{path}({each.name}=)")
                if each.default is each.empty:
                    self.demands.add(f"{path}: {each.name}")


def _keywords(function, parameter):
    """What a `**parameter` accepts."""
    hint = _hints(function).get(parameter.name, parameter.annotation)
    if typing.get_origin(hint) is typing.Unpack:
        [options] = typing.get_args(hint)
        passed_on = {"**"} if function is raydlio.start else set()  # To whichever job it is given.
        return options.__required_keys__ | options.__optional_keys__ | passed_on
    return ["**"]


def _family(cls):
    return {cls}.union(*map(_family, filter(_ours, cls.__subclasses__())))


def _ours(value):
    return inspect.isclass(value) and value.__module__.startswith("raydlio")


def _hints(value):
    if not inspect.isclass(value):
        value = inspect.unwrap(value)
        return typing.get_type_hints(value, _names_for_type_checkers(value.__module__))
    hints = {}
    for base in filter(_ours, reversed(value.__mro__)):
        names = _names_for_type_checkers(base.__module__)
        hints |= inspect.get_annotations(base, globals=names, locals={}, eval_str=True)
    return hints


@functools.cache
def _names_for_type_checkers(module_name):
    """A module's names, with those that it has only under `if TYPE_CHECKING`."""
    module = sys.modules[module_name]
    names = dict(vars(module))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
            for statement in node.body:
                with contextlib.suppress(TypeError):  # A class that is generic only in its stubs.
                    exec(ast.unparse(statement), names)
    return names


def flags(hidden=None):
    """Every command's flags, with their values and choices.

    Of those that its help hides it has all, or only those in `hidden`.
    """
    top = _parser([])
    commands = [[]] + [[name] for action in top._actions for name in action.choices or ()]
    facts = set()
    for words in commands:
        if parser := _parser(words):
            facts |= _flags_of(" ".join(["raydlio", *words]), parser, hidden, bool(words))
    return facts


def _flags_of(command, parser, hidden, descend=True):
    facts = {command}
    for action in parser._actions:
        for flag in action.option_strings:
            if action.help == argparse.SUPPRESS and hidden is not None and flag not in hidden:
                continue
            where = f"{command} {flag}"
            if action.nargs in (0, "?", "*"):
                facts.add(where)
            if action.nargs in ("+", "*"):
                facts.add(f"{where} VALUE...")
            if action.nargs != 0:
                facts.add(f"{where} VALUE")
                facts.update(f"{where} {choice}" for choice in _choices(action))
        if descend and not action.option_strings:
            for choice in action.choices or ():
                facts.add(f"{command} {choice}")
                if isinstance(action.choices, dict):  # Its flags may follow the subcommand.
                    facts |= _flags_of(command, action.choices[choice], hidden)
    return facts


def _choices(action):
    listed = re.fullmatch(r"{(.*)}", str(action.metavar))
    return action.choices or (listed[1].split(",") if listed else ())


def _parser(words):
    """The parser that answers `--help`, or None if the command is refused."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main([*words, "--help"])
    return print_help.call_args.args[0] if print_help.called else None


def source_nodes():
    """Every node of every source file of the package."""
    for path in sorted(Path(raydlio.__file__).parent.rglob("*.py")):
        yield from ast.walk(ast.parse(path.read_text()))
