"""This very raydlio and its plug-ins, however they were installed, and what they need."""

from __future__ import annotations

import functools
import io
import json
import sys
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import raydlio
from raydlio.errors import UsageError
from raydlio.launch.supply.node import Library, Needs, applies, digest_of, files_of

WHEELS = "raydlio-wheels"
"""In the packages that a job brings."""
_NEEDS_FILE = "raydlio-needs.json"


@functools.cache
def needs() -> Needs:
    """A raydlio that was itself shipped passes on the versions of the machine that it came from."""
    if (shipped := Path(raydlio.__file__).parents[1] / _NEEDS_FILE).is_file():
        found: Needs = json.loads(shipped.read_text())
        return found
    packages = _packages()
    requires = [text for name in set(packages.values()) for text in metadata.requires(name) or ()]
    requires = sorted(text for text in requires if applies(Requirement(text), set()))
    return Needs(
        digest=digest_of(list(packages)),
        packages=packages,
        requires=requires,
        libraries=_libraries(requires),
    )


def code_archive() -> bytes:
    """For a folder on the import path."""
    wanted = needs()
    files = {n: path.read_bytes() for module in wanted["packages"] for n, path in files_of(module)}
    for name in set(wanted["packages"].values()):
        found = metadata.distribution(name)
        folder = f"{name.replace('-', '_')}-{found.version}.dist-info"
        head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {found.version}\n"
        files[f"{folder}/METADATA"] = head.encode()
        files[f"{folder}/entry_points.txt"] = (found.read_text("entry_points.txt") or "").encode()
    files[_NEEDS_FILE] = json.dumps(wanted, sort_keys=True).encode()
    return archive_of(sorted(files.items()))


def archive_of(files: Iterable[tuple[str, bytes]]) -> bytes:
    """The same files give the same bytes, so that a cluster knows a package that it has."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files:
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    return content.getvalue()


def wheels_in(folder: str | Path) -> list[Path]:
    if not (wheels := sorted(Path(folder).expanduser().glob("*.whl"))):
        raise UsageError(
            f"--wheels: there is no .whl file in {folder}",
            "Give the folder that `pip download` filled. Without --wheels, a run whose nodes "
            "reach no package index prints that command.",
        )
    return wheels


def wheels_of_job() -> list[Path]:
    return [wheel for folder in sys.path for wheel in Path(folder, WHEELS).glob("*.whl")]


def _packages() -> dict[str, str]:
    """A compiled plug-in fits only some machines, so it is left to be installed on the nodes."""
    packages = {"raydlio": "raydlio"}
    points = metadata.entry_points()
    for group in (group for group in points.groups if group.startswith("raydlio.")):
        for point in points.select(group=group):
            top = point.module.partition(".")[0]
            if point.dist and top not in packages:
                names = [name for name, _ in files_of(top)]
                if names and not any(name.endswith(".so") for name in names):
                    packages[top] = canonicalize_name(point.dist.name)
    return dict(sorted(packages.items()))


def _libraries(requires: list[str]) -> dict[str, Library]:
    libraries: dict[str, Library] = {}
    waiting, seen = list(map(Requirement, requires)), set[str]()
    while waiting:
        name = canonicalize_name((wanted := waiting.pop()).name)
        if name == "ray" or str(wanted) in seen:
            continue
        seen.add(str(wanted))
        for found in metadata.distributions(name=name):
            own, python = found.requires or [], found.metadata.json.get("requires_python", "")
            version = found.version.partition("+")[0]  # No index has a local build.
            libraries[name] = Library(version=version, python=str(python), requires=own)
            waiting += (each for each in map(Requirement, own) if applies(each, wanted.extras))
            break
    return libraries
