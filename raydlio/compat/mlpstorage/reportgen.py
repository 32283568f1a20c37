"""`reports reportgen`: every run of a results tree, as mlpstorage's results.json and .csv."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raydlio.compat import flags
from raydlio.compat.dlio.files import drop_unset
from raydlio.compat.dlio.metrics import dlio_metric
from raydlio.compat.dlio.result import DlioResult
from raydlio.compat.mlpstorage import places
from raydlio.compat.mlpstorage.aggregate import (
    aggregate_checkpointing,
    aggregate_training,
    figure_lines,
)
from raydlio.config.environment import Environment, collect_environment
from raydlio.config.flags import add_flags, add_json
from raydlio.config.locations import is_object_location, normalize_location
from raydlio.config.parsing.keys import flatten
from raydlio.errors import UsageError
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.training.result import Result
from raydlio.launch.options import Launch
from raydlio.output.printing import note, show
from raydlio.results.files import Saved, find_saved
from raydlio.results.loading import load
from raydlio.results.rules import CATEGORIES, DISCLAIMER
from raydlio.results.storage_process import StorageProcess
from raydlio.storage.registry import open_storage
from raydlio.units import GIB

_DESCRIPTION = """\
List the runs below --results-dir by category, and write results.json and results.csv.
`raydlio report` makes a page with charts."""

_SYSTEM = re.compile(r".*/(?:closed|open|whatif)/[^/]+/results/([^/]+)/(?:training|checkpointing)/")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def main(words: Sequence[str]) -> int:
    parser = flags.new_parser("reports", "%(prog)s reportgen [FLAGS]", _DESCRIPTION)
    parser.add_argument("--output-dir", metavar="D", help="default: --results-dir")
    flags.add_universal(parser)
    add_flags(parser, Launch, hidden=True)
    add_json(parser)
    arguments, rest = flags.parse(parser, words)
    if rest != ["reportgen"]:
        parser.error("expected reportgen")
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


@dataclass(frozen=True, kw_only=True)
class TreeReport:
    runs: list[dict[str, Any]]
    files: list[str]
    skipped: list[str]
    """Why each result that could not be read was left out."""
    workloads: list[dict[str, Any]]
    """In a tree that is filed by system: each folder of runs, with their aggregate."""


def reportgen(
    results_dir: str,
    output_dir: str | None,
    environment: Environment,
    *,
    system: str | None = None,
    write: bool = True,
) -> TreeReport:
    runs: list[dict[str, Any]] = []
    skipped = []
    target = normalize_location(output_dir or results_dir)
    with StorageProcess(environment) as store:
        for saved in find_saved(results_dir, store):
            if system and (filed := _SYSTEM.match(saved.folder)) and filed[1] != system:
                continue
            try:
                runs += _run(saved)
            except UsageError as error:
                skipped.append(error.message)
        if not runs:
            problem = f"{results_dir} holds no run{f' of {system}' if system else ''} to report"
            raise UsageError("\n".join([problem, *skipped]), "Give the --results-dir of the runs.")
        workloads = list(_workloads(runs))
        texts = {
            (target, "results.json"): json.dumps(runs, indent=2),
            (target, "results.csv"): runs_csv(runs),
        }
        for each in workloads if output_dir is None else ():
            texts[each["folder"], "results.json"] = json.dumps([each], indent=2)
        for (folder, name), text in texts.items() if write else ():
            content = [text.encode(errors="backslashreplace")]
            if is_object_location(folder):
                store.call(folder, "write", name, content)
            else:
                open_storage(folder).write(name, content)
    files = [f"{folder}/{name}" for folder, name in texts if write]
    return TreeReport(runs=runs, files=files, skipped=skipped, workloads=workloads)


def _workloads(runs: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Skips folders with a run by mlpstorage itself, which writes their results.json."""
    by_folder: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        if _SYSTEM.match(run["run_id"]):
            by_folder.setdefault(run["run_id"].rpartition("/")[0], []).append(run)
    for folder, group in by_folder.items():
        if all(run["category"] for run in group):
            is_training = group[0]["benchmark_type"] == "training"
            aggregate = aggregate_training if is_training else aggregate_checkpointing
            yield {
                "folder": folder,
                "runs": [run["run_id"] for run in group],
                "categories": [run["category"] for run in group],
                "figures": aggregate([run["metrics"] for run in group]),
            }


def _run(saved: Saved) -> Iterator[dict[str, Any]]:
    """The result's row, or none for a search. A run by DLIO itself has no verdict."""
    result = load(saved, tables=False)
    if isinstance(result, DlioResult):
        summary = saved.read_json(saved.name) or {}
        training, ranks, metrics = result.train is not None, result.ranks, summary["metric"]
        memory_bytes = round(_total(summary.get("host_memory_GB")) * GIB)
        cores, accelerator = round(_total(summary.get("host_cpu_count"))), None
        category, issues = None, []
        # DLIO writes NaN, which is not JSON.
        metrics = json.loads(json.dumps(metrics), parse_constant=lambda _: None)
    elif isinstance(result, Result | CheckpointResult):
        training, ranks = isinstance(result, Result), result.plan.ranks
        metrics = dlio_metric(result)
        memory_bytes = sum(host.mlperf_memory_bytes for host in result.hosts)
        cores, accelerator = sum(host.cpus for host in result.hosts), result.accelerator_type
        category, issues = result.rules.category, list(result.rules.reasons)
    else:
        return
    yield {
        "run_id": result.results_path,
        "benchmark_type": "training" if training else "checkpointing",
        "model": result.workload.get("model", {}).get("name"),
        "command": "run",
        "accelerator": accelerator,
        "num_processes": ranks,
        "status": result.status,
        "category": category,
        "issues": issues,
        "parameters": drop_unset(result.workload),
        "system_info": {"total_memory_bytes": memory_bytes, "total_cores": cores},
        "metrics": metrics,
    }


def _total(by_host: Any) -> float:
    values = by_host if isinstance(by_host, list) else [by_host]
    return sum(value for value in values if isinstance(value, int | float))


def runs_csv(runs: list[dict[str, Any]]) -> str:
    rows = [{name: _cell(value) for name, value in flatten(run).items()} for run in runs]
    text = io.StringIO()
    writer = csv.DictWriter(text, sorted({name for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value  # A spreadsheet would run it.
