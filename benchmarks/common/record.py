"""The file of figures: each run's benchmark, options, date, machine and figures."""

import json
import os
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import psutil

import raydlio
from benchmarks.common.figure import Figure
from benchmarks.common.options import Refused, Uri, flag_of
from raydlio.units import GIB

CHECKOUT = Path(__file__).resolve().parents[2]
FIGURES = CHECKOUT / "benchmarks" / "figures.json"


@dataclass(kw_only=True)
class Run:
    benchmark: str
    options: dict
    """Those that were given. The others had the defaults of that commit."""
    date: str
    machine: dict
    """A fact that is not known is left out."""
    note: str = ""
    figures: list = field(default_factory=list)

    @classmethod
    def starting(cls, benchmark, options):
        return cls(
            benchmark=benchmark,
            options={name: _without_places(value) for name, value in options.items()},
            date=datetime.now(UTC).date().isoformat(),
            machine=this_machine(),
        )

    @property
    def command(self):
        words = ["python -m benchmarks run", self.benchmark]
        for name, value in self.options.items():
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [flag_of(name), *(str(each).removesuffix(".0") for each in values)]
        return " ".join(words)


def _without_places(value):
    return "PATH" if isinstance(value, Path) else "URI" if isinstance(value, Uri) else value


def this_machine():
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    facts = {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / GIB),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "ray": version("ray"),
        "raydlio": raydlio.__version__,
        "commit": _commit(),
    }
    return {name: fact for name, fact in facts.items() if fact}


def _commit():
    command = ["git", "-C", CHECKOUT, "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return None


def measured_before(commit, runs):
    """The runs that were made neither at this commit nor at one that descends from it."""

    def descends(later):
        command = ["git", "-C", CHECKOUT, "merge-base", "--is-ancestor", "--", commit, later]
        return subprocess.run(command, capture_output=True).returncode == 0

    if not descends(commit):
        raise Refused(f"{commit} is not a commit of this checkout")
    return [run for run in runs if not descends(run.machine.get("commit", ""))]


def read(path=FIGURES):
    if not path.exists():
        return []
    try:
        return [
            Run(**run | {"figures": [Figure(**figure) for figure in run["figures"]]})
            for run in json.loads(path.read_text(encoding="utf-8"))["runs"]
        ]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise Refused(f"{path} is not a file of figures: {error}") from None


def check_writable(path):
    """Before a benchmark, which may take an hour."""
    read(path)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise Refused(f"cannot write {path}")


def add(new, path):
    """Earlier runs of the benchmark keep the figures that this one did not measure."""
    runs, measured = read(path), {figure.what for figure in new.figures}
    for run in runs:
        if run.benchmark == new.benchmark:
            run.figures = [figure for figure in run.figures if figure.what not in measured]
    write([run for run in (*runs, new) if run.figures], path)


def write(runs, path):
    documents = [_compact(asdict(run)) for run in sorted(runs, key=lambda run: run.benchmark)]
    text = json.dumps({"runs": documents}, indent=1, ensure_ascii=False)
    path.write_text(f"{text}\n", encoding="utf-8")


def _compact(value):
    """Without empty fields, and without digits that are only noise."""
    if isinstance(value, dict):
        return {key: _compact(each) for key, each in value.items() if each not in (None, "")}
    if isinstance(value, list | tuple):
        return [_compact(each) for each in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value
