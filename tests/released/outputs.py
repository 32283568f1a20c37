"""Runs each command of 0.1.0 on a tiny workload, and lists the keys and columns that it wrote."""

import json
import re
from pathlib import Path

import pyarrow.parquet as pq

HERE = Path(__file__).parent
TRAINING, CHECKPOINT = HERE / "training.yaml", HERE / "checkpoint.yaml"
# What these hold depends on the machine.
FREE_FORM = ("environment", "warnings")


def run_commands(run_line):
    """Each command's `--json` document. The files go to the working directory."""
    printed = {}

    def command(name, *words):
        printed[name] = run_line(" ".join([name, *map(str, words)]))
        return printed[name]

    data = ("--config", TRAINING.name, "--data-dir", "dataset")
    command("presets")
    command("plan", *data, "-na", 1)
    command("datagen", *data, "-np", 1)
    command("verify", *data, "-np", 1)
    run = command("run", *data, "-na", 1, "--no-probe", "-rd", "training")["results_path"]
    search = ("--max-accelerators", 1, "--trial-seconds", 0.5, "--no-probe", "-rd", "search")
    # A bar that any machine meets, so that the search always ends in the same way.
    command("find-max", *data, *search, "-p", "metric.au=0.01")
    command(
        "checkpoint", "--config", CHECKPOINT.name, "-np", 1, "-cf", "saved", "-rd", "checkpoint"
    )
    command("compare", run, run)
    command("report", run, "-o", "report.html")
    return printed


def written(folder, printed):
    """One fact for each JSON key and Parquet column."""
    facts = {f"{name} --json: {key}" for name, value in printed.items() for key in keys(value)}
    for path in Path(folder).glob("*/**/*.*"):
        where = f"{path.relative_to(folder).parts[0]}/{path.name}"
        if re.search(r"/trial\d+_", str(path)):
            continue  # A trial is a training result.
        if path.suffix == ".json":
            facts.update(f"{where}: {key}" for key in keys(json.loads(path.read_text())))
        elif path.suffix == ".parquet":
            facts.update(f"{where}: {column.name}" for column in pq.read_schema(path))
    return facts


def keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in FREE_FORM:
                yield from keys(item, f"{path}.{key}")
