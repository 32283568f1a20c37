"""The commands that read saved results."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, Namespace

from raydlio.cli.command import Task, command
from raydlio.config.flags import add_json
from raydlio.config.parser import Handler, Parser
from raydlio.output.printing import BELOW_THE_BAR, note, show
from raydlio.output.text import table


@command("report", "list results, and make a page of charts from them", Task.READ)
def _build_report(parser: Parser) -> Handler:
    parser.add_argument(
        "results",
        nargs="+",
        metavar="RESULTS",
        help="a result of raydlio or DLIO, or a folder that stands for all results below it",
    )
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="the HTML file (default: report.html in RESULTS)"
    )
    parser.add_argument("--csv", metavar="FILE", help="also write a row for each result")
    parser.add_argument("--trace", metavar="FILE", help="also write steps and reads for Perfetto")
    parser.add_argument(
        "--label", metavar="TEXT", help="only results with this label; * is any text"
    )
    parser.add_argument("--kind", help="only results of this kind, such as training or suite")
    add_result_flags(parser)
    return _report


@command("compare", "set runs or suites side by side", Task.READ)
def _build_compare(parser: Parser) -> Handler:
    from raydlio.commands.compare import TOLERANCE_PERCENT

    parser.add_argument("a", metavar="A", help="the baseline")
    parser.add_argument("others", nargs="*", metavar="B", help="the results to judge")
    parser.add_argument("--html", metavar="FILE", help="also write a page")
    parser.add_argument("--csv", metavar="FILE", help="also write a row for each system's figure")
    parser.add_argument(
        "--published", metavar="DIR", help="a folder of MLPerf Storage results to set beside them"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also exit 3 for suites, over two results, or a fall that may be noise",
    )
    parser.add_argument(
        "--tolerance",
        type=percentage,
        default=TOLERANCE_PERCENT,
        metavar="PERCENT",
        help="exit 3 if a figure fell by more than this (default: %(default)g)",
    )
    add_result_flags(parser)
    return _compare


def percentage(text: str) -> float:
    return float(text.strip().removesuffix("%"))


def add_result_flags(parser: ArgumentParser) -> None:
    """The flags of every command that reads saved results."""
    parser.add_argument(
        "-x",
        dest="env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set a variable for results in an object store",
    )
    parser.add_argument("--env-file", metavar="FILE", help="such variables (default: .env)")
    add_json(parser)
    for unused in ("--address", "--stall-timeout"):  # A script may pass them to every command.
        parser.add_argument(unused, help=SUPPRESS)


def _report(arguments: Namespace) -> None:
    from raydlio.commands.report import report

    made = report(
        arguments.results,
        output=arguments.output,
        csv=arguments.csv,
        trace=arguments.trace,
        label=arguments.label,
        kind=arguments.kind,
        env=arguments.env,
        env_file=arguments.env_file,
    )
    for text in made.notes:
        note(text)
    rows = (("Report", made.html_path), ("CSV", made.csv_path), ("Trace", made.trace_path))
    files = table([(name, path) for name, path in rows if path])
    show(made, f"{made.listing}\n\n{files}".lstrip("\n"), arguments.json)


def _compare(arguments: Namespace) -> int:
    from raydlio.commands.compare import compare

    comparison = compare(
        arguments.a,
        *arguments.others,
        html=arguments.html,
        csv=arguments.csv,
        published=arguments.published,
        tolerance=arguments.tolerance,
        env=arguments.env,
        env_file=arguments.env_file,
    )
    rows = (("Page", comparison.html_path), ("CSV", comparison.csv_path))
    files = table([(name, path) for name, path in rows if path])
    show(comparison, f"{comparison.text}\n\n{files}".rstrip("\n"), arguments.json)
    kinds = [system.kind for system in comparison.systems]
    is_gate = arguments.strict or (len(kinds) == 2 and "suite" not in kinds)
    if arguments.strict and comparison.may_have_regressed and not comparison.regressed:
        note("--strict fails this: a figure fell by more than the tolerance, if perhaps by chance")
        return BELOW_THE_BAR
    return BELOW_THE_BAR if is_gate and comparison.regressed else 0
