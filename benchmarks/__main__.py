"""Benchmarks of raydlio itself. Run them from the checkout, on an idle machine.

`run` exits with 1 if a target is missed, and with 2 if a benchmark cannot start.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

from benchmarks.catalog import BENCHMARKS, description, load
from benchmarks.common import record, tables
from benchmarks.common.options import Refused, options_of


def build_parser(names=()):
    """With the options of the named benchmarks. Their values stay words, for each to convert."""
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name every benchmark")
    commands.add_parser("docs", help="write the manual's tables from benchmarks/figures.json")
    stale = commands.add_parser("stale", help="name the figures that are older than a commit")
    stale.add_argument("commit", metavar="COMMIT", help="exit with 1 if any was measured before it")
    run = commands.add_parser(
        "run",
        help="run benchmarks, and record their figures",
        usage="python -m benchmarks run NAME [NAME ...] [options]",
        description="`run NAME --help` shows the method and the options of a benchmark.",
        formatter_class=as_written,
        allow_abbrev=False,
        conflict_handler="resolve",  # Several benchmarks have --rounds.
    )
    run.add_argument("names", nargs="+", choices=BENCHMARKS, metavar="NAME", help="from `list`")
    run.add_argument(
        "--figures",
        type=Path,
        default=record.FIGURES,
        metavar="FILE",
        help="where to record them (default: benchmarks/figures.json)",
    )
    for name in names:
        group = run.add_argument_group(name, description(name).replace("%", "%%"))
        for option in options_of(load(name)):
            option.add_to(group)
    return parser


def parse(words):
    """The arguments, and for `run` each benchmark's options as words and as values."""
    names = list(itertools.takewhile(BENCHMARKS.__contains__, words[1:]))
    arguments = build_parser(names).parse_args(words)
    jobs = {}
    for name in getattr(arguments, "names", ()):
        own_words, values = [], {}
        for option in options_of(load(name)):
            if (given := getattr(arguments, option.name, None)) is not None:
                own_words += [option.flag, *given]
                values[option.name] = option.convert(given)
            elif option.is_required:
                raise Refused(f"{name} needs {option.flag}")
        jobs[name] = own_words, values
    return arguments, jobs


def run_one(name, options, path):
    path = path.absolute()  # A benchmark may change the working directory.
    record.check_writable(path)
    run = record.Run.starting(name, options)
    try:
        for figure in load(name)(**options):
            print(figure, flush=True)
            run.figures.append(figure)
    finally:  # What was measured before a failure still holds.
        if run.figures:
            record.add(run, path)
    if path == record.FIGURES:
        print("Recorded. `python -m benchmarks docs` puts the figures into the manual.")
    return int(any(figure.met is False for figure in run.figures))


def run_each(jobs, path):
    """In a process of its own, since benchmarks change the environment and start Ray."""
    statuses = []
    for name, (words, _) in jobs.items():
        print(f"{name}:", flush=True)
        command = [sys.executable, "-m", "benchmarks", "run", name, *words, "--figures", path]
        statuses.append(subprocess.call(command))
    return max(status if status >= 0 else 1 for status in statuses)


def main(words):
    try:
        arguments, jobs = parse(words)
        if arguments.command == "list":
            for name in BENCHMARKS:
                print(f"{name:18} {description(name).splitlines()[0]}")
        elif arguments.command == "docs":
            for page, text in tables.stale_pages().items():
                page.write_text(text, encoding="utf-8")
                print(f"Wrote {page.relative_to(record.CHECKOUT)}")
        elif arguments.command == "stale":
            old = record.measured_before(arguments.commit, record.read())
            for run in old:
                print(run.command, *(figure.what for figure in run.figures), sep="\n  ")
            return int(bool(old))
        elif len(jobs) > 1:
            return run_each(jobs, arguments.figures)
        else:
            ((name, (_, options)),) = jobs.items()
            return run_one(name, options, arguments.figures)
    except Refused as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
