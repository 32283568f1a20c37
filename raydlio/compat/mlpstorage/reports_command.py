"""`reports reportgen`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from raydlio.compat import flags
from raydlio.compat.mlpstorage import places
from raydlio.compat.mlpstorage.aggregate import figure_lines
from raydlio.compat.mlpstorage.reportgen import reportgen
from raydlio.config.environment import collect_environment
from raydlio.config.flags import add_flags, add_json
from raydlio.launch.options import Launch
from raydlio.output.printing import note, show
from raydlio.results.rules import CATEGORIES, DISCLAIMER

_DESCRIPTION = """\
List the runs below --results-dir by category, and write results.json and results.csv.
`raydlio report` makes a page with charts."""


def main(words: Sequence[str]) -> int:
    parser = flags.new_parser("reports", "%(prog)s reportgen [FLAGS]", _DESCRIPTION)
    parser.add_argument("--output-dir", metavar="D", help="default: --results-dir")
    flags.add_universal(parser)
    add_flags(parser, Launch, hidden=True)
    add_json(parser)
    arguments, rest = flags.parse(parser, words)
    if rest != ["reportgen"]:
        parser.error("expected reportgen")
    places.fill_from_variables(arguments)
    report = reportgen(
        places.results_root(arguments),
        arguments.output_dir,
        collect_environment(exports=arguments.env or (), env_file=arguments.env_file),
        system=arguments.systemname,
        write=not arguments.what_if,
    )
    for reason in report.skipped:
        note(f"left out: {reason}")
    lines = [f"The categories are {DISCLAIMER}."]
    for category in (*CATEGORIES, None):
        if runs := [run for run in report.runs if run["category"] == category]:
            lines += ["", f"{category} Report" if category else "Run by DLIO, and not judged"]
            lines += [line for run in runs for line in _run_lines(run)]
    for each in report.workloads:
        categories = ", ".join(dict.fromkeys(each["categories"]))
        lines += ["", f"Aggregate of {each['folder']} ({categories})"]
        lines += list(figure_lines(each["figures"])) or [
            "  None: training takes six finished runs, and checkpointing one or two."
        ]
    lines += [f"Wrote {path}" for path in report.files]
    show(report, "\n".join(lines), arguments.json)
    return 0


def _run_lines(run: dict[str, Any]) -> Iterator[str]:
    yield f"  RunID: {run['run_id']}"
    yield f"    {run['benchmark_type']}, {run['model']}: {run['status']}"
    yield from (f"    {issue}" for issue in run["issues"])
    for name, value in run["metrics"].items():
        values = value if isinstance(value, list) else [value]
        texts = (f"{each:,.2f}" if isinstance(each, float) else str(each) for each in values)
        yield f"    - {name}: {', '.join(texts)}"
