"""The first words of mlpstorage's and DLIO's commands. Each tool's own grammar parses the rest."""

from __future__ import annotations

from argparse import REMAINDER, Namespace
from typing import TYPE_CHECKING

import raydlio
from raydlio.compat.mlpstorage.verbs import LACKING, MODES, refuse_lacking
from raydlio.output.printing import show

if TYPE_CHECKING:
    from raydlio.config.parser import Commands


_SUMMARIES = {
    "training": "mlpstorage v2: datasize, datagen, run, configview",
    "checkpointing": "mlpstorage v2: datasize, run, configview",
    **dict.fromkeys(MODES, "mlpstorage v3: training, checkpointing or kvcache"),
    "reports": "mlpstorage: reportgen",
    "init": "mlpstorage: set up a results folder",
    "validate": "mlpstorage: check a results folder against the rules",
    "version": "print the version",
    "dlio": "dlio_benchmark: workload=NAME ++workload.KEY=VALUE",
}


def add_commands(commands: Commands) -> None:
    for name in (*_SUMMARIES, *LACKING):
        listed = {"help": _SUMMARIES[name]} if name in _SUMMARIES else {}
        # With no flags of its own, this parser passes every word on, --help too.
        parser = commands.add_parser(name, add_help=False, prefix_chars="\0", **listed)  # type: ignore[arg-type]
        parser.add_argument("words", nargs=REMAINDER)
        parser.set_defaults(handler=_dispatch, first_word=name)


def _dispatch(arguments: Namespace) -> int:
    name, words = arguments.first_word, arguments.words
    refuse_lacking(name)
    if name == "version":
        show({"version": raydlio.__version__}, f"raydlio {raydlio.__version__}", "--json" in words)
        return 0

    from raydlio.compat.dlio import command as dlio
    from raydlio.compat.mlpstorage import command, init_command, reports_command, validate_command

    mains = {
        "dlio": dlio.main,
        "init": init_command.main,
        "reports": reports_command.main,
        "validate": validate_command.main,
    }
    return mains[name](words) if name in mains else command.main(name, words)
