"""`validate`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from raydlio.compat import flags
from raydlio.compat.mlpstorage.aggregate import figure_lines
from raydlio.compat.mlpstorage.reportgen import csv_text
from raydlio.compat.mlpstorage.validate import validate
from raydlio.config.locations import normalize_location
from raydlio.errors import UsageError
from raydlio.output.printing import show
from raydlio.results.rules import DISCLAIMER

_DESCRIPTION = """\
Check a rehearsal's results against MLPerf Storage v3's rules. Exits 1 if a rule is broken."""
_NOT_CHECKED = (
    "code images, provenance, declared storage variables and systems/. "
    "Only mlpstorage can write a submission (rule 1.1)."
)


def main(words: Sequence[str]) -> int:
    parser = flags.new_parser("validate", "%(prog)s RESULTS_DIR [FLAGS]", _DESCRIPTION)
    parser.add_argument("--submitters", metavar="A,B", default="", help="default: all")
    parser.add_argument("--mlperf-version", choices=["v3.0", "3.0"], help="the only edition")
    parser.add_argument("--csv", metavar="FILE", help="also write a row for each workload")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    flags.add_unused(parser, {("--skip-output-file",): 0, ("--reference-checksum",): 1})
    arguments, rest = flags.parse(parser, words)
    if len(rest) != 1:
        parser.error("expected one results folder")
    if not (root := Path(location := normalize_location(rest[0]))).is_dir():
        raise UsageError(f"{location}: no such folder", "Give the folder that `init` set up.")
    submitters = [name for each in arguments.submitters.split(",") if (name := each.strip())]
    checked = validate(root, submitters)
    lines = []
    for each in checked:
        lines.append(f"{each.path}: {'INVALID' if each.problems else each.division}")
        lines += [*(f"  {problem}" for problem in each.problems), *figure_lines(each.figures)]
    lines += [f"This is {DISCLAIMER}.", f"Not checked: {_NOT_CHECKED}"]
    if arguments.csv and not arguments.what_if:
        try:
            text = csv_text([vars(each) for each in checked])
            Path(arguments.csv).write_bytes(text.encode(errors="backslashreplace"))
        except OSError as error:
            raise UsageError(
                f"cannot write {arguments.csv}: {error.strerror}", "Give --csv another file."
            ) from None
    is_valid = not any(each.problems for each in checked)
    document = {"valid": is_valid, "workloads": checked, "not_checked": _NOT_CHECKED}
    show(document, "\n".join(lines), arguments.json)
    return 0 if is_valid else 1
