"""The first words of mlpstorage's and DLIO's commands. Each tool's own grammar parses the rest."""

from __future__ import annotations

from argparse import REMAINDER, Namespace
from pkgutil import resolve_name

import raydlio
from raydlio.cli.command import Task, command
from raydlio.compat.mlpstorage.verbs import LACKING, MODES, refuse_lacking
from raydlio.config.parser import Handler, Parser
from raydlio.output.printing import show


@command("version", "print the version", Task.ABOUT, passes_words_on=True)
def _version(parser: Parser) -> Handler:
    parser.add_argument("words", nargs=REMAINDER)
    document, text = {"version": raydlio.__version__}, f"raydlio {raydlio.__version__}"
    return lambda arguments: show(document, text, "--json" in arguments.words)


def _imitate(name: str, summary: str, main: str, *first_words: str) -> None:
    """`main` is the function that takes the words, after any `first_words`."""

    def dispatch(arguments: Namespace) -> int:
        refuse_lacking(name)
        return int(resolve_name(main)(*first_words, arguments.words))

    def build(parser: Parser) -> Handler:
        parser.add_argument("words", nargs=REMAINDER)
        return dispatch

    command(name, summary, Task.OTHER_TOOLS, passes_words_on=True)(build)


def _mlpstorage(name: str, summary: str) -> None:
    _imitate(name, summary, "raydlio.compat.mlpstorage.command:main", name)


_mlpstorage("training", "mlpstorage v2: datasize, datagen, run, configview")
_mlpstorage("checkpointing", "mlpstorage v2: datasize, run, configview")
for _mode in MODES:
    _mlpstorage(_mode, "mlpstorage v3: training, checkpointing or kvcache")
for _name in LACKING:
    _mlpstorage(_name, "")
_imitate("reports", "mlpstorage: reportgen", "raydlio.compat.mlpstorage.reportgen:main")
_imitate(
    "init", "mlpstorage: set up a results folder", "raydlio.compat.mlpstorage.places:init_main"
)
_imitate(
    "validate",
    "mlpstorage: check a results folder against the rules",
    "raydlio.compat.mlpstorage.validate:main",
)
_imitate(
    "dlio",
    "dlio_benchmark: workload=NAME ++workload.KEY=VALUE",
    "raydlio.compat.dlio.command:main",
)
