"""The parser of `raydlio`: its own commands, and one for each kind that is installed."""

from __future__ import annotations

from argparse import Action
from typing import Any

import raydlio
from raydlio.cli import benchmarks, data, hosts, jobs, other_tools, report, size  # noqa: F401
from raydlio.cli.command import COMMANDS, Command, Task, command
from raydlio.config.flags import add_json
from raydlio.config.parser import Handler, Parser
from raydlio.output import printing
from raydlio.output.printing import show

_PATHS = ("D", "R", "FILE", "FILE.yaml", "RESULT", "RESULTS", "A", "B", "C", "DIR")
_USUAL = ("demo", "suite", "io", "run", "clean", "compare", "report", "size")
"""What `raydlio --help` lists, besides the plug-ins that the user has installed."""
_MORE_COMMANDS = (
    "`raydlio --help-all` lists every command: find-max, plan, inspect, checkpoints, inference, "
    "many hosts, MPI, and the spellings of mlpstorage and DLIO."
)


def build_parser(first_word: str | None = None) -> Parser:
    """With the flags of the command that `first_word` names, or with None those of all."""
    parser = Parser(
        prog="raydlio",
        description="A storage benchmark for ML: the MLPerf Storage and DLIO workloads on Ray.",
        epilog="Start with `raydlio demo`. Exit status: 0 done, 1 the run failed, 2 bad usage, "
        "config or dataset, 3 below the bar (--strict), 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"raydlio {raydlio.__version__}")
    rare: list[Action] = []
    parser.keep_for_help_all(rare, _MORE_COMMANDS)
    subparsers = parser.add_subparsers(metavar="COMMAND")
    parser._positionals._group_actions.remove(subparsers)
    headings = {task: parser.add_argument_group(task.value) for task in Task}
    parser._action_groups.sort(key=lambda group: group is parser._optionals)
    for each in _commands(first_word):
        own = subparsers.add_parser(each.name, **_parser_keywords(each))
        if each.summary:  # argparse lists all commands in one group, so its entry is moved.
            headings[each.task]._group_actions.append(subparsers._choices_actions[-1])
            if each.name not in _USUAL and not each.is_of_plug_in:
                rare.append(subparsers._choices_actions[-1])
        if first_word in (None, each.name):
            own.set_defaults(handler=each.build(own), parser=own)
            if each.task is not Task.HOSTS:  # For those, the cluster's flags are the point.
                _shorten_help(own)
    return parser


def _shorten_help(parser: Parser) -> None:
    options = ((action, getattr(action, "option", None)) for action in parser._actions)
    if rare := [action for action, option in options if option and option.is_rare]:
        names = ", ".join(action.option_strings[0] for action in rare)
        parser.keep_for_help_all(rare, f"`{parser.prog} --help-all` also explains {names}.")


def command_parsers(root: Parser) -> dict[str, Parser]:
    assert root._subparsers
    return dict(root._subparsers._actions[-1].choices)  # type: ignore[arg-type]


def _commands(first_word: str | None) -> list[Command]:
    if first_word in COMMANDS:
        return [COMMANDS[first_word]]
    commands = dict(COMMANDS)
    for each in benchmarks.kind_commands(first_word):
        if commands.setdefault(each.name, each) is not each:
            printing.note(f"a kind gets no command, since `{each.name}` is taken. Give it a verb.")
    return sorted(commands.values(), key=lambda each: each.name)


def _parser_keywords(each: Command) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if summary := each.summary:
        keywords |= {"help": summary, "description": f"{summary[0].upper()}{summary[1:]}."}
    if each.passes_words_on:  # With no flags of its own, it takes every word for an argument.
        keywords |= {"add_help": False, "prefix_chars": "\0"}
    return keywords


@command("completion", "print a shell's completion script", Task.ABOUT)
def _completion(parser: Parser) -> Handler:
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"), help="the shell")
    add_json(parser)
    parser.epilog = 'For bash, add this to ~/.bashrc: eval "$(raydlio completion bash)"'
    return lambda arguments: _print_completion(arguments.shell, arguments.json)


def _print_completion(shell: str, as_json: bool) -> None:
    import shtab

    root = build_parser()
    for parser in command_parsers(root).values():
        for action in parser._actions:
            if action.metavar in _PATHS and action.type is None:
                vars(action)["complete"] = shtab.FILE
    script = shtab.complete(root, shell)
    if as_json:
        show({"shell": shell, "script": script}, "", as_json=True)
    else:  # Not through `show`, which would break its lines on a terminal.
        printing.write(f"{script}\n", printing.stdout())
