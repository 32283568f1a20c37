"""The first words of mlpstorage's and DLIO's commands. Each tool's own grammar parses the rest."""

from __future__ import annotations

from argparse import REMAINDER, Namespace
from typing import TYPE_CHECKING

from raydlio.errors import UsageError

if TYPE_CHECKING:
    from raydlio.cli.parser import Commands

MODES = ("closed", "open", "whatif")

_SUMMARIES = {
    "training": "mlpstorage v2: datasize, datagen, run, configview",
    "checkpointing": "mlpstorage v2: datasize, run, configview",
    **dict.fromkeys(MODES, "mlpstorage v3: training or checkpointing"),
    "reports": "mlpstorage: reportgen",
    "dlio": "dlio_benchmark: workload=NAME ++workload.KEY=VALUE",
}
_SUBMITTING = "Use mlpstorage for that: raydlio makes no official submission."
_LACKING = {
    "vectordb": "raydlio runs training and checkpointing. Use mlpstorage for vector databases.",
    "kvcache": "raydlio runs training and checkpointing. Use mlpstorage for the KV cache.",
    "history": "Each run's folder holds its settings, and `reports reportgen` lists the runs.",
    "init": "No set-up is needed: give --results-dir.",
    "lockfile": "Each result.json records the versions that the run used.",
    "validate": _SUBMITTING,
    "submit": _SUBMITTING,
}


def add_commands(commands: Commands) -> None:
    for name in (*_SUMMARIES, *_LACKING):
        listed = {"help": _SUMMARIES[name]} if name in _SUMMARIES else {}
        # With no flags of its own, this parser passes every word on, --help too.
        parser = commands.add_parser(name, add_help=False, prefix_chars="\0", **listed)  # type: ignore[arg-type]
        parser.add_argument("words", nargs=REMAINDER)
        parser.set_defaults(handler=_dispatch, first_word=name)


def refuse_lacking(name: str) -> None:
    if name in _LACKING:
        raise UsageError(f"raydlio has no `{name}` command", _LACKING[name])


def _dispatch(arguments: Namespace) -> int:
    from raydlio.cli.dropin import dlio, mlpstorage, reports

    name, words = arguments.first_word, arguments.words
    refuse_lacking(name)
    if name == "dlio":
        return dlio.main(words)
    return reports.main(words) if name == "reports" else mlpstorage.main(name, words)
