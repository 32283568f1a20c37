"""The flags of mlpstorage v2 and v3. Every verb takes all of them, as scripts pass them all."""

from __future__ import annotations

import os
import re
import shlex
from argparse import SUPPRESS, Action, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from raydlio.compat.mlpstorage.places import DEFAULT_RESULTS, fill_from_variables
from raydlio.config.flags import add_flags, add_json
from raydlio.config.overrides import parse_params
from raydlio.config.parser import Parser
from raydlio.config.parsing.keys import flatten
from raydlio.config.parsing.values import BadValue, convert
from raydlio.config.settings import read_value
from raydlio.config.textfile import read_text
from raydlio.config.value_types import HowMany
from raydlio.config.yamltext import parse_yaml
from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.launch.options import Launch
from raydlio.output.printing import note

# Accepted and not used, each with the number of its values.
_UNUSED: dict[tuple[str, ...], int] = {
    ("--allow-run-as-root",): 0,
    ("--oversubscribe",): 0,
    ("--exec-type", "-et"): 1,
    ("--mpi-bin",): 1,
    ("--mpi-btl",): 1,
    ("--dlio-bin-path", "-dp"): 1,
    ("--skip-validation",): 0,
    ("--skip-ssh-check",): 0,
    ("--quiet",): 0,
    ("--verify-lockfile",): 1,
    ("--drop-caches-timeout-seconds",): 1,
    ("--timeseries-interval",): 1,
    ("--skip-timeseries",): 0,
    ("--max-timeseries-samples",): 1,
    ("--debug",): 0,
    ("--verbose",): 0,
    ("--stream-log-level",): 1,
}

_MPI_PARAMS = "--mpi-params"  # Flags for mpirun, of which only the variables matter here.


class _Unused(Action):
    """Keeps the flag's name and not its value."""

    def __call__(self, parser: Any, namespace: Namespace, *_: Any) -> None:
        namespace.unused = [*namespace.unused, self.option_strings[0]]


class _Abbreviating(Parser):
    """The imitated tools take any start of a flag's name."""

    def error(self, message: str) -> NoReturn:
        # What follows the `=` of an ambiguous flag may be a secret.
        super().error(
            re.sub(r"(?s)^(ambiguous option: [^=\s]+)=.*(?= could match)", r"\1", message)
        )


def new_parser(prog: str, usage: str, description: str) -> Parser:
    """With the flags that all the imitated commands share."""
    parser = _Abbreviating(
        prog=f"raydlio {prog}",
        usage=usage,
        description=description,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=True,
    )
    parser.set_defaults(unused=[])
    parser.rewrite = _join_mpi_params
    parser.add_argument(_MPI_PARAMS, action="append", default=[], help=SUPPRESS)
    add_unused(parser, _UNUSED)
    parser.add_argument(
        "--what-if", "--dry-run", action="store_true", help="print the plan and start nothing"
    )
    return parser


def add_unused(parser: Parser, unused: Mapping[tuple[str, ...], int]) -> None:
    for names, values in unused.items():
        nargs = None if values == 1 else values
        parser.add_argument(*names, action=_Unused, nargs=nargs, default=SUPPRESS, help=SUPPRESS)


def add_job(parser: Parser) -> None:
    add_flags(parser, TrainingSettings, only=("num_accelerators", "client_host_memory_in_gb"))
    parser.add_argument("--num-processes", "-np", type=int, metavar="N", help="ranks in all")
    parser.add_argument(
        "--overwrite", action="store_true", help="datagen: replace raydlio's own dataset there"
    )
    add_flags(parser, Launch)
    add_json(parser)


def add_universal(parser: Parser) -> None:
    add = parser.add_argument
    add("--results-dir", "-rd", metavar="R", help=f"default: {DEFAULT_RESULTS}")
    add("--config-file", "-c", metavar="FILE", help="YAML with values for these flags")
    add("--systemname", "-sn", metavar="NAME", help="v3: a level of the results tree")
    add("--loops", type=int, metavar="N", help="run N times; 6 are a warm-up and five timed runs")
    add("--skip-fs-separation-gate", action="store_true", help=SUPPRESS)
    add("--file", action="store_true", help=SUPPRESS)
    add("--object", nargs="?", const="s3", choices=["s3"], help=SUPPRESS)
    division = parser.add_mutually_exclusive_group()
    for name in ("open", "closed"):
        division.add_argument(f"--{name}", action="store_true", help=f"aim for {name.upper()}")
    add("--allow-invalid-params", "-aip", action="store_true", help=SUPPRESS)


def benchmark_parser(prog: str, usage: str, description: str) -> Parser:
    """With every flag of mlpstorage's training and checkpointing commands."""
    parser = new_parser(prog, usage, description)
    shared = ("model", "params", "num_checkpoints_write", "num_checkpoints_read")
    add_flags(parser, CheckpointSettings, only=shared)
    # These have mlpstorage's own spellings or meanings.
    add = parser.add_argument
    add("--accelerator-type", "-g", "-at", metavar="TYPE", help="such as h100")
    add("--max-accelerators", "-ma", type=int, metavar="N", help="datasize: the largest run")
    add("--data-dir", "-dd", metavar="D", help="the data is in D/MODEL, unless D ends in a model")
    add("--checkpoint-folder", "-cf", metavar="D", help="the checkpoints go to D/MODEL")
    add("--subset", "--checkpoint-subset", action="store_true", help="run part of the full job")
    add("--deepspeed-zero-level", "-dzl", type=int, metavar="STAGE", help=SUPPRESS)
    add("--o-direct", action="store_true", help="use O_DIRECT, for any format")
    add(
        "--strict",
        action="store_true",
        help="refuse a run that cannot be CLOSED or OPEN as aimed for; exit 3 below the AU bar",
    )
    parser.set_defaults(params=[])
    add_universal(parser)
    add_job(parser)
    return parser


def parse(
    parser: Parser, words: Sequence[str], *, typed_wins: bool = False
) -> tuple[Namespace, list[str]]:
    """The flags, and the words between them. `params` comes back as a mapping.

    With `typed_wins`, as in v3, a config file only fills in what the words leave out.
    """
    arguments, others = parser.parse_known_args(words)
    for word in others:
        if word.startswith("-"):
            parser.parse_words([word])  # Refuses it, with the nearest flag.
    if hasattr(arguments, "params"):
        arguments.params = parse_params(arguments.params)
    if getattr(arguments, "config_file", None):
        typed = _given_on_command_line(parser, arguments) if typed_wins else {}
        _apply_config_file(parser, arguments)
        if "params" in typed:
            typed["params"] = arguments.params | typed["params"]
        vars(arguments).update(typed)
    if hasattr(arguments, "loops"):  # The command has the flags of `add_universal`.
        loops = arguments.loops
        arguments.loops = 1 if loops is None else read_value(HowMany, loops, "--loops")
        fill_from_variables(arguments)
    # Taken out of the arguments, which are recorded, since it may hold a secret.
    if values := vars(arguments).pop("mpi_params"):
        arguments.env = [*_mpi_variables(values), *(getattr(arguments, "env", None) or ())]
        arguments.unused = [*arguments.unused, f"{_MPI_PARAMS} (except for its variables)"]
    if unused := list(dict.fromkeys(arguments.unused)):
        note(f"raydlio starts neither MPI nor DLIO, so it ignores {', '.join(unused)}.")
    return arguments, others


def _given_on_command_line(parser: Parser, arguments: Namespace) -> dict[str, Any]:
    """A user cannot type any flag's default, so a value that differs from it was typed."""
    return {
        name: value
        for name, value in vars(arguments).items()
        if name != "unused" and value != parser.get_default(name)
    }


def _apply_config_file(parser: Parser, arguments: Namespace) -> None:
    """Each value goes through the parser, so it is checked as a flag's would be."""
    path = arguments.config_file
    document = parse_yaml(read_text(path, "config file"), path)
    if not isinstance(document, Mapping):
        raise ConfigError(f"{path} holds no settings", "Write one a line, as `data_dir: /mnt/d`.")
    for key, value in document.items():
        flag = "--" + re.sub(r"[_\s]", "-", str(key).strip().lower()).lstrip("-")
        action = parser._option_string_actions.get(flag)
        try:
            if action is None:
                if flag not in _all_flags():
                    parser.parse_words([f"{flag.partition('=')[0]}="])
                    raise BadValue("is not a whole flag's name")
            elif value is not None and action.dest not in ("help", "config_file"):
                _apply_setting(parser, arguments, action, flag, value)
        except (BadValue, UsageError) as error:
            cause = error.message if isinstance(error, UsageError) else f"{key} {error}"
            where = getattr(document, "where", {}).get(key, path)
            raise ConfigError(f"{where}: {cause}", f"See `{parser.prog} --help`.") from None


def _apply_setting(
    parser: Parser, arguments: Namespace, action: Action, flag: str, value: Any
) -> None:
    items = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    if action.dest == "params":
        given = flatten(value) if isinstance(value, Mapping) else parse_params(items)
        arguments.params = arguments.params | given
    elif isinstance(value, Mapping):
        raise BadValue("must be a value or a list")
    elif isinstance(action, _Unused):
        if action.nargs != 0 or convert(bool, value):
            action(parser, arguments)
    elif action.nargs == 0:
        setattr(arguments, action.dest, convert(bool, value))
    else:
        parsed = parser.parse_args([f"{flag}={item}" for item in items])
        setattr(arguments, action.dest, getattr(parsed, action.dest))


def _all_flags() -> set[str]:
    """One config file serves every command, so each ignores the others' settings."""
    return {*benchmark_parser("", "", "")._option_string_actions, "--output-dir"}


def _join_mpi_params(words: Sequence[str]) -> list[str]:
    """Each value as `--mpi-params=VALUE`, since argparse would take it for a flag."""
    result, left = [], list(words)
    while left:
        word = left.pop(0)
        if not (left and word.startswith("--mpi-p") and _MPI_PARAMS.startswith(word)):
            result.append(word)
            continue
        result.append(f"{_MPI_PARAMS}={left.pop(0)}")
        # mlpstorage has also taken several values, as in: --mpi-params "-x A" "-x B"
        while left and left[0].startswith("-") and " " in left[0].partition("=")[0]:
            result.append(f"{_MPI_PARAMS}={left.pop(0)}")
    return result


def _mpi_variables(values: Sequence[str]) -> Iterator[str]:
    """The variables that --mpi-params has mpirun send, each as NAME or NAME=VALUE."""
    for export in _exports_in([word for value in values for word in _shell_words(value)]):
        if "=" in export or export in os.environ:
            yield export
        else:
            note(f"{_MPI_PARAMS} names {export}, which is not set in this shell.")


def _exports_in(words: Sequence[str]) -> Iterator[str]:
    left = iter(words)
    for word in left:
        name = word.lstrip("-") if word.startswith("-") else ""
        if name in ("genvlist", "envlist"):
            yield from filter(None, next(left, "").split(","))
        elif name in ("x", "genv", "env") and (export := next(left, "")):
            yield export if name == "x" or "=" in export else f"{export}={next(left, '')}"


def _shell_words(value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError:  # An open quote. mlpstorage takes any value.
        return value.split()
