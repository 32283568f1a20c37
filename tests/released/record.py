"""Records a release: what its manual shows, and a result of every kind and study.

With the release installed and a Ray cluster whose nodes have neutral names, from this checkout:

    RELEASE_VENV/bin/python -P tests/released/record.py RELEASE_CHECKOUT

In the folder named after the version, such as v0.2.0/, it replaces `surface.json`, `lookups.py.txt`
and `results/`, and leaves the rest. Never edit those by hand.
"""

import ast
import contextlib
import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

import raydlio

sys.path.append(str(Path(__file__).parent))

import samples
import surface
from manual import Manual
from outputs import keys

NEUTRAL = {"hostname": "client", "kernel": "6.1.0", "processor": "x86-64", "mount_options": "rw"}


def warning_codes():
    """Some are put together from parts, and `test_surface` looks for those itself."""
    return {
        node.args[0].value
        for node in surface.source_nodes()
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith("ResultWarning")
        and isinstance(node.args[0], ast.Constant)
    }


def shown_surface(manual):
    api = surface.Api()
    offers = set(filter(manual.shows, api.offers))
    return {
        "names": sorted(surface.public_names()),
        "offers": sorted(offers),
        "demands": sorted(each for each in api.demands if each.split(":")[0] in offers),
        "flags": sorted(surface.flags(hidden=manual.flags)),
        "warning_codes": sorted(warning_codes() & manual.words),
    }


def neutral(value, folder, key=None):
    """Without the paths and the names of this machine."""
    if isinstance(value, dict):
        return {key: neutral(item, folder, key) for key, item in value.items()}
    if isinstance(value, list):
        return [neutral(item, folder, key) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith("/dev/"):
        return "/dev/disk"
    return NEUTRAL.get(
        key, "client" if value == platform.node() else value.replace(folder, "/bench")
    )


def store(result, folder, target):
    shutil.copytree(result, target)
    for path in target.rglob("*.*"):
        if path.suffix == ".json":
            text = json.dumps(neutral(json.loads(path.read_text()), folder), indent=1) + "\n"
            path.write_text(text)
        elif path.is_file():
            text = (
                str(pq.read_table(path).to_pydict())
                if path.suffix == ".parquet"
                else path.read_text()
            )
        for own in (folder, sys.prefix, str(Path(raydlio.__file__).parent), str(samples.HERE)):
            assert path.is_dir() or own not in text, f"{path} holds {own}"


def main(checkout):
    manual, target = Manual(checkout), samples.HERE / f"v{raydlio.__version__}"
    facts = shown_surface(manual)
    shutil.rmtree(target / "results", ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        samples.prepare()
        # A suite repeats its part while there is time, and would store dozens of runs.
        Path("suite.yaml").write_text(samples.SUITE.replace("0.00001", "0.008"))
        for name in samples.RESULTS:
            more = "--time-budget 10s --space-budget 4GiB" if name == "suite" else ""
            store(samples.make(name, more), folder, target / "results" / name)
        facts["printed"] = {
            name: sorted({key for key in keys(samples.command(line)) if manual.shows(owner + key)})
            for name, (owner, line) in samples.DOCUMENTS.items()
        }
    (target / "surface.json").write_text(json.dumps(facts, indent=0) + "\n")
    (target / "lookups.py.txt").write_text(manual.example_kind())


if __name__ == "__main__":
    main(sys.argv[1])
