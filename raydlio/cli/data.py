"""The commands that describe, write, check and remove data."""

from __future__ import annotations

from argparse import Namespace

from raydlio.cli.command import Task, add_settings, command
from raydlio.config.flags import add_flags, add_json, given_flags
from raydlio.config.origin import output_path
from raydlio.config.parser import Handler, Parser
from raydlio.errors import DatasetError
from raydlio.output.printing import show


@command("presets", "list the built-in workloads", Task.PREPARE)
def _presets(parser: Parser) -> Handler:
    from raydlio.api.catalogue import catalogue, catalogue_summary
    from raydlio.launch.options import Launch

    add_flags(parser, Launch, hidden=True)  # A script may pass them to every command.
    add_json(parser)

    def list_presets(arguments: Namespace) -> None:
        entries = catalogue()
        show({"presets": entries}, catalogue_summary(entries), arguments.json)

    return list_presets


@command("datagen", "write a dataset, or finish writing it", Task.PREPARE)
def _datagen(parser: Parser) -> Handler:
    from raydlio.dataset.datagen import DatagenSettings, datagen, datagen_summary

    add_settings(parser, DatagenSettings)

    def generate(arguments: Namespace) -> None:
        done = datagen(**given_flags(arguments, DatagenSettings))
        show(done, datagen_summary(done), arguments.json)

    return generate


@command("inspect", "say what is in your own dataset", Task.START)
def _inspect(parser: Parser) -> Handler:
    from raydlio.dataset.own.inspection import InspectSettings, inspect
    from raydlio.dataset.own.report import inspection_summary

    add_settings(parser, InspectSettings)

    def look(arguments: Namespace) -> None:
        found = inspect(**given_flags(arguments, InspectSettings))
        saved = f"\nSaved the workload as {output_path(arguments.save)}." if arguments.save else ""
        show(found, inspection_summary(found) + saved, arguments.json)

    return look


@command("verify", "name each missing or damaged file", Task.PREPARE)
def _verify(parser: Parser) -> Handler:
    from raydlio.dataset.verify import VerifySettings, verify, verify_summary

    add_settings(parser, VerifySettings)

    def check(arguments: Namespace) -> int:
        found = verify(**(given := given_flags(arguments, VerifySettings)))
        is_read_only = VerifySettings(**given).chosen.dataset.read_only
        show(found, verify_summary(found, is_read_only), arguments.json)
        return 0 if found.ok else DatasetError.exit_status

    return check


@command("clean", "remove the data that raydlio made in a folder", Task.PREPARE)
def _clean(parser: Parser) -> Handler:
    from raydlio.commands.clean import CleanSettings, clean, clean_summary

    add_settings(parser, CleanSettings)

    def remove(arguments: Namespace) -> None:
        done = clean(**given_flags(arguments, CleanSettings))
        show(done, clean_summary(done), arguments.json)

    return remove
