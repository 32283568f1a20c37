"""`validate`: checks a results tree against the rules of v3 that span several runs."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from raydlio.compat import flags
from raydlio.compat.dlio.metrics import dlio_metric
from raydlio.compat.mlpstorage.aggregate import (
    TRAINING_RUNS,
    aggregate_checkpointing,
    aggregate_training,
    figure_lines,
)
from raydlio.compat.mlpstorage.reportgen import runs_csv
from raydlio.compat.mlpstorage.rules import CHECKPOINT_GB, JUDGED_BY_V3, TRAINING_MODELS
from raydlio.config.flags import add_json
from raydlio.config.locations import normalize_location
from raydlio.errors import UsageError
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.training.result import Result
from raydlio.output.printing import show
from raydlio.results.base import RESULT_FILE
from raydlio.results.files import Saved
from raydlio.results.loading import load
from raydlio.results.rules import DISCLAIMER
from raydlio.units import counted

_DESCRIPTION = """\
Check a rehearsal's results against MLPerf Storage v3's rules. Exits 1 if a rule is broken."""
_NOT_CHECKED = (
    "code images, provenance, declared storage variables and systems/. "
    "Only mlpstorage can write a submission (rule 1.1)."
)

_SYSTEM = re.compile(r".*/(closed|open)/([^/]+)/results/[^/]+")
_MODELS = {"training": TRAINING_MODELS[3], "checkpointing": tuple(CHECKPOINT_GB)}
_PHASES = ("datasize", "datagen", "run")
_CONFIG_FILES = tuple(f"dlio_config/{name}.yaml" for name in ("config", "hydra", "overrides"))
_FIGURE_FILES = ("*output.json", "*per_epoch_stats.json", "*summary.json")
_CHECKPOINTS = 10
_LONGEST_FAILOVER_S = 30


def main(words: Sequence[str]) -> int:
    parser = flags.new_parser("validate", "%(prog)s RESULTS_DIR [FLAGS]", _DESCRIPTION)
    parser.add_argument("--submitters", metavar="A,B", default="", help="default: all")
    parser.add_argument("--mlperf-version", choices=["v3.0", "3.0"], help="the only edition")
    parser.add_argument("--csv", metavar="FILE", help="also write a row for each workload")
    add_json(parser)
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
            text = runs_csv([vars(each) for each in checked])
            Path(arguments.csv).write_bytes(text.encode(errors="backslashreplace"))
        except OSError as error:
            raise UsageError(
                f"cannot write {arguments.csv}: {error.strerror}", "Give --csv another file."
            ) from None
    is_valid = not any(each.problems for each in checked)
    document = {"valid": is_valid, "workloads": checked, "not_checked": _NOT_CHECKED}
    show(document, "\n".join(lines), arguments.json)
    return 0 if is_valid else 1


@dataclass(frozen=True, kw_only=True)
class Checked:
    """One workload of one system, or a folder that should not be there."""

    path: str
    division: str
    problems: list[str]
    figures: dict[str, float]


def validate(root: Path, submitters: Sequence[str] = ()) -> list[Checked]:
    """`root` is the results folder, or a division's or an organization's folder in it."""
    checked: list[Checked] = []
    for above in ("", "*/", "*/*/"):
        for system in sorted(root.glob(f"{above}results/*")):
            match = _SYSTEM.fullmatch(str(system))
            if match and system.is_dir() and (not submitters or match[2] in submitters):
                checked += _system(system, match[1].upper())
    if not checked:
        whose = f" of {', '.join(submitters)}" if submitters else ""
        raise UsageError(
            f"{root} holds no runs{whose} in closed/ORGANIZATION/results/SYSTEM or open/",
            "Set the folder up with `raydlio init`, then run `closed` or `open` commands into it.",
        )
    return checked


def _system(system: Path, division: str) -> Iterator[Checked]:
    for benchmark in _folders(system):
        models = _MODELS.get(benchmark.name)
        for folder in _folders(benchmark) if models else [benchmark]:
            figures: dict[str, float] = {}
            if not models:
                problems = ["only training and checkpointing are checked (rule 2.1.10)"]
            elif folder.name not in models:
                problems = [f"v3's models are {', '.join(models)} (rule 2.1.11, 2.1.21)"]
            else:
                problems, figures = _workload(folder, benchmark.name, division)
            yield Checked(path=str(folder), division=division, problems=problems, figures=figures)


def _workload(folder: Path, benchmark: str, division: str) -> tuple[list[str], dict[str, float]]:
    is_training = benchmark == "training"
    parent = folder / "run" if is_training else folder
    leaves = _folders(parent)
    problems: list[str] = []
    runs: list[Any] = []
    objections: dict[str, list[str]] = defaultdict(list)
    for leaf in leaves:
        problems += _missing_files(leaf, f"{benchmark}_run", _FIGURE_FILES)
        try:
            runs.append(run := _load(leaf, Result if is_training else CheckpointResult))
            for text in _objections(run, division):
                objections[text].append(leaf.name)
        except UsageError as error:
            problems.append(error.message)
    for text, names in objections.items():
        whose = "every run" if len(names) == len(leaves) > 1 else ", ".join(names)
        problems.append(f"{whose}: {text}")
    if not (parent / "results.json").is_file():
        problems.append("results.json is missing: run `reports reportgen` (rule 2.1.16, 2.1.22)")
    problems += _between_runs(runs)
    if is_training:
        if len(leaves) != TRAINING_RUNS:
            wanted = "a warm-up and five timed runs are needed: use --loops 6 (rule 2.1.17)"
            problems.append(f"run/ has {counted(len(leaves), 'run')}, and {wanted}")
        problems += _dataset(folder, runs)
    else:
        problems += _saves_then_loads(runs, division)
    if len(runs) < len(leaves):
        return problems, {}
    metrics = [dlio_metric(run) for run in runs]
    return problems, (aggregate_training if is_training else aggregate_checkpointing)(metrics)


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("[!.]*") if path.is_dir())


def _missing_files(leaf: Path, command: str, more: Sequence[str] = ()) -> Iterator[str]:
    if not re.fullmatch(r"\d{8}_\d{6}", leaf.name):
        yield f"{leaf.name} is not named YYYYMMDD_HHmmss (rule 2.1.13, 2.1.17, 2.1.23)"
    logs = (f"{command}.stdout.log", f"{command}.stderr.log", "dlio.log", "*_metadata.json")
    if missing := [name for name in (*logs, *_CONFIG_FILES, *more) if not any(leaf.glob(name))]:
        yield f"{leaf.name} lacks {', '.join(missing)} (rule 2.1.14, 2.1.19, 2.1.25)"


def _load(leaf: Path, kind: type[Result | CheckpointResult]) -> Result | CheckpointResult:
    if not (leaf / RESULT_FILE).is_file():
        raise UsageError(
            f"{leaf.name} has no {RESULT_FILE}: it was killed, or it is a run of mlpstorage's own, "
            "which `mlpstorage validate` checks"
        )
    if not isinstance(result := load(Saved(str(leaf), RESULT_FILE), tables=False), kind):
        raise UsageError(f"{leaf.name} is a run of another benchmark")
    return result


def _objections(run: Result | CheckpointResult, division: str) -> Iterator[str]:
    if f"[CLOSED] {JUDGED_BY_V3}" not in run.rules.reasons:
        yield "it was not judged by the rules of v3: run it again with `closed` or `open`"
    yield from (text for text in run.rules.objections if not text.startswith(f"[{division}]"))


def _between_runs(runs: Sequence[Result | CheckpointResult]) -> Iterator[str]:
    for before, after in pairwise(runs):
        names = f"{Path(before.results_path).name} and {Path(after.results_path).name}"
        if _settings(before) != _settings(after):
            yield f"{names} differ in their settings or ranks (rule 2.1.9)"
        gap_s = _seconds(before.ended_at, after.started_at)
        if gap_s >= _seconds(before.started_at, before.ended_at):
            yield f"{names} are {gap_s:,.0f} s apart, longer than a run (rule 2.1.18, 2.1.24)"


def _settings(run: Result | CheckpointResult) -> object:
    """Leaves out the numbers of saves and loads: a failover test's two runs differ in them."""
    section = run.workload["checkpoint"]
    rest = {key: each for key, each in section.items() if not key.startswith("num_checkpoints_")}
    return run.workload | {"checkpoint": rest}, [host.ranks for host in run.plan.hosts]


def _seconds(start: str, end: str) -> float:
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


def _dataset(folder: Path, runs: Sequence[Result]) -> Iterator[str]:
    for other in (each.name for each in _folders(folder) if each.name not in _PHASES):
        yield f"{other}/ is none of {', '.join(_PHASES)} (rule 2.1.12)"
    sized = _recorded_files(folder / "datasize")
    if not sized:
        yield "no datasize is recorded: run it with --results-dir and --systemname (rule 3.1.1)"
    leaves, generated = _folders(folder / "datagen"), _recorded_files(folder / "datagen")
    for leaf in leaves:
        yield from _missing_files(leaf, "training_datagen")
    if len(leaves) != 1 or not generated:
        yield (
            f"datagen/ has {counted(len(leaves), 'run')}, of which {len(generated)} finished, and "
            "needs exactly one (rule 2.1.13)"
        )
    if sized and generated and generated[-1] < sized[-1]:
        yield f"datagen made {generated[-1]:,} files, and datasize gave {sized[-1]:,} (rule 3.2.1)"
    for used in sorted({run.plan.num_files_train for run in runs}):
        if sized and used != sized[-1]:
            yield f"a run read {used:,} files, and datasize gave {sized[-1]:,} (rule 3.3.1)"


def _recorded_files(phase: Path) -> list[int]:
    """The number of training files of each finished command, oldest first."""
    counts = []
    for path in sorted(phase.glob("*/*_metadata.json")):
        try:
            metadata = json.loads(path.read_bytes())
            if metadata["status"] == "completed":
                counts.append(int(metadata["parameters"]["dataset"]["num_files_train"]))
        except (OSError, ValueError, KeyError, TypeError):
            continue  # The caller reports the record as missing.
    return counts


def _saves_then_loads(runs: Sequence[CheckpointResult], division: str) -> Iterator[str]:
    counts = [(run.plan.num_checkpoints_write, run.plan.num_checkpoints_read) for run in runs]
    phases = [(bool(saves), bool(loads)) for saves, loads in counts]
    if phases not in ([(True, True)], [(True, False), (False, True)]):
        found = "; ".join(f"{saves} saves, {loads} loads" for saves, loads in counts) or "no run"
        yield (
            "one run must save and load, or one save and the next load (rule 2.1.23, 4.7.1). "
            f"Found: {found}"
        )
    elif division == "CLOSED" and (counts[0][0], counts[-1][1]) != (_CHECKPOINTS, _CHECKPOINTS):
        yield f"CLOSED takes {_CHECKPOINTS} saves and {_CHECKPOINTS} loads (rule 4.7.1)"
    elif len(runs) == 2:
        gap_s = _seconds(runs[0].ended_at, runs[1].started_at)
        if gap_s > _LONGEST_FAILOVER_S:
            limit = f"the limit is {_LONGEST_FAILOVER_S} s"
            yield f"the loads began {gap_s:,.0f} s after the saves, and {limit} (rule 4.7.1)"
